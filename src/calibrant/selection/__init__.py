"""Choosing a calibrator: by name or by cross-validation, and fits that never see what they calibrate."""
