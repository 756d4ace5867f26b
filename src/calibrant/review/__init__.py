"""Cases without labels: which to check, how large their structures are, and masks that miss little."""
