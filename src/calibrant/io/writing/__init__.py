"""Calibrated outputs for files, and the rules for what they may replace."""
