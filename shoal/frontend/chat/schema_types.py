"""What a tool's schema says of each value, for formats whose values have no type of their own."""

import ast
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, cast
from urllib.parse import unquote

import pydantic_core

from shoal.frontend.chat.lenient_json import whole_value
from shoal.frontend.chat.markup import as_json

Schema = Mapping[str, Any]

MAX_BRANCHES = 256
_MAX_STEPS = 4096  # through references and alternatives, which may form cycles
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def branches(schema: object, root: Schema) -> list[Schema]:
    """A schema's alternatives. Each has one `type` or none, and no reference at its top."""
    return list(islice(_branches(schema, root), MAX_BRANCHES))


def properties_of(branch: Schema) -> Mapping[str, object]:
    properties = branch.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def argument_branches(parameters: Schema | None, key: str) -> list[Schema]:
    """The alternatives for one argument. One that the schema doesn't know may be anything."""
    root, found = parameters or {}, list[Schema]()
    for each in branches(root, root):
        schema = properties_of(each).get(key, each.get("additionalProperties", False))
        found += branches(schema, root)
    return found or [{}]


def typed_json(text: str, options: Sequence[Schema]) -> str:
    """A tagged value as JSON. It stays a string unless it spells a value that it may be."""
    may_be_text = any(option.get("type", "string") == "string" for option in options)
    spellings = (str, _from_python) if may_be_text else (str, _from_python, whole_value)
    for spelling in spellings:
        with suppress(ValueError):
            spelt = spelling(text.strip())
            value = pydantic_core.from_json(spelt, allow_inf_nan=False)
            is_other = not isinstance(value, str) and any(_may_be(value, o) for o in options)
            return spelt if is_other or not may_be_text else as_json(text)
    return as_json(text)


def _may_be(value: object, branch: Schema) -> bool:
    kinds = {None, _type_of(value), "number" if type(value) is int else None}
    listed = branch.get("enum")
    return branch.get("type") in kinds and (not isinstance(listed, list) or value in listed)


def _from_python(text: str) -> str:
    """Many templates print a value as Python does, so their models have learnt to."""
    if text in ("True", "False", "None") or text.startswith(("{", "[")):
        problems = (SyntaxError, TypeError, MemoryError, RecursionError)
        with suppress(*problems), warnings.catch_warnings(action="ignore"):
            spelt = json.dumps(ast.literal_eval(text), ensure_ascii=False)
            return spelt.encode().decode()  # a lone surrogate raises
    raise ValueError(text)


def _branches(schema: object, root: Schema) -> Iterator[Schema]:
    pending = [schema]
    for _ in range(_MAX_STEPS):
        if not pending:
            return
        match node := pending.pop():
            case {"$ref": str(reference), **rest}:
                pending.append(_both(_referent(reference, root), rest))
            case {"allOf": [first, *others], **rest}:
                pending.append(_both(_both(first, rest), {"allOf": others} if others else {}))
            case {"anyOf": list(options), **rest} | {"oneOf": list(options), **rest}:
                pending += [_both(option, rest) for option in options[:MAX_BRANCHES][::-1]]
            case {"const": value, **rest}:
                pending.append({**rest, "enum": [value]})
            case {"enum": list(values), **rest}:
                for kind in dict.fromkeys(map(_type_of, values)):
                    listed = [each for each in values if _type_of(each) == kind]
                    yield cast(Schema, {**rest, "type": kind, "enum": listed})
            case {"type": list(kinds), **rest}:
                pending += [{**rest, "type": kind} for kind in kinds[: len(_TYPES)][::-1]]
            case {"type": str()}:
                yield cast(Schema, node)
            case {**rest}:
                yield cast(Schema, {key: rest[key] for key in rest if key != "type"})
            case True:
                yield {}


def _type_of(value: object) -> str | None:
    return _TYPES.get(type(value))


def _both(one: object, other: Mapping[Any, Any]) -> object:
    """One schema for both. Where both have a keyword, only properties and lists of them add up."""
    if not isinstance(one, Mapping):
        return one and other
    both = {**other, **one}
    if properties_of(one) and properties_of(other):
        both["properties"] = {**properties_of(one), **properties_of(other)}
    for key in ("required", "allOf"):
        if isinstance(one.get(key), list) and isinstance(other.get(key), list):
            both[key] = [*one[key], *other[key]][:_MAX_STEPS]
    return both


def _referent(reference: str, root: Schema) -> object:
    """A reference that leads nowhere in the schema allows anything."""
    node: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except (LookupError, TypeError, ValueError):
        return True
    return node if reference.startswith("#") else True
