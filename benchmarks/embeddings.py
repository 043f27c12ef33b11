"""Embeddings over HTTP, against sentence-transformers in process, in alternating rounds.

The texts are the sentences and paragraphs of a file, so their lengths are mixed.
"""

import argparse
import random
import statistics
import time
from pathlib import Path

import openai
from sentence_transformers import SentenceTransformer

from shoal.models.hub import find_model
from shoal.tools.local_server import local_server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="such as WikiText-2's test set")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=512, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    lines = filter(None, map(str.strip, options.text.read_text("utf-8").splitlines()))
    pieces = [piece for line in lines for piece in (line, line.partition(" . ")[0])]
    peer = SentenceTransformer(str(find_model(options.model)))
    with local_server({"model": options.model}) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
        request = {"model": options.model, "extra_body": {"truncate_prompt_tokens": -1}}
        contenders = {
            "Shoal": lambda texts: client.embeddings.create(input=texts, **request),
            "sentence-transformers": peer.encode,
        }
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for index in range(options.rounds + 1):  # the first warms up
            texts = random.Random(index).sample(pieces, options.texts)
            for name in list(contenders)[:: -1 if index % 2 else 1]:
                began = time.perf_counter()
                contenders[name](texts)
                seconds[name] += [time.perf_counter() - began] if index else []
    for name, times in seconds.items():
        print(f"{name}: {statistics.median(times):.2f} s")
    ratios = [theirs / ours for ours, theirs in zip(*seconds.values(), strict=True)]
    print(f"Speed-up: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
