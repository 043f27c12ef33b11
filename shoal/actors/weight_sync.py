"""Keeps a replica on its pool's newest weights. It all runs on the event loop.

A gateway takes every replica through an update: reserve, stage, and then commit or release. It
records the version in the registry before any commit, and the update counts from that moment. A
replica that missed it, as a new one has, finds the record and loads the folder by itself.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from shoal.actors.engine_thread import EngineThread
from shoal.actors.wire import WeightCommand, WeightReply, WeightVersion
from shoal.engine.weight_updater import POLL_SECONDS, WeightUpdater
from shoal.errors import ShoalError, first_line

logger = logging.getLogger(__name__)

_FOLLOW_SECONDS = 1  # between two looks at the registry
_MOST_RETRY_SECONDS = 30
_STAGE_SECONDS = 1800  # a read that hangs must not hold up later updates for good


@dataclass
class _Session:
    """One gateway's update."""

    owner: object
    task: asyncio.Task[None]
    commands: asyncio.Queue[WeightCommand] = field(default_factory=asyncio.Queue)
    is_committed: bool = False  # if so, it goes on without its gateway


class WeightSync:
    """Runs one update at a time on a replica, in order of arrival."""

    def __init__(
        self,
        updater: WeightUpdater,
        thread: EngineThread,
        has_requests: Callable[[], bool],
        on_swap: Callable[[], None],
    ) -> None:
        self._updater, self._thread = updater, thread
        self._has_requests, self._on_swap = has_requests, on_swap
        self._lock, self._sessions = asyncio.Lock(), dict[str, _Session]()
        self.error: str | None = None  # why it can't load the newest weights
        self.has_looked = asyncio.Event()  # whether it has tried to catch up once

    def handle(
        self, command: WeightCommand, owner: object, reply: Callable[[WeightReply], None]
    ) -> None:
        if command.action == "reserve":
            task = asyncio.create_task(self._update(command.update, reply))
            task.add_done_callback(lambda _: self._sessions.pop(command.update))
            self._sessions[command.update] = _Session(owner, task)
        elif session := self._sessions.get(command.update):
            if command.action == "release":
                return self._release(session)
            session.is_committed = command.action == "commit"
            session.commands.put_nowait(command)
        return None

    def release_all(self, owner: object) -> None:
        """Of a gateway that has gone."""
        for session in self._sessions.values():
            if session.owner is owner:
                self._release(session)

    async def follow(self, read_newest: Callable[[], WeightVersion | None]) -> None:
        pause: float = _FOLLOW_SECONDS
        while True:
            try:
                newest = await asyncio.to_thread(read_newest)
            except Exception as error:  # Ray's head may be away
                logger.warning("Can't read the weights' version: %s", first_line(error))
            else:
                if newest and newest.number > self._updater.version:
                    await self._catch_up(newest)
            self.has_looked.set()
            pause = min(2 * pause, _MOST_RETRY_SECONDS) if self.error else _FOLLOW_SECONDS
            await asyncio.sleep(pause)

    def _release(self, session: _Session) -> None:
        if not session.is_committed:
            session.task.cancel()

    async def _update(self, name: str, reply: Callable[[WeightReply], None]) -> None:
        commands = self._sessions[name].commands
        async with self._lock:
            try:
                reply(WeightReply(name))
                reply(WeightReply(name, digest=await self._stage((await commands.get()).path)))
                version = (await commands.get()).version
                assert version
                await self._swap(version)
                reply(WeightReply(name))
            except ShoalError as error:
                reply(WeightReply(name, error=str(error)))
            finally:
                self._thread.post(self._updater.discard)

    async def _catch_up(self, newest: WeightVersion) -> None:
        async with self._lock:
            if newest.number <= self._updater.version:
                return  # its gateway has just committed it
            try:
                if await self._stage(newest.path) != newest.digest:
                    raise ShoalError(f"the files in {newest.path} have changed since the update")
                await self._swap(newest)
            except ShoalError as error:
                self.error = f"it can't load version {newest.number} of the weights: {error}"
                logger.error("This replica takes no new requests, since %s", self.error)
            finally:
                self._thread.post(self._updater.discard)

    async def _stage(self, path: str) -> str:
        """Returns the files' digest. The engine goes on stepping meanwhile."""
        await self._thread.attempt(partial(self._updater.read_folder, Path(path)))
        due = time.monotonic() + _STAGE_SECONDS
        while (digest := await self._thread.attempt(self._updater.poll)) is None:
            if time.monotonic() > due:
                raise ShoalError(f"reading {path} took over {_STAGE_SECONDS:g} s")
            await asyncio.sleep(POLL_SECONDS)
        return digest

    async def _swap(self, version: WeightVersion) -> None:
        """Open requests finish first. Gateways send it no new ones, which are for that version."""
        self.error, due = None, time.monotonic() + version.drain_seconds
        while True:
            is_overdue = time.monotonic() >= due
            is_time = is_overdue or not self._has_requests()
            if is_time and await self._thread.swap_weights(version.number, aborts=is_overdue):
                return self._on_swap()
            await asyncio.sleep(POLL_SECONDS)
