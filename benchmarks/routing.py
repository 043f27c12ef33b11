"""Replays Mooncake's conversation trace through the router's own policies, index and page pools.

By default in a simulation. With --live, a scaled-down slice goes to two real replicas instead.
"""

import argparse
import heapq
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import NamedTuple

import httpx

from shoal.kvstore.index import PageIndex, PrefixLocations
from shoal.kvstore.pool import PagedPool
from shoal.router.routing.policy import Policy, Prompt
from shoal.tools.local_server import local_server

BLOCK_TOKENS, TRACE_SECONDS = 512, 3600
REPLICAS_FOR_A_TRACE = 8  # a larger cluster gets more copies, each with conversations of its own
PREFILL_RATE, TOKEN_SECONDS, MAX_NUM_SEQS = 10_000, 0.03, 256  # assumed of every simulated replica
PUBLISH_SECONDS, FETCH_SHARE = 0.25, 0.2
LIVE_BLOCK_TOKENS, LIVE_SAMPLE = 16, 128  # one conversation in so many


class Arrival(NamedTuple):
    time: float
    prompt_tokens: int
    new_tokens: int
    blocks: list[int]  # the whole ones


@dataclass
class Replica:
    id: str
    pool: PagedPool
    fetch_share: float
    max_num_seqs: int = MAX_NUM_SEQS
    open: int = 0
    backlog: float = 0
    busy_until: float = 0
    work: float = 0
    waits: list[float] = field(default_factory=list)

    def less_urgent(self, priority: int) -> tuple[int, int]:
        return 0, 0


def read_trace(path: Path, copies: int = 1) -> list[Arrival]:
    """Copies start at even offsets, and share only the system prompt, which is block 0."""
    rows, arrivals = [json.loads(line) for line in path.read_text().splitlines()], []
    for copy in range(copies):
        for row in rows:
            when = (row["timestamp"] / 1000 + copy * TRACE_SECONDS / copies) % TRACE_SECONDS
            whole = row["hash_ids"][: (row["input_length"] - 1) // BLOCK_TOKENS]
            blocks = [block and block * copies + copy for block in whole]
            arrivals.append(Arrival(when, row["input_length"], row["output_length"], blocks))
    return sorted(arrivals, key=lambda arrival: arrival.time)


def simulate(trace: list[Arrival], replicas: list[Replica], policy_name: str, rate: float) -> float:
    """Returns the share of prompt tokens that no replica had to compute."""
    policy, index, saved = Policy(policy_name), PageIndex(), 0
    events, order = [], count()
    for replica in replicas:
        replica.pool.keep_journal()

    def publish(replica: Replica) -> None:
        replica.pool.take_evicted()
        index.update(replica.id, *replica.pool.take_changes())

    def answer(replica: Replica, work: float) -> None:
        replica.backlog -= work

    def finish(replica: Replica, pages: list[int]) -> None:
        replica.open -= 1
        replica.pool.drop(pages)

    by_id = {replica.id: replica for replica in replicas}
    for now, tokens, new_tokens, blocks in trace:
        while events and events[0][0] <= now:
            _, _, act, *arguments = heapq.heappop(events)
            act(*arguments)
        hashes = [block.to_bytes(8) for block in blocks]
        resident = index.prefixes(hashes)
        whereabouts = PrefixLocations(resident, max(resident.values(), default=0))
        replica = policy.choose(Prompt(tokens, BLOCK_TOKENS, whereabouts), replicas)

        # The index may be stale, so hits are counted in the pools themselves.
        shared, fetched = replica.pool.match(hashes), 0
        if replica.fetch_share < 1 and resident:
            peer = by_id[max(resident, key=resident.get)]
            fetched = max(0, len(peer.pool.match(hashes)) - len(shared))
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


def compare(path: Path, size: int, blocks: int) -> None:
    trace = read_trace(path, max(1, size // REPLICAS_FOR_A_TRACE))
    pooled = Replica("all", PagedPool(size * blocks), fetch_share=1)
    best = simulate(trace, [pooled], "round_robin", PREFILL_RATE * size)
    print(f"| {size} | One pooled cache | {best:.1%} | | | |")
    rows = [
        ("first_token", FETCH_SHARE),
        ("first_token", 1),
        ("least_loaded", 1),
        ("round_robin", 1),
    ]
    for policy, share in rows:
        replicas = [Replica(str(n), PagedPool(blocks), share) for n in range(size)]
        hits = simulate(trace, replicas, policy, PREFILL_RATE)
        busiest = [
            f"{max(loads) / statistics.mean(loads):.2f}"
            for loads in ([r.work for r in replicas], [len(r.waits) for r in replicas])
        ]
        wait = statistics.mean(wait for replica in replicas for wait in replica.waits)
        name = f"`{policy}`" + ", fetching" * (share < 1)
        cells = (
            size,
            name,
            f"{hits:.1%}",
            f"{hits / best:.0%}",
            ", ".join(busiest),
            f"{wait:.2f} s",
        )
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def time_decisions(path: Path, size: int, page_tokens: int = 16) -> None:
    """The look-up and the choice, at the engine's own page size, with the trace's last prompts."""
    index, policy, seconds = PageIndex(), Policy("first_token"), []
    replicas = [Replica(str(n), PagedPool(0), FETCH_SHARE) for n in range(size)]
    for arrival in read_trace(path)[-3000:]:
        pages = range(BLOCK_TOKENS // page_tokens)
        hashes = [(block << 8 | page).to_bytes(32) for block in arrival.blocks for page in pages]
        began = time.perf_counter()
        resident = index.prefixes(hashes)
        whereabouts = PrefixLocations(resident, max(resident.values(), default=0))
        chosen = policy.choose(Prompt(arrival.prompt_tokens, page_tokens, whereabouts), replicas)
        seconds.append(time.perf_counter() - began)
        chosen.open += 1
        index.update(chosen.id, hashes)
    cuts = statistics.quantiles(seconds, n=100)
    print(f"A decision among {size}: {cuts[49] * 1e3:.2f} ms, and {cuts[98] * 1e3:.2f} ms at p99")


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
    for size in options.replicas:
        time_decisions(options.trace, size)
    print("\n| Replicas | Policy | Hits | Of pooled | Busiest: work, requests | First token |")
    print("|---" * 6 + "|")
    for size in options.replicas:
        compare(options.trace, size, options.blocks)
    return None


if __name__ == "__main__":
    main()
