"""The gateway's connection to one replica."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, Self

from shoal.actors import wire
from shoal.actors.failures import MOST_LISTED_REQUESTS, Failure
from shoal.actors.wire import (
    OpenRequests,
    ReplicaInfo,
    ReplicaInput,
    ReplicaOutput,
    Shutdown,
    WeightCommand,
    WeightReply,
)
from shoal.engine.messages import ExpertLoad, Request, Update
from shoal.stall_detector import StallDetector

_CONNECT_SECONDS = 5
_REPORT_SECONDS = 1  # by when a prefill replica has reported a prompt that was offered to it
_SUSPECT_SECONDS = 1.5  # of silence, after which it is chosen only if there is no other


@dataclass(frozen=True)
class Interruption:
    """Tells an owner that these requests will get no more updates."""

    request_ids: list[str]
    cause: str | None  # None if they were moved on purpose


@dataclass(frozen=True)
class _Offer:
    """A prompt that a decoding replica may be about to bring to this prefill replica."""

    request_id: str
    priority: int
    tokens: int
    decoding: OpenRequests  # that replica's
    expires: float

    @property
    def is_pending(self) -> bool:
        return self.request_id in self.decoding.prefilling and time.monotonic() < self.expires


class RequestOwner(Protocol):
    """Receives the updates of the requests that it started."""

    name: str

    def receive(self, event: Update | Interruption) -> None: ...


class ReplicaClient:
    """One replica, and the requests that this gateway has open on it."""

    def __init__(
        self, info: ReplicaInfo, first: ReplicaOutput, writer: asyncio.StreamWriter
    ) -> None:
        self.info, self.id, self.max_num_seqs = info, info.id, info.max_num_seqs
        self.expert_load: ExpertLoad | None = None
        self._messages, self._silence = 0, StallDetector(wire.LOOK_SECONDS)
        self._writer, self._requests = writer, OpenRequests()
        self._owners: dict[str, RequestOwner] = {}  # by request id
        self._offers: list[_Offer] = []
        self._on_end: Callable[[ReplicaClient, Failure | None], None] | None = None
        self._listener: asyncio.Task[None] | None = None
        self._asked: dict[str, asyncio.Future[WeightReply | None]] = {}  # by update
        self.weight_version, self.weights_error = first.stats.weight_version, first.weights_error
        self.on_weights: Callable[[ReplicaClient], None] = lambda _: None  # if either changes
        self._read(first)

    @classmethod
    async def connect(
        cls, info: ReplicaInfo, on_end: Callable[["ReplicaClient", Failure | None], None]
    ) -> Self:
        async with asyncio.timeout(_CONNECT_SECONDS):
            reader, writer = await asyncio.open_connection(info.host, info.port)
            try:
                writer.write(info.secret)
                if not (first := await wire.receive(reader, ReplicaOutput)):
                    raise ConnectionError("it hung up")
            except BaseException:
                writer.close()
                raise
        replica = cls(info, first, writer)
        replica._on_end, replica._listener = on_end, asyncio.create_task(replica._listen(reader))
        return replica

    @property
    def open(self) -> int:
        return self.others_open + len(self._requests.ids)

    @property
    def backlog(self) -> int:
        reported = self._others_backlog + self._requests.backlog
        return max(reported, sum(o.tokens for o in self._pending())) if self._offers else reported

    @property
    def loras(self) -> set[str]:
        """The adapters on its device, or on their way there."""
        return {*self.stats.loras, *self._requests.coming_loras.values()}

    @property
    def is_suspect(self) -> bool:
        return self._silence.seconds >= _SUSPECT_SECONDS

    def less_urgent(self, priority: int) -> tuple[int, int]:
        if self.info.role == "decode":
            return self._requests.less_urgent(priority)
        reported = sum(n for other, n in self._backlog_by_priority.items() if other <= priority)
        offered = sum(offer.tokens for offer in self._pending() if offer.priority <= priority)
        return 0, self.backlog - max(reported, offered)

    def expect(self, request: Request, decoding: "ReplicaClient", tokens: int) -> None:
        """A prefill replica hears of a prompt only from the decoding one, so it is counted here."""
        expires = time.monotonic() + _REPORT_SECONDS
        self._offers.append(
            _Offer(request.id, request.priority, tokens, decoding._requests, expires)
        )

    def end_if_silent(self, timeout: float) -> None:
        if self._silence.is_stalled(self._messages, timeout):
            seconds = self._silence.seconds
            self.end(Shutdown(f"rank 0 hung or is cut off: silent for {seconds:.0f} s"))

    def start(self, message: ReplicaInput, owner: RequestOwner) -> None:
        self._owners |= {request.id: owner for request in message.start}
        self._send(message)

    def abort(self, request_ids: Iterable[str], *, are_finished: bool = False) -> None:
        if still_open := tuple(key for key in request_ids if self._owners.pop(key, None)):
            self._send(ReplicaInput(abort=still_open, are_finished=are_finished))

    def drain(self) -> None:
        self._send(ReplicaInput(drain=True))

    async def ask(self, command: WeightCommand) -> WeightReply | None:
        """None if the replica is lost first."""
        if not self._on_end:
            return None
        reply = self._asked[command.update] = asyncio.Future[WeightReply | None]()
        self._send(ReplicaInput(weights=command))
        return await reply

    def release(self, update: str) -> None:
        """Drop an update, unless it has been committed."""
        self._settle(update, None)
        self._send(ReplicaInput(weights=WeightCommand(update, "release")))

    def reroute_waiting(self) -> None:
        """Take back as many of our youngest unanswered requests as wait there, to route afresh."""
        if self.stats.waiting:
            self._interrupt(list(self._requests.prefilling)[-self.stats.waiting :], None)

    def end(self, shutdown: Shutdown) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end:
            on_end(self, None if shutdown.is_planned else self._failure(shutdown))
            self._interrupt(list(self._owners), None if shutdown.is_planned else shutdown.cause)
            self._writer.transport.abort()
            for update in list(self._asked):
                self._settle(update, None)

    def _pending(self) -> list[_Offer]:
        self._offers = [offer for offer in self._offers if offer.is_pending]
        return self._offers

    def _settle(self, update: str, reply: WeightReply | None) -> None:
        if (asked := self._asked.pop(update, None)) and not asked.done():
            asked.set_result(reply)

    def _send(self, message: ReplicaInput) -> None:
        self._requests.apply_message(message)
        wire.send(self._writer, message)

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            while message := await wire.receive(reader, ReplicaOutput):
                self._read(message)
        finally:
            self.end(Shutdown("rank 0 died, or its connection broke"))

    def _read(self, message: ReplicaOutput) -> None:
        self.stats, self.fetch_share = message.stats, message.fetch_share
        self.others_open, self._others_backlog = message.others_open, message.others_backlog
        self._backlog_by_priority = message.backlog_by_priority
        self.expert_load = message.expert_load or self.expert_load
        self.remote_prefills = message.remote_prefills
        self.prefill_fallbacks = message.prefill_fallbacks
        self._messages += 1
        for update in message.updates:
            if owner := self._owners.get(update.request_id):
                owner.receive(update)
                self._requests.apply_update(update)
                if update.is_last:
                    del self._owners[update.request_id]
        weights = (message.stats.weight_version, message.weights_error)
        if weights != (self.weight_version, self.weights_error):
            self.weight_version, self.weights_error = weights
            self.on_weights(self)
        for reply in message.weight_replies:
            self._settle(reply.update, reply)
        if message.shutdown:
            self.end(message.shutdown)

    def _interrupt(self, request_ids: list[str], cause: str | None) -> None:
        by_owner = defaultdict(list)
        for request_id in request_ids:
            by_owner[self._owners[request_id]].append(request_id)
        self.abort(request_ids)
        for owner, own in by_owner.items():
            owner.receive(Interruption(own, cause))

    def _failure(self, shutdown: Shutdown) -> Failure:
        worker = (self.info.ranks + self.info.experts)[shutdown.worker]
        names = sorted({owner.name for owner in self._owners.values()})
        return Failure(
            time=time.time(),
            replica=self.id,
            actor=worker.name,
            pid=worker.pid,
            node=worker.node,
            log=worker.log,
            cause=shutdown.cause,
            requests=names[:MOST_LISTED_REQUESTS],
            finished=self.stats.finished,
            role=self.info.role,
        )
