"""A checkpoint's stand-in, for timing a model of which only `config.json` is at hand."""

from pathlib import Path

import torch

from shoal.kernels.platforms import Platform
from shoal.models.checkpoint import Progress
from shoal.models.files import read_json
from shoal.models.layers import Slot

_DTYPES = {"float16": torch.float16, "float32": torch.float32}


class RandomWeights:
    """The same on each load. They aren't zeros, on which a GPU runs misleadingly fast."""

    def __init__(self, folder: Path) -> None:
        config = read_json(folder / "config.json")
        self.dtype = _DTYPES.get(
            str(config.get("dtype") or config.get("torch_dtype")), torch.bfloat16
        )

    def check(self, slots: dict[str, Slot]) -> None:
        """Any model fits."""

    def load(self, slots: dict[str, Slot], platform: Platform, progress: Progress) -> None:
        if platform.device_type == "meta":
            return  # it holds no values
        generator = torch.Generator(platform.device).manual_seed(0)
        for done, (name, slot) in enumerate(slots.items(), 1):
            mean = float(name.endswith("norm.weight"))
            spread = slot.shape[-1] ** -0.5  # a matrix then keeps its input's scale
            for rows in slot.pieces():
                piece = torch.empty(rows.stop - rows.start, *slot.shape[1:], device=platform.device)
                slot.write(rows.start, piece.normal_(mean, spread, generator=generator))
            progress(done / len(slots))
