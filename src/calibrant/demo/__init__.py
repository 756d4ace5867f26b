"""Made-up model outputs, and the files that a user would have for them."""
