"""CSV and its kin. The header shows where the table begins, and what separates its cells."""

import csv
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

from shoal.errors import ShoalError
from shoal.tables.lines import MAX_ROW_CHARACTERS, flaw_in
from shoal.tables.record import Record, fold

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\udffd"  # for one column, whose text may hold any of those unquoted
_HEAD_LINES = 50  # within which the header must be


@dataclass(frozen=True)
class _Layout:
    columns: Sequence[str]
    delimiter: str
    lines_above: int  # the first row
    is_padded: bool = False  # whether spaces follow the delimiter

    @property
    def width(self) -> int:
        return sum(map(bool, self.columns))


def read_delimited(
    lines: Iterator[str], columns: Sequence[str], *, needs_header: bool
) -> Iterator[Record]:
    """The header names any of `columns`. Unless it is needed, it names all, or is absent."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    head = list(islice(lines, _HEAD_LINES))
    layout = _find_header(head, columns, needs_all=not needs_header)
    if not layout and needs_header:
        shown = next((line.strip() for line in head if line.strip()), "")[:200]
        raise ShoalError(f"no column is called {' or '.join(columns)}; it begins {shown!r}")
    layout = layout or _fit(head, columns)
    rows = _split(chain(head[layout.lines_above :], lines), layout)
    for line, cells, problem in rows:
        if problem:
            yield Record(line, problem=problem)
        elif any(cell.strip() for cell in cells):
            yield _record(line, cells, layout)


def _find_header(head: list[str], wanted: Sequence[str], *, needs_all: bool) -> _Layout | None:
    filled = [start for start, line in enumerate(head) if line.strip(f"{_DELIMITERS} \n")]
    layouts = (_header_at(start, head, wanted, needs_all) for start in filled)
    for start, layout in zip(filled, layouts, strict=False):
        if layout:
            # A title may be a column's name.
            if layout.width == 1 and (below := next(layouts, None)) and below.width > 1:
                start, layout = below.lines_above - 1, below
            _check_names(layout.columns, start + 1)
            return layout
    return None


def _header_at(
    start: int, head: list[str], wanted: Sequence[str], needs_all: bool
) -> _Layout | None:
    found = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(head[start:], delimiter=delimiter, skipinitialspace=True)
        names = [cell.strip() for cell in next(reader, [])]
        present = set(map(fold, names)) & set(map(fold, wanted))
        if len(present) >= (len(wanted) if needs_all else 1):
            is_padded = f"{delimiter} " in head[start]
            delimiter = delimiter if len(names) > 1 else _NO_DELIMITER
            found.append(_Layout(names, delimiter, start + reader.line_num, is_padded))
    return max(found, key=lambda each: len(each.columns), default=None)


def _check_names(columns: Sequence[str], line: int) -> None:
    if flaw := flaw_in("".join(columns)):
        raise ShoalError(f"line {line}: {flaw}")
    seen = set()
    for name in filter(None, columns):
        if fold(name) in seen:
            raise ShoalError(f"line {line}: two columns are called {name!r}")
        seen.add(fold(name))


def _fit(head: list[str], columns: Sequence[str]) -> _Layout:
    """For a file with no header: the delimiter that gives the most rows the right width."""

    def rows_that_fit(delimiter: str) -> int:
        rows = csv.reader(head, delimiter=delimiter)
        return sum(len(row) >= len(columns) and not any(row[len(columns) :]) for row in rows)

    delimiter, titles = max(_DELIMITERS, key=rows_that_fit), 0
    reader = csv.reader(head, delimiter=delimiter)
    for row in reader:
        if sum(bool(cell.strip()) for cell in row) > 1:
            break
        titles = reader.line_num
    return _Layout(columns, delimiter, titles)


def _split(lines: Iterator[str], layout: _Layout) -> Iterator[tuple[int, list[str], str | None]]:
    """A quote that is never closed would swallow later rows, so their lines are read again."""
    again, taken = deque[str](), list[str]()

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, ""):
            taken.append(line)
            yield line

    number, broken = layout.lines_above + 1, 0  # the line of a row that may not have ended
    split = partial(csv.reader, delimiter=layout.delimiter, skipinitialspace=layout.is_padded)
    while True:
        try:
            for cells in split(feed(), strict=True):
                text = "".join(taken)
                if broken and text.strip() and (len(cells) < layout.width or text.count('"') % 2):
                    yield number, [], f"this seems to be more of the row on line {broken}"
                else:
                    broken = 0 if text.strip() else broken
                    yield number, cells, flaw_in(text)
                number += len(taken)
                taken.clear()
            return
        except csv.Error:
            yield number, [], 'a quoted cell is not closed; within one, write each " twice'
            again.extendleft(reversed(taken[1:]))
            number, broken = number + 1, number
            taken.clear()


def _record(line: int, cells: list[str], layout: _Layout) -> Record:
    columns, problem = layout.columns, None
    if any(cell.strip() for cell in cells[len(columns) :]):
        problem = f"the row has {len(cells)} cells for {len(columns)} columns"
        problem += f"; quote any cell that holds {layout.delimiter!r}"
    elif len(columns) > 1 and [cell.strip() for cell in cells] == columns:
        problem = "the row repeats the header"
    pairs = enumerate(zip(columns, chain(cells, [""] * len(columns)), strict=False), 1)
    named = {name or f"column_{n}": cell for n, (name, cell) in pairs if name or cell}
    return Record(line, named, problem)
