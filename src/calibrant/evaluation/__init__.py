"""Whether calibration helped: every metric before and after, with intervals and a verdict."""
