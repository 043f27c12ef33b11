"""Stored responses. They live in Ray's key-value store, so every gateway sees them all."""

import asyncio
import logging
import re
import threading
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, Self, TypeVar

import msgspec

from shoal.actors.startup import application_kv
from shoal.errors import first_line
from shoal.protocols.errors import HttpError
from shoal.protocols.fields import Json
from shoal.router.config import HttpConfig

logger = logging.getLogger(__name__)

T = TypeVar("T")

_ID = re.compile(r"resp_[0-9a-f]{32}")
_PARTS = ("response", "conversation")
_INDEX = "responses/index/"
_WAIT_SECONDS = 5  # for Ray's head, whose calls block while it is away
_SWEEP_SECONDS = 60
_THREADS = 4
_LEAST_BYTES = 16 << 10  # that a response counts as, which bounds the index's length
# A sweep leaves this share of the memory free, for what the gateways add before their next ones.
_FREE_SHARE = 1 / 8


class _Entry(NamedTuple):
    """A response in the index. All of it is in its key, so one listing reads the whole index."""

    time: float
    size: int
    id: str

    @property
    def key(self) -> str:
        return f"{_INDEX}{self.time:.6f}/{self.size}/{self.id}"

    @classmethod
    def parse(cls, key: str) -> Self:
        stored, size, response_id = key.removeprefix(_INDEX).split("/")
        return cls(float(stored), int(size), response_id)


class SharedResponseStore:
    """Keeps responses up to an age, and drops the oldest past a total size. Every call blocks."""

    def __init__(self, config: HttpConfig, application: str) -> None:
        self._kv, self._threads = application_kv(application), ThreadPoolExecutor(_THREADS, "store")
        self._memory, self._seconds = config.response_store_memory, config.response_store_seconds
        self.is_on = self._memory > 0
        self._allowance = self._memory * _FREE_SHARE / config.gateways  # between two sweeps
        self._added, self._sweeping = 0, threading.Lock()

    def put(self, response: Json, conversation: list[object]) -> bool:
        """Whether it was stored. It isn't if it is too large, or if Ray's head doesn't answer."""
        now = time.time()
        records = [_pack(now, part) for part in (response, conversation)]
        entry = _Entry(now, max(sum(map(len, records)), _LEAST_BYTES), response["id"])
        if entry.size > self._memory * _FREE_SHARE:
            return False
        with suppress(HttpError):
            self._wait_for(lambda: self._write(entry, records))
            return True
        return False

    def response(self, response_id: str) -> Json | None:
        found: Json | None = self._read("response", response_id)
        return found

    def conversation(self, response_id: str) -> list[object] | None:
        found: list[object] | None = self._read("conversation", response_id)
        return found

    def delete(self, response_id: str) -> bool:
        """Whether it was there. Its entry counts against the memory until it is swept."""
        if is_found := self.response(response_id) is not None:
            self._wait_for(lambda: self._erase(response_id))
        return is_found

    async def keep_swept(self) -> None:
        """Erases expired responses, also when no new one comes."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            with suppress(HttpError):
                await asyncio.to_thread(self._wait_for, self._sweep)

    def _write(self, entry: _Entry, records: list[bytes]) -> None:
        self._kv.put(entry.key, b"")  # first, so that no record can be out of a sweep's reach
        for part, record in zip(_PARTS, records, strict=True):
            self._kv.put(_key(part, entry.id), record)
        self._added += entry.size
        if self._added > self._allowance:
            self._sweep()

    def _read(self, part: str, response_id: str) -> Any:
        if not _ID.fullmatch(response_id):
            return None
        if not (record := self._wait_for(lambda: self._kv.get(_key(part, response_id)))):
            return None
        stored, value = msgspec.json.decode(zlib.decompress(record))
        return value if time.time() - stored < self._seconds else None

    def _sweep(self) -> None:
        with self._sweeping:
            self._added, room = 0, self._memory * (1 - _FREE_SHARE)
            for entry in sorted(map(_Entry.parse, self._kv.keys(_INDEX)), reverse=True):
                room -= entry.size
                if room < 0 or time.time() - entry.time >= self._seconds:
                    self._erase(entry.id)
                    self._kv.delete(entry.key)

    def _erase(self, response_id: str) -> None:
        for part in _PARTS:
            self._kv.delete(_key(part, response_id))

    def _wait_for(self, work: Callable[[], T]) -> T:
        future = self._threads.submit(work)
        try:
            return future.result(_WAIT_SECONDS)
        except Exception as error:  # Ray raises many kinds
            future.cancel()
            logger.warning("Can't reach the stored responses: %s", first_line(error))
            raise HttpError(503, "stored responses can't be reached; try again shortly") from None


def _key(part: str, response_id: str) -> str:
    return f"responses/{part}/{response_id}"


def _pack(stored: float, value: object) -> bytes:
    return zlib.compress(msgspec.json.encode((stored, value)), level=1)
