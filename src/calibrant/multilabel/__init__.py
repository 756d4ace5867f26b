"""Calibration of independent yes/no labels."""
