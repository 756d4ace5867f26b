"""NumPy arrays and torch tensors behind one interface, and the operations that tiles need."""
