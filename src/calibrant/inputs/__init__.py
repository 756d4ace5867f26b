"""What Python callers pass, checked and brought to one form."""
