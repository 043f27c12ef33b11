"""Times streams while a long prompt is prefilled, split and not. See docs/split-prefill.md."""

import argparse
import json
import os
import statistics
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any, NamedTuple

import httpx
import psutil

from shoal.tools.local_server import local_server

BODY = {"seed": 7, "ignore_eos": True, "stream": True}
STREAMS, WARM_SECONDS, USUAL_SECONDS = 4, 1, 3


class Round(NamedTuple):
    """One long prompt, sent beside the streams. Times are in seconds."""

    usual_gap: float  # the median, before the prompt
    longest_before: float
    median_gap: float  # these two are from when the prompt is sent until its first token
    longest_gap: float
    first_token: float
    answer: list[float]  # its logprobs


def choices(url: str, **body: Any) -> Iterator[dict[str, Any]]:
    body = BODY | body | {"cache_salt": uuid.uuid4().hex}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=600) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                yield json.loads(line.removeprefix("data: "))["choices"][0]


@contextmanager
def streaming(url: str) -> Iterator[list[list[float]]]:
    """Yields when each stream's chunks came."""
    arrivals: list[list[float]] = [[] for _ in range(STREAMS)]
    is_over = threading.Event()

    def read(times: list[float]) -> None:
        for _ in choices(url, prompt=list(range(100, 132)), max_tokens=4000):
            times.append(time.monotonic())
            if is_over.is_set():
                return

    with ThreadPoolExecutor(STREAMS) as threads:
        reading = threads.map(read, arrivals)
        try:
            yield arrivals
        finally:
            is_over.set()
        list(reading)


def measure(url: str, tokens: int) -> Round:
    with streaming(url) as arrivals:
        time.sleep(WARM_SECONDS + USUAL_SECONDS)
        sent = time.monotonic()
        answer = choices(url, prompt=list(range(1000, 1000 + tokens)), max_tokens=8, logprobs=0)
        first, answered = next(answer), time.monotonic()
        logprobs = [p for each in (first, *answer) for p in each["logprobs"]["token_logprobs"]]
    pairs = [pair for times in arrivals for pair in pairwise(times)]
    before = [b - a for a, b in pairs if sent - USUAL_SECONDS < a and b < sent]
    during = [b - a for a, b in pairs if sent < b and a < answered]
    gaps = (statistics.median(before), max(before), statistics.median(during), max(during))
    return Round(*gaps, answered - sent, logprobs)


def pin_pools(server_pid: int, replicas: list[dict[str, Any]], cores: list[int]) -> None:
    """The decoding replica gets the first half of the cores. All else shares the second."""
    half = len(cores) // 2
    decoding = {each["ranks"][0]["pid"] for each in replicas if each["role"] == "decode"}
    root = psutil.Process(server_pid)
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            own = cores[:half] if process.pid in decoding else cores[half:]
            for thread in process.threads():
                os.sched_setaffinity(thread.id, own)
    os.sched_setaffinity(0, cores[half:])


def report(name: str, rounds: list[Round]) -> None:
    def cell(figures: list[float], form: str) -> str:
        median, least, most = statistics.median(figures), min(figures), max(figures)
        return f"{median:{form}} ({least:{form}} to {most:{form}})"

    cells = [cell([1e3 * each[column] for each in rounds], ".0f") for column in range(4)]
    cells.append(cell([each.longest_gap / each.usual_gap for each in rounds], ".1f"))
    cells.append(cell([each.first_token for each in rounds], ".1f"))
    print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    cores = sorted(os.sched_getaffinity(0))
    shared = {"model": options.model, "kv_cache_tokens": 8 * options.tokens}
    pools = {"prefill_replicas": 1, "threads": len(cores) // 2}
    with local_server(shared) as single, local_server(shared | pools) as split:
        status = f"{split.url}/status"
        pin_pools(split.process.pid, httpx.get(status).json()["replicas"], cores)
        rounds = [
            measure(server.url, options.tokens)
            for _ in range(options.rounds)
            for server in (single, split)
        ]
        remote = sum(each["remote_prefills"] for each in httpx.get(status).json()["replicas"])

    heads = ["Usual gap, ms", "Longest before, ms", "Median during, ms", "Longest during, ms"]
    print(f"| | {' | '.join(heads)} | Longest over usual | First token, s |\n{'|---' * 7}|")
    report("One replica, on all the cores", rounds[0::2])
    report("Split, with half for each pool", rounds[1::2])
    is_same = all(each.answer == rounds[0].answer for each in rounds)
    print(f"\nRemote prefills: {remote}. Logprobs: {'the same' if is_same else 'CHANGED'}.")
    sys.exit(not is_same or remote != options.rounds)


if __name__ == "__main__":
    main()
