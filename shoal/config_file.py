"""Reads a `--config` file."""

import json
import re
from collections.abc import Container
from pathlib import Path
from typing import Any

import yaml

from shoal.config import canonical_name
from shoal.errors import ShoalError, first_line
from shoal.io.text_files import read_document

_LISTS = ("models", "allowed_origins", "allowed_media_domains", "devices", "stop")
_MAPPINGS = ("mm_processor_kwargs",)
_LISTS_OF_ONE = ("api_key", "served_model_name")  # vLLM takes several


def read_config_file(path: Path, as_json: Container[str] = ()) -> dict[str, Any]:
    """Values stay text, as flags do: YAML would make 012345 a number. A blank is unset.

    Under the keys in `as_json`, a mapping or a list becomes JSON text, as its flag would take it.
    """
    text = read_document(path)
    try:
        document = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        _refuse_a_no_break_space(text, path)
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ShoalError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ShoalError(f"{path} is not valid YAML: {first_line(error)}") from None
    if not isinstance(document, yaml.MappingNode | None):
        _refuse_a_no_break_space(text, path)
        raise ShoalError(f"{path} must hold 'option: value' lines")
    return _options(document, path, _LISTS, as_json) if document else {}


def _refuse_a_no_break_space(text: str, path: Path) -> None:
    """One that was copied from a web page. YAML's own error would point to another line."""
    for number, line in enumerate(text.split("\n"), 1):
        if re.match(r" *([\w-]+:|-)?\xa0", line):
            raise ShoalError(f"{path}, line {number}: YAML needs a space, not a no-break space")


def _options(
    node: yaml.MappingNode, path: Path, lists: tuple[str, ...] = (), as_json: Container[str] = ()
) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, value in node.value:
        name, where = canonical_name(key.value), f"{path}, line {key.start_mark.line + 1}"
        if name in options:
            raise ShoalError(f"{where}: {name} is set twice")
        is_list = isinstance(value, yaml.SequenceNode)
        if name == "lora_modules" and isinstance(value, yaml.MappingNode):
            options[name] = [
                {"name": _text(part, where, name), "path": _text(folder, where, name)}
                for part, folder in value.value
            ]
        elif name in (*lists, "lora_modules") and is_list:
            options[name] = [
                _options(item, path)
                if isinstance(item, yaml.MappingNode)
                else _text(item, where, name)
                for item in value.value
            ]
        elif (name in as_json or name in _MAPPINGS) and isinstance(value, yaml.CollectionNode):
            options[name] = json.dumps(yaml.safe_load(yaml.serialize(value)), default=str)
        elif name in _LISTS_OF_ONE and is_list and len(value.value) == 1:
            options[name] = _text(value.value[0], where, name)
        else:
            options[name] = _text(value, where, name)
    return {name: value for name, value in options.items() if value is not None}


def _text(node: yaml.Node, where: str, name: str) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        shape = "a list, with a dash before each entry" if name in _LISTS else "a single value"
        raise ShoalError(f"{where}: {name} takes {shape}")
    return None if node.tag.endswith(":null") else str(node.value)
