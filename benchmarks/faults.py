"""Kills and freezes each kind of process in a local server, and follows the others' memory."""

import asyncio
import itertools
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import psutil

Json = dict[str, Any]

FROZEN_SECONDS = 8
# Each part, with its model and its workers' place in /status.
WORKERS = {
    "rank 0": ("experts", "ranks", 0),
    "rank": ("experts", "ranks", 1),
    "expert actor": ("experts", "experts", 0),
    "first stage": ("stages", "ranks", 0),
    "last stage": ("stages", "ranks", -1),
}
PARTS = [*WORKERS, "prefill replica", "store", "gateway"]


class Faults:
    """One gateway, and each model's first replica, are spared. So a leak would show in those."""

    def __init__(self, server: int, status: Callable[[], Awaitable[Json]]) -> None:
        self._server, self._status = psutil.Process(server), status
        self._order = itertools.cycle(itertools.product(("killed", "frozen"), PARTS))
        self._spared: dict[str, str] = {}  # a replica's id, by its model
        self._spared_gateway = 0
        self.counts = Counter[tuple[str, str]]()
        self.memory = defaultdict[psutil.Process, list[int]](list)  # in MiB, before each fault

    async def keep_striking(self, seconds: float) -> None:
        status = await self._status()
        self._spared = {r["model"]: r["id"] for r in status["replicas"] if r["role"] != "prefill"}
        self._spared_gateway = status["gateway"]["pid"]
        async with asyncio.TaskGroup() as thawing:
            for action, part in self._order:
                await asyncio.sleep(seconds)
                await asyncio.to_thread(self.note_memory)
                while not (process := await self._find(part)):  # noqa: ASYNC110
                    await asyncio.sleep(0.5)  # its last one is still being replaced
                process.kill() if action == "killed" else thawing.create_task(_freeze(process))
                self.counts[part, action] += 1

    def note_memory(self) -> None:
        for process in self._server.children(recursive=True):
            with suppress(psutil.Error):
                self.memory[process].append(process.memory_full_info().uss >> 20)

    async def _find(self, part: str) -> psutil.Process | None:
        status = await self._status()
        others = [r for r in status["replicas"] if r["id"] != self._spared[r["model"]]]
        if part == "gateway":  # the system picks one for each connection
            pids = list({status["gateway"]["pid"]} - {self._spared_gateway})
        elif part == "store":
            models = status["models"]
            pids = [models[self.counts.total() % 3 % len(models)]["kv_store"]["pid"]]
        elif part == "prefill replica":
            pids = [r["ranks"][0]["pid"] for r in others if r["role"] == "prefill"]
        else:
            model, kind, index = WORKERS[part]
            found = (r for r in others if r["model"] == model and r["role"] != "prefill")
            pids = [replica[kind][index]["pid"] for replica in found]
        ours = self._server.children(recursive=True)
        with suppress(psutil.Error):
            return next((p for p in ours if p.pid in pids and p.status() != "stopped"), None)
        return None


async def _freeze(process: psutil.Process) -> None:
    """If it hasn't been killed meanwhile, it wakes with requests that others have finished."""
    process.suspend()
    try:
        await asyncio.sleep(FROZEN_SECONDS)
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()
