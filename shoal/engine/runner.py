"""Runs a plan through the model."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from shoal.config import EngineConfig
from shoal.engine.scheduler import Chunk
from shoal.kernels import Batch
from shoal.models.decoder import Decoder


class Runner:
    """Owns the KV cache, and the input buffers that recorded steps read."""

    def __init__(
        self, model: Decoder, config: EngineConfig, pages: int, max_model_len: int
    ) -> None:
        self._model = model
        self._page_size = config.page_size
        self._cache = model.new_cache(pages, config.page_size)
        buffer = partial(torch.zeros, dtype=torch.int32, device=model.kernels.device)
        self._per_token = buffer(3, config.max_num_batched_tokens)
        self._query_starts = buffer(config.max_num_seqs + 1)
        self._page_table = buffer(config.max_num_seqs, math.ceil(max_model_len / config.page_size))
        self._decode_steps: dict[int, Callable[[], Tensor]] = {}  # by batch size

    def run(self, plan: list[Chunk]) -> Tensor:
        """Hidden states for the plan's tokens, in order. They are good until the next run."""
        tokens, sequences = self._fill_buffers(plan), len(plan)
        if tokens > sequences:
            return self._record(tokens, sequences)()
        if sequences not in self._decode_steps:
            self._decode_steps[sequences] = self._record(tokens, sequences)
        return self._decode_steps[sequences]()

    def _fill_buffers(self, plan: list[Chunk]) -> int:
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        query_starts = [0]
        page_table, size = self._page_table.numpy(), self._page_size
        for row, chunk in enumerate(plan):
            span = range(chunk.start, chunk.start + len(chunk.token_ids))
            token_ids += chunk.token_ids
            positions += span
            slots += [chunk.pages[position // size] * size + position % size for position in span]
            query_starts.append(len(token_ids))
            page_table[row, : len(chunk.pages)] = chunk.pages
        self._per_token.numpy()[:, : len(token_ids)] = token_ids, positions, slots
        self._query_starts.numpy()[: len(query_starts)] = query_starts
        return len(token_ids)

    def _record(self, tokens: int, sequences: int) -> Callable[[], Tensor]:
        token_ids, positions, slots = self._per_token[:, :tokens]
        query_starts, page_table = self._query_starts[: sequences + 1], self._page_table[:sequences]
        batch = Batch(token_ids, positions, slots, query_starts, page_table)
        return self._model.kernels.record(partial(self._model, batch, self._cache))
