"""The least time that a CPU's memory and arithmetic allow for a workload."""

import math
from typing import Any

import torch

from shoal.config import EngineConfig
from shoal.engine.engine_spec import EngineSpec
from shoal.kernels import Weight
from shoal.kernels.platforms import CPU
from shoal.tools.bench import Workload
from shoal.tools.ceilings import arithmetic_rate, memory_bandwidth


class Floors:
    """Each product counts at the rate of its type, which a gain gives as a multiple of fp32's."""

    def __init__(
        self,
        options: dict[str, Any],
        gigabytes: float | None,
        gigaflops: float | None,
        int16_gain: float,
        byte_gain: float = 4,
    ) -> None:
        spec = EngineSpec.resolve(EngineConfig.parse(options))
        self._model, self._weights = spec.model, spec.meta_model.weights
        self._int16_gain, self._byte_gain = int16_gain, byte_gain
        self._int8_activation_kinds = spec.kernels.int8_activation_kinds
        self._attention_gain = int16_gain if spec.layout.kv_dtype == torch.int16 else 1
        self._token_bytes = spec.token_bytes
        self._state_bytes = 4 * sum(spec.meta_model.cache.state_values)
        self._bits = spec.kernels.resident_bits(spec.source.dtype)
        self._bandwidth = gigabytes * 1e9 if gigabytes else memory_bandwidth(CPU)
        self._rate = gigaflops * 1e9 if gigaflops else arithmetic_rate(CPU, torch.float32)

    def of(self, workload: Workload) -> float:
        shared, streams = workload.shared_tokens, workload.concurrency
        prompt = shared + workload.prompt_tokens
        wave = streams * self._arithmetic(range(shared, prompt))
        for position in range(prompt, prompt + workload.new_tokens - 1):
            reading = self.decode_seconds(streams, shared + streams * (position - shared))
            wave += max(reading, streams * self._arithmetic(range(position, position + 1)))
        return self._arithmetic(range(shared)) + math.ceil(workload.requests / streams) * wave

    def decode_seconds(self, streams: int, cached_tokens: int) -> float:
        """To read what one step needs."""
        cached = cached_tokens * self._token_bytes + streams * self._state_bytes
        return (self._weight_bytes(streams) + cached) / self._bandwidth

    def _arithmetic(self, positions: range) -> float:
        """Only the last of them goes through the head."""
        model, chosen = self._model, self._model.experts and self._model.experts.routing.chosen
        body = [each for each in self._weights if each.outputs != model.vocab_size]
        head = next(each for each in reversed(self._weights) if each.outputs == model.vocab_size)
        per_token = sum(self._products(w) * (chosen if w.count > 1 else 1) for w in body)
        products = len(positions) * per_token + bool(positions) * self._products(head)
        width = model.num_hidden_layers * model.num_attention_heads * model.head_dim
        return (2 * products + 4 * width * sum(positions) / self._attention_gain) / self._rate

    def _products(self, weight: Weight) -> float:
        """For one row and one matrix, as so many in fp32."""
        packing = weight.packing
        in_bytes = (
            packing and packing.int8_activations and packing.kind in self._int8_activation_kinds
        )
        return weight.outputs * weight.inputs / (self._byte_gain if in_bytes else self._int16_gain)

    def _weight_bytes(self, tokens: int) -> float:
        """Of the experts, those that so many tokens choose, if they choose evenly."""
        total = 0.0
        # An embedding is only looked up, unless it is the head too.
        for weight in self._weights[not self._model.tie_word_embeddings :]:
            count, packing = weight.count, weight.packing
            if count > 1:
                count *= 1 - (1 - self._model.experts.routing.chosen / count) ** tokens
            row = packing.row_bytes(weight.inputs) if packing else weight.inputs * self._bits / 8
            total += count * weight.outputs * row
        return total
