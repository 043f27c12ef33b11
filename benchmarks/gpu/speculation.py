"""The stages that replay speculative steps as graphs, on small models with random weights."""

import json
import random
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

from gpu.checks import never_waits, same_bits, small_llm
from gpu.shapes import Setup, Shape
from shoal import LLM, SamplingParams
from shoal.engine.checks.findings import Finding, Verdict, verdict
from shoal.engine.spec_decode.spec_decoder import StepCosts
from shoal.engine.worker.model_runner import ModelRunner
from shoal.kernels.graphs import GraphRecorder

# Random models agree only by luck. A draft uses its request's own draw, so it is often right where
# the temperature is high. A text of one or two tokens repeats itself.
_SETTINGS: list[dict[str, Any]] = [
    {"temperature": 50},
    {"temperature": 50, "logit_bias": {5: 100, 7: 100}, "top_k": 2},
    {"temperature": 50, "frequency_penalty": 0.5},
    {"temperature": 0, "logit_bias": {5: 100}},
]


def replay(setup: Setup, proposer: str) -> Iterator[Finding]:
    """`proposer` is mtp, draft or ngram."""
    name, shape = f"{proposer} speculation", setup.shape
    if not GraphRecorder.is_supported(setup.platform):
        yield Finding(name, "skipped", "this device has no graphs")
        return
    sequences, step_tokens = min(max(shape.batches), 8), min(shape.prefill_tokens, 64)
    draw, module = random.Random(0), setup.platform.module
    prompts = [draw.choices([5, 7], k=2 + n * shape.context_tokens // 64) for n in range(sequences)]
    params = [
        SamplingParams(
            seed=n, max_tokens=shape.decode_steps + 4 + n, logprobs=1, **_SETTINGS[n % 4]
        )
        for n in range(sequences)
    ]

    def start(**changes: Any) -> LLM:
        sizes = {"max_num_seqs": sequences, "max_num_batched_tokens": step_tokens}
        options = {"load_format": "dummy", "exact": True, "max_model_len": 128} | sizes | changes
        return small_llm(setup, target, **options)

    def answers(llm: LLM) -> list[Any]:
        """In a batch, and then alone, where a sequence gets more draft tokens."""
        results = llm.generate(prompts, params) + llm.generate(prompts[0], params[0])
        return [result.logprobs for result in results]

    def drafts() -> tuple[Verdict, str]:
        accepted, drafted = stats.accepted_tokens, stats.guessed_tokens
        return verdict(0 < accepted < drafted), f"{accepted} of {drafted} draft tokens accepted"

    def graphs() -> tuple[Verdict, str]:
        is_right = replays.call_count >= stats.steps and not passes.called
        counts = f"{replays.call_count} replays in {stats.steps} steps"
        return verdict(is_right), f"{counts}, and {passes.call_count} passes run or captured anew"

    def one_wait() -> tuple[Verdict, str]:
        before = llm.stats()
        with _counting(module.Event, "synchronize") as waits:
            llm.generate(prompts[:2], params[:2])
        steps = llm.stats().steps - before.steps
        is_right = waits.call_count == steps and llm.stats().guessed_tokens > before.guessed_tokens
        return verdict(is_right), f"{waits.call_count} waits in {steps} steps"

    # At a rate of 0, every draft is worth its time.
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(StepCosts, "rate", 0):
        target, speculate = _write_models(shape, proposer, Path(folder))
        llm = start(speculate=speculate)
        with (
            _counting(module.CUDAGraph, "replay") as replays,
            _counting(ModelRunner, "_forward") as passes,
        ):
            replayed, stats = answers(llm), llm.stats()
        rows = {
            "accepts and rejects": drafts,
            "only replays": graphs,
            "against eager, exact": lambda: same_bits(
                replayed, answers(start(speculate=speculate, enforce_eager=True))
            ),
            "against none, exact": lambda: same_bits(replayed, answers(start(enforce_eager=True))),
            "one wait in a step": one_wait,
            "no stray synchronisation": lambda: never_waits(setup, lambda: answers(llm)),
        }
        yield from (Finding.of(f"{name}: {row}", check) for row, check in rows.items())


def _write_models(shape: Shape, proposer: str, folder: Path) -> tuple[str, str]:
    """Returns the options `model` and `speculate`."""

    def write(name: str, config: dict[str, Any]) -> str:
        (folder / name).mkdir()
        config = config | {"vocab_size": min(config["vocab_size"], 1024)}
        (folder / name / "config.json").write_text(json.dumps(config))
        return str(folder / name)

    mixture, one_layer = shape.others["Qwen3-30B-A3B"], {"num_hidden_layers": 1}
    if proposer == "draft":
        draft = shape.model | shape.shrunk | one_layer
        return write("target", mixture | one_layer), write("draft", draft)
    hybrid = shape.others["Qwen3.5-0.8B"] | {"num_hidden_layers": 2, "full_attention_interval": 2}
    if proposer == "mtp":
        width = mixture["moe_intermediate_size"]
        hybrid |= {key: value for key, value in mixture.items() if "moe" in key or "experts" in key}
        hybrid |= {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": width}
    return write("target", hybrid), proposer


def _counting(owner: type, method: str) -> AbstractContextManager[mock.Mock]:
    return mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))
