"""Reads Mooncake's conversation trace, and gives the speeds of the replicas that replay it."""

import json
from pathlib import Path
from typing import NamedTuple

BLOCK_TOKENS, TRACE_SECONDS = 512, 3600
REPLICAS_FOR_A_TRACE = 8  # a larger cluster gets more copies, each with conversations of its own
PREFILL_RATE, TOKEN_SECONDS, MAX_NUM_SEQS = 10_000, 0.03, 256  # assumed of every simulated replica
PUBLISH_SECONDS, FETCH_SHARE = 0.25, 0.2


class Arrival(NamedTuple):
    time: float
    prompt_tokens: int
    new_tokens: int
    blocks: list[int]  # the whole ones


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
