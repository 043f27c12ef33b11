"""The chips that the Triton kernels are compiled for."""

# Triton's back end, architecture and warp size.
TARGETS = {f"sm_{arch}": ("cuda", arch, 32) for arch in (80, 90, 100)}
TARGETS["gfx942"] = ("hip", "gfx942", 64)
# The most that one block may have. sm_80's code also runs on chips with only 99 KiB.
SHARED_BYTES = {"sm_80": 99 << 10, "sm_90": 227 << 10, "sm_100": 227 << 10, "gfx942": 64 << 10}
