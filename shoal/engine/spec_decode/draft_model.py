"""Draft tokens from a small model, which runs in an engine of its own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Protocol

from shoal.engine.engine_spec import EngineSpec
from shoal.engine.messages import Limits, Request, Update
from shoal.engine.sequence import Sequence
from shoal.engine.spec_decode.proposer import DraftBudget, DraftDepth
from shoal.engine.step_timer import StepTimer
from shoal.errors import ShoalError

_DRAFT_POOL_TOKENS = 16_384


class DraftEngine(Protocol):
    """What the proposer needs of the `Engine` that runs its model."""

    limits: Limits
    timer: StepTimer

    def add(self, request: Request) -> None: ...
    def abort(self, request_id: str) -> None: ...
    def rewrite(self, request_id: str, first: int, tokens: list[int]) -> None: ...
    def step(self) -> list[Update]: ...


def draft_spec(spec: EngineSpec) -> EngineSpec:
    config = spec.config
    tokens = min(_DRAFT_POOL_TOKENS, config.kv_cache_tokens or math.inf)
    named = {"model": config.draft_model, "revision": config.draft_revision}
    own = named | {
        "kv_cache_tokens": tokens,
        "enable_prefix_caching": False,
    }  # drafts are rewritten
    unset = dict.fromkeys(("speculate", "quantization", "int8_compute", "max_model_len"))
    usual = unset | {"kv_cache": "paged"}
    # A step's token is needed at once, so nothing would be gained by running one ahead.
    alone = {"tp": 1, "ep": 0, "redundant_experts": 0, "enforce_eager": True}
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
    agreed: int  # the tokens that were the sequence's own, when it last went on from them
    tokens: list[int] = field(default_factory=list)  # that follow those


class DraftModelProposer:
    """Proposes what a draft model samples. It uses each request's own draws, to agree often."""

    def __init__(self, engine: DraftEngine, vocab_size: int) -> None:
        self._engine, self._vocab_size = engine, min(vocab_size, engine.limits.vocab_size)
        self._drafts: dict[Sequence, _Draft] = {}
        self._names = map(str, count())
        self._depth = DraftDepth()

    def propose(
        self, limits: Mapping[Sequence, int], budget: DraftBudget
    ) -> dict[Sequence, list[int]]:
        for sequence, draft in self._drafts.items():
            draft.agreed += self._depth.judge(draft.tokens, sequence.tokens[draft.agreed :])
            draft.tokens = []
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
        sequences = {draft.id: sequence for sequence, draft in self._drafts.items()}
        for _ in range(depth):
            updates, timer = self._engine.step(), self._engine.timer
            for update in updates:
                self._drafts[sequences[update.request_id]].tokens += update.token_ids
                if update.is_last:  # it failed, and starts afresh next time
                    del self._drafts[sequences[update.request_id]]
            if len(updates) < len(sequences):
                break  # one is catching up on its prompt, and streams shouldn't wait for that
            if timer.step_tokens == len(sequences):
                self._depth.time(timer.step_seconds)
        return {sequence: draft.tokens for sequence, draft in self._drafts.items()}

    def _catch_up(self, sequence: Sequence) -> None:
        if not (draft := self._drafts.get(sequence)):
            draft = self._drafts[sequence] = _Draft(next(self._names), len(sequence.tokens))
            rule = sequence.request.sampling
            rule = replace(rule, logit_bias={}, vocabulary=self._vocab_size)
            left = self._engine.limits.max_model_len - len(sequence.tokens)
            self._engine.add(Request(draft.id, self._known(sequence.tokens), left, rule))
            return
        self._engine.rewrite(draft.id, draft.agreed, self._known(sequence.tokens[draft.agreed :]))
        draft.agreed = len(sequence.tokens)

    def _known(self, tokens: list[int]) -> list[int]:
        return [min(token, self._vocab_size - 1) for token in tokens]
