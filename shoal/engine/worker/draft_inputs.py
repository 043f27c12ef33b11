"""What a worker keeps from a step, for the passes that speculative decoding runs after it."""

from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from shoal.engine.engine_spec import EngineSpec
from shoal.engine.step_plan import StepPlan
from shoal.kernels.transfers import InputBuffer, upload
from shoal.models.layers.recurrent import MOST_KEPT_TOKENS


class TentativeTokens:
    """Numbers the tokens whose inputs recurrent layers keep, until it is known which count."""

    def __init__(self, spec: EngineSpec) -> None:
        self._indices = InputBuffer(spec.platform, MOST_KEPT_TOKENS)
        self._shift: dict[int, int] = {}  # by row: from a position to its place among those kept

    def write(self, plan: StepPlan, at_least: int = 0) -> Tensor | None:
        """For `ForwardContext.kept_tokens`. A graph needs a fixed number, so zeros may follow."""
        if plan.mode == "replay":
            indices = [
                start + self._shift[row] for row, start in zip(plan.rows, plan.starts, strict=True)
            ]
        elif plan.tentative or at_least:
            firsts, indices = [0, *accumulate(plan.counts)], []
            for index in plan.tentative:
                self._shift[plan.rows[index]] = len(indices) - plan.starts[index]
                indices += range(firsts[index], firsts[index + 1])
        else:
            return None
        indices += [0] * (at_least - len(indices))
        self._indices.write(np.s_[: len(indices)], indices)
        return self._indices.tensor[: len(indices)]


class HiddenStates:
    """The latest pass's hidden states, from which an MTP layer drafts."""

    def __init__(self, spec: EngineSpec) -> None:
        self._platform, width = spec.platform, spec.model.hidden_size * spec.parallel.is_rank
        self.tensor = torch.zeros(
            spec.step_tokens, width, dtype=spec.kernels.dtype, device=spec.platform.device
        )
        self._places: dict[int, range] = {}  # by row
        self._starts: dict[int, int] = {}
        self._are_drafts = False

    def keep(self, plan: StepPlan, hidden: Tensor) -> Tensor:
        """A draft pass's result stands for the main model's at the next position."""
        ends, self._are_drafts = list(accumulate(plan.counts)), plan.mode == "draft"
        self._places = dict(zip(plan.rows, map(range, [0, *ends], ends), strict=True))
        starts = (start + self._are_drafts for start in plan.starts)
        self._starts = dict(zip(plan.rows, starts, strict=True))
        return self.tensor[: len(hidden)].copy_(hidden)

    def unfinished(self, plan: StepPlan) -> StepPlan:
        """The pass that gives each sequence's last position its next token, unless drafting has."""
        rows, starts, tokens = [], [], []
        for row, start, first in zip(
            plan.rows, plan.starts, accumulate([0, *plan.counts]), strict=False
        ):
            if not self._are_drafts and self._place(row, start - 1) is not None:
                rows.append(row)
                starts.append(start - 1)
                tokens.append(plan.token_ids[first])
        return StepPlan(rows, starts, [1] * len(rows), tokens, plan.new_pages, mode="draft")

    def select(self, plan: StepPlan) -> None:
        """Put those of the plan's positions first. Any will do for one that isn't here."""
        indices = [place or 0 for place in map(self._place, plan.rows, plan.starts)]
        self.tensor[: len(indices)] = self.tensor.index_select(0, upload(self._platform, indices))

    def _place(self, row: int, position: int) -> int | None:
        places, offset = self._places.get(row, range(0)), position - self._starts.get(row, 0)
        return places[offset] if 0 <= offset < len(places) else None


def with_next_tokens(plan: StepPlan) -> StepPlan:
    """The pass that fills an MTP layer's cache, where a position takes the token that follows it.

    A chunk's last position repeats its own. It is computed again once the next token is known.
    """
    following = [*plan.token_ids[1:], 0]
    for end in accumulate(plan.counts):
        following[end - 1] = plan.token_ids[end - 1]
    return replace(plan, token_ids=following, new_pages=[], tentative=[], mode="draft")
