"""Decode and prefill on random weights, as shares of the device's measured ceilings."""

import gc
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
from typing import NamedTuple

import torch

from gpu.shapes import Setup, Shape
from shoal.engine.checks.findings import Finding, Verdict
from shoal.engine.engine import Engine
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.messages import Request, Sampling
from shoal.tools.ceilings import arithmetic_rate, memory_bandwidth

_WARM_UP_STEPS = 2
_PREFILL_ROUNDS = 4  # the first is a warm-up
_WEIGHT_BITS = {"int4": 5, "fp8": 8}  # with their scales


def measure(setup: Setup, variant: str = "") -> Iterator[Finding]:
    """`variant` is another model's name, or else a way to run Llama."""
    platform, shape, is_llama = setup.platform, setup.shape, variant not in setup.shape.others
    bandwidth = memory_bandwidth(platform)
    rate = arithmetic_rate(
        platform, torch.bfloat16 if platform.device_type != "cpu" else torch.float32
    )
    began = time.perf_counter()
    subject = Transformers(setup) if variant == "transformers" else Shoal(setup, variant)
    start = f"{time.perf_counter() - began:8.0f} s"
    if isinstance(subject, Shoal):
        start += f", with {len(subject.engine.spec.kernels.tuned_tiles)} tuned tiles"
    yield Finding(f"start: {subject.name}", "", start)

    def decode(batch: int) -> tuple[Verdict, str]:
        seconds, cached_tokens = subject.decode_step(batch)
        read = _decode_bytes(shape, cached_tokens, _WEIGHT_BITS.get(variant, 16))
        speed = f"{seconds * 1000:8.2f} ms a step, {batch / seconds:7,.0f} tokens/s"
        return "", speed + f", {read / seconds / bandwidth:.0%} of memory bandwidth" * is_llama

    def prefill(tokens: int, rounds: int = _PREFILL_ROUNDS) -> tuple[Verdict, str]:
        seconds = statistics.median([subject.prefill(tokens) for _ in range(rounds)][rounds > 1 :])
        share = _prefill_operations(shape, tokens) / seconds / rate
        speed = f"{seconds * 1000:8.2f} ms in all, {tokens / seconds:7,.0f} tokens/s"
        return "", speed + f", {share:.0%} of the bf16 matmul rate" * is_llama

    rows = {f"decode, batch {batch:>3}": partial(decode, batch) for batch in shape.batches}
    rows[f"prefill, {shape.prefill_tokens} tokens"] = partial(prefill, shape.prefill_tokens)
    if isinstance(subject, Shoal):
        rows[f"prefill, {shape.long_tokens} tokens"] = partial(prefill, shape.long_tokens, 1)
        rows["a short turn after that"] = subject.short_turn
        rows["offline"] = subject.offline
    yield from (Finding.of(f"{name}: {subject.name}", row) for name, row in rows.items())


class Shoal:
    """The whole engine, scheduler and sampler included. Requests are greedy, except offline."""

    def __init__(self, setup: Setup, variant: str, **changes: int) -> None:
        shape = self._shape = setup.shape
        self.name = variant if variant in shape.others else f"Shoal {variant}".strip()
        self._model, self._prompt = shape.others.get(variant, shape.model), list[int]()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(self._model))
            config = setup.config(
                folder,
                load_format="dummy",
                exact=variant == "exact",
                quantization=variant if variant in _WEIGHT_BITS else None,
                gpu_memory_utilization=0.97,  # Qwen3-30B-A3B's largest batch needs it
                **{"max_model_len": shape.long_tokens + shape.prefill_tokens} | changes,
            )
            self.engine = Engine(EngineSpec.resolve(config))
        gc.freeze()  # as a replica does

    def decode_step(self, batch: int) -> tuple[float, float]:
        """The seconds that a step takes, and the tokens that it reads from the cache."""
        shape, engine = self._shape, self.engine
        longest = 2 * math.ceil(batch * shape.context_tokens / (shape.prefill_tokens - batch))
        longest += 2 * shape.decode_steps + 8
        ids = [self._add(self._tokens(shape.context_tokens), longest) for _ in range(batch)]
        try:
            counts = [len(engine.step())]
            while counts[-_WARM_UP_STEPS:] != [batch] * _WARM_UP_STEPS and engine.has_work:
                counts.append(len(engine.step()))
            began = time.perf_counter()
            timed = sum(len(engine.step()) for _ in range(shape.decode_steps))
            seconds = (time.perf_counter() - began) / shape.decode_steps
        finally:
            for request_id in ids:
                engine.abort(request_id)
        assert timed == batch * shape.decode_steps, "the batch didn't fit, or a request failed"
        return seconds, batch * shape.context_tokens + sum(counts) + timed / 2

    def prefill(self, tokens: int) -> float:
        self._prompt = self._tokens(tokens)
        return self._first_token(self._prompt).seconds

    def short_turn(self) -> tuple[Verdict, str]:
        """The last prompt again, which is in the cache, and a few tokens more."""
        tokens = self._shape.context_tokens // 8 + 1
        prompts = [self._prompt + self._tokens(tokens) for _ in range(_PREFILL_ROUNDS)]
        seconds, cached = sorted(map(self._first_token, prompts))[_PREFILL_ROUNDS // 2]
        computed = len(prompts[0]) - cached
        return "", f"{seconds * 1000:8.2f} ms to its first token, with {computed} tokens to compute"

    def offline(self) -> tuple[Verdict, str]:
        total, made = self.offline_rates()
        return "", f"{total:8,.0f} tokens/s with the prompts, {made:,.0f} without"

    def offline_rates(self) -> tuple[float, float]:
        """Twice as many requests as run at once, all there at the start, and sampled."""
        draw, count = random.Random(0), 2 * max(self._shape.batches)
        prompts, answers = (draw.choices(self._shape.offline_tokens, k=count) for _ in range(2))
        inputs = list(map(self._tokens, prompts))
        began = time.perf_counter()
        for seed, (prompt, length) in enumerate(zip(inputs, answers, strict=True)):
            self._add(prompt, length, Sampling(seed, temperature=1))
        made = sum(len(update.token_ids) for news in self.engine.run() for update in news)
        seconds = time.perf_counter() - began
        assert made == sum(answers), "a request failed"
        return (sum(prompts) + made) / seconds, made / seconds

    def _first_token(self, prompt: list[int]) -> "_FirstToken":
        self.engine.step()  # finishes any step left in flight
        began = time.perf_counter()
        self._add(prompt, 1)
        while not (updates := self.engine.step()):
            pass
        assert not updates[0].error, updates[0].error
        return _FirstToken(time.perf_counter() - began, updates[0].cached_tokens)

    def _tokens(self, count: int) -> list[int]:
        return random.choices(range(self._model["vocab_size"]), k=count)

    def _add(self, prompt: list[int], max_tokens: int, sampling: Sampling | None = None) -> str:
        request = Request(uuid.uuid4().hex, prompt, max_tokens, sampling or Sampling())
        self.engine.add(request)
        return request.id


class _FirstToken(NamedTuple):
    seconds: float
    cached_tokens: int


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
    def prefill(self, length: int) -> float:
        tokens, began = self._prompts(1, length), self._now()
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


def _prefill_operations(shape: Shape, tokens: int) -> int:
    """The layers' matmuls, and the causal half of attention's two."""
    model = shape.model
    attended = model["num_hidden_layers"] * model["num_attention_heads"] * model["head_dim"]
    return 2 * tokens * (_layer_weights(shape) + tokens * attended)
