"""Perplexity and memory of a model in each quantisation and KV type, as docs/models.md gives.

Each runs in a process of its own, so that its resident memory can be read.
"""

import argparse
import math
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from shoal import LLM, SamplingParams
from shoal.config import EngineConfig
from shoal.engine.engine import Engine
from shoal.engine.engine_spec import EngineSpec
from shoal.kernels import Kernels, Packing
from shoal.tools.convert import convert

WINDOWS, WINDOW_TOKENS = 8, 512
FP8_ON_A_GPU = "fp8, with activations in fp8"


def measure(options: dict[str, Any], text: str) -> tuple[float, float, float]:
    """Perplexity; the weights' bytes as calculated; and the growth of the process on loading."""
    spec = EngineSpec.resolve(EngineConfig(**options, max_model_len=2))
    before = psutil.Process().memory_info().rss
    engine = Engine(spec)
    growth = psutil.Process().memory_info().rss - before
    del engine

    with LLM(**options) as llm:
        tokens = llm.encode(text[: WINDOWS * WINDOW_TOKENS * 6])
        windows = [tokens[n * WINDOW_TOKENS : (n + 1) * WINDOW_TOKENS] for n in range(WINDOWS)]
        results = llm.generate(windows, SamplingParams(max_tokens=0, prompt_logprobs=0))
    logprobs = [entry.logprob for result in results for entry in result.prompt_logprobs]
    return math.exp(-sum(logprobs) / len(logprobs)), spec.weight_bytes, growth


def measure_with_fp8_activations(options: dict[str, Any], text: str) -> tuple[float, float, float]:
    """The reference kernels can round them as a GPU with FP8 tensor cores does."""

    def held_as(_: Kernels, packing: Packing, inputs: int) -> Packing:
        return replace(packing, fp8_activations=True)

    with mock.patch.object(Kernels, "held_as", held_as):
        return measure(options | {"kernels": "reference"}, text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", type=Path, help="its start is scored, and its second half calibrates"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8")

    with tempfile.TemporaryDirectory() as scratch:
        sample, calibrated = Path(scratch, "sample.txt"), Path(scratch, "model")
        sample.write_text(text[len(text) // 2 :], encoding="utf-8")
        convert(EngineConfig(model=options.model, quantization="int4"), calibrated, sample)
        rows = {str(kind): {"quantization": kind} for kind in (None, "int8", "w8a8", "fp8", "int4")}
        rows[FP8_ON_A_GPU] = rows["fp8"]
        rows["int4, no int8_compute"] = {"quantization": "int4", "int8_compute": False}
        rows |= {
            f"{kind}, input_scales": rows[kind] | {"input_scales": True}
            for kind in ("int8", "w8a8", "fp8", "int4")
        }
        rows["int4, calibrated"] = {"model": str(calibrated)}
        rows |= {
            f"{kind} KV cache": {"kv_cache_dtype": kind} for kind in ("float16", "int8", "fp8")
        }
        print(
            "| Quantisation | Perplexity | Weights | Memory taken on loading |\n|---|---|---|---|"
        )
        for name, row in rows.items():
            own = {"model": options.model} | row
            run = measure_with_fp8_activations if name == FP8_ON_A_GPU else measure
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                perplexity, weights, growth = process.submit(run, own, text).result()
            print(f"| {name} | {perplexity:.2f} | {weights / 1e6:.0f} MB | {growth / 1e6:.0f} MB |")


if __name__ == "__main__":
    main()
