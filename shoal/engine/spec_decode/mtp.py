"""Draft tokens from the checkpoint's own multi-token prediction (MTP) layer."""

import time
from collections.abc import Mapping
from dataclasses import replace

from shoal.engine.engine_spec import EngineSpec
from shoal.engine.sampling.sampler import sampling_row
from shoal.engine.sequence import Sequence
from shoal.engine.spec_decode.draft_samples import DraftSamples
from shoal.engine.spec_decode.proposer import DraftBudget, DraftDepth, Execute
from shoal.engine.step_plan import Chunk, StepPlan


class MtpProposer:
    """Runs the MTP layer on the workers, once for each draft token, with each request's own draws.

    The layer's keys and values are in the sequence's own pages, so they are cached with a prefix.
    """

    def __init__(self, spec: EngineSpec, execute: Execute) -> None:
        self._spec, self._execute, self._depth = spec, execute, DraftDepth()
        self._proposed: dict[Sequence, tuple[int, list[int]]] = {}  # with their first position
        self._samples = DraftSamples()  # of those

    def propose(
        self, limits: Mapping[Sequence, int], budget: DraftBudget
    ) -> dict[Sequence, list[int]]:
        for sequence, (first, tokens) in self._proposed.items():
            self._depth.judge(self._samples.known(tokens), sequence.tokens[first:])
        # The first pass is at the position before the chunk's, and every pass needs a page.
        room = {
            sequence: min(most, sequence.table.capacity + 1 - chunk.start)
            for sequence, most in limits.items()
            if most and _is_decode(sequence, chunk := budget.chunks[sequence])
        }
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in room}
        for depth in range(
            self._depth.choose(len(room), max(room.values()), budget) if room else 0
        ):
            going = [sequence for sequence, most in room.items() if depth < most]
            for sequence, token in zip(going, self._draft(going, drafts, budget), strict=True):
                drafts[sequence].append(token)
        self._proposed = {s: (len(s.tokens), tokens) for s, tokens in drafts.items()}
        self._samples = budget.samples
        return drafts

    def _draft(
        self, sequences: list[Sequence], drafts: Mapping[Sequence, list[int]], budget: DraftBudget
    ) -> list[int]:
        began, chunks, settings = time.monotonic(), [], []
        for sequence in sequences:
            own, chunk = drafts[sequence], budget.chunks[sequence]
            start, token = chunk.start - 1 + len(own), (own or chunk.token_ids)[-1]
            chunks.append(replace(chunk, start=start, end=start + 1, token_ids=[token]))
            settings.append(sampling_row(sequence, start + 2))
        plan = StepPlan.of(chunks, [list(range(len(chunks)))], mode="draft")
        [logits] = self._execute(plan, budget.samples.tensor)
        tokens = budget.samples.add(self._spec.kernels.sample(logits, settings))
        self._depth.time(time.monotonic() - began)
        return tokens


def _is_decode(sequence: Sequence, chunk: Chunk) -> bool:
    """Only then did the last step leave the hidden state to draft from."""
    request = sequence.request
    return len(chunk.token_ids) == 1 and chunk.start >= len(request.prompt) + len(request.answered)
