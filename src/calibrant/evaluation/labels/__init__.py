"""Evaluating independent yes/no labels."""
