"""One model, stepped by one thread: plan, run, sample, commit."""

import math
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor

from shoal.engine import sampler
from shoal.engine.blueprint import Blueprint
from shoal.engine.messages import Request, Stats, TokenLogprob, Update
from shoal.engine.runner import Runner
from shoal.engine.scheduler import Chunk, Scheduler
from shoal.models.checkpoint import Progress
from shoal.models.decoder import Decoder
from shoal.models.layers import LayerBuilder

_SCORED_ROWS = 64  # a prompt's logits are taken this many rows at a time, to bound memory
_NOT_FINITE = "the model produced logits that are not finite"


class Engine:
    def __init__(self, blueprint: Blueprint, progress: Progress = lambda _: None) -> None:
        config, max_model_len = blueprint.config, blueprint.limits.max_model_len
        build = LayerBuilder(blueprint.kernels, blueprint.dtype)
        self._kernels = blueprint.kernels
        self._model = Decoder(blueprint.model, build, max_model_len)
        blueprint.checkpoint.load(build.slots, progress)
        self._runner = Runner(self._model, config, blueprint.pages, max_model_len)
        self._scheduler = Scheduler(
            blueprint.pages, config.page_size, config.max_num_seqs, config.max_num_batched_tokens
        )

    @property
    def has_work(self) -> bool:
        return bool(self._scheduler.sequences)

    def stats(self) -> Stats:
        return self._scheduler.stats()

    def add(self, request: Request) -> None:
        self._scheduler.add(request)

    def abort(self, request_id: str) -> None:
        self._scheduler.remove(request_id)

    def step(self) -> list[Update]:
        """Run one batch. If that raises, the requests in the batch have been dropped."""
        with self._planned() as plan:
            hidden = self._runner.run(plan)
            ends = list(zip(plan, accumulate(len(chunk.token_ids) for chunk in plan), strict=True))
            last_rows = {chunk.request_id: end - 1 for chunk, end in ends if chunk.samples}
            sampled = self._sample(hidden, last_rows)
            updates = []
            for chunk, end in ends:
                update = sampled.get(chunk.request_id) or Update(chunk.request_id)
                self._finish_chunk(chunk, hidden[end - len(chunk.token_ids) : end], update)
                if update.token_ids or update.prompt_logprobs or update.is_last:
                    updates.append(update)
            return updates

    def logits(self, prompt: list[int]) -> Tensor:
        """[len(prompt), vocabulary]. The engine must have no other work."""
        # Asking for prompt logprobs keeps the prefix cache from skipping positions.
        self.add(Request(uuid.uuid4().hex, prompt, max_tokens=0, prompt_logprobs=0))
        pieces = []
        while self.has_work:
            with self._planned() as plan:
                pieces.append(self._model.head(self._runner.run(plan)))
                self._scheduler.commit(plan[0], None)
        return torch.cat(pieces)

    @contextmanager
    def _planned(self) -> Iterator[list[Chunk]]:
        plan = self._scheduler.plan()
        try:
            yield plan
        except BaseException:  # Ctrl-C too: the plan's pages are published, and may be unwritten
            for chunk in plan:
                self._scheduler.remove(chunk.request_id, keep_cached=False)
            raise

    def _sample(self, hidden: Tensor, row_of: dict[str, int]) -> dict[str, Update]:
        if not row_of:
            return {}
        sequences = [self._scheduler.sequences[request_id] for request_id in row_of]
        if len(row_of) < len(hidden):
            hidden = hidden[list(row_of.values())]
        logits = self._model.head(hidden)
        logprobs = {
            row: self._kernels.log_softmax(logits[row : row + 1])[0]
            for row, sequence in enumerate(sequences)
            if sequence.request.logprobs is not None
        }
        updates = {}
        for row, token in enumerate(sampler.sample(self._kernels, logits, sequences)):
            request = sequences[row].request
            update = updates[request.id] = Update(request.id)
            if token < 0:
                update.error = _NOT_FINITE
                continue
            update.token_ids = [token]
            if request.logprobs is not None:
                top, vocabulary = request.logprobs, request.sampling.vocabulary
                update.logprobs = [sampler.describe(logprobs[row], token, top, vocabulary)]
        return updates

    def _score_prompt(self, chunk: Chunk, hidden: Tensor, request: Request) -> list[TokenLogprob]:
        top, vocabulary = request.prompt_logprobs or 0, request.sampling.vocabulary
        entries = []
        for first in chunk.scored[::_SCORED_ROWS]:
            end = min(first + _SCORED_ROWS, chunk.scored.stop)
            logits = self._model.head(hidden[first - chunk.start : end - chunk.start])
            for position, row in enumerate(self._kernels.log_softmax(logits), first):
                entries.append(sampler.describe(row, request.prompt[position + 1], top, vocabulary))
        return entries

    def _finish_chunk(self, chunk: Chunk, hidden: Tensor, update: Update) -> None:
        sequence = self._scheduler.sequences[chunk.request_id]
        update.cached_tokens = sequence.cached_tokens
        update.prompt_logprobs = self._score_prompt(chunk, hidden, sequence.request)
        if any(math.isnan(entry.logprob) for entry in update.prompt_logprobs):
            update.error = _NOT_FINITE
        if update.error:
            self._scheduler.remove(chunk.request_id, keep_cached=False)
        else:
            token = update.token_ids[0] if chunk.samples else None
            update.finish_reason = self._scheduler.commit(chunk, token)
