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
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from floors import Floors

from shoal.tools.bench import WORKLOADS, measure
from shoal.tools.local_server import LocalServer, local_server

Timer = Callable[[str, int], float]  # from a workload's name and a seed, to seconds
Contender = Callable[[], AbstractContextManager[Timer]]
MB = 10**6
RATES = ("bandwidth", "arithmetic", "int16_gain", "byte_gain")  # as `Floors` takes them


def time_url(url: str, workload: str, seed: int) -> float:
    return measure(url, WORKLOADS[workload], seed=seed).seconds


def time_command(template: str, workload: str, seed: int) -> float:
    words = shlex.split(template)
    command = [word.replace("{workload}", workload).replace("{seed}", str(seed)) for word in words]
    return float(result_of(command)["seconds"])


def result_of(command: list[str]) -> dict[str, Any]:
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(f"{shlex.join(command)} failed:\n{finished.stderr[-2000:]}")
    return json.loads(finished.stdout.splitlines()[-1])


def parse_peer(text: str) -> tuple[str, Contender]:
    name, target = text.split("=", 1)
    timer = partial(time_url if re.match("https?://", target) else time_command, target)
    return name, partial(nullcontext, timer)


@contextmanager
def shoal(
    options: dict[str, Any], lifetimes: list[dict[str, float]], measure_rates: Callable[[], None]
) -> Iterator[Timer]:
    """A fresh server for each round, so that none is up while a peer runs."""
    with local_server(options) as server:
        yield partial(time_url, server.url)
        lifetime = {"ready_seconds": server.startup_seconds} | replica_memory(server)
        began = time.monotonic()
        server.process.send_signal(signal.SIGINT)
        server.process.wait()
        lifetimes.append(lifetime | {"stop_seconds": time.monotonic() - began})
    measure_rates()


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


def compare(contenders: dict[str, Contender], workloads: list[str], rounds: int) -> dict[str, Any]:
    seconds = {workload: {name: [] for name in contenders} for workload in workloads}
    first_seed = time.time_ns() % 10**9  # new prompts, since a peer's server keeps its cache
    for index in range(rounds):
        for name in list(contenders)[:: -1 if index % 2 else 1]:
            with contenders[name]() as timer:
                for workload in workloads:
                    seconds[workload][name].append(taken := timer(workload, first_seed + index))
                    print(f"{workload} {name}: {taken:.2f} s", file=sys.stderr)
    return {name: {"seconds": row, "ratios": ratios_of(row)} for name, row in seconds.items()}


def ratios_of(seconds: dict[str, list[float]]) -> list[float]:
    """Each round's, against that round's fastest peer."""
    return [min(peers) / ours for ours, *peers in zip(*seconds.values(), strict=True)]


def print_report(report: dict[str, Any], names: list[str]) -> None:
    columns = ["Workload", *names, "Speed-up (range)", "Floor", "Share of it"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for workload, row in report["workloads"].items():
        times = [statistics.median(row["seconds"][name]) for name in names]
        ratios, floor = row["ratios"], row["floor"]
        speed_up = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        cells = [*(f"{each:.2f} s" for each in times), speed_up, f"{floor:.2f} s"]
        print(f"| `{workload}` | {' | '.join(cells)} | {floor / times[0]:.0%} |")
    print(f"\nThe floor's rates: {report['rates']}")
    print("\nThe largest of all Shoal's runs:")
    for name, value in report["largest"].items():
        print(f"  {name}: {value:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--input-scales", action="store_true")
    parser.add_argument("--int8-compute", action="store_true")
    parser.add_argument("--bandwidth", type=float, help="GB/s, for the floor; else torch's")
    parser.add_argument("--arithmetic", type=float, help="GFLOP/s in fp32, likewise")
    parser.add_argument("--int16-gain", type=float, default=2, help="int16's rate over fp32's")
    parser.add_argument("--byte-gain", type=float, default=4, help="likewise, for bytes")
    parser.add_argument("--rates", help="rates.cpp's program, to measure those four in each round")
    parser.add_argument("--peer", action="append", type=parse_peer, required=True)
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="by default, all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    lifetimes: list[dict[str, float]] = []
    measured: list[dict[str, float]] = []

    def measure_rates() -> None:
        if options.rates:
            measured.append(result_of([options.rates]))

    settings = {"model": options.model, "quantization": options.quantization}
    settings |= {"input_scales": options.input_scales}
    settings |= {"int8_compute": True} if options.int8_compute else {}
    contenders = {"shoal": partial(shoal, settings, lifetimes, measure_rates), **dict(options.peer)}
    results = compare(contenders, options.workload or list(WORKLOADS), options.rounds)
    rates = {key: getattr(options, key) for key in RATES}
    if measured:
        rates = {key: statistics.median(each[key] for each in measured) for key in measured[0]}
    floors = Floors(settings, *(rates[key] for key in RATES))
    for name, row in results.items():
        row["floor"] = floors.of(WORKLOADS[name])
    largest = {key: max(lifetime[key] for lifetime in lifetimes) for key in lifetimes[0]}
    report = {"workloads": results, "rates": rates, "largest": largest}
    if options.json:
        print(json.dumps(report))
    else:
        print_report(report, list(contenders))


if __name__ == "__main__":
    main()
