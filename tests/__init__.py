"""The suite is the same on every machine. Real GPUs are for benchmarks/gpu_check.py."""

import os

# Set here, since transformers imports Triton, which reads this once.
os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning would starve the other worker
os.environ.setdefault("SHOAL_STARTUP_CHECK", "0")  # its own tests turn it on
os.environ["CUDA_VISIBLE_DEVICES"] = ""
