"""Calibrators for one class of C in each row or voxel."""
