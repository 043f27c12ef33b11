"""The scheduler's time for a step, to plan it and commit it, under queues of several lengths."""

import random
import statistics
import time
from itertools import count

from shoal.engine.messages import Request
from shoal.engine.scheduler import Scheduler
from shoal.kvstore.pool import PagedPool

RUNNING, STEPS = 256, 1500


def step_seconds(waiting: int) -> list[float]:
    """Requests of 64 to 1,024 tokens, in and out, come as fast as they finish."""
    scheduler = Scheduler(PagedPool(RUNNING * 128), 16, RUNNING, 4096)
    draw, names, seconds = random.Random(0), count(), []
    for _ in range(2 * STEPS):
        while len(scheduler.sequences) < RUNNING + waiting:
            prompt = draw.choices(range(50_000), k=draw.randint(64, 1024))
            scheduler.add(Request(str(next(names)), prompt, draw.randint(64, 1024)))
        began = time.perf_counter()
        for chunk in scheduler.plan():
            scheduler.commit(chunk, 7 if chunk.samples else None)
        seconds.append(time.perf_counter() - began)
    return seconds[STEPS:]


def main() -> None:
    print("| Waiting | Median | Mean | p99 |\n|---|---|---|---|")
    for waiting in (0, 100, 10_000):
        seconds = step_seconds(waiting)
        figures = (statistics.median(seconds), statistics.mean(seconds))
        figures += (statistics.quantiles(seconds, n=100)[98],)
        print(f"| {waiting:,} | {' | '.join(f'{each * 1e3:.2f} ms' for each in figures)} |")


if __name__ == "__main__":
    main()
