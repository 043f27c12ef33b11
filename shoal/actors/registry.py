"""Replicas' cards and recent failures, in Ray's key-value store, which outlives any actor.

Every call blocks.
"""

from collections.abc import Container
from typing import TypeVar

import msgspec
from ray.experimental import internal_kv

from shoal.actors.failures import Failure, merged
from shoal.actors.startup import namespace_of
from shoal.actors.wire import Card

T = TypeVar("T")

_KEPT_FAILURES = 50


class Registry:
    def __init__(self, application: str) -> None:
        self._namespace = namespace_of(application)

    def post(self, card: Card) -> None:
        self._put(f"card/{card.id}", card)

    def withdraw(self, replica: str) -> None:
        self._delete(f"card/{replica}")

    def cards(self, known: Container[str]) -> list[Card]:
        """Those of replicas that aren't `known`. Some may be dead."""
        keys = [key for key in self._keys("card/") if key.removeprefix("card/") not in known]
        return self._get(keys, Card)

    def record(self, failure: Failure) -> None:
        self._put(f"failure/{failure.time:020.6f}/{failure.replica}", failure)
        for key in self._keys("failure/")[:-_KEPT_FAILURES]:
            self._delete(key)

    def failures(self) -> list[Failure]:
        return merged(self._get(self._keys("failure/"), Failure))

    def _keys(self, prefix: str) -> list[str]:
        keys = internal_kv._internal_kv_list(prefix, namespace=self._namespace)
        return sorted(key.decode() for key in keys)

    def _get(self, keys: list[str], kind: type[T]) -> list[T]:
        values = [internal_kv._internal_kv_get(key, namespace=self._namespace) for key in keys]
        return [msgspec.msgpack.decode(value, type=kind) for value in values if value]

    def _put(self, key: str, value: object) -> None:
        internal_kv._internal_kv_put(key, msgspec.msgpack.encode(value), namespace=self._namespace)

    def _delete(self, key: str) -> None:
        internal_kv._internal_kv_del(key, namespace=self._namespace)
