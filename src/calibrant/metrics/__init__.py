"""Measures of probabilities and rankings, as sums that merge."""
