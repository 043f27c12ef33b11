"""Finds the fastest tiles for Triton's kernels, by timing them on the device at start."""
