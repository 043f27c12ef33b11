"""Kills or stops an actor mid-stream, and times the pause. See docs/reliability.md."""

import argparse
import json
import os
import signal
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil

from shoal.cluster.ray_environment import local_cluster_environment
from shoal.tools.bench import Workload, measure
from shoal.tools.local_server import free_port, local_server

DENSE, MOE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
BODY = {"max_tokens": 96, "seed": 7, "ignore_eos": True, "stream": True, "logprobs": 0}
SHORT, LONG = 128, 4000  # tokens in a prompt
TOKENS_BEFORE, REPLACEMENT_SECONDS, PORT = 32, 300, free_port()
PAIR = {"model": DENSE, "replicas": 2, "kv_cache_tokens": 16384}
# The server's options, which of a replica's actors to hit, and the prompt's tokens.
SHAPES: dict[str, tuple[dict[str, Any], tuple[str, int], int]] = {
    "rank": ({}, ("ranks", 0), SHORT),
    "long": ({}, ("ranks", 0), LONG),
    "tp": ({"tp": 2}, ("ranks", 1), SHORT),
    "expert": ({"model": MOE, "ep": 1}, ("experts", 0), SHORT),
}
COPIED, COST_ROUNDS = Workload(2, 2, 2000, 64), 5  # long enough for every sequence to be copied

Disturbance = Callable[[dict[str, Any]], object]


class Outcome(NamedTuple):
    """One stream. Times are in seconds."""

    answer: tuple[str, list[float]]  # the text, and its logprobs
    first_token: float
    longest_gap: float


def status(url: str) -> dict[str, Any]:
    return httpx.get(f"{url}/status", timeout=30).json()


def stream(url: str, tokens: int, disturb: Disturbance | None = None) -> Outcome:
    text, logprobs, arrivals, sent = "", [], [], time.monotonic()
    salt = uuid.uuid4().hex  # so that resuming finds no page of an earlier run
    body = BODY | {"prompt": list(range(1000, 1000 + tokens)), "cache_salt": salt}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=600) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                [choice] = json.loads(line.removeprefix("data: "))["choices"]
                text += choice["text"]
                logprobs += choice["logprobs"]["token_logprobs"]
                arrivals.append(time.monotonic())
            if disturb and len(logprobs) >= TOKENS_BEFORE:
                disturb(next(each for each in status(url)["replicas"] if each["running"]))
                disturb = None
    return Outcome((text, logprobs), arrivals[0] - sent, max(b - a for a, b in pairwise(arrivals)))


def trial(url: str, name: str, tokens: int, expected: object, disturb: Disturbance) -> bool:
    before = status(url)
    answer, first_token, pause = stream(url, tokens, disturb)
    failure = status(url)["failures"][-1]
    [lost] = [each for each in before["replicas"] if each["id"] == failure["replica"]]
    pids = [worker["pid"] for worker in lost["ranks"] + lost["experts"]]
    while len(status(url)["replicas"]) < 2 or any(map(is_alive, pids)):
        if time.time() > failure["time"] + REPLACEMENT_SECONDS:
            sys.exit(f"{name}: the replica was not replaced, or left a process")
        time.sleep(0.5)
    verdict, replaced = "Same" if answer == expected else "CHANGED", time.time() - failure["time"]
    times = f"{first_token:.2f} s | {pause:.2f} s | {replaced:.0f} s"
    print(f"| {name} | {verdict} | {times} | {failure['cause']} |", flush=True)
    return answer == expected and bool(failure["requests"])


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def signal_actors(shape: str) -> Iterator[bool]:
    options, (kind, index), tokens = SHAPES[shape]
    with local_server(PAIR | options) as server:
        expected = stream(server.url, tokens).answer
        for number in (signal.SIGKILL, signal.SIGSTOP):

            def disturb(replica: dict[str, Any], number: int = number) -> None:
                os.kill(replica[kind][index]["pid"], number)

            yield trial(server.url, f"{number.name}, {shape}", tokens, expected, disturb)


def remove_a_node() -> Iterator[bool]:
    """The head has no CPUs, so the replicas are on the workers, over which Serve spreads them."""
    with head_and_workers() as cluster:
        options = {"threads": 1, "address": cluster.address, "port": PORT}
        with local_server(PAIR | options) as server:

            def disturb(replica: dict[str, Any]) -> None:
                [node] = [
                    n for n in cluster.worker_nodes if n.node_id == replica["ranks"][0]["node"]
                ]
                [raylet] = node.all_processes["raylet"]
                for process in [*psutil.Process(raylet.process.pid).children(True), raylet.process]:
                    process.kill()

            expected = stream(server.url, SHORT).answer
            yield trial(server.url, "A whole node", SHORT, expected, disturb)


def cost_of_copies() -> None:
    """Throughput with no failure, beside that of a server which has no cold tier."""
    with local_server(PAIR) as copying, local_server(PAIR | {"kv_store_memory": 0}) as plain:
        shares = [
            measure(plain.url, COPIED).seconds / measure(copying.url, COPIED).seconds
            for _ in range(COST_ROUNDS)
        ]
        copied = status(copying.url)["kv_store"]["cold_bytes"] >> 20
    spread = f"{statistics.median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})"
    print(f"With {copied} MiB copied, the throughput is {spread} of that with no copies.")


@contextmanager
def head_and_workers() -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(local_cluster_environment(Path(home)))
        import ray
        from ray import serve
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            for cpus in (0, 1, 1, 1):  # the last is for the replacement
                cluster.add_node(num_cpus=cpus, include_dashboard=False, object_store_memory=2e8)
            # These nodes share one address, so the client might reach the doomed node's proxy.
            with ray.init(cluster.address, log_to_driver=False, logging_level="ERROR"):
                serve.start(proxy_location="HeadOnly", http_options={"port": PORT})
            yield cluster
        finally:
            cluster.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*SHAPES, "node"], action="append")
    parser.add_argument("--cost", action="store_true", help="time the backups instead")
    options = parser.parse_args()
    if options.cost:
        return cost_of_copies()
    chosen = options.only or [*SHAPES, "node"]
    print("| Fault | Text and logprobs | First token | Pause | Replaced after | Recorded cause |")
    print("|---" * 6 + "|")
    passed = [
        each
        for name in chosen
        for each in (signal_actors(name) if name in SHAPES else remove_a_node())
    ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
