"""Decode and prefill on random bf16 weights, as shares of the device's measured ceilings."""

import json
import math
import random
import statistics
import tempfile
import time
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from gpu.shapes import Setup, Shape
from shoal.engine.checks.findings import Finding, Verdict
from shoal.engine.engine import Engine
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.messages import Request
from shoal.tools.ceilings import arithmetic_rate, memory_bandwidth

_WARM_UP_STEPS = 2
_PREFILL_ROUNDS = 4  # the first is a warm-up


def measure(setup: Setup, variant: str = "") -> Iterator[Finding]:
    platform, shape = setup.platform, setup.shape
    bandwidth = memory_bandwidth(platform)
    rate = arithmetic_rate(
        platform, torch.bfloat16 if platform.device_type != "cpu" else torch.float32
    )
    subject = Transformers(setup) if variant == "transformers" else Shoal(setup, variant)

    def decode(batch: int) -> tuple[Verdict, str]:
        seconds, cached_tokens = subject.decode_step(batch)
        share = (
            _decode_bytes(shape, cached_tokens, 5 if variant == "int4" else 16)
            / seconds
            / bandwidth
        )
        speed = f"{seconds * 1000:8.2f} ms a step, {batch / seconds:7,.0f} tokens/s"
        return "", f"{speed}, {share:.0%} of memory bandwidth"

    def prefill() -> tuple[Verdict, str]:
        seconds = statistics.median([subject.prefill() for _ in range(_PREFILL_ROUNDS)][1:])
        share = _prefill_operations(shape) / seconds / rate
        speed = f"{seconds * 1000:8.2f} ms in all, {shape.prefill_tokens / seconds:7,.0f} tokens/s"
        return "", f"{speed}, {share:.0%} of the matmul rate"

    for batch in shape.batches:
        yield Finding.of(f"decode, batch {batch:>3}: {subject.name}", partial(decode, batch))
    yield Finding.of(f"prefill, {shape.prefill_tokens} tokens: {subject.name}", prefill)


class Shoal:
    """The whole engine, scheduler and sampler included, with greedy requests."""

    def __init__(self, setup: Setup, variant: str) -> None:
        self.name, self._shape = f"Shoal {variant}".strip(), setup.shape
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(setup.shape.model))
            config = setup.config(
                folder,
                load_format="dummy",
                exact=variant == "exact",
                quantization="int4" if variant == "int4" else None,
            )
            self._engine = Engine(EngineSpec.resolve(config))

    def decode_step(self, batch: int) -> tuple[float, float]:
        """The seconds that a step takes, and the tokens that it reads from the cache."""
        shape, engine = self._shape, self._engine
        ramp = math.ceil(batch * shape.context_tokens / (shape.prefill_tokens - batch))
        ids = [
            self._add(shape.context_tokens, ramp + 2 * shape.decode_steps + 8) for _ in range(batch)
        ]
        try:
            produced = sum(len(engine.step()) for _ in range(ramp + _WARM_UP_STEPS))
            began = time.perf_counter()
            timed = sum(len(engine.step()) for _ in range(shape.decode_steps))
            seconds = (time.perf_counter() - began) / shape.decode_steps
        finally:
            for request_id in ids:
                engine.abort(request_id)
        assert timed == batch * shape.decode_steps, "the batch didn't fit, or a request failed"
        return seconds, batch * shape.context_tokens + produced + timed / 2

    def prefill(self) -> float:
        self._engine.step()  # finishes any step left in flight
        began = time.perf_counter()
        self._add(self._shape.prefill_tokens, 1)
        while not (updates := self._engine.step()):
            pass
        assert not updates[0].error, updates[0].error
        return time.perf_counter() - began

    def _add(self, prompt_tokens: int, max_tokens: int) -> str:
        prompt = random.choices(range(self._shape.model["vocab_size"]), k=prompt_tokens)
        self._engine.add(request := Request(uuid.uuid4().hex, prompt, max_tokens))
        return request.id


class Transformers:
    """Eager, with its dynamic cache, and SDPA without cuDNN, which plans anew for each length."""

    name = "transformers"

    def __init__(self, setup: Setup) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.backends.cuda.enable_cudnn_sdp(False)
        self._shape, self._platform = setup.shape, setup.platform
        config = AutoConfig.for_model(**setup.shape.model)
        with setup.platform.device:
            self._model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    @torch.inference_mode()
    def decode_step(self, batch: int) -> tuple[float, float]:
        shape, cache = self._shape, None
        tokens = self._prompts(batch, shape.context_tokens)
        for step in range(_WARM_UP_STEPS + shape.decode_steps):
            if step == _WARM_UP_STEPS:
                began = self._now()
            # The cache goes by position, since its name differs between versions.
            logits, cache = self._model(tokens, None, None, cache, logits_to_keep=1)[:2]
            tokens = logits.argmax(dim=-1)
        seconds = (self._now() - began) / shape.decode_steps
        return seconds, batch * (shape.context_tokens + _WARM_UP_STEPS + shape.decode_steps / 2)

    @torch.inference_mode()
    def prefill(self) -> float:
        tokens, began = self._prompts(1, self._shape.prefill_tokens), self._now()
        self._model(tokens, logits_to_keep=1).logits.argmax(dim=-1)
        return self._now() - began

    def _prompts(self, batch: int, length: int) -> torch.Tensor:
        vocabulary = self._shape.model["vocab_size"]
        return torch.randint(vocabulary, (batch, length), device=self._platform.device)

    def _now(self) -> float:
        self._platform.module.synchronize()
        return time.perf_counter()


def _layer_weights(shape: Shape) -> int:
    model = shape.model
    heads = 2 * model["num_attention_heads"] + 2 * model["num_key_value_heads"]
    width = heads * model["head_dim"] + 3 * model["intermediate_size"]
    return model["num_hidden_layers"] * model["hidden_size"] * width


def _decode_bytes(shape: Shape, cached_tokens: float, weight_bits: int) -> float:
    """What a step must read: the layers, the head and the cache, but not the embedding."""
    model = shape.model
    per_token = 2 * model["num_hidden_layers"] * model["num_key_value_heads"] * model["head_dim"]
    head = model["vocab_size"] * model["hidden_size"]
    return _layer_weights(shape) * weight_bits / 8 + 2 * (head + cached_tokens * per_token)


def _prefill_operations(shape: Shape) -> int:
    """The layers' matmuls, and the causal half of attention's two."""
    model, tokens = shape.model, shape.prefill_tokens
    attended = model["num_hidden_layers"] * model["num_attention_heads"] * model["head_dim"]
    return 2 * tokens * (_layer_weights(shape) + tokens * attended)
