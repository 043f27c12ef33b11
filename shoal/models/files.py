"""Reading a model folder's JSON files."""

import json
from pathlib import Path
from typing import Any

from shoal.errors import ShoalError
from shoal.models.gguf_index import GgufIndex

WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")  # best first
TEMPLATES_FOLDER = "additional_chat_templates"  # named ones, such as tool_use.jinja


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if not isinstance(content := read_json_value(path, optional=optional), dict):
        raise ShoalError(f"{path} must hold a JSON object")
    return content


def read_json_value(path: Path, *, optional: bool = False) -> object:
    try:
        return json.loads(path.read_bytes())  # as bytes, so that a BOM or UTF-16 is understood
    except OSError as error:
        if optional and isinstance(error, FileNotFoundError):
            return {}
        raise ShoalError(f"can't read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ShoalError(f"{path} is not valid JSON: {error}") from None


def weight_files(folder: Path) -> list[Path]:
    """The files that make up the checkpoint. Those that an index lists may not exist."""
    if gguf := GgufIndex.read(folder):
        return list(map(Path, gguf.parts))
    for name in WEIGHT_NAMES:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            match read_json(index):
                case {"weight_map": dict(file_of)} if file_of:
                    return [folder / shard for shard in sorted(set(map(str, file_of.values())))]
            raise ShoalError(f"{index} has no weight_map")
    return [folder / WEIGHT_NAMES[0]]
