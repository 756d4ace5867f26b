"""Bytes to arrays and tables, and back. Nothing here decides what the numbers mean."""
