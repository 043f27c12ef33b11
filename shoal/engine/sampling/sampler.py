"""From hidden states to tokens and logprobs. All is queued on the device, and fetched at once."""

import hashlib
import math
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from shoal.engine.engine_spec import EngineSpec
from shoal.engine.messages import Request, TokenLogprob, Update
from shoal.engine.sampling.grammar_masks import GrammarMasks
from shoal.engine.sampling.penalties import Penalties
from shoal.engine.sequence import Sequence
from shoal.engine.step_plan import SCORED_ROWS, Chunk
from shoal.kernels import SamplingRow
from shoal.kernels.transfers import Download, download, upload

if TYPE_CHECKING:
    from llguidance import LLMatcher

_NOT_FINITE = "the model produced logits that are not finite"
_VECTOR_NOT_FINITE = "the model produced values that are not finite"
_GREEDY = SamplingRow(temperature=0, top_k=0, top_p=1, min_p=0, uniform=0)

Sampled = tuple[Chunk, Request, Update]


def draw(seed: int, choice: int, position: int) -> float:
    """A uniform number in [0, 1) that depends on these three alone."""
    digest = hashlib.blake2b(struct.pack("<3Q", seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


@dataclass(frozen=True)
class SamplerOutput:
    """A step's results, which may still be on their way."""

    chunks: list[Chunk]
    requests: list[Request]
    tokens: Tensor | None  # on the device, for the next step
    wait: Download
    dead_ends: dict[str, str]  # why a mask allows no token, by request id

    @cached_property
    def tables(self) -> dict[str, list[Any]]:
        """This is the engine's only wait for the device."""
        return self.wait()

    def sampled(self) -> list[Sampled]:
        """Each chunk, with its request and its update."""
        tables = self.tables
        tokens, scores = iter(tables.get("tokens", [])), iter(tables.get("scores", []))
        sampled, pooled = [], iter(tables.get("pooled", []))
        for chunk, request in zip(self.chunks, self.requests, strict=True):
            update, error = Update(request.id), None
            if chunk.scored:
                update.prompt_logprobs = _prompt_entries(chunk, request, tables)
                if any(math.isnan(entry.logprob) for entry in update.prompt_logprobs):
                    error = _NOT_FINITE
            if chunk.samples:
                update.token_ids.append(token := int(next(tokens)))
                if request.logprobs is not None:
                    update.logprobs = [_entry(token, next(scores), request.logprobs, request)]
                if token < 0:
                    error = _NOT_FINITE
            if chunk.pools:
                update.pooled = array("f", vector := next(pooled)).tobytes()
                if not math.isfinite(sum(vector)):
                    error = _VECTOR_NOT_FINITE
            if error:
                update = Update(request.id, error=error)
            elif request.id in self.dead_ends:
                update = Update(request.id, error=self.dead_ends[request.id], is_refusal=True)
            sampled.append((chunk, request, update))
        return sampled


class Sampler:
    """Turns a step's logits into tokens and logprobs, by each request's own settings."""

    def __init__(self, spec: EngineSpec) -> None:
        self._kernels, self._platform = spec.kernels, spec.platform
        self._penalties = Penalties(self._kernels, spec.max_sequences, spec.model.vocab_size)
        self.grammar_masks = GrammarMasks(self._platform, self._kernels.device)
        self._biases = WeakKeyDictionary[Sequence, tuple[np.ndarray, np.ndarray]]()  # ids, values

    def add(self, sequence: Sequence, matcher: "LLMatcher | None") -> None:
        """Note what it needs now, so that steps can pass over those that need nothing."""
        self._penalties.add(sequence)
        self.grammar_masks.add(sequence, matcher)

    def launch(
        self,
        chunks: list[Chunk],
        sequences: list[Sequence],
        logits: Iterator[Tensor],
        also: Mapping[str, Tensor] | None = None,  # to fetch in the same copy
    ) -> SamplerOutput:
        """`logits` are those of `rows_to_sample(chunks)`, after any pooled results."""
        tables, sampling, dead_ends = dict(also or {}), [], dict[str, str]()
        if any(chunk.pools for chunk in chunks):
            tables["pooled"] = next(logits)
        for chunk, sequence in zip(chunks, sequences, strict=True):
            if chunk.scored:
                tables[f"prompt {chunk.request_id}"] = self._score_prompt(chunk, sequence, logits)
            if chunk.samples:
                sampling.append((sequence, chunk.end))
        if sampling:
            sampled, dead_ends = self.sample(next(logits), sampling)
            tables |= sampled
        requests = [sequence.request for sequence in sequences]
        wait = download(self._platform, tables)
        return SamplerOutput(chunks, requests, tables.get("tokens"), wait, dead_ends)

    def needs_earlier_tokens(self, sequence: Sequence) -> bool:
        """Unless it does, one launch may sample at several of its positions."""
        return sequence.request.sampling.is_penalised or self.grammar_masks.masks(sequence)

    def forget_last_launch(self) -> None:
        """Its tokens are discarded, and the same positions will be sampled again."""
        self._penalties.forget()

    def sample(
        self, logits: Tensor, sampling: list[tuple[Sequence, int]]
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Each row comes with its sequence, and the position of the token to sample.

        Returns the tables to fetch, and the dead ends.
        """
        sequences = [sequence for sequence, _ in sampling]
        requests = [sequence.request for sequence in sequences]
        asking = [row for row, request in enumerate(requests) if request.logprobs is not None]
        logprobs = self._kernels.log_softmax(self._take(logits, asking)) if asking else None

        self._add_bias(logits, sequences)
        self._penalties.apply(logits, sequences)
        self._hide_padding(logits, requests)
        dead_ends = self.grammar_masks.apply(logits, sequences)
        tokens = self._kernels.sample(logits, [sampling_row(*pair) for pair in sampling])
        self._penalties.count(tokens)
        if logprobs is None:
            return {"tokens": tokens}, dead_ends
        askers = [requests[row] for row in asking]
        top = max(request.logprobs or 0 for request in askers)
        chosen = self._take(tokens, asking).clamp(min=0)
        return {"tokens": tokens, "scores": self._score(logprobs, chosen, top, askers)}, dead_ends

    def _score_prompt(self, chunk: Chunk, sequence: Sequence, logits: Iterator[Tensor]) -> Tensor:
        """Each position's rank, then its scores."""
        request, tables = sequence.request, []
        for first in chunk.scored[::SCORED_ROWS]:
            end = min(first + SCORED_ROWS, chunk.scored.stop)
            logprobs, top = self._kernels.log_softmax(next(logits)), request.prompt_logprobs or 0
            following = upload(self._platform, request.prompt[first + 1 : end + 1])
            scores = self._score(logprobs, following, top, [request] * (end - first))
            likelier = logprobs[:, : request.sampling.vocabulary] > scores[:, :1]
            ranks = likelier.sum(dim=1, keepdim=True, dtype=torch.float32) + 1
            tables.append(torch.cat([ranks, scores], dim=1))
        return torch.cat(tables)

    def _score(self, logprobs: Tensor, tokens: Tensor, top: int, requests: list[Request]) -> Tensor:
        """For each row: its token's logprob, then the `top` likeliest ids, then their logprobs."""
        columns = [logprobs.gather(1, tokens.long()[:, None])]
        if top:
            self._hide_padding(logprobs, requests)
            values, ids = self._kernels.top_k(logprobs, min(top, logprobs.shape[1]))
            columns += [ids.float(), values]
        return torch.cat(columns, dim=1)

    def _add_bias(self, logits: Tensor, sequences: list[Sequence]) -> None:
        cells, values = [], []
        for row, sequence in enumerate(sequences):
            if not (bias := sequence.request.sampling.logit_bias):
                continue
            if sequence not in self._biases:  # once, since it may cover the vocabulary
                self._biases[sequence] = np.array(list(bias)), np.array(list(bias.values()))
            cells.append(self._biases[sequence][0] + row * logits.shape[1])
            values.append(self._biases[sequence][1])
        if cells:
            places = upload(self._platform, np.concatenate(cells), np.int64)
            biases = upload(self._platform, np.concatenate(values), np.float32)
            logits.view(-1).index_add_(0, places, biases)

    def _hide_padding(self, logits: Tensor, requests: list[Request]) -> None:
        rows_by_size = defaultdict(list)
        for row, request in enumerate(requests):
            if (size := request.sampling.vocabulary) and size < logits.shape[1]:
                rows_by_size[size].append(row)
        for size, rows in rows_by_size.items():
            logits[:, size:].index_fill_(0, upload(self._platform, rows, np.int64), -torch.inf)

    def _take(self, tensor: Tensor, rows: list[int]) -> Tensor:
        is_all = len(rows) == len(tensor)
        return tensor if is_all else tensor.index_select(0, upload(self._platform, rows))


def sampling_row(sequence: Sequence, position: int) -> SamplingRow:
    rule = sequence.request.sampling
    if not rule.temperature:
        return _GREEDY
    uniform = draw(rule.seed, rule.choice, position)
    return SamplingRow(rule.temperature, rule.top_k, rule.top_p, rule.min_p, uniform)


def _prompt_entries(
    chunk: Chunk, request: Request, tables: Mapping[str, list[Any]]
) -> list[TokenLogprob]:
    rows = zip(chunk.scored, tables[f"prompt {request.id}"], strict=True)
    return [
        _entry(request.prompt[position + 1], row, request.prompt_logprobs, request, int(rank))
        for position, (rank, *row) in rows
    ]


def _entry(
    token: int, scores: list[Any], top: int | None, request: Request, rank: int | None = None
) -> TokenLogprob:
    listed = len(scores) // 2
    likeliest = zip(map(int, scores[1 : listed + 1]), scores[listed + 1 :], strict=True)
    count = min(top or 0, request.sampling.vocabulary or listed)
    return TokenLogprob(token, scores[0], list(likeliest)[:count], rank)
