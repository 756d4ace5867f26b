"""Thresholds on calibrated probabilities: choosing them, what is kept of that, and changing them later."""
