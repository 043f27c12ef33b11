"""Draft tokens from a small model, which runs in an engine of its own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Protocol

import torch

from shoal.engine.engine_spec import EngineSpec
from shoal.engine.messages import Limits, Request
from shoal.engine.sequence import Sequence
from shoal.engine.spec_decode.draft_samples import DraftSamples
from shoal.engine.spec_decode.proposer import DraftBudget, DraftDepth
from shoal.engine.step_plan import MOST_DRAFT_TOKENS
from shoal.engine.step_timer import StepTimer
from shoal.errors import ShoalError

_DRAFT_POOL_TOKENS = 16_384


class DraftEngine(Protocol):
    """What the proposer needs of the `Engine` that runs its model."""

    limits: Limits
    timer: StepTimer

    def add(self, request: Request) -> None: ...
    def abort(self, request_id: str) -> None: ...
    def rewrite(self, request_id: str, first: int, tokens: list[int], agreed: int) -> None: ...
    def draft(self, samples: DraftSamples) -> dict[str, int]: ...


def draft_spec(spec: EngineSpec) -> EngineSpec:
    config = spec.config
    tokens = min(_DRAFT_POOL_TOKENS, config.kv_cache_tokens or math.inf)
    named = {"model": config.draft_model, "revision": config.draft_revision}
    own = named | {
        "kv_cache_tokens": tokens,
        "enable_prefix_caching": False,  # drafts are rewritten
        "max_num_seqs": min(spec.max_sequences, MOST_DRAFT_TOKENS),  # each gets a token or more
    }
    unset = dict.fromkeys(("speculate", "quantization", "int8_compute", "max_model_len"))
    usual = unset | {"kv_cache": "paged", "lora_modules": {}, "input_scales": False}
    alone = {"tp": 1, "ep": 0, "redundant_experts": 0, "pp": 1, "pp_layers": None}
    alone |= {"dp_attention": False, "max_images": 0, "max_loras": 0}
    try:
        draft = EngineSpec.resolve(config.model_copy(update=own | usual | alone))
    except ShoalError as error:
        raise ShoalError(f"speculate must be 'ngram', 'mtp' or a model: {error}") from None
    if draft.state_pages:
        raise ShoalError(
            f"{config.draft_model} has recurrent layers, so it can't be a draft model: "
            "set speculate to 'mtp' or 'ngram'"
        )
    size, wanted = draft.model.vocab_size, spec.model.vocab_size
    if abs(size - wanted) > wanted / 100:  # embeddings may be padded differently
        raise ShoalError(
            f"the draft model needs the same tokenizer, but has {size:,} tokens where "
            f"{config.model} has {wanted:,}"
        )
    return replace(draft, is_draft=True)


@dataclass
class _Draft:
    """The draft model's request for one sequence."""

    id: str
    copied: int  # of the sequence's tokens, when it last went on from them
    agreed: int  # those, and its draft tokens since that proved right
    tokens: list[int] = field(default_factory=list)  # that follow those, and are yet to be judged


class DraftModelProposer:
    """Proposes what a draft model samples. It uses each request's own draws, to agree often."""

    def __init__(self, engine: DraftEngine, vocab_size: int) -> None:
        self._engine, self._vocab_size = engine, min(vocab_size, engine.limits.vocab_size)
        self._drafts: dict[Sequence, _Draft] = {}
        self._names = map(str, count())
        self._depth, self._samples = DraftDepth(), DraftSamples()

    def propose(
        self, limits: Mapping[Sequence, int], budget: DraftBudget
    ) -> dict[Sequence, list[int]]:
        for sequence, draft in self._drafts.items():
            proposed, draft.tokens = self._samples.known(draft.tokens), []
            draft.agreed += self._depth.judge(proposed, sequence.tokens[draft.agreed :])
        self._samples = budget.samples
        # Each ends short of the draft model's own limit, where its request would be dropped.
        longest = self._engine.limits.max_model_len - 1
        limits = {s: min(n, longest - len(s.tokens)) for s, n in limits.items()}
        limits = {sequence: most for sequence, most in limits.items() if most > 0}
        for sequence in self._drafts.keys() - limits.keys():
            self._engine.abort(self._drafts.pop(sequence).id)
        if not limits or not (
            depth := self._depth.choose(len(limits), min(limits.values()), budget)
        ):
            return {}
        for sequence in limits:
            self._catch_up(sequence)
        try:
            self._draft(depth)
        except (torch.OutOfMemoryError, MemoryError):  # all start afresh next time
            while self._drafts:
                self._engine.abort(self._drafts.popitem()[1].id)
        return {sequence: draft.tokens for sequence, draft in self._drafts.items()}

    def _draft(self, depth: int) -> None:
        drafts, timer = {draft.id: draft for draft in self._drafts.values()}, self._engine.timer
        for _ in range(depth):
            tokens = self._engine.draft(self._samples)
            for request_id, token in tokens.items():
                drafts[request_id].tokens.append(token)
            if len(tokens) < len(drafts):
                break  # one is catching up on its prompt, and streams shouldn't wait for that
            if timer.step_tokens == len(drafts):
                self._depth.time(timer.step_seconds)

    def _catch_up(self, sequence: Sequence) -> None:
        length = len(sequence.tokens)
        if not (draft := self._drafts.get(sequence)):
            draft = self._drafts[sequence] = _Draft(next(self._names), length, length)
            rule = sequence.request.sampling
            rule = replace(rule, logit_bias={}, vocabulary=self._vocab_size)
            left = self._engine.limits.max_model_len - length
            self._engine.add(Request(draft.id, self._known(sequence.tokens), left, rule))
            return
        tokens = self._known(sequence.tokens[draft.copied :])
        self._engine.rewrite(draft.id, draft.copied, tokens, draft.agreed)
        draft.copied = draft.agreed = length

    def _known(self, tokens: list[int]) -> list[int]:
        return [min(token, self._vocab_size - 1) for token in tokens]
