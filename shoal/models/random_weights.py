"""A checkpoint's stand-in, for timing a model of which only `config.json` is at hand."""

from pathlib import Path

import torch

from shoal.kernels.platforms import Platform
from shoal.models.builder import Slot
from shoal.models.checkpoint import Progress
from shoal.models.files import read_json

_DTYPES = {"float16": torch.float16, "float32": torch.float32}


class RandomWeights:
    """The same on each load. They aren't zeros, on which a GPU runs misleadingly fast."""

    def __init__(self, folder: Path) -> None:
        config = read_json(folder / "config.json")
        name = str(config.get("dtype") or config.get("torch_dtype"))
        self.dtype = _DTYPES.get(name, torch.bfloat16)

    def load(self, slots: list[Slot], platform: Platform, progress: Progress) -> None:
        if platform.device_type == "meta":
            return  # it holds no values
        generator = torch.Generator(platform.device).manual_seed(0)
        for done, slot in enumerate(slots, 1):
            [(name, spec)] = slot.tensors.items()
            mean = float(name.endswith("norm.weight"))
            spread = spec.shape[-1] ** -0.5  # a matrix then keeps its input's scale
            for piece in slot.pieces():
                rows = range(spec.shape[0])[piece or slice(None)]
                values = torch.empty(len(rows), *spec.shape[1:], device=platform.device)
                slot.write(rows.start, values.normal_(mean, spread, generator=generator))
            progress(done / len(slots))
