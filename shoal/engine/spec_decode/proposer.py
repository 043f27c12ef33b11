"""What every source of draft tokens offers, and is offered."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from shoal.engine.sequence import Sequence
from shoal.engine.spec_decode.draft_samples import DraftSamples
from shoal.engine.step_plan import Chunk, StepPlan

# Runs a plan, given the tokens for its placeholders, and gives its logits.
Execute = Callable[[StepPlan, Tensor | None], Iterator[Tensor]]

_PROBE_STEPS = 64  # drafts that don't pay are tried again after so many


@dataclass(frozen=True)
class DraftBudget:
    """The terms on which a step takes draft tokens."""

    tokens: int  # the most, over all sequences
    token_seconds: float  # that each adds to the step
    rate: float  # the tokens of answers that a second is worth
    chunks: Mapping[Sequence, Chunk] = field(default_factory=dict)  # the step's own
    samples: DraftSamples = field(default_factory=DraftSamples)  # for what a model proposes


class Proposer(Protocol):
    """Proposes draft tokens: those that may come next in a sequence."""

    def propose(
        self, limits: Mapping[Sequence, int], budget: DraftBudget
    ) -> dict[Sequence, list[int]]:
        """Tokens to follow each sequence's, no more than its `limits`. They may be placeholders."""


@dataclass
class AcceptanceRate:
    """The chance that a draft token is accepted, by recent experience."""

    value: float
    memory: float = 0.9

    def note(self, is_right: bool) -> None:
        self.value = self.memory * self.value + (1 - self.memory) * is_right


class DraftDepth:
    """Chooses how many tokens to draft, where each takes a pass through some model."""

    def __init__(self) -> None:
        self._rate, self._pass_seconds, self._idle_steps = AcceptanceRate(0.7, memory=0.97), 0.0, 0

    def choose(self, sequences: int, most: int, budget: DraftBudget) -> int:
        price = (self._pass_seconds / sequences + budget.token_seconds) * budget.rate
        depths = range(1, min(most, budget.tokens // sequences) + 1)
        depth = sum(self._rate.value**each > price for each in depths)
        self._idle_steps = 0 if depth else self._idle_steps + 1
        # A probe's first pass may have to catch up. If that is enough, its second is timed.
        return depth or min(len(depths), 2) * (self._idle_steps % _PROBE_STEPS == 0)

    def time(self, seconds: float) -> None:
        """The host's, for a pass. What an accelerator has left to do counts as the step's."""
        self._pass_seconds = min(seconds, (self._pass_seconds or math.inf) * 1.2)

    def judge(self, drafts: list[int], tokens: list[int]) -> int:
        """Learn from the tokens that came instead. Returns how many drafts were right."""
        for right, (proposed, token) in enumerate(zip(drafts, tokens, strict=False)):
            self._rate.note(proposed == token)
            if proposed != token:
                return right
        return min(len(drafts), len(tokens))
