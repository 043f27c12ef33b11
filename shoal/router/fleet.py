"""The gateway's connections to its replicas."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Self

from shoal.actors import wire
from shoal.actors.wire import Card, Orders, Report
from shoal.engine.answer import Answer, Delta
from shoal.engine.messages import Limits, Update
from shoal.errors import first_line
from shoal.router.errors import HttpError

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 5
_SEARCH_INTERVAL_SECONDS = 0.5

Inbox = asyncio.Queue[Update | None]  # None says that the replica is gone


class Link:
    """One replica, and the requests that this gateway has open on it."""

    def __init__(
        self,
        card: Card,
        greeting: Report,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self.card = card
        self.stats, self.expert_load = greeting.stats, greeting.expert_load
        self.is_open = True
        self._writer = writer
        self._inboxes: dict[str, Inbox] = {}  # by request id
        self._listener = asyncio.create_task(self._listen(reader))

    @classmethod
    async def connect(cls, card: Card) -> Self:
        async with asyncio.timeout(_CONNECT_SECONDS):
            reader, writer = await asyncio.open_connection(card.host, card.port)
            writer.write(card.secret)
            if not (greeting := await wire.receive(reader, Report)):
                writer.close()
                raise ConnectionError(f"replica {card.id} hung up")
        return cls(card, greeting, reader, writer)

    @property
    def load(self) -> int:
        return len(self._inboxes)

    @contextmanager
    def run(self, answers: list[Answer]) -> Iterator[AsyncIterator[dict[int, Delta]]]:
        """Start the answers, and yield their progress by index. Leaving aborts what is left."""
        inbox = Inbox()
        self._inboxes |= {answer.request.id: inbox for answer in answers}
        try:
            wire.send(self._writer, Orders(start=tuple(answer.request for answer in answers)))
            yield self._progress(answers, inbox)
        finally:
            self._abort(*(answer.request.id for answer in answers))

    async def _progress(
        self, answers: list[Answer], inbox: Inbox
    ) -> AsyncIterator[dict[int, Delta]]:
        unfinished = {answer.request.id: index for index, answer in enumerate(answers)}
        while unfinished:
            arrived = [await inbox.get(), *(inbox.get_nowait() for _ in range(inbox.qsize()))]
            deltas: dict[int, Delta] = {}
            for update in arrived:
                if update is None:
                    raise HttpError(503, "the replica that held this request was lost; try again")
                if (index := unfinished.get(update.request_id)) is None:
                    continue  # it ran on past a stop string
                delta = answers[index].advance(update)
                if delta.token_ids or delta.finish_reason:
                    deltas.setdefault(index, Delta()).extend(delta)
                if delta.finish_reason:
                    del unfinished[update.request_id]
                    self._abort(update.request_id)
            if deltas:
                yield deltas

    def _abort(self, *request_ids: str) -> None:
        if still_open := tuple(key for key in request_ids if self._inboxes.pop(key, None)):
            wire.send(self._writer, Orders(abort=still_open))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            while report := await wire.receive(reader, Report):
                self.stats, self.expert_load = report.stats, report.expert_load or self.expert_load
                for update in report.updates:
                    if inbox := self._inboxes.get(update.request_id):
                        inbox.put_nowait(update)
                    if update.is_last:
                        self._inboxes.pop(update.request_id, None)
        finally:
            self.is_open = False
            self._writer.close()
            for inbox in set(self._inboxes.values()):
                inbox.put_nowait(None)


class Fleet:
    """Keeps a link to every replica, and looks for replacements while any is missing."""

    def __init__(self, size: int, find_cards: Callable[[], Awaitable[list[Card]]]) -> None:
        self._size = size
        self._find_cards = find_cards
        self._links: list[Link] = []
        self._assembled = asyncio.Event()

    @property
    def links(self) -> list[Link]:
        return [link for link in self._links if link.is_open]

    def choose(self) -> Link:
        if not self.links:
            raise HttpError(503, "no replica is ready; try again shortly")
        return min(self.links, key=lambda link: link.load)

    async def limits(self) -> Limits:
        """What every replica accepts, once all are up."""
        await self._assembled.wait()
        return min((link.card.limits for link in self._links), key=lambda each: each.max_model_len)

    async def maintain(self) -> None:
        while True:
            if len(self.links) < self._size:
                await self._search()
            if len(self.links) >= self._size:
                self._assembled.set()
            await asyncio.sleep(_SEARCH_INTERVAL_SECONDS)

    async def _search(self) -> None:
        for card in await self._find_cards():
            if all(link.card.id != card.id for link in self.links):
                try:
                    self._links = [*self.links, await Link.connect(card)]
                except OSError as error:
                    logger.warning("Can't reach replica %s: %s", card.id, first_line(error))
