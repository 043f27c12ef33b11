"""What actors tell each other through Ray's key-value store, which outlives any of them.

Every call blocks. In an upgrade, processes of two releases share these records. So each record
has a version, and one that a process can't read or use is skipped.
"""

import logging
import time
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import quote

import msgspec

from shoal.actors.failures import Failure, merged
from shoal.actors.startup import application_kv
from shoal.actors.wire import ReplicaInfo, ReplicaInput, WeightVersion
from shoal.engine.messages import LoraRequest

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Of these records, the messages in wire.py, and the KV block store's calls and pages. Raise it for
# any change but a new field with a default. A record that has no version is of version 1.
VERSION = 1

_KEPT_FAILURES, _KEPT_VERSIONS = 50, 16
# The first release's gateways know no roles, and list only the first of these.
_FOLDERS = {"decode": "card/", "prefill": "card_of_prefill/"}
_ABSENCE_SECONDS = 120  # after which a gateway is taken for gone


def field_names(kind: msgspec.inspect.Type) -> Iterator[str]:
    """Of each dataclass in it, however deep, as `Class.field`."""
    if isinstance(kind, msgspec.inspect.DataclassType):
        name = "Orders" if kind.cls is ReplicaInput else kind.cls.__name__  # as version 1 has it
        for field in kind.fields:
            yield f"{name}.{field.name}"
            yield from field_names(field.type)
    elif isinstance(kind, msgspec.inspect.UnionType):
        for alternative in kind.types:
            yield from field_names(alternative)
    elif isinstance(kind, msgspec.inspect.CollectionType):
        yield from field_names(kind.item_type)


# A replica's decoder drops the fields that it doesn't know, which would change an answer silently.
_REQUEST_FIELDS = frozenset(field_names(msgspec.inspect.type_info(ReplicaInput)))


@dataclass(frozen=True)
class _Header:
    """What a record has beside its own fields."""

    version: int = 1
    order_fields: frozenset[str] = frozenset()  # in a replica's record, those that it knows


def _encode(value: object) -> bytes:
    known = _REQUEST_FIELDS if isinstance(value, ReplicaInfo) else frozenset()
    fields = msgspec.to_builtins(value, builtin_types=[bytes]) | vars(_Header(VERSION, known))
    return msgspec.msgpack.encode(fields)


def _decode(record: bytes, kind: type[T]) -> T:
    """Raises if this release can't use it."""
    header = msgspec.msgpack.decode(record, type=_Header)
    if header.version != VERSION:
        raise ValueError(f"its version is {header.version}, not {VERSION}")
    if kind is ReplicaInfo and not header.order_fields >= _REQUEST_FIELDS:
        raise ValueError("its replica is older, and may ignore some of a request's settings")
    return msgspec.msgpack.decode(record, type=kind)


class _RecordStore:
    """Reads and writes versioned records under one prefix of an application's keys."""

    def __init__(self, application: str, prefix: str) -> None:
        self._kv, self._prefix = application_kv(application), f"{prefix}/"
        self._skipped: set[str] = set()  # the keys that have been warned of

    def _keys(self, start: str = "") -> list[str]:
        return sorted(key.removeprefix(self._prefix) for key in self._kv.keys(self._prefix + start))

    def _get(self, keys: list[str], kind: type[T]) -> list[T]:
        values = []
        for key in keys:
            record = self._kv.get(self._prefix + key)
            try:
                values += [_decode(record, kind)] if record else []
            except (msgspec.DecodeError, ValueError) as error:
                if key not in self._skipped:
                    logger.warning("Skipping %s, of another release of Shoal: %s", key, error)
                self._skipped.add(key)
        return values

    def _put(self, key: str, value: object) -> None:
        self._kv.put(self._prefix + key, _encode(value))

    def _delete(self, key: str) -> None:
        self._kv.delete(self._prefix + key)


@dataclass(frozen=True)
class LoraChange:
    """What an adapter's name stands for now, or None if it has been unloaded."""

    name: str
    lora: LoraRequest | None
    configured_path: str | None  # the name's in lora_modules then. If that changes, it prevails


class Registry(_RecordStore):
    """Lists one pool's replicas of both roles, and their failures, weights and adapters."""

    def __init__(self, application: str, pool: str) -> None:
        super().__init__(application, pool)
        self._loras: dict[str, list[LoraChange]] = {}  # by key. A key's record never changes

    def register(self, info: ReplicaInfo) -> None:
        self._put(f"{_FOLDERS[info.role]}{info.id}", info)
        if info.role == "decode":
            self._put("latest", info)

    def latest(self) -> list[ReplicaInfo]:
        """The last decoding replica that was registered, if any, though it may be gone."""
        return self._get(["latest"], ReplicaInfo)

    def deregister(self, replica: str) -> None:
        for folder in _FOLDERS.values():
            self._delete(folder + replica)

    def discover(self, known: Container[str]) -> list[ReplicaInfo]:
        """The replicas that aren't `known`. Some may be dead, and none is too old to use."""
        keys = [key for key in self._keys("card") if key.partition("/")[2] not in known]
        return self._get([key for key in keys if key not in self._skipped], ReplicaInfo)

    def record(self, failure: Failure) -> None:
        self._put(f"failure/{failure.time:020.6f}/{failure.replica}", failure)
        for key in self._keys("failure/")[:-_KEPT_FAILURES]:
            self._delete(key)

    def failures(self) -> list[Failure]:
        return merged(self._get(self._keys("failure/"), Failure))

    def newest_weights(self, revision: str | None) -> WeightVersion | None:
        """The last update to the model that started from this revision, if it has had any."""
        return next(iter(self._get(self._keys(_weights_key(revision))[-1:], WeightVersion)), None)

    def record_weights(self, revision: str | None, version: WeightVersion) -> bool:
        """Returns False if another update has taken its number."""
        key = f"{self._prefix}{_weights_key(revision)}{version.number:012d}"
        if not self._kv.put_if_absent(key, _encode(version)):
            return False
        for old in self._keys(_weights_key(revision))[:-_KEPT_VERSIONS]:
            self._delete(old)
        return True

    def lora_changes(self, revision: str | None) -> list[LoraChange]:
        """The last for each name, of the model that started from this revision."""
        known, keys = self._loras, self._keys(_lora_key(revision))
        self._loras = {key: known.get(key) or self._get([key], LoraChange) for key in keys}
        return [change for changes in self._loras.values() for change in changes]

    def record_lora_change(self, revision: str | None, change: LoraChange) -> list[LoraChange]:
        """Returns `lora_changes`."""
        start = f"{_lora_key(revision)}{quote(change.name, safe='')}/"
        older = self._keys(start)
        if change.lora or change.configured_path:  # else the name is as it was at the start
            self._put(f"{start}{time.time_ns():020d}", change)
        for key in older:
            self._delete(key)
        return self.lora_changes(revision)


def _lora_key(revision: str | None) -> str:
    return f"lora/{quote(revision or '', safe='')}/"


def _weights_key(revision: str | None) -> str:
    return f"weights/{quote(revision or '', safe='')}/"


@dataclass(frozen=True)
class MetricSample:
    """A sample of a Prometheus metric."""

    family: str
    name: str
    labels: dict[str, str]
    value: float


@dataclass(frozen=True)
class _Snapshot:
    """One gateway's metrics at one time."""

    gateway: str
    time: float
    readings: list[MetricSample]


class SharedMetrics(_RecordStore):
    """Where gateways share their metrics."""

    def __init__(self, application: str) -> None:
        super().__init__(application, "traffic")

    def exchange(self, gateway: str, own: list[MetricSample]) -> list[MetricSample]:
        """Publish one's own, and get the others'."""
        self._put(gateway, _Snapshot(gateway, time.time(), own))
        others = []
        for snapshot in self._get([key for key in self._keys() if key != gateway], _Snapshot):
            if time.time() - snapshot.time > _ABSENCE_SECONDS:
                self._delete(snapshot.gateway)
            else:
                others += snapshot.readings
        return others
