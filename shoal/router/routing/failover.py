"""Sees one client's answers through to their ends, on however many replicas that takes."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from dataclasses import replace
from itertools import groupby

from shoal.engine.messages import Update
from shoal.errors import ShoalError
from shoal.frontend.output_state import Delta, OutputState
from shoal.protocols.errors import RETRIES_EXHAUSTED, HttpError
from shoal.router.routing.attempt import Attempt
from shoal.router.routing.replica_client import Interruption, ReplicaClient
from shoal.router.routing.request_router import OutdatedWeightsError, RequestRouter

Event = Update | Interruption | Exception


class ResumableRequest:
    """Runs a client's request, resuming from its tokens on another replica if one is lost.

    All of its answers come from one version of the weights: the newest when the first begins.
    """

    def __init__(self, name: str, answers: list[OutputState], router: RequestRouter) -> None:
        self.name, self.unfinished = name, len(answers)
        first = answers[0].request
        self.image_bytes, self.priority = first.pixel_bytes, first.priority
        self._answers, self._router = answers, router
        self._inbox = asyncio.Queue[Event]()
        self.attempts: list[Attempt] = []
        self._placed: dict[str, tuple[Attempt, ReplicaClient]] = {}  # by the engine's request id
        self.last_replica = self._preferred = ""  # ids
        self._placing: list[asyncio.Task[None]] = []
        self._weight_version, self._has_begun = 0, False
        self._losses = Counter[int]()

    @property
    def failovers(self) -> int:
        return self._losses.total()

    def continue_from(self, weight_version: int, replica: str) -> None:
        """For a stream that another gateway began. Call it before `progress`."""
        self._weight_version, self._preferred, self._has_begun = weight_version, replica, True

    def receive(self, event: Event) -> None:
        self._inbox.put_nowait(event)

    async def progress(self) -> AsyncIterator[dict[int, Delta]]:
        """What is new in each answer, by index, until all are finished."""
        self._start()
        while self.unfinished:
            arrived = [await self._inbox.get()]
            arrived += [self._inbox.get_nowait() for _ in range(self._inbox.qsize())]
            deltas: dict[int, Delta] = {}
            try:
                for event in arrived:
                    self._take(event, deltas)
            except ShoalError:
                if deltas:  # the client gets all that came before the error
                    yield deltas
                raise
            if deltas:
                yield deltas

    def close(self) -> None:
        """Abort what is left."""
        for task in self._placing:
            task.cancel()
        for replica, placed in groupby(self._placed, key=lambda key: self._placed[key][1]):
            replica.abort(placed)

    def _start(self) -> None:
        """In place of any attempts so far. Unless it has begun, on the newest weights."""
        self.close()
        self._placed.clear()
        if not self._has_begun:
            self._weight_version = self._router.weight_version
        for answer in self._answers:
            answer.weight_version = self._weight_version
        self._place(range(len(self._answers)), None)

    def _take(self, event: Event, deltas: dict[int, Delta]) -> None:
        if isinstance(event, OutdatedWeightsError):
            if event.version == self._weight_version:  # else it has started again since
                if self._has_begun:
                    raise event
                self._start()
        elif isinstance(event, Exception):
            raise event
        elif isinstance(event, Interruption):
            self._resume(event)
        elif event.is_outdated:  # another replica may still have its version
            self._resume(Interruption([event.request_id], None))
        elif event.request_id in self._placed:  # else it ran on past a stop string
            self._advance(event, deltas)

    def _advance(self, update: Update, deltas: dict[int, Delta]) -> None:
        attempt, replica = self._placed[update.request_id]
        attempt.note(update)
        delta = self._answers[attempt.index].advance(update)
        if delta.token_ids or delta.finish_reason:
            deltas.setdefault(attempt.index, Delta()).extend(delta)
            self._has_begun = True
        if delta.finish_reason:
            self.unfinished -= 1
            attempt.end()
            del self._placed[update.request_id]
            replica.abort([update.request_id], are_finished=True)

    def _resume(self, event: Interruption) -> None:
        stranded, self._preferred = dict[int, ReplicaClient](), ""
        for key in self._placed.keys() & event.request_ids:
            attempt, lost = self._placed.pop(key)
            stranded[attempt.index] = lost
            attempt.end(event.cause)
        if event.cause:
            self._losses.update(stranded.keys())
            if (losses := max(self._losses.values(), default=0)) > self._router.config.max_retries:
                message = f"this request has lost {losses} replicas, and may be the cause"
                raise HttpError(500, f"{message}; the last time, {event.cause}", RETRIES_EXHAUSTED)
        if replica := next(iter(stranded.values()), None):
            self._place(sorted(stranded), replica.info.fingerprint)

    def _place(self, indices: Iterable[int], fingerprint: bytes | None) -> None:
        self._placing.append(asyncio.create_task(self._send_all(indices, fingerprint)))

    async def _send_all(self, indices: Iterable[int], fingerprint: bytes | None) -> None:
        """A prompt's answers go together, so that they share it. Other clients go in between."""
        try:
            for _, same in groupby(indices, key=lambda index: self._answers[index].request.origin):
                await self._send(list(same), fingerprint)
                await asyncio.sleep(0)
        except Exception as error:
            self.receive(error)

    async def _send(self, indices: list[int], fingerprint: bytes | None) -> None:
        requests, attempts = [], list(map(Attempt, indices))
        for attempt in attempts:
            # A replica that was wrongly given up for dead may still have an earlier attempt.
            name, answer = f"{self.name}/{len(self.attempts)}", self._answers[attempt.index]
            requests.append(replace(answer.remainder(), id=name, group=self.name))
            self.attempts.append(attempt)
        replica, message = await self._router.route(requests, fingerprint, self._preferred)
        for attempt, request in zip(attempts, requests, strict=True):
            attempt.send_to(replica)
            self._placed[request.id] = (attempt, replica)
        self.last_replica = replica.id
        replica.start(message, self)
