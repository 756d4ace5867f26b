"""Several models blended in rank space into one calibrated probability."""
