"""With data-parallel attention, the part of each step that one rank attends to."""

import math
from dataclasses import replace
from itertools import accumulate

import numpy as np
from torch import Tensor

from shoal.engine.engine_spec import EngineSpec
from shoal.engine.lora_slots import NO_LORA
from shoal.engine.step_plan import StepPlan
from shoal.engine.worker.input_batch import InputBatch
from shoal.kernels.transfers import InputBuffer


class OwnRequests:
    """Picks a rank's sequences out of a plan. The rows are dealt out to the ranks in turn."""

    def __init__(self, spec: EngineSpec, inputs: InputBatch) -> None:
        self._parallel, self._inputs = spec.parallel, inputs
        self._padding_row = spec.max_sequences  # which is every rank's
        self._most_sequences = math.ceil(spec.max_sequences / spec.parallel.dp)
        self._places = InputBuffer(spec.platform, inputs.most_tokens)

    def select(self, plan: StepPlan, graph: StepPlan | None) -> tuple[StepPlan, StepPlan]:
        """Its own part, and that as it is run. A `graph`'s shape must do for any such part."""
        indices = [index for index, row in enumerate(plan.rows) if self._owns(row)]
        firsts = [0, *accumulate(plan.counts)]
        places = [place for i in indices for place in range(firsts[i], firsts[i + 1])]
        new_index = {index: new for new, index in enumerate(indices)}
        own = padded = StepPlan(
            [plan.rows[index] for index in indices],
            [plan.starts[index] for index in indices],
            [plan.counts[index] for index in indices],
            [plan.token_ids[place] for place in places],
            [run for run in plan.new_pages if self._owns(run[0])],
            tentative=[new_index[index] for index in plan.tentative if index in new_index],
            mode=plan.mode,
            images={new_index[i]: each for i, each in plan.images.items() if i in new_index},
            lora_slots=plan.lora_slots and [plan.lora_slots[index] for index in indices],
        )
        if graph:
            tokens = len(graph.token_ids)
            if graph.only_decodes:
                padded = self._inputs.padded(own, min(tokens, self._most_sequences))
            else:
                padded = self._inputs.padded_to_tokens(own, tokens)
            if graph.lora_slots and not own.rows:
                padded = replace(padded, lora_slots=[NO_LORA] * len(padded.rows))
            places += [tokens] * (len(padded.token_ids) - len(places))
        if places:
            self._places.write(np.s_[: len(places)], places)
        return own, padded

    def places(self, own: StepPlan) -> Tensor:
        """As `DataParallelContext.own_rows`."""
        return self._places.tensor[: len(own.token_ids)]

    def _owns(self, row: int) -> bool:
        return row % self._parallel.dp == self._parallel.index or row == self._padding_row
