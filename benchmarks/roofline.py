"""Counts a decode step's launches, bytes and host reads on the meta device, and gives its roofline.

It needs no GPU. docs/roofline.md explains the columns.
"""

import argparse
import json
import math
import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["TRITON_INTERPRET"] = "0"  # the interpreter has tiles of its own
sys.path.insert(0, str(Path(__file__).parents[1]))

import triton
from torch import Tensor
from torch.utils._pytree import tree_leaves
from triton.tools.tensor_descriptor import TensorDescriptor

from shoal.engine.engine import Engine
from shoal.engine.messages import Request
from tests.gpu.meta_device import Customs, imitate, imitation, start
from tests.published import DEEPSEEK_V3, LLAMA_8B, QWEN3_30B_A3B, first_layers, text_config

MODELS = {
    "Llama-3.1-8B": LLAMA_8B,
    "Qwen3.5-0.8B": text_config("Qwen3.5-0.8B"),
    "Qwen3.5-35B-A3B": text_config("Qwen3.5-35B-A3B"),
    "Qwen3-30B-A3B": QWEN3_30B_A3B,
    "gpt-oss-20b": text_config("gpt-oss-20b"),
    "DeepSeek-V3": DEEPSEEK_V3,
}
BATCHES, CONTEXT = (1, 32), 512
BYTES_A_SECOND, OPERATIONS_A_SECOND = 2970e9, 731e12  # as measured on an H100

_SCRATCH = ("partials", "counters")  # little of it is used, and that stays in the L2 cache
_MOST_ACTIVATION_BYTES = 64 << 20  # anything larger is a weight or a cache that has no rule


@dataclass
class Cost:
    """Of one launch. Bytes are those read or written, each counted once."""

    weights: float = 0
    cache: float = 0  # keys, values and recurrent state
    other: float = 0
    operations: float = 0

    @property
    def seconds(self) -> float:
        moved = self.weights + self.cache + self.other
        return max(moved / BYTES_A_SECOND, self.operations / OPERATIONS_A_SECOND)


@dataclass
class Step:
    """One row of the table."""

    model: str
    batch: int
    launches: int
    graphs: int
    host_reads: int
    weight_bytes: float
    cache_bytes: float
    other_bytes: float
    operations: float
    seconds: float


class Counter(Customs):
    """Notes the cost of all that is launched, by torch or by Triton, in a step of decodes."""

    def __init__(self, batch: int) -> None:
        super().__init__()
        self._batch, self.costs = batch, list[Cost]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, Tensor) and x.is_meta]
        if tensors and not (op.is_view or "empty" in op.name()):
            self.costs.append(Cost(other=_activation_bytes(op.name(), tensors)))
        return result

    def launch(self, kernel: triton.JITFunction, *values: Any, **named: Any) -> None:
        given = dict(zip(kernel.arg_names, values, strict=False)) | named
        given = {k: x.base if isinstance(x, TensorDescriptor) else x for k, x in given.items()}
        cost = _take_rules(kernel.__name__, given, self._batch)
        rest = [x for name, x in given.items() if isinstance(x, Tensor) and name not in _SCRATCH]
        cost.other += _activation_bytes(kernel.__name__, rest)
        self.costs.append(cost)


def _take_rules(kernel: str, given: dict[str, Any], batch: int) -> Cost:
    """The cost of the arguments that aren't simply moved once, whole. It removes them."""

    def rows(count: float, *names: str) -> float:
        """So many rows of each. A cache's row is a page."""
        tensors = [given.pop(name) for name in names]
        return sum(count * _bytes(x) / len(x) for x in tensors if x is not None)

    match kernel:
        case "_embed":
            return Cost(weights=rows(batch, "table"))
        case "_matmul":
            share, tokens = 1.0, len(given["x"])
            if given["starts"] is not None:  # the chance that some token chooses a given expert
                share = 1 - (1 - tokens / batch / given["COUNT"]) ** batch
            parts = [given.pop(name) for name in ("weight", "scales", "output_scales", "bias")]
            held = sum(_bytes(part) for part in parts if part is not None)
            return Cost(share * held, operations=2 * tokens * given["INPUTS"] * given["OUTPUTS"])
        case "_add_rms_norm":  # the residual stream is written back
            return Cost(other=0 if given["update"] is None else _bytes(given["residual"]))
        case "_rotate_and_store":
            pages = ("key_pages", "value_pages", "key_scales", "value_scales")
            written = rows(batch / given["PAGE"], *pages)
            return Cost(cache=written, other=rows(batch, "rope", "query_gains"))
        case "_store_latent":
            written = rows(batch / given["cache"].shape[2], "cache", "scales")
            return Cost(cache=written, other=rows(batch, "rope"))
        case "_attend":
            page, positions = given["PAGE"], min(CONTEXT, given["WINDOW"] or CONTEXT)
            pages = batch * (math.ceil(CONTEXT / page) - (CONTEXT - positions) // page)
            keys, values = rows(pages, "keys", "key_scales"), rows(pages, "values", "value_scales")
            cached = keys if given["TAIL"] else keys + values  # a latent's value is part of its key
            products = batch * positions * given["HEADS"] * (2 * given["DIM"] + given["TAIL"])
            return Cost(0, cached, pages * given.pop("page_table").itemsize, 2 * products)
        case "_convolve_first_tokens":  # a state is read and written
            values = batch * (given["TAPS"] - 1) * given["CHANNELS"]
            return Cost(cache=2 * values * given.pop("memory").itemsize)
        case "_scan":
            values = batch * given["HEADS"] * given["KEY_DIM"] * given["VALUE_DIM"]
            return Cost(cache=2 * values * given.pop("memory").itemsize)
        case "_keep_candidates" | "_draw":  # a greedy row is read once, for its peaks
            return Cost(other=rows(0, "logits", "kept"))
    return Cost()


def _activation_bytes(launch: str, tensors: list[Tensor]) -> int:
    sizes = list(map(_bytes, tensors))
    if max(sizes, default=0) > _MOST_ACTIVATION_BYTES:
        raise ValueError(f"{launch} needs a rule for the part of its tensors that it reads")
    return sum(sizes)


def _bytes(tensor: Tensor) -> int:
    """An axis that is broadcast counts once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.itemsize


def count_step(model: str, engine: Engine, batch: int) -> Step:
    """A step that follows another. A graph's launches are the same at any context."""
    for index in range(batch):
        engine.add(Request(str(index), [index], 4))
    with Customs():
        for _ in range(2):
            engine.step()
    imitation.log.clear()
    counter = Counter(batch)
    with (
        counter,
        mock.patch.object(triton.JITFunction, "run", autospec=True, side_effect=counter.launch),
        mock.patch.object(imitation, "_overwrite"),  # no real graph copies its results
    ):
        tokens = sum(len(update.token_ids) for update in engine.step())
    assert tokens == batch
    events = [event for event, _ in imitation.log]
    reads = sum(n for what, n in counter.crossings.items() if what != "queued copy to meta")
    reads += sum(event.startswith(("wait", "synchronise")) for event in events)
    with Customs():
        list(engine.run())
    parts = ("weights", "cache", "other", "operations", "seconds")
    totals = (sum(getattr(cost, part) for cost in counter.costs) for part in parts)
    # The tokens' own copy and wait are left out.
    return Step(model, batch, len(counter.costs), events.count("replay"), reads - 2, *totals)


def print_table(steps: list[Step]) -> None:
    columns = ["Model", "Batch", "Launches", "Host reads", "Weights, MB", "Cache, MB", "Other, MB"]
    columns += ["GFLOP", "Step, ms", "Tokens/s"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for step in steps:
        sizes = (step.weight_bytes, step.cache_bytes, step.other_bytes)
        cells = [step.model, step.batch, f"{step.launches:,}", step.host_reads]
        cells += [*(f"{size / 1e6:,.0f}" for size in sizes), f"{step.operations / 1e9:,.1f}"]
        cells += [f"{step.seconds * 1e3:.2f}", f"{step.batch / step.seconds:,.0f}"]
        print(f"| {' | '.join(map(str, cells))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layers", type=int, help="keep only the first so many")
    parser.add_argument("--json", action="store_true")
    options, steps = parser.parse_args(), list[Step]()
    platform = imitate("sm_90", lambda *_, **__: None, memory_bytes=1 << 40)  # any model fits
    sizes = dict.fromkeys(["max_num_seqs", "max_num_batched_tokens"], max(BATCHES))
    for name in options.models:
        config = first_layers(MODELS[name], options.layers or MODELS[name]["num_hidden_layers"])
        with start(platform, config, max_model_len=CONTEXT, **sizes) as llm:
            steps += [count_step(name, llm._engine, batch) for batch in BATCHES]
    if options.json:
        print(json.dumps(list(map(asdict, steps))))
    else:
        print_table(steps)


if __name__ == "__main__":
    main()
