"""Narrows a schema's dates and times to real ones. llguidance allows 29 February in any year."""

from collections.abc import Mapping
from typing import Any

_FOURS = "(0[48]|[2468][048]|[13579][26])"  # two digits, not both zero
_LEAP_YEAR = f"(..{_FOURS}|{_FOURS}00)"
_YEAR = "([1-9]...|.[1-9]..|..[1-9].|...[1-9])"  # few libraries read a year 0, or a second 60
_DATE = f"({_LEAP_YEAR}-02-29|{_YEAR}-((1.|0[^2])-..|02-([01].|2[0-8])))"
_TIME = "..:..:[0-5]"
_PATTERNS = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}.{_TIME}"}

_HOLD_VALUES = {"const", "enum", "default", "examples"}
_HOLD_NAMES = {"properties", "patternProperties", "$defs", "definitions"}


def with_real_dates(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(with_real_dates, schema))
    if not isinstance(schema, Mapping):
        return schema
    narrowed = {key: _within(key, value) for key, value in schema.items()}
    pattern, others = _PATTERNS.get(str(schema.get("format"))), narrowed.get("allOf", [])
    if pattern and isinstance(others, list):
        narrowed["allOf"] = [*others, {"pattern": pattern}]
    return narrowed


def _within(key: str, value: Any) -> Any:
    if key in _HOLD_NAMES and isinstance(value, Mapping):
        return {name: with_real_dates(schema) for name, schema in value.items()}
    return value if key in _HOLD_VALUES else with_real_dates(value)
