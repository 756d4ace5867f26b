"""A fitted map as a torch module."""
