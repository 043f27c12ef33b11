"""A checkpoint's stand-in, for timing a model of which only `config.json` is at hand."""

import math
import zlib
from pathlib import Path

import torch
from torch import Tensor

from shoal.kernels.platforms import Platform
from shoal.models.files import read_json
from shoal.models.loading.checkpoint import Progress
from shoal.models.weight_slots import FLOATS, Slot, Spec, Window

_DTYPES = {"float16": torch.float16, "float32": torch.float32}


def declared_dtype(folder: Path) -> torch.dtype:
    config = read_json(folder / "config.json")
    config = (config.get("text_config") or {}) | config
    return _DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), torch.bfloat16)


class RandomWeights:
    """Made-up weights, the same on each load. On zeros, a GPU would run misleadingly fast."""

    def __init__(self, folder: Path) -> None:
        self.dtype = declared_dtype(folder)

    def load(self, slots: list[Slot], platform: Platform, progress: Progress) -> None:
        if platform.device_type == "meta":
            return  # it holds no values
        generator = torch.Generator(platform.device)
        for done, slot in enumerate(slots, 1):
            for first_row, windows in slot.pieces():
                parts = (_random(n, slot.tensors[n], windows[n], generator) for n in windows)
                slot.write(first_row, *parts)
            progress(done / len(slots))


def _random(name: str, spec: Spec, window: Window, generator: torch.Generator) -> Tensor:
    # By name, so that ranks agree on what they each have whole.
    generator.manual_seed(zlib.crc32(f"{name} {window}".encode()))
    shape, dtype, device = list(map(len, window)), spec.dtypes[0], generator.device
    if spec.shape == (1, 1):  # NVFP4's scale for a whole matrix
        return torch.ones(shape, device=device)
    if dtype in FLOATS:
        mean = float(name.endswith(("norm.weight", "layer_scalar")))
        spread = spec.shape[-1] ** -0.5  # a matrix then keeps its input's scale
        return torch.empty(shape, device=device).normal_(mean, spread, generator=generator)
    if dtype == torch.int64:
        return torch.randint(spec.below, shape, generator=generator, device=device)
    if "scale" in name:  # of 4-bit floats: 2 ** -7, as an exponent or in e4m3
        return torch.full(
            shape, 120 if dtype == torch.uint8 else 4, dtype=torch.uint8, device=device
        )
    if dtype == torch.float8_e4m3fn:  # some of whose codes are NaN
        return torch.empty(shape, device=device).normal_(0, 0.1, generator=generator).to(dtype)
    words = torch.empty(math.ceil(math.prod(shape) / 8), dtype=torch.int64, device=device)
    return words.random_(generator=generator).view(torch.uint8)[: math.prod(shape)].view(shape)
