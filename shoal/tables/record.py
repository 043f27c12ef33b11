"""One row of a table."""

import functools
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pydantic_core


@dataclass(frozen=True)
class Record:
    line: int  # on which it begins. In Parquet, its number
    cells: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # why it couldn't be read

    def get(self, column: str) -> Any:
        """In any case or spacing of the name. None if the cell is absent or empty."""
        value = self.cells[column] if column in self.cells else self._folded.get(fold(column))
        return None if value == "" or is_blank(value) else value

    def structured(self, column: str) -> Any:
        """Likewise, but a list or an object that is written as JSON in a text cell is parsed."""
        cell = self.get(column)
        if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{"):
            with suppress(ValueError):
                return pydantic_core.from_json(cell)
        return cell

    @functools.cached_property
    def _folded(self) -> dict[str, Any]:
        return {fold(column): value for column, value in self.cells.items()}


def is_blank(value: object) -> bool:
    """pandas writes NaN where a cell is empty."""
    return value is None or (isinstance(value, float) and math.isnan(value))


@functools.lru_cache(maxsize=1024)
def fold(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().casefold())
