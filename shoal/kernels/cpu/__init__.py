"""The C++ kernels. Their source is in `csrc/`, and is built into `_native`."""
