"""Replays Mooncake's conversation trace through the real router, KV store and page pools.

By default in a simulation. With --live, a scaled-down slice goes to two real replicas instead.
"""

import argparse
import asyncio
import heapq
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import httpx
from mooncake import (
    BLOCK_TOKENS,
    FETCH_SHARE,
    MAX_NUM_SEQS,
    PREFILL_RATE,
    PUBLISH_SECONDS,
    REPLICAS_FOR_A_TRACE,
    TOKEN_SECONDS,
    Arrival,
    read_trace,
)

from shoal.actors.kv_store import KVStore
from shoal.cluster.app import served_model_config
from shoal.config import ServeConfig
from shoal.engine.messages import Limits, Request
from shoal.kvstore.index import PrefixLocations
from shoal.kvstore.pool import PagedPool
from shoal.router.routing.request_router import RequestRouter
from shoal.tools.local_server import local_server

POLICIES = [
    ("first_token", FETCH_SHARE),
    ("first_token", 1),
    ("least_loaded", 1),
    ("round_robin", 1),
]
LIVE_BLOCK_TOKENS, LIVE_SAMPLE = 16, 128  # one conversation in so many


@dataclass
class Replica:
    """A real page pool with no model, as the router sees it."""

    id: str
    pool: PagedPool
    fetch_share: float
    open: int = 0
    backlog: float = 0
    busy_until: float = 0
    work: float = 0
    waits: list[float] = field(default_factory=list)

    info = SimpleNamespace(fingerprint=b"", page_size=BLOCK_TOKENS, limits=Limits(1, 1 << 20))
    max_num_seqs, weight_version, is_suspect = MAX_NUM_SEQS, 0, False

    def less_urgent(self, priority: int) -> tuple[int, int]:
        return 0, 0


class TraceLookup:
    """Asks the real store. The trace has no tokens to hash, but names each prompt's blocks."""

    def __init__(self) -> None:
        self.store, self.hashes = KVStore(0), list[bytes]()

    async def locate(self, info: object, request: Request) -> tuple[list[bytes], PrefixLocations]:
        return self.hashes, await self.store.locate(self.hashes)


async def simulate(
    trace: list[Arrival], replicas: list[Replica], policy: str, rate: float
) -> float:
    """Returns the share of prompt tokens that no replica had to compute."""
    by_id, lookup = {replica.id: replica for replica in replicas}, TraceLookup()
    replica_set = SimpleNamespace(ready=by_id, connected=by_id, prefill={}, newest=Replica.info)
    config = served_model_config(ServeConfig.parse({"model": "none", "routing": policy}), "")
    router = RequestRouter(config.routing, replica_set, lookup)
    events, order, saved = [], count(), 0
    for replica in replicas:
        replica.pool.keep_journal()
        await lookup.store.enrol(replica.id, [])

    async def publish(replica: Replica) -> None:
        replica.pool.take_evicted()
        await lookup.store.publish(replica.id, *replica.pool.take_changes())

    async def answer(replica: Replica, work: float) -> None:
        replica.backlog -= work

    async def finish(replica: Replica, pages: list[int]) -> None:
        replica.open -= 1
        replica.pool.drop(pages)

    for now, tokens, new_tokens, blocks in trace:
        while events and events[0][0] <= now:
            _, _, act, *arguments = heapq.heappop(events)
            await act(*arguments)
        hashes = lookup.hashes = [block.to_bytes(8) for block in blocks]
        replica, message = await router.route([Request("", [0] * tokens, new_tokens)], None)

        # The index may be stale, so hits are counted in the pools themselves.
        shared, fetched = replica.pool.match(hashes), 0
        if replica.fetch_share < 1 and message.fetch and message.fetch.peer:
            fetched = max(0, len(by_id[message.fetch.peer].pool.match(hashes)) - len(shared))
        pages = replica.pool.fork(shared, (tokens + new_tokens) // BLOCK_TOKENS + 1 - len(shared))
        for page, page_hash in zip(pages or [], hashes, strict=False):
            replica.pool.publish(page, page_hash)
        hit = (len(shared) + fetched) * BLOCK_TOKENS
        saved, work = saved + hit, tokens - hit + fetched * BLOCK_TOKENS * replica.fetch_share

        first_token = replica.busy_until = max(now, replica.busy_until) + work / rate
        replica.open, replica.backlog = replica.open + 1, replica.backlog + work
        replica.work += work + new_tokens
        replica.waits.append(first_token - now)
        for when, *event in (
            (now + PUBLISH_SECONDS, publish, replica),
            (first_token, answer, replica, work),
            (first_token + new_tokens * TOKEN_SECONDS, finish, replica, pages or []),
        ):
            heapq.heappush(events, (when, next(order), *event))
    return saved / sum(arrival.prompt_tokens for arrival in trace)


async def compare(path: Path, size: int, blocks: int) -> None:
    def show(*cells: str) -> None:
        print(f"| {size} | {' | '.join(cells)} |", flush=True)

    trace = read_trace(path, max(1, size // REPLICAS_FOR_A_TRACE))
    wanted = [block for arrival in trace for block in arrival.blocks]
    repeated = (len(wanted) - len(set(wanted))) * BLOCK_TOKENS
    show("No eviction", f"{repeated / sum(each.prompt_tokens for each in trace):.1%}", "", "", "")
    pooled = Replica("all", PagedPool(size * blocks), fetch_share=1)
    best = await simulate(trace, [pooled], "round_robin", PREFILL_RATE * size)
    show("One pooled cache", f"{best:.1%}", "", "", "")
    for policy, share in POLICIES:
        replicas = [Replica(str(n), PagedPool(blocks), share) for n in range(size)]
        hits = await simulate(trace, replicas, policy, PREFILL_RATE)
        loads = [replica.work for replica in replicas]
        busiest = max(loads) / statistics.mean(loads)
        wait = statistics.mean(wait for replica in replicas for wait in replica.waits)
        name = f"`{policy}`" + ", fetching" * (share < 1)
        show(name, f"{hits:.1%}", f"{hits / best:.0%}", f"{busiest:.2f}", f"{wait:.2f} s")


def replay_live(path: Path, model: str) -> None:
    trace = [a for a in read_trace(path) if a.blocks[1:] and a.blocks[1] % LIVE_SAMPLE == 0]
    prompts = [
        [
            t
            for b in a.blocks
            for t in random.Random(b).choices(range(999, 9999), k=LIVE_BLOCK_TOKENS)
        ]
        for a in trace
    ]
    print(f"{len(prompts)} requests, two at a time, of {sum(map(len, prompts)):,} tokens in all")
    answers = []
    for options in ({}, {"routing": "round_robin", "kv_store_memory": 0}):
        with local_server({"model": model, "replicas": 2} | options) as server:

            def complete(prompt: list[int], url: str = server.url) -> dict:
                body = {"prompt": [*prompt, 5], "max_tokens": 4, "temperature": 0, "logprobs": 0}
                return httpx.post(f"{url}/v1/completions", json=body, timeout=600).json()

            began = time.monotonic()
            with ThreadPoolExecutor(2) as clients:
                replies = list(clients.map(complete, prompts))
            seconds = time.monotonic() - began
            replicas = httpx.get(f"{server.url}/status").json()["replicas"]
        cached = sum(r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies)
        answers.append([reply["choices"] for reply in replies])
        print(
            f"{options or 'By default'}: {cached / sum(map(len, prompts)):.1%} cached, "
            f"{seconds:.0f} s, served {[each['served'] for each in replicas]}, "
            f"{sum(each['kv_pages_fetched'] for each in replicas)} pages fetched"
        )
    blocks = [block for arrival in trace for block in arrival.blocks]
    print(f"One unlimited cache: {1 - len(set(blocks)) / len(blocks):.1%}")
    print(f"The answers and their logprobs are {'the same' if answers[0] == answers[1] else 'NOT'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Mooncake's conversation_trace.jsonl")
    parser.add_argument("--replicas", type=int, nargs="+", default=[8, 256])
    parser.add_argument("--blocks", type=int, default=2048, help="of 512 tokens, in each cache")
    parser.add_argument("--live", action="store_true")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    if options.live:
        return replay_live(options.trace, options.model)
    print("| Replicas | Policy | Hits | Of pooled | Busiest's work | First token |")
    print("|---" * 6 + "|")
    for size in options.replicas:
        asyncio.run(compare(options.trace, size, options.blocks))
    return None


if __name__ == "__main__":
    main()
