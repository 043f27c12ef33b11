"""Whether a folder's `config.json` describes the model that is loaded."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from shoal.errors import ShoalError
from shoal.models.architecture import Architecture

_MOST_QUOTED = 60


def check_architecture(folder: Path, loaded: Architecture, max_model_len: int | None) -> None:
    """Keys that change no layer may differ. Tensors alone decide whether a head is tied."""
    new = Architecture.read(folder)
    if loaded.mtp and new.config.has_mtp:
        new = new.with_mtp()
    rope = new.config.rope.for_length(max_model_len or new.config.max_positions)
    config = replace(new.config, rope=rope, tie_word_embeddings=loaded.config.tie_word_embeddings)
    parts: dict[str, tuple[object, object]] = {
        "model_type": (new.model_type, loaded.model_type),
        "config": (config, loaded.config),
        "quantization": (new.scheme, loaded.scheme),
        "layers": (new.layers, loaded.layers),
    }
    if new.vision and loaded.vision:  # a trainer may save no image processor
        parts["vision"] = (
            replace(new.vision, most_tokens=loaded.vision.most_tokens),
            loaded.vision,
        )
    for part, (theirs, ours) in parts.items():
        for name, *values in _differences(part, theirs, ours):
            found, wanted = (repr(value)[:_MOST_QUOTED] for value in values)
            raise ShoalError(
                f"{folder} has another architecture: "
                f"its {name.removeprefix('config.')} is {found}, not {wanted}"
            )


def _differences(name: str, theirs: object, ours: object) -> Iterator[tuple[str, object, object]]:
    if theirs == ours:
        return
    new, old = _parts(theirs), _parts(ours)
    if type(theirs) is type(ours) and new and new.keys() == old.keys():
        for key in new:
            yield from _differences(f"{name}.{key}", new[key], old[key])
    else:
        yield name, theirs, ours


def _parts(value: object) -> Mapping[Any, object]:
    """Of what `==` can't see into: a layer's spec holds partials and closures."""
    if isinstance(value, partial):
        return {"class": value.func, "arguments": value.args} | value.keywords
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if code := getattr(value, "__code__", None):
        cells = getattr(value, "__closure__", None) or ()
        return {"code": code, "closure": [cell.cell_contents for cell in cells]}
    return value if isinstance(value, Mapping) else {}
