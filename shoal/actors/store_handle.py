"""Reaching the KV block store, which Serve may have replaced since the last call."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayActorError, RayError

from shoal.kvstore.cold_tier import PageBundle, Reason
from shoal.ray_compat import SERVE_NAMESPACE

_CALL_SECONDS, _BLOCKING_SECONDS = 15, 10
# A handle raises the last two itself, if the store's release lacks a method or an argument.
_FAULTS = (RayError, ValueError, AttributeError, TypeError)
_finder = ThreadPoolExecutor(1, "store finder")  # it blocks while Ray's head is away


class StoreError(Exception):
    """The store is dead, slow, of another release or has forgotten us. The caller does without."""


class StoreHandle:
    """Calls the store by its name, and raises `StoreError` for any fault."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._actor: Any = None

    async def call(self, method: str, *arguments: object, seconds: float = _CALL_SECONDS) -> Any:
        try:
            async with asyncio.timeout(seconds):
                actor = self._actor or await asyncio.wrap_future(_finder.submit(self._find))
                return await getattr(actor, method).remote(*arguments)
        except (*_FAULTS, TimeoutError) as error:
            self._actor = None
            raise StoreError from error

    def call_and_block(self, method: str, *arguments: object) -> Any:
        def call(actor: Any) -> Any:
            return ray.get(getattr(actor, method).remote(*arguments), timeout=_BLOCKING_SECONDS)

        try:
            with suppress(RayActorError):  # a rank may not have called since it was replaced
                return call(self._actor or self._find())
            return call(self._find())
        except _FAULTS as error:
            self._actor = None
            raise StoreError from error

    def _find(self) -> Any:
        self._actor = actor = ray.get_actor(self.name, SERVE_NAMESPACE)
        return actor


@dataclass(frozen=True)
class ObjectStorage:
    """A rank's way to the cold tier. Bytes go into Ray's object store, and references to ours."""

    store: StoreHandle
    replica: str
    ranks: int

    def put(self, rank: int, hashes: list[bytes], rows: np.ndarray, reason: Reason) -> None:
        sender = (self.replica, rank, self.ranks)
        bundle = PageBundle(ray.put(rows), rows.nbytes, hashes, *sender, reason)
        self.store.call_and_block("shelve", bundle)

    def get(self, rank: int, hashes: list[bytes]) -> list[np.ndarray]:
        found = self.store.call_and_block("find", hashes, rank)
        arrays = ray.get([reference for reference, _ in found], timeout=_BLOCKING_SECONDS)
        return [array[rows] for array, (_, rows) in zip(arrays, found, strict=True)]
