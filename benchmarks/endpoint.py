"""What a schema costs an answer, and what a scrape costs. docs/performance.md has the results."""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import httpx

from shoal.tools.local_server import local_server

TOKENS, SCRAPES = 96, 500
FISH = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "length_cm": {"type": "integer"}},
    "required": ["name", "length_cm"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": FISH, "minItems": 100}  # so that no answer ends early


def time_answers(http: httpx.Client, streams: int, **keys: object) -> float:
    def complete(seed: int) -> int:
        body = {"prompt": "Some fish, as JSON:", "max_tokens": TOKENS, "seed": seed}
        reply = http.post("/v1/completions", json=body | {"ignore_eos": True} | keys)
        return int(reply.raise_for_status().json()["usage"]["completion_tokens"])

    began = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        assert set(pool.map(complete, range(streams))) == {TOKENS}
    return time.perf_counter() - began


def time_request(http: httpx.Client, path: str) -> float:
    began = time.perf_counter()
    http.get(path).raise_for_status()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    titles = count()  # a new schema each time, so that compiling it is timed too

    with local_server({"model": options.model}) as server:
        http = httpx.Client(base_url=server.url, timeout=600)
        time_answers(http, 1, json_schema=SCHEMA)  # the first indexes the vocabulary
        for streams in (1, 16):
            ratios = [
                time_answers(http, streams, json_schema=SCHEMA | {"title": str(next(titles))})
                / time_answers(http, streams)
                for _ in range(options.rounds)
            ]
            spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{streams} at a time: with a schema, {spread} times as long")
        for path in ("/health", "/metrics"):
            seconds = statistics.median(time_request(http, path) for _ in range(SCRAPES))
            print(f"{path}: {seconds * 1000:.1f} ms")


if __name__ == "__main__":
    main()
