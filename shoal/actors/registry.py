"""What actors tell each other through Ray's key-value store, which outlives any of them.

Every call blocks.
"""

import hashlib
import time
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import TypeVar

import msgspec
from ray.experimental import internal_kv

from shoal.actors.failures import Failure, merged
from shoal.actors.startup import namespace_of
from shoal.actors.wire import Card
from shoal.config import ServeConfig

T = TypeVar("T")

_KEPT_FAILURES = 50
_ABSENCE_SECONDS = 120  # after which a gateway is taken for gone


def pool_names(configs: Sequence[ServeConfig]) -> list[str]:
    """For each model's replicas. An update keeps the name, unless it changes the checkpoint."""
    models = [config.model for config in configs]
    return [
        f"{hashlib.sha256(model.encode()).hexdigest()[:12]}-{models[:index].count(model)}"
        for index, model in enumerate(models)
    ]


class _Shelf:
    def __init__(self, application: str, prefix: str) -> None:
        self._namespace, self._prefix = namespace_of(application), f"{prefix}/"

    def _keys(self, start: str = "") -> list[str]:
        keys = internal_kv._internal_kv_list(self._prefix + start, namespace=self._namespace)
        return sorted(key.decode().removeprefix(self._prefix) for key in keys)

    def _get(self, keys: list[str], kind: type[T]) -> list[T]:
        get = internal_kv._internal_kv_get
        values = [get(self._prefix + key, namespace=self._namespace) for key in keys]
        return [msgspec.msgpack.decode(value, type=kind) for value in values if value]

    def _put(self, key: str, value: object) -> None:
        encoded = msgspec.msgpack.encode(value)
        internal_kv._internal_kv_put(self._prefix + key, encoded, namespace=self._namespace)

    def _delete(self, key: str) -> None:
        internal_kv._internal_kv_del(self._prefix + key, namespace=self._namespace)


class Registry(_Shelf):
    """The cards and recent failures of one pool of replicas."""

    def post(self, card: Card) -> None:
        self._put(f"card/{card.id}", card)
        self._put("latest", card)

    def latest(self) -> list[Card]:
        """The last that was posted, if any, though its replica may be gone."""
        return self._get(["latest"], Card)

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


@dataclass(frozen=True)
class Reading:
    """A sample of a Prometheus metric."""

    family: str
    name: str
    labels: dict[str, str]
    value: float


@dataclass(frozen=True)
class _Notice:
    gateway: str
    time: float
    readings: list[Reading]


class Noticeboard(_Shelf):
    """Where gateways post their metrics."""

    def __init__(self, application: str) -> None:
        super().__init__(application, "traffic")

    def swap(self, gateway: str, readings: list[Reading]) -> list[Reading]:
        """Post one's own, and get the others'."""
        self._put(gateway, _Notice(gateway, time.time(), readings))
        others = []
        for notice in self._get([key for key in self._keys() if key != gateway], _Notice):
            if time.time() - notice.time > _ABSENCE_SECONDS:
                self._delete(notice.gateway)
            else:
                others += notice.readings
        return others
