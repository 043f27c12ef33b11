"""What a gateway and a replica say to each other, over one TCP connection for all requests.

A Ray call for each step would cost a tenth of the step. So Ray only introduces the two: the
gateway finds the replica's `ReplicaInfo`, connects, and opens with the secret in it. Fields go by
name, so one that has been renamed keeps its first spelling on the wire, for rolling upgrades.
"""

import asyncio
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import msgspec

from shoal.engine.messages import ExpertLoad, Image, Limits, Request, Stats, Update, WorkerInfo
from shoal.engine.tcp_connections import Address

HEARTBEAT_SECONDS = 0.5  # a replica reports at least this often
LOOK_SECONDS = 0.25  # between two looks at whether one has

_LENGTH = struct.Struct("<I")
T = TypeVar("T")

Role = Literal["decode", "prefill"]  # a decoding replica also prefills, if no other does it


class ReplicaInfo(msgspec.Struct, frozen=True, rename={"max_num_seqs": "seats"}):
    """What a replica registers, so that gateways can connect and route to it."""

    id: str
    host: str
    port: int
    secret: bytes
    started: float  # as time.time() gives it
    limits: Limits
    max_num_seqs: int  # the most sequences that run at once
    fingerprint: bytes  # replicas that share it give the same bits, and can share pages
    page_size: int
    store: str | None  # the KV block store's name
    shares_pages: bool
    device: str
    ranks: list[WorkerInfo]
    experts: list[WorkerInfo]
    revision: str | None = None  # of the model
    role: Role = "decode"


@dataclass(frozen=True)
class Fetch:
    """A prefix whose pages, from `first` on, are said to be with `peer` or in the cold tier."""

    hashes: list[bytes]
    first: int
    peer: str | None


@dataclass(frozen=True)
class PrefillOffer:
    """A prefill replica, to which a decoding replica may leave a prompt."""

    replica: str
    host: str
    port: int
    secret: bytes
    least_tokens: int  # with fewer that are uncached, the prompt stays where it is
    work: int  # these two are for the message to the prefill replica
    fetch: Fetch | None


@dataclass(frozen=True)
class Export:
    """Has a prefill replica stream a prompt's pages, from `first` on, to the replica that asks."""

    first: int
    addresses: list[Address]  # by rank
    store: str | None  # that replica's


@dataclass(frozen=True)
class PagesSent:
    """The keys of the pages that a prefill replica's ranks have begun to stream, by piece."""

    pieces: list[list[bytes]]
    is_last: bool


@dataclass(frozen=True)
class WeightVersion:
    """An update that has been committed."""

    number: int  # from 1
    path: str
    digest: str  # of its files
    drain_seconds: float  # that open requests have, to finish on the version before


@dataclass(frozen=True)
class WeightCommand:
    """One step of an update, or the word to read an adapter. All but a release get a reply."""

    update: str  # its id
    action: Literal["reserve", "stage", "commit", "release", "load_lora"]
    path: str = ""  # to stage, or to read
    version: WeightVersion | None = None  # to commit as
    lora_name: str = ""


@dataclass(frozen=True)
class WeightReply:
    """Says that a step of an update is done, or why the replica refuses it."""

    update: str
    digest: str = ""  # of the files that it has read
    error: str | None = None


@dataclass(frozen=True)
class ReplicaInput:
    """What a gateway sends: requests to start or abort, a weight command, or the word to drain."""

    start: tuple[Request, ...] = ()  # of one prompt, as `with_images` gives them
    work: tuple[int, ...] = ()  # for each, the tokens that it is expected to prefill
    fetch: Fetch | None = None
    abort: tuple[str, ...] = ()
    are_finished: bool = False  # whether those met a stop string, and so count as answered
    drain: bool = False
    weights: WeightCommand | None = None
    prefill: PrefillOffer | None = None
    export: Export | None = None  # only from a decoding replica


@dataclass(frozen=True)
class Shutdown:
    """Why a replica is shutting down."""

    cause: str
    is_planned: bool = False
    worker: int = 0  # the index of the one to blame


class ReplicaOutput(msgspec.Struct, frozen=True, rename={"shutdown": "farewell"}):
    """What a replica sends: new tokens and its load. It is also the heartbeat."""

    updates: list[Update]
    stats: Stats
    others_open: int  # the requests of other gateways
    others_backlog: int  # and the tokens that those have yet to prefill
    fetch_share: float  # what fetching a token costs, over computing it
    expert_load: ExpertLoad | None = None  # only when it has been read anew
    shutdown: Shutdown | None = None
    weight_replies: tuple[WeightReply, ...] = ()
    weights_error: str | None = None  # why it isn't on the newest version
    remote_prefills: int = 0  # since the start: prompts whose pages came from a prefill replica
    prefill_fallbacks: int = 0  # and those of which it had to compute some itself, after all
    pages_sent: PagesSent | None = None
    backlog_by_priority: dict[int, int] = {}  # of a prefill replica, to which no gateway sends


class OpenRequests:
    """One gateway's open requests on one replica. Each end keeps its own."""

    def __init__(self) -> None:
        self.ids: dict[str, int] = {}  # with their priorities
        self.prefilling: dict[str, int] = {}  # the tokens that each must prefill, oldest first
        self.backlog = 0  # their sum
        self.coming_loras: dict[str, str] = {}  # the digests of those ones' adapters
        self._open_by_priority, self.backlog_by_priority = Counter[int](), Counter[int]()

    def less_urgent(self, priority: int) -> tuple[int, int]:
        """How many requests one of this priority would overtake, and their backlog."""
        count = backlog = 0
        for other, requests in self._open_by_priority.items():
            if other > priority:
                count, backlog = count + requests, backlog + self.backlog_by_priority[other]
        return count, backlog

    def apply_message(self, message: ReplicaInput) -> None:
        for request, work in zip(message.start, message.work, strict=True):
            self.ids[request.id] = request.priority
            self._open_by_priority[request.priority] += 1
            self.backlog_by_priority[request.priority] += work
            self.prefilling[request.id] = work
            self.backlog += work
            if request.lora:
                self.coming_loras[request.id] = request.lora.digest
        for request_id in message.abort:
            self._end(request_id)

    def apply_update(self, update: Update) -> None:
        if update.is_last:
            self._end(update.request_id)
        elif update.token_ids:
            self._end_prefill(update.request_id)

    def _end(self, request_id: str) -> None:
        self._end_prefill(request_id)
        if (priority := self.ids.pop(request_id, None)) is not None:
            self._open_by_priority[priority] -= 1
            if not self._open_by_priority[priority]:
                del self._open_by_priority[priority], self.backlog_by_priority[priority]

    def _end_prefill(self, request_id: str) -> None:
        if work := self.prefilling.pop(request_id, 0):
            self.backlog -= work
            self.backlog_by_priority[self.ids[request_id]] -= work
        self.coming_loras.pop(request_id, None)


def with_images(requests: Sequence[Request], images: tuple[Image, ...] = ()) -> tuple[Request, ...]:
    """Only the first of a prompt's requests carries its images. This gives the others `images`."""
    first, *others = requests
    return (first, *(replace(each, images=images) if first.images else each for each in others))


def send(writer: asyncio.StreamWriter, message: ReplicaInput | ReplicaOutput) -> None:
    if not writer.is_closing():
        body = msgspec.msgpack.encode(message)
        writer.write(_LENGTH.pack(len(body)) + body)


async def receive(reader: asyncio.StreamReader, kind: type[T]) -> T | None:
    """The next message, or None once the other side has gone."""
    try:
        (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        return msgspec.msgpack.decode(await reader.readexactly(length), type=kind)
    except (asyncio.IncompleteReadError, OSError):
        return None
