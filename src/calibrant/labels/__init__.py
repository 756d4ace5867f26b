"""Scores and targets of yes/no labels, as tables and as histograms."""
