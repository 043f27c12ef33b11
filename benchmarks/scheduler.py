"""The scheduler's time for a step, to plan it and commit it, under queues of several lengths."""

import random
import statistics
import time
from collections.abc import Iterator
from itertools import count, islice

from shoal.engine.messages import Request
from shoal.engine.scheduler import Scheduler
from shoal.kvstore.pool import PagedPool

RUNNING, TURNS, STEPS = 256, 30, 50


def step_seconds(waiting: int) -> Iterator[float]:
    """Requests of 64 to 1,024 tokens, in and out, come as fast as they finish."""
    scheduler = Scheduler(PagedPool(RUNNING * 128), 16, RUNNING, 4096)
    draw, names = random.Random(0), count()
    while True:
        while len(scheduler.sequences) < RUNNING + waiting:
            prompt = draw.choices(range(50_000), k=draw.randint(64, 1024))
            scheduler.add(Request(str(next(names)), prompt, draw.randint(64, 1024)))
        began = time.perf_counter()
        for chunk in scheduler.plan():
            scheduler.commit(chunk, 7 if chunk.samples else None)
        yield time.perf_counter() - began


def main() -> None:
    print("| Waiting | Median | Mean | p99 |\n|---|---|---|---|")
    runs = {waiting: step_seconds(waiting) for waiting in (0, 100, 10_000)}
    timed = {waiting: [] for waiting in runs}
    for turn in range(2 * TURNS):  # the first half fills the batch and the cache
        for waiting, run in runs.items():
            timed[waiting] += list(islice(run, STEPS)) * (turn >= TURNS)
    for waiting, seconds in timed.items():
        figures = (statistics.median(seconds), statistics.mean(seconds))
        figures += (statistics.quantiles(seconds, n=100)[98],)
        print(f"| {waiting:,} | {' | '.join(f'{each * 1e3:.2f} ms' for each in figures)} |")


if __name__ == "__main__":
    main()
