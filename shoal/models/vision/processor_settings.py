"""An image processor's settings, as both the front end and the engine read them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from shoal.errors import ShoalError
from shoal.models.files import read_json
from shoal.models.keys import Keys

_Count = Annotated[int, Field(strict=True, ge=1, le=1 << 31)]
_QWEN_EDGES = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
_QWEN = {"min_pixels": _Count, "max_pixels": _Count, "size": dict.fromkeys(_QWEN_EDGES, _Count)}
_SMOLVLM = {"size": {"longest_edge": _Count}, "do_image_splitting": bool}
# What `mm_processor_kwargs` may set, by model type: each key's type, or the keys within it.
_OVERRIDABLE: dict[str, dict[str, Any]] = {
    "gemma4": {"max_soft_tokens": Literal[70, 140, 280, 560, 1120]},
    **dict.fromkeys(("idefics3", "smolvlm"), _SMOLVLM),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _QWEN),
}


def processor_keys(folder: Path, overrides: Mapping[str, Any]) -> Keys:
    """From the file that transformers prefers. `overrides` are from `read_overrides`."""
    path, own = folder / "processor_config.json", folder / "preprocessor_config.json"
    settings = Keys(read_json(path, optional=True), str(path)).within("image_processor").raw
    if not (settings or own.exists()):
        raise ShoalError(f"{folder} has no {own.name}")
    where = f"{path}: image_processor" if settings else str(own)
    return Keys({**(settings or read_json(own)), **overrides}, where)


def read_overrides(model_type: str, mm_processor_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The option, checked, and in the form that prevails over a model's files."""
    keys = Keys(dict(mm_processor_kwargs), "option mm_processor_kwargs")
    if keys.raw and model_type not in _OVERRIDABLE:
        raise keys.error(next(iter(keys.raw)), f"a {model_type} model takes no images")
    kinds = _OVERRIDABLE.get(model_type, {})
    overrides = _checked(keys, kinds)
    if kinds is _QWEN:  # whose processor prefers these keys to `size`, and needs both edges
        size = overrides.pop("size", {})
        return {_QWEN_EDGES[edge]: pixels for edge, pixels in size.items()} | overrides
    return overrides


def _checked(keys: Keys, kinds: Mapping[str, Any]) -> dict[str, Any]:
    checked = {}
    for name in keys.raw:
        if name not in kinds:
            raise keys.error(name, f"is not one of this model's: {', '.join(kinds)}")
        kind = kinds[name]
        is_nested = isinstance(kind, dict)
        value = _checked(keys.within(name), kind) if is_nested else keys.read(name, kind, None)
        if value not in (None, {}):
            checked[name] = value
    return checked
