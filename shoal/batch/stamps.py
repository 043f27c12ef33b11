"""Digests of all that decides an answer: the model, the job's settings and the row.

Each result's id holds the three. So a finished output shows which job made it, with no file beside.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from shoal.batch.config import BatchConfig
from shoal.tables import Record

_SHORT, _ROW = 6, 20  # hex digits
_OF_THE_ENGINE = {
    "tp",
    "ep",
    "dtype",
    "quantization",
    "exact",
    "load_format",
    "chat_template",
    "tool_call_parser",
    "reasoning_parser",
}
_OF_THE_ROWS = {"seed", "chat", "system", "prompt_column"}
_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "chat_template.jinja",
)
_encode = msgspec.json.Encoder(enc_hook=str).encode


@dataclass(frozen=True)
class Stamper:
    prefix: str

    @classmethod
    def of(cls, model_digest: str, settings: dict[str, Any]) -> Self:
        return cls(model_digest[:_SHORT] + digest(settings)[:_SHORT])

    def stamp(self, index: int, record: Record) -> str:
        return self.prefix + digest([index, record.cells, record.problem is None])[:_ROW]


def difference(stamp: str, other: str) -> str | None:
    """The first of "model", "settings" and "row" in which they differ."""
    ends = {"model": _SHORT, "settings": 2 * _SHORT, "row": None}
    return next((part for part, end in ends.items() if stamp[:end] != other[:end]), None)


def digest(value: object) -> str:
    return hashlib.sha256(_encode(value)).hexdigest()


def settings_of(config: BatchConfig) -> dict[str, Any]:
    """Only those that aren't at their defaults, so that a new option changes no digest."""
    chosen = config.model_dump(include=_OF_THE_ENGINE | _OF_THE_ROWS, exclude_defaults=True)
    return dict(sorted((chosen | config.sampling).items()))


def model_digest(config: BatchConfig) -> str:
    """It downloads no weights: those of a Hugging Face model are known by their commit."""
    from shoal.models.checkpoint import Checkpoint
    from shoal.models.families import Architecture
    from shoal.models.hub import find_model

    folder = find_model(config.model, weights=False)
    Architecture.read(folder)
    if folder.parent.name == "snapshots" and len(folder.name) == 40:
        return folder.name
    weights = Checkpoint(folder).sample() if config.has_weights else None
    return digest([weights, *(_content(folder / name) for name in _MODEL_FILES)])


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None
