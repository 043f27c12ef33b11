"""What a benchmark sends: random tokens, a file's prompts, or a trace of real traffic."""

import math
import random
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from shoal.errors import RequestError, ShoalError
from shoal.frontend.sampling_params import validate
from shoal.io.storage_path import StoragePath
from shoal.io.tables import Record, Table
from shoal.io.text_files import NAME_THE_ENCODING, read_text, unfenced

_TRACE_BLOCK_TOKENS = 512  # that each of a trace's hash_ids stands for


@dataclass(frozen=True)
class BenchRequest:
    """A request to send. Its prompt is made only then, since a long trace's would fill memory."""

    prompt: Callable[[], str | list[int] | list[dict[str, Any]]]  # the last is messages
    new_tokens: int
    prompt_tokens: int = 0  # if that is known
    due: float = 0  # seconds into a trace


@dataclass(frozen=True)
class Workload:
    """A synthetic workload: greedy requests on random token ids, `concurrency` at a time."""

    requests: int
    concurrency: int
    prompt_tokens: int  # beyond the shared ones
    new_tokens: int
    shared_tokens: int = 0

    def prompts(self, seed: int | None, vocab_size: int) -> list[list[int]]:
        draw = partial(random.Random(seed).choices, _ordinary_ids(vocab_size))
        shared = draw(k=self.shared_tokens)
        return [shared + draw(k=self.prompt_tokens) for _ in range(self.requests)]

    def calls(self, seed: int | None, vocab_size: int) -> list[BenchRequest]:
        return [BenchRequest(ids.copy, self.new_tokens) for ids in self.prompts(seed, vocab_size)]


WORKLOADS = {
    "single": Workload(requests=1, concurrency=1, prompt_tokens=128, new_tokens=128),
    "few": Workload(requests=8, concurrency=8, prompt_tokens=64, new_tokens=32),
    "crowd": Workload(requests=32, concurrency=16, prompt_tokens=128, new_tokens=64),
    "prefix": Workload(16, concurrency=16, prompt_tokens=32, new_tokens=32, shared_tokens=1024),
    "long": Workload(requests=1, concurrency=1, prompt_tokens=2048, new_tokens=1),
}


class _TraceRow(BaseModel):
    """A row of a trace, in Mooncake's format."""

    timestamp: float = Field(allow_inf_nan=False)  # milliseconds
    input_length: PositiveInt
    output_length: NonNegativeInt
    hash_ids: list[int] = []


def prompts_from(
    file: str, requests: int | None, new_tokens: int, encoding: str | None = None
) -> list[BenchRequest]:
    prompts = list(islice(_prompts_in(file, encoding), requests))
    if len(prompts) < (requests or 1):
        # Sending some twice would flatter the server, which has them cached.
        raise ShoalError(f"{file} has {len(prompts)} prompts, and {requests or 1} are needed")
    return [BenchRequest(partial(copy, prompt), new_tokens) for prompt in prompts]


def replay_of(
    file: str, requests: int | None, scale: float, vocab_size: int, encoding: str | None = None
) -> list[BenchRequest]:
    """Prompts are random tokens, and begin alike where the trace's did. Lengths are scaled."""
    table, arrivals = Table(StoragePath.of(file), ["timestamp"], encoding), []
    for record in islice(table.whole_rows(), requests):
        try:
            arrivals.append(_trace_row(record))
        except RequestError as error:
            raise table.error(record, str(error)) from None
    if not arrivals:
        raise ShoalError(f"{file} has no rows")
    arrivals.sort(key=lambda arrival: arrival.timestamp)
    block, calls = math.ceil(_TRACE_BLOCK_TOKENS * scale), []
    for index, each in enumerate(arrivals):
        length = math.ceil(each.input_length * scale)
        prompt = partial(_token_ids, index, each.hash_ids, length, block, vocab_size)
        due = (each.timestamp - arrivals[0].timestamp) / 1000
        new_tokens = max(math.ceil(each.output_length * scale), 1)
        calls.append(BenchRequest(prompt, new_tokens, length, due))
    return calls


def _trace_row(record: Record) -> _TraceRow:
    cells = {name: record.number(name, is_whole=True) for name in ("input_length", "output_length")}
    cells["timestamp"] = record.number("timestamp", is_whole=False)
    cells["hash_ids"] = record.structured("hash_ids")
    return validate(_TraceRow, {name: cell for name, cell in cells.items() if cell is not None})


def _token_ids(index: int, blocks: list[int], length: int, size: int, vocab_size: int) -> list[int]:
    token_ids, tokens = _ordinary_ids(vocab_size), []
    for block in blocks:
        tokens += random.Random(f"block {block}").choices(token_ids, k=size)
    tokens += random.Random(f"rest {index}").choices(token_ids, k=max(length - len(tokens), 0))
    return tokens[:length]


def _prompts_in(file: str, encoding: str | None) -> Iterator[Any]:
    table = Table(StoragePath.of(file), ["prompt", "messages", "turns"], encoding)
    if table.path.suffix == ".txt":
        text = read_text(Path(file).expanduser(), encoding, advice=NAME_THE_ENCODING)
        yield from filter(str.strip, unfenced(text).split("\n"))
        return
    for record in table.whole_rows():
        if not (prompt := _prompt_of(record)):
            raise table.error(record, "the row has no prompt, messages or turns")
        yield prompt


def _prompt_of(record: Record) -> Any:
    match record.structured("messages"), record.structured("turns"):
        case [dict(), *_] as messages, _:
            return messages
        case _, [str(first), *_]:
            return [{"role": "user", "content": first}]
    return prompt if isinstance(prompt := record.get("prompt"), str | list) else None


def _ordinary_ids(vocab_size: int) -> range:
    return range(vocab_size // 30, vocab_size)  # special tokens tend to come first
