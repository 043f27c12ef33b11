"""The file that says where a GGUF model's tensors lie, in the folder that stands for the model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import TypeAdapter, ValidationError

from shoal.errors import ShoalError

GGUF_INDEX = "model.gguf.index.json"

Tiling = tuple[int, int, int]  # Hugging Face's [a, b, c], which llama.cpp stores as [b, a, c]


@dataclass(frozen=True)
class Stored:
    """A tensor in one of the model's parts."""

    part: int
    offset: int
    type: str  # such as F16 or Q4_K
    shape: tuple[int, ...]  # outermost first. If it is quantised, the last axis counts bytes


@dataclass(frozen=True)
class View:
    """One of Hugging Face's tensors, as what llama.cpp's converter made of it."""

    sources: tuple[Stored, ...]  # two are experts' gates and ups, to be joined along axis 1
    shape: tuple[int, ...]
    is_interleaved: bool = False  # whether their rows alternate
    tiled_rows: tuple[int, int, Tiling] | None = None  # the first such row, and how many tilings
    tiled_inputs: Tiling | None = None
    change: Literal["plus one", "minus exp"] | None = None  # that was made to each value


@dataclass(frozen=True)
class GgufIndex:
    """A model's parts, by absolute path, and its tensors, by Hugging Face's names."""

    parts: list[str]
    dtype: str  # that quantised weights decode to, where they don't decode to fp32
    tensors: dict[str, View]

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None if the folder doesn't stand for a GGUF model."""
        if not (path := folder / GGUF_INDEX).exists():
            return None
        try:
            return TypeAdapter(cls).validate_json(path.read_bytes())
        except (OSError, ValidationError):
            raise ShoalError(f"{path} is damaged: delete its folder, which is a cache") from None
