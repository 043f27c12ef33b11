"""The Triton kernels, for GPUs.

A model's sizes are compile-time constants. A batch's sizes never are, and Triton is told not to
specialise on them, so nothing compiles while requests wait.
"""
