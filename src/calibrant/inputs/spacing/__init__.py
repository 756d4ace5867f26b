"""Voxel spacings, which are in millimetres once they are read."""
