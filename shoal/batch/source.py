"""A job's input: surveyed once before anything starts, then read as tasks."""

import hashlib
import math
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice

import msgspec

from shoal.batch.config import BatchConfig
from shoal.batch.defaults import Defaults
from shoal.batch.fingerprints import Stamper
from shoal.batch.kinds import (
    OpenAiBatch,
    Prompts,
    Texts,
    check_task,
    is_openai_batch,
    prompt_columns,
)
from shoal.batch.messages import Json, RowError, RowInfo, Task
from shoal.errors import RequestError, ShoalError
from shoal.io.storage_path import StoragePath
from shoal.io.tables import BadLine, ColumnTypes, ParquetRecord, Record, Table
from shoal.models import pooling

_TELLING_ROWS = 100  # of the input's kind
# Rows are put in order within a window, which is all that is held in memory.
_WINDOW_ROWS, _WINDOW_BYTES = 16_384, 64 << 20
# The keys that make a prompt, in the order that templates write them.
_PROMPT_KEYS = ("cache_salt", "system", "instructions", "tools", "messages", "input", "prompt")
_encode = msgspec.json.Encoder(enc_hook=str).encode


class Source:
    """Counts and digests the input's rows, and turns them into tasks."""

    def __init__(
        self, config: BatchConfig, stamper: Stamper, tasks: tuple[pooling.Task, ...] = ("generate",)
    ) -> None:
        """`tasks` are what the model can do."""
        self.path, self.stamper = StoragePath.of(config.input), stamper
        self._limit, self._defaults = config.limit, Defaults(config)
        self._table = Table(self.path, prompt_columns(config.prompt_column), config.encoding)
        self._version = self.path.version()

        self.rows, types, whole = 0, ColumnTypes(), hashlib.sha256()
        has_begun = _has_begun(config)
        for index, record in enumerate(self.records()):
            if record.problem is BadLine.NOT_DECODED and not has_begun:
                raise self._table.error(record, record.problem)
            self.rows += 1
            types.note(record.cells)
            whole.update(stamper.stamp(index, record).removeprefix(stamper.prefix).encode())
        self.digest = whole.hexdigest()
        self.kind: OpenAiBatch | Prompts = (
            OpenAiBatch()
            if is_openai_batch(islice(self.records(), _TELLING_ROWS), config)
            else (Texts if config.embed else Prompts)(
                config, self._table.schema() or types.schema()
            )
        )
        if isinstance(self.kind, Prompts):
            check_task(config, tasks)
        self._check_for_a_request()

    def records(self) -> Iterator[Record]:
        """As they are stamped: a doubt about a row is no change in the input."""
        return (record.as_parsed() for record in self._rows())

    def windows(self, is_done: Sequence[int]) -> Iterator[list[Task]]:
        """The rows that are left. Prompts that begin alike are together, to share their pages."""
        window: list[tuple[bytes, Task]] = []
        size = 0
        with closing(_Names()) as names:
            for index, record in enumerate(islice(self._rows(), self.rows + 1)):
                if index == self.rows:
                    self._check_unchanged()
                name = _name_of(record)
                first_line, repeats = names.meet(name, record.line)
                if not is_done[index]:
                    window.append(self._task(index, record, name, first_line, repeats))
                    size += len(window[-1][1].body)
                if len(window) == _WINDOW_ROWS or size > _WINDOW_BYTES:
                    self._check_unchanged()
                    yield _in_order(window)
                    window, size = [], 0
        yield _in_order(window)

    def _rows(self) -> Iterator[Record]:
        yield from islice(self._table, self._limit)
        self._check_unchanged()

    def _task(
        self, index: int, record: Record, name: object, first_line: int, repeats: int
    ) -> tuple[bytes, Task]:
        """With the key by which it is ordered."""
        row = RowInfo(index, record.line, self.stamper.stamp(index, record.as_parsed()), name)
        try:
            route, body = self._request(record)
        except RequestError as error:
            return b"", Task(row, error=RowError("malformed_row", str(error)))
        if repeats and record.get("custom_id") is not None:
            message = f"custom_id: {str(name)[:200]!r} is also on line {first_line}"
            return b"", Task(row, error=RowError("duplicate_id", message))
        row_id = f"{index if name is None else name}" + (f":{repeats}" if repeats else "")
        body = self._defaults.fill(route, body, row_id)
        return _encode([body.get(key) for key in _PROMPT_KEYS]), Task(row, route, _encode(body))

    def _request(self, record: Record) -> tuple[str, Json]:
        if record.problem:
            raise RequestError(None, record.problem)
        route, body = self.kind.request(record)
        for key, value in body.items():
            if isinstance(value, float) and math.isinf(value):  # in JSON it would become null
                raise RequestError(key, "must be a finite number")
        if isinstance(record, ParquetRecord) and _holds_bytes(body):  # JSON would make it base64
            names = ", ".join(name for name, cell in record.cells.items() if _holds_bytes(cell))
            problem = "the row has binary data where text is needed"
            raise RequestError(None, f"{problem}; its binary columns: {names}")
        return route, body

    def _check_for_a_request(self) -> None:
        first = None
        for record in self._rows():
            try:
                self._request(record)
                return
            except RequestError as error:
                first = first or self._table.error(record, str(error))
        raise ShoalError(f"no row is a request: {first}" if first else f"{self.path} has no rows")

    def _check_unchanged(self) -> None:
        if self.path.version() != self._version:
            raise ShoalError(f"{self.path} changed while the job ran")


class _Names:
    """The ids met so far, on disk, so that memory doesn't grow with the input."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # a temporary file
        self._database.execute("CREATE TABLE names (name PRIMARY KEY, line, repeats) WITHOUT ROWID")

    def meet(self, name: object, line: int) -> tuple[int, int]:
        """The line on which it first stood, and how often it has stood before this."""
        if name is None:
            return line, 0
        run, key = self._database.execute, str(name)
        if run("INSERT OR IGNORE INTO names VALUES (?, ?, 0)", (key, line)).rowcount:
            return line, 0
        run("UPDATE names SET repeats = repeats + 1 WHERE name = ?", [key])
        first, repeats = run("SELECT line, repeats FROM names WHERE name = ?", [key]).fetchone()
        return first, repeats

    def close(self) -> None:
        self._database.close()


def _has_begun(config: BatchConfig) -> bool:
    """If so, a row that can't be decoded is an error row, so that finished work isn't lost."""
    output = StoragePath.of(config.output, follows_links=True)
    return not config.overwrite and bool(output.version() or (output + ".parts").children())


def _holds_bytes(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_bytes, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes)


def _name_of(record: Record) -> str | int | None:
    name = record.get("id") if record.get("custom_id") is None else record.get("custom_id")
    is_plain = name is None or (isinstance(name, int) and abs(name) < 1 << 63)
    return name if is_plain else str(name)


def _in_order(window: list[tuple[bytes, Task]]) -> list[Task]:
    return [task for _, task in sorted(window, key=lambda pair: pair[0])]
