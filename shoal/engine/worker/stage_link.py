"""A worker's place in the ring that a pipeline's steps go round."""

from collections import deque
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from shoal.engine.engine_spec import EngineSpec
from shoal.engine.step_plan import StepPlan
from shoal.engine.worker.input_batch import most_step_tokens
from shoal.kernels.transfers import upload
from shoal.models.decoder import Model, Stage


class StageLink:
    """Takes a step's rows from the stage before, and gives the next its own, outside any graph.

    The last stage returns to the first only those hidden states that logits are wanted for.
    """

    def __init__(self, spec: EngineSpec, model: Model, max_model_len: int) -> None:
        assert isinstance(model, Stage)
        self._model, self._collectives, self._parallel = model, model.collectives, spec.parallel
        self._platform, self._width = spec.platform, spec.model.hidden_size
        self._final_dtype = torch.float32 if spec.model.encoder else spec.kernels.dtype
        self._unfinished = deque[StepPlan]()  # on the first stage
        self._drained = deque[tuple[Tensor, StepPlan]]()  # steps before those, yet to be read
        tokens = most_step_tokens(spec, max_model_len) if spec.parallel.stage else 0
        model.received = torch.zeros(tokens, model.hand_over.width, device=spec.platform.device)

    def receive(self, plan: StepPlan) -> None:
        if self._parallel.stage:
            self._collectives.receive_from_stage_before(self._model.received[: len(plan.token_ids)])
        else:
            self._unfinished.append(plan)

    def send(self, rows: Tensor, plan: StepPlan) -> None:
        if self._parallel.is_last_stage and not plan.pooled:
            rows = rows.index_select(0, upload(self._platform, _final_rows(plan)))
        self._collectives.send_to_next_stage(rows)

    def receive_final(self) -> tuple[Tensor, StepPlan]:
        """The oldest step's hidden states, and its plan, whose `logit_rows` are now among those."""
        return self._drained.popleft() if self._drained else self._await_oldest()

    def drain(self) -> None:
        while self._unfinished:
            self._drained.append(self._await_oldest())

    def _await_oldest(self) -> tuple[Tensor, StepPlan]:
        plan = self._unfinished.popleft()
        rows = len(plan.token_ids if plan.pooled else _final_rows(plan))
        hidden = torch.empty(
            rows, self._width, dtype=self._final_dtype, device=self._platform.device
        )
        self._collectives.receive_from_stage_before(hidden)
        if plan.pooled:
            return hidden, plan
        bounds = pairwise(accumulate(map(len, plan.logit_rows), initial=0))
        return hidden, replace(plan, logit_rows=[list(range(*pair)) for pair in bounds])


def _final_rows(plan: StepPlan) -> list[int]:
    """At least one, which tells the first stage that the step has ended."""
    return [row for rows in plan.logit_rows for row in rows] or [0]
