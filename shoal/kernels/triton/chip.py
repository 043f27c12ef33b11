"""What the kernels need to know about the processor that they are compiled for."""

from dataclasses import dataclass, field
from functools import cache
from typing import Self

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from shoal.errors import ShoalError, first_line
from shoal.kernels.platforms import Platform
from shoal.kernels.triton.tile_table import TileTable

# Settled when Triton was imported, by TRITON_INTERPRET.
IS_INTERPRETED = tl.constexpr(not isinstance(tl.sum, triton.JITFunction))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a @ b, in fp32."""
    if IS_INTERPRETED:
        # Its own product misreads bf16, and sums a row in an order that follows the row's place.
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        total += tl.dot(a, b, input_precision="ieee", out_dtype=tl.float64).to(tl.float32)
    else:
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total


@triton.constexpr_function
def is_nvidia(least_major: int = 0) -> bool:
    """Whether kernels are being compiled for NVIDIA's chips, of that generation or a later one."""
    return not IS_INTERPRETED and cuda_capability_geq(least_major)


@cache
def early_launch() -> dict[str, bool]:
    """The option that lets a kernel start while the one before it ends, where the chip can.

    This is NVIDIA's programmatic dependent launch. Such a kernel must call `wait_for_inputs`
    before it writes anything, or reads anything but weights.
    """
    return {"launch_pdl": True} if is_nvidia(9) else {}


@triton.jit
def wait_for_inputs() -> None:
    if is_nvidia(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def is_last_of(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in whichever of the programs calls it last. That one can read what the others wrote."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1) == programs - 1
    if is_last:
        tl.store(counter, 0)
    return is_last


@dataclass(frozen=True)
class Chip:
    """A GPU's traits, by which tiles and launch options are chosen."""

    backend: str  # Triton's name for it, such as "cuda" or "hip"
    arch: str
    multiprocessors: int
    shared_bytes: int = 0  # the most that one program may have
    tuned_tiles: TileTable = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, platform: Platform) -> Self:
        if IS_INTERPRETED:
            return cls("interpreter", "", multiprocessors=4, shared_bytes=64 << 10)
        if not platform.is_accelerator:
            raise ShoalError(
                "on a CPU, Triton needs its interpreter: start Python with TRITON_INTERPRET=1"
            )
        try:
            target = triton.runtime.driver.active.get_current_target()
        except Exception as error:  # it has no back end for the device, or finds no C compiler
            raise ShoalError(f"Triton can't start on this device: {first_line(error)}") from None
        properties = platform.module.get_device_properties(platform.module.current_device())
        sizes = ("multi_processor_count", "shared_memory_per_block_optin")
        multiprocessors, shared_bytes = (getattr(properties, name, 1) for name in sizes)
        return cls(target.backend, str(target.arch), multiprocessors, shared_bytes)

    @property
    def is_interpreter(self) -> bool:
        return self.backend == "interpreter"

    @property
    def is_hopper(self) -> bool:
        return (self.backend, self.arch) == ("cuda", "90")

    @property
    def has_descriptors(self) -> bool:
        """Whether a copy engine can fetch a tile's operands."""
        return self.backend == "cuda" and int(self.arch) >= 90

    @property
    def has_fp8(self) -> bool:
        """Whether its matrix units take e4m3. MI300's take another form of it."""
        return self.backend == "cuda" and int(self.arch) >= 89

    def precision(self, dtype: torch.dtype) -> str:
        """For `dot`. NVIDIA's matrix units have no fp32, and three TF32 products come close."""
        return "tf32x3" if self.backend == "cuda" and dtype == torch.float32 else "ieee"

    def options(self, warps: int, stages: int) -> dict[str, int]:
        """For a kernel on the matrix units. `stages` suits NVIDIA's larger shared memory."""
        if self.backend == "cuda":
            return {"num_warps": warps, "num_stages": stages}
        options = {"num_warps": warps, "num_stages": 2}
        # AMD's instruction would otherwise follow the tile's shape, and the bits with it.
        return options | {"matrix_instr_nonkdim": 16} if self.backend == "hip" else options
