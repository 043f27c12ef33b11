"""The chips that the Triton kernels are compiled for."""

# Triton's back end, architecture and warp size.
TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
# The most that one block may have. sm_80's code also runs on chips with only 99 KiB.
SHARED_BYTES = {"sm_80": 99 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}
