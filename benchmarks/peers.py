"""Shoal over HTTP beside other engines, in alternating rounds. docs/performance.md has the method.

A peer is NAME=URL, for an OpenAI-compatible server, or NAME=COMMAND. In a command, {workload} and
{seed} are filled in; it runs that workload, and its last line is a JSON object with "seconds".
"""

import argparse
import json
import re
import shlex
import signal
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from shoal.tools.bench import WORKLOADS, measure
from shoal.tools.local_server import LocalServer, local_server

Timer = Callable[[str, int], float]  # from a workload's name and a seed, to seconds
MB = 10**6


def time_url(url: str, workload: str, seed: int) -> float:
    return measure(url, WORKLOADS[workload], seed=seed).seconds


def time_command(template: str, workload: str, seed: int) -> float:
    words = shlex.split(template)
    command = [word.replace("{workload}", workload).replace("{seed}", str(seed)) for word in words]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(f"{shlex.join(command)} failed:\n{finished.stderr[-2000:]}")
    return float(json.loads(finished.stdout.splitlines()[-1])["seconds"])


def parse_peer(text: str) -> tuple[str, Timer]:
    name, target = text.split("=", 1)
    return name, partial(time_url if re.match("https?://", target) else time_command, target)


def time_shoal(model: str, lifetimes: list[dict[str, float]], workload: str, seed: int) -> float:
    """One run on a fresh server, so that none is up while a peer runs."""
    with local_server({"model": model}) as server:
        seconds = time_url(server.url, workload, seed)
        lifetime = {"ready_seconds": server.startup_seconds} | replica_memory(server)
        began = time.monotonic()
        server.process.send_signal(signal.SIGINT)
        server.process.wait()
        lifetimes.append(lifetime | {"stop_seconds": time.monotonic() - began})
    return seconds


def replica_memory(server: LocalServer) -> dict[str, float]:
    with urllib.request.urlopen(f"{server.url}/status") as response:
        [replica] = json.load(response)["replicas"]
    status = Path(f"/proc/{replica['ranks'][0]['pid']}/status")
    if not status.exists():
        return {}
    peak = int(re.findall(r"VmHWM:\s*(\d+) kB", status.read_text())[0]) * 1024
    return {
        "replica_peak_mb": peak / MB,
        "weights_mb": replica["weight_bytes"] / MB,
        "kv_pool_mb": replica["kv_pool_bytes"] / MB,
    }


def compare(timers: dict[str, Timer], workload: str, rounds: int) -> dict[str, Any]:
    seconds: dict[str, list[float]] = {name: [] for name in timers}
    first_seed = time.time_ns() % 10**9  # new prompts, since a peer's server keeps its cache
    for index in range(rounds):
        for name in list(timers)[:: -1 if index % 2 else 1]:
            seconds[name].append(timers[name](workload, first_seed + index))
            print(f"{workload} {name}: {seconds[name][-1]:.2f} s", file=sys.stderr)
    # Each round's ratio is against that round's fastest peer.
    ratios = [min(peers) / ours for ours, *peers in zip(*seconds.values(), strict=True)]
    return {"seconds": seconds, "ratios": ratios}


def print_report(report: dict[str, Any], names: list[str]) -> None:
    print(f"| Workload | {' | '.join(names)} | Speed-up (range) |\n|{'---|' * (len(names) + 2)}")
    for workload, row in report["workloads"].items():
        times = " | ".join(f"{statistics.median(row['seconds'][name]):.2f} s" for name in names)
        ratios = row["ratios"]
        speed_up = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| `{workload}` | {times} | {speed_up} |")
    print("\nThe largest of all Shoal's runs:")
    for name, value in report["largest"].items():
        print(f"  {name}: {value:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer", action="append", type=parse_peer, required=True)
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="by default, all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    lifetimes: list[dict[str, float]] = []
    timers = {"shoal": partial(time_shoal, options.model, lifetimes), **dict(options.peer)}
    results = {
        name: compare(timers, name, options.rounds) for name in options.workload or WORKLOADS
    }
    largest = {key: max(lifetime[key] for lifetime in lifetimes) for key in lifetimes[0]}
    report = {"workloads": results, "largest": largest}
    if options.json:
        print(json.dumps(report))
    else:
        print_report(report, list(timers))


if __name__ == "__main__":
    main()
