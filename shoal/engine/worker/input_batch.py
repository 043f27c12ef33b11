"""A worker's state for the running sequences, and the device's inputs for a step."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from shoal.engine.engine_spec import EngineSpec
from shoal.engine.lora_slots import NO_LORA
from shoal.engine.step_plan import StepPlan
from shoal.kernels import Batch
from shoal.kernels.transfers import InputBuffer
from shoal.kvstore.state_cache import HEADER_COLUMNS


def most_step_tokens(spec: EngineSpec, max_model_len: int) -> int:
    """An encoder's prompts are never split, so the last one in a step may overrun the budget."""
    return spec.step_tokens + (0 if spec.cache_groups else max_model_len)


class InputBatch:
    """Keeps every running sequence's page table, and fills the buffers that recorded steps read."""

    def __init__(self, spec: EngineSpec, max_model_len: int, spare_page: int | None) -> None:
        """Sequences that only pad a batch write to the `spare_page`. With None, it has no pages."""
        self._has_pages = spare_page is not None
        self._page_size = spec.config.page_size
        # RoBERTa's positions begin after its padding token's id. BERT's is then -1: no token.
        self._pad_id = spec.model.encoder.first_position - 1 if spec.model.encoder else None
        self._padding_row = spec.max_sequences  # after those of the most sequences that can run
        groups = len(spec.cache_groups) * self._has_pages
        width = math.ceil(max_model_len / self._page_size)
        self._pages = np.zeros((groups, spec.max_sequences + 1, width), np.int32)
        self._pages[:, self._padding_row] = spare_page or 0
        self.most_tokens = tokens = most_step_tokens(spec, max_model_len)
        # Token ids, positions, and then each group's slots.
        self._per_token = InputBuffer(spec.platform, 2 + groups, tokens)
        self._token_types = InputBuffer(spec.platform, 0 if groups else tokens)
        self._lora_slots = InputBuffer(spec.platform, tokens * bool(spec.config.lora_slot_count))
        self._query_starts = InputBuffer(spec.platform, spec.max_sequences + 2)
        self._page_tables = InputBuffer(spec.platform, groups, spec.max_sequences + 1, width)
        # As `StatePages` reads it. The padding row writes no state.
        columns = HEADER_COLUMNS + 2 * spec.state_pages
        self._has_state = spec.state_pages > 0 and self._has_pages
        self._states = np.zeros((spec.max_sequences + 1, columns), np.int32)
        self._states[self._padding_row, :HEADER_COLUMNS] = HEADER_COLUMNS, -1
        self._state_table = InputBuffer(spec.platform, spec.max_sequences + 1, columns)
        self._tables = [*self._pages, self._states]

    def padded(self, plan: StepPlan, sequences: int, tokens_each: int = 1) -> StepPlan:
        extra = sequences - len(plan.rows)
        return replace(
            plan,
            rows=plan.rows + [self._padding_row] * extra,
            starts=plan.starts + [0] * extra,
            counts=plan.counts + [tokens_each] * extra,
            token_ids=plan.token_ids + [0] * (extra * tokens_each),
            lora_slots=plan.lora_slots and plan.lora_slots + [NO_LORA] * extra,
        )

    def padded_to_tokens(self, plan: StepPlan, tokens: int) -> StepPlan:
        """One sequence takes the spare tokens. Empty ones follow, up to the most there can be."""
        plan = self.padded(plan, len(plan.rows) + 1, tokens - len(plan.token_ids))
        return self.padded(plan, min(tokens, self._padding_row) + 1, 0)

    def write(self, plan: StepPlan) -> None:
        for row, group, first, *pages in plan.new_pages if self._has_pages else ():
            self._tables[group][row, first : first + len(pages)] = pages
        if len(plan.token_ids) == 1 and self._pad_id is None:
            self._write_one_token(plan.rows[0], plan.starts[0], plan.token_ids[0])
        else:
            self._write_tokens(plan)
        if types := plan.token_types:
            self._token_types.write(np.s_[: len(types)], np.frombuffer(types, np.uint8))
        if plan.has_loras:
            slots = np.repeat(plan.lora_slots, plan.counts)
            self._lora_slots.write(np.s_[: len(slots)], slots)
        if self._has_state:
            states = self._states[plan.rows]
            states[plan.tentative, 1] = -1
            self._state_table.write(np.s_[: len(states)], states)

    def _write_tokens(self, plan: StepPlan) -> None:
        rows, starts, counts = np.array([plan.rows, plan.starts, plan.counts], np.int32)
        tokens, ends, size = len(plan.token_ids), counts.cumsum(), self._page_size
        positions, token_rows = starts, rows
        if counts.max() > 1:
            positions = np.arange(tokens) + (starts + counts - ends).repeat(counts)
            token_rows = rows.repeat(counts)
        indices, places = np.divmod(positions, size)
        slots, width = self._pages[:, token_rows, indices] * size + places, indices.max() + 1
        if self._pad_id is not None and self._pad_id in plan.token_ids:
            # It has the position before the first, and the other tokens don't count it.
            is_pad = np.equal(plan.token_ids, self._pad_id)
            pads = np.append(0, is_pad.cumsum())
            skipped = pads[1:] - pads[ends - counts].repeat(counts)
            positions = np.where(is_pad, -1, positions - skipped)

        self._per_token.write(np.s_[:, :tokens], np.vstack([plan.token_ids, positions, slots]))
        self._query_starts.write(np.s_[1 : len(rows) + 1], ends)
        rows = rows[counts > 0]
        self._page_tables.write(np.s_[:, : len(rows), :width], self._pages[:, rows, :width])

    def _write_one_token(self, row: int, position: int, token_id: int) -> None:
        """The same without NumPy's arithmetic, whose code each step flushes out of the cache."""
        index, place = divmod(position, self._page_size)
        pages = self._pages[:, row : row + 1, : index + 1]
        slots = [[page * self._page_size + place] for page in pages[:, 0, index].tolist()]
        self._per_token.write(np.s_[:, :1], [[token_id], [position], *slots])
        self._query_starts.write(np.s_[1:2], [1])
        self._page_tables.write(np.s_[:, :1, : index + 1], pages)

    def token_ids(self, plan: StepPlan) -> Tensor:
        return self._per_token.tensor[0, : len(plan.token_ids)]

    def token_types(self, plan: StepPlan) -> Tensor:
        return self._token_types.tensor[: len(plan.token_ids)]

    def lora_slots(self, plan: StepPlan) -> Tensor | None:
        return self._lora_slots.tensor[: len(plan.token_ids)] if plan.has_loras else None

    def batches(self, plan: StepPlan, *, is_recorded: bool) -> list[Batch]:
        """For each cache group and then for states, the parts of the buffers that hold the plan."""
        token_ids, positions, *slots = self._per_token.tensor[:, : len(plan.token_ids)]
        starts, decodes = self._query_starts.tensor[: len(plan.rows) + 1], plan.decodes
        tables = [*self._page_tables.tensor, self._state_table.tensor]
        context = None if is_recorded else sum(plan.starts[decodes:]) + sum(plan.counts[decodes:])
        return [
            Batch(
                token_ids, positions, own_slots, starts, table[: len(plan.rows)], decodes, context
            )
            for own_slots, table in zip([*slots, positions], tables, strict=True)
        ]
