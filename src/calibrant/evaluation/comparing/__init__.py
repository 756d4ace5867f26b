"""Several calibrators, or several models, on the same data."""
