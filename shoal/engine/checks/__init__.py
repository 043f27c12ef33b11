"""Checks of the kernels against the reference, for `shoal doctor` and for each start."""
