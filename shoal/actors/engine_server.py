"""The replica's end of the wire: takes gateways' orders, and sends each its own updates."""

import asyncio
import hmac
import secrets
from dataclasses import dataclass, field

from shoal.actors import wire
from shoal.actors.engine_thread import EngineThread
from shoal.actors.wire import Orders, Report
from shoal.engine.engine import Engine
from shoal.engine.messages import Update

# A chunk over HTTP costs CPU that the kernels could use. So a request's first and last updates
# go at once, and those between are merged over this long.
MERGE_SECONDS = 0.04
_GREETING_SECONDS = 10


@dataclass(eq=False)
class _Gateway:
    writer: asyncio.StreamWriter
    outbox: list[Update] = field(default_factory=list)


class EngineServer:
    def __init__(self, engine: Engine) -> None:
        self.secret = secrets.token_bytes(32)
        self.has_failed = False
        self._loop = asyncio.get_running_loop()
        self._thread = EngineThread(engine, self._post_report, self._post_failure)
        self._stats, self._expert_load = engine.stats(), engine.expert_load()
        self._is_load_new = False
        self._gateways: set[_Gateway] = set()
        self._owners: dict[str, _Gateway] = {}  # by request id
        self._unanswered: set[str] = set()
        self._flush_timer: asyncio.TimerHandle | None = None
        self._last_flush = 0.0

    async def start(self, host: str) -> int:
        """Listen on a free port, and return it."""
        self._server = await asyncio.start_server(self._attend, host, 0)
        self._thread.start()
        return int(self._server.sockets[0].getsockname()[1])

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        gateway = _Gateway(writer)
        try:
            if await self._knows_secret(reader) and not self.has_failed:
                self._gateways.add(gateway)
                wire.send(writer, Report([], self._stats, self._expert_load))
                while orders := await wire.receive(reader, Orders):
                    self._take(gateway, orders)
        finally:
            self._gateways.discard(gateway)
            if orphans := tuple(key for key, owner in self._owners.items() if owner is gateway):
                self._take(gateway, Orders(abort=orphans))
            writer.close()

    async def _knows_secret(self, reader: asyncio.StreamReader) -> bool:
        try:
            async with asyncio.timeout(_GREETING_SECONDS):
                return hmac.compare_digest(await reader.readexactly(len(self.secret)), self.secret)
        except (asyncio.IncompleteReadError, OSError):
            return False

    def _take(self, gateway: _Gateway, orders: Orders) -> None:
        for request in orders.start:
            self._owners[request.id] = gateway
            self._unanswered.add(request.id)
        for request_id in orders.abort:
            self._forget(request_id)
        self._thread.inbox.put(orders)

    def _forget(self, request_id: str) -> None:
        self._owners.pop(request_id, None)
        self._unanswered.discard(request_id)

    def _post_report(self, report: Report) -> None:
        self._loop.call_soon_threadsafe(self._distribute, report)

    def _post_failure(self) -> None:
        self._loop.call_soon_threadsafe(self._hang_up)

    def _distribute(self, report: Report) -> None:
        self._stats = report.stats
        if report.expert_load:
            self._expert_load, self._is_load_new = report.expert_load, True
        is_urgent = False
        for update in report.updates:
            request_id = update.request_id
            if request_id not in self._owners:
                continue  # aborted while its step ran
            self._owners[request_id].outbox.append(update)
            if update.token_ids and request_id in self._unanswered:
                self._unanswered.remove(request_id)
                is_urgent = True
            if update.is_last:
                self._forget(request_id)
                is_urgent = True
        wait = self._last_flush + MERGE_SECONDS - self._loop.time()
        if is_urgent or wait <= 0:
            self._flush()
        elif not self._flush_timer:
            self._flush_timer = self._loop.call_later(wait, self._flush)

    def _flush(self) -> None:
        if self._flush_timer:
            self._flush_timer.cancel()
        self._flush_timer, self._last_flush = None, self._loop.time()
        load, self._is_load_new = self._expert_load if self._is_load_new else None, False
        for gateway in self._gateways:
            wire.send(gateway.writer, Report(gateway.outbox, self._stats, load))
            gateway.outbox = []

    def _hang_up(self) -> None:
        self.has_failed = True
        for gateway in self._gateways:
            gateway.writer.close()
