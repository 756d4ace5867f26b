"""Calibration from each voxel's neighbourhood, since errors gather at boundaries and in small islands."""
