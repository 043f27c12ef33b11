"""Prepares a JSON schema for llguidance, or refuses one that would take it too long."""

import json
from collections.abc import Mapping
from typing import Any

from shoal.frontend.grammar.one_of import OneOfRewriter

MAX_DEPTH = 120  # llguidance's JSON reader stops at 128, and rewriting adds a few levels
MAX_PROPERTIES = 1024  # of one object. Compiling takes time as their square

_HOLD_VALUES = {"const", "enum", "default", "examples"}
_HOLD_NAMES = {"properties", "patternProperties", "$defs", "definitions"}

_FOURS = "(0[48]|[2468][048]|[13579][26])"  # two digits, not both zero
_LEAP_YEAR = f"(..{_FOURS}|{_FOURS}00)"
_YEAR = "([1-9]...|.[1-9]..|..[1-9].|...[1-9])"  # few libraries read a year 0, or a second 60
_DATE = f"({_LEAP_YEAR}-02-29|{_YEAR}-((1.|0[^2])-..|02-([01].|2[0-8])))"
_TIME = "..:..:[0-5]"
_FORMATS = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}.{_TIME}"}

_DAY = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d|30)|(0[13578]|1[02])-31)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_INSTANT = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"
# For strings outside JSON, which llguidance holds to no format: patterns that all must match.
FORMAT_PATTERNS = {
    "date": (f"^{_DAY}$", _FORMATS["date"]),
    "time": (f"^{_INSTANT}$",),
    "date-time": (f"^{_DAY}T{_INSTANT}$", _FORMATS["date-time"]),
    "uuid": ("^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",),
}


def prepared(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A rewritten schema that allows nothing new. Raises `ValueError` past a limit."""
    one_of = OneOfRewriter(len(json.dumps(schema)))

    def rewrite(node: Any, root: Mapping[str, Any], depth: int) -> Any:
        """`root` is what a `$ref` starts from."""
        if depth > MAX_DEPTH:
            raise ValueError(f"is nested over {MAX_DEPTH} deep")
        if isinstance(node, list):
            return [rewrite(each, root, depth + 1) for each in node]
        if not isinstance(node, Mapping):
            return node
        root = node if "$id" in node else root
        rewritten = dict(one_of.as_any_of(node, root))
        for key, value in rewritten.items():
            if key in _HOLD_NAMES and isinstance(value, Mapping):
                if key == "properties" and len(value) > MAX_PROPERTIES:
                    raise ValueError(f"has an object with over {MAX_PROPERTIES:,} properties")
                rewritten[key] = {name: rewrite(value[name], root, depth + 2) for name in value}
            elif key not in _HOLD_VALUES:
                rewritten[key] = rewrite(value, root, depth + 1)
        return _with_real_dates(rewritten)

    return dict(rewrite(schema, schema, 0))


def _with_real_dates(schema: dict[str, Any]) -> dict[str, Any]:
    """Narrows this node's date or time format: llguidance allows 29 February in any year."""
    pattern, others = _FORMATS.get(str(schema.get("format"))), schema.get("allOf", [])
    if pattern and isinstance(others, list):
        return schema | {"allOf": [*others, {"pattern": pattern}]}
    return schema
