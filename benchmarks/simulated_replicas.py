"""Replicas with no model, which send a gateway and the store as much as real ones would."""

import asyncio
import hashlib
import random
import time
from collections import deque
from dataclasses import dataclass
from functools import partial

from mooncake import FETCH_SHARE, MAX_NUM_SEQS, PREFILL_RATE, PUBLISH_SECONDS, TOKEN_SECONDS

from shoal.actors import wire
from shoal.actors.registry import Registry
from shoal.actors.store_handle import StoreHandle
from shoal.engine.messages import Limits, Request, Stats, Update, WorkerInfo
from shoal.kvstore.prefix_hashing import extend_hashes, root_hash

FINGERPRINT, SECRET, VOCABULARY = b"simulated", b"secret", 49_152
MERGE_SECONDS = 0.04  # between a busy replica's messages


@dataclass
class Running:
    request: Request
    first_token: float  # when it is due
    sent: int = 0


class Replica:
    """Its cache starts full, so each page that it stores evicts one."""

    def __init__(self, name: str, store: StoreHandle, page_tokens: int, slowdown: float) -> None:
        self.name, self.store, self.page_tokens, self.slowdown = name, store, page_tokens, slowdown
        self.running: list[Running] = []
        self.cached, self.unpublished, self.evicted = set[bytes](), deque[bytes](), 0
        self.busy_until = 0.0

    @property
    def now(self) -> float:
        return time.monotonic() / self.slowdown

    def old_pages(self, first: int, count: int) -> list[bytes]:
        names = (f"{self.name} {number}".encode() for number in range(first, first + count))
        return [hashlib.sha256(name).digest() for name in names]

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await reader.readexactly(len(SECRET))
        tasks = list(map(asyncio.create_task, (self.report(writer), self.publish())))
        while message := await wire.receive(reader, wire.ReplicaInput):
            for request in message.start:
                self.start(request)
        for task in tasks:
            task.cancel()

    def start(self, request: Request) -> None:
        hashes: list[bytes] = []
        extend_hashes(hashes, request.prompt, self.page_tokens, root_hash(FINGERPRINT, ""))
        new = [each for each in hashes if each not in self.cached]
        self.cached.update(new)
        self.unpublished += new
        work = len(new) * self.page_tokens / PREFILL_RATE
        self.busy_until = max(self.now, self.busy_until) + work
        self.running.append(Running(request, self.busy_until))

    async def report(self, writer: asyncio.StreamWriter) -> None:
        while True:
            updates = []
            for each in self.running:
                most = each.request.max_tokens
                due = min(int((self.now - each.first_token) // TOKEN_SECONDS) + 1, most)
                if due > each.sent:
                    tokens, each.sent = random.choices(range(999, 9999), k=due - each.sent), due
                    update = Update(each.request.id, token_ids=tokens)
                    update.finish_reason = "length" if due == most else None
                    updates.append(update)
            self.running = [each for each in self.running if each.sent < each.request.max_tokens]
            stats = Stats(running=len(self.running))
            wire.send(writer, wire.ReplicaOutput(updates, stats, 0, 0, FETCH_SHARE))
            pause = MERGE_SECONDS if self.running else wire.HEARTBEAT_SECONDS
            await asyncio.sleep(pause * self.slowdown)

    async def publish(self) -> None:
        most = int(PUBLISH_SECONDS * PREFILL_RATE / self.page_tokens)
        while True:
            await asyncio.sleep(PUBLISH_SECONDS * self.slowdown)
            if count := min(most, len(self.unpublished)):
                stored = [self.unpublished.popleft() for _ in range(count)]
                removed, self.evicted = self.old_pages(self.evicted, count), self.evicted + count
                await self.store.call("publish", self.name, stored, removed, seconds=99)


class SimulatedReplicas:
    """The actor that runs them all."""

    def __init__(self, application: str, store: str, slowdown: float) -> None:
        self.registry, self.store = Registry(application, "pool"), StoreHandle(store)
        self.slowdown, self.tasks = slowdown, list[asyncio.Task[None]]()

    async def start(self, count: int, pages: int, page_tokens: int) -> None:
        worker = WorkerInfo("rank 0", 0, "", "none", "none", "none", 0, 0, None)
        info = partial(
            wire.ReplicaInfo,
            host="127.0.0.1",
            secret=SECRET,
            started=time.time(),
            limits=Limits(VOCABULARY, 1 << 18),
            max_num_seqs=MAX_NUM_SEQS,
            fingerprint=FINGERPRINT,
            page_size=page_tokens,
            store=self.store.name,
            shares_pages=True,
            device="none",
            ranks=[worker],
            experts=[],
        )
        for name in map(str, range(count)):
            replica = Replica(name, self.store, page_tokens, self.slowdown)
            await self.store.call("enrol", name, replica.old_pages(0, pages), seconds=99)
            self.tasks.append(asyncio.create_task(self.poll(name)))
            server = await asyncio.start_server(replica.serve, "127.0.0.1", 0)
            self.registry.register(info(id=name, port=server.sockets[0].getsockname()[1]))

    async def poll(self, name: str) -> None:
        """The store forgets a replica that doesn't. These calls aren't slowed down."""
        while True:
            await self.store.call("next_wish", name, seconds=99)
