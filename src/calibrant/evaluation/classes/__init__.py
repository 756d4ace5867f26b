"""Evaluating one class of several, for rows or for voxels."""
