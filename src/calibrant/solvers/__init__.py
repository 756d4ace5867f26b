"""Solvers for a stack of independent problems. They see an objective, never data."""
