"""Decides which draft tokens are accepted.

A token is sampled just as it would be otherwise. If it equals the draft token, the logits for the
next are already there. So drafts decide how soon an answer comes, and nothing of what it says.

A rejected token's keys and values are simply overwritten, but a recurrent state can't be undone.
So a chunk with drafts leaves the state as it was, and each token that counts is then replayed.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, compress, count

from torch import Tensor

from shoal.engine.engine_spec import EngineSpec
from shoal.engine.sampling.sampler import Sampled, Sampler, SamplerOutput
from shoal.engine.sequence import Sequence
from shoal.engine.spec_decode.draft_samples import DraftSamples
from shoal.engine.spec_decode.proposer import Execute
from shoal.engine.step_plan import Chunk, StepPlan, rows_to_sample
from shoal.kernels.transfers import upload


class Verification:
    """One step with its draft tokens. All that may be sampled from takes one pass over the head."""

    _logits: Tensor  # for the plan's `logit_rows`, once it has run

    def __init__(
        self,
        spec: EngineSpec,
        chunks: Mapping[Sequence, Chunk],
        wider: list[Chunk],
        samples: DraftSamples,
    ) -> None:
        """Each of the `wider` chunks is one of `chunks`, with any draft tokens after it."""
        self._platform, self._samples, self._own = spec.platform, samples, list(chunks.values())
        self._sequences = {sequence.request.id: sequence for sequence in chunks}
        self.chunks = {chunk.request_id: chunk for chunk in wider}
        self.is_decode = all(len(chunk.token_ids) == 1 for chunk in self._own)
        self.tokens, self.accepted = sum(len(chunk.token_ids) for chunk in wider), 0
        self.drafted = self.tokens - sum(len(chunk.token_ids) for chunk in self._own)
        ends = accumulate(len(chunk.token_ids) for chunk in wider)
        rows = {
            (own.request_id, position): end - wide.end + position
            for own, wide, end in zip(self._own, wider, ends, strict=True)
            if own.samples
            for position in range(own.end - 1, wide.end)
        }
        self._row_of = {place: row for row, place in enumerate(rows)}
        has_drafts = [wide.end > own.end for own, wide in zip(self._own, wider, strict=True)]
        self._with_drafts = {each.request_id: each for each in compress(self._own, has_drafts)}
        tentative = list(compress(count(), has_drafts)) if spec.state_pages else []
        self.plan = replace(StepPlan.of(wider, [list(rows.values())]), tentative=tentative)
        self._sampled: dict[tuple[str, int], Sampled] = {}  # by request id and chunk's end

    def run(self, execute: Execute, sampler: Sampler) -> None:
        """Run the model, sample wherever the host isn't needed first, and wait for that."""
        [self._logits] = execute(self.plan, self._samples.tensor)
        ahead = [
            replace(own, start=position, end=position + 1)
            for request_id, own in self._with_drafts.items()
            if not sampler.needs_earlier_tokens(self._sequences[request_id])
            for position in range(own.end, self.chunks[request_id].end)
        ]
        also = {"first logits": self._logits[:, 0]}
        if self._samples.tensor is not None:
            also["drafts"] = self._samples.tensor
        output = self._launch(sampler, self._own + ahead, also)
        self._samples.values = list(map(int, output.tables.get("drafts", [])))
        # A NaN in a draft token's values reaches the tokens before it, through a zero weight.
        if any(map(math.isnan, output.tables["first logits"])):
            sampler.forget_last_launch()
            self._drop_drafts(execute)
        else:
            self._keep(output)

    def sampled(self, chunks: list[Chunk], sampler: Sampler) -> list[Sampled]:
        """For chunks whose tokens were all in this step."""
        if late := [each for each in chunks if (each.request_id, each.end) not in self._sampled]:
            self._keep(self._launch(sampler, late, {}))
        return [(each, *self._sampled[each.request_id, each.end][1:]) for each in chunks]

    def replay(self, chunks: list[Chunk]) -> StepPlan | None:
        """What brings the recurrent state up to these chunks' tokens, if anything must."""
        own = [chunk for chunk in chunks if chunk.request_id in self._with_drafts]
        return StepPlan.of(own, [], mode="replay") if own and self.plan.tentative else None

    def accept(self, chunks: list[Chunk]) -> list[Sequence]:
        """Their sequences that go on, and whose latest token is the one that was drafted."""
        sequences = (self._sequences[chunk.request_id] for chunk in chunks)
        right = [each for each in sequences if each.row is not None and self._was_drafted(each)]
        self.accepted += len(right)
        return right

    def _launch(
        self, sampler: Sampler, chunks: list[Chunk], also: Mapping[str, Tensor]
    ) -> SamplerOutput:
        sequences = [self._sequences[chunk.request_id] for chunk in chunks]
        logits = self._logits.index_select(0, self._rows(chunks))
        return sampler.launch(chunks, sequences, iter([logits]), also)

    def _keep(self, output: SamplerOutput) -> None:
        self._sampled |= {(each[0].request_id, each[0].end): each for each in output.sampled()}

    def _drop_drafts(self, execute: Execute) -> None:
        """Run the chunks that had drafts again, without them."""
        chunks = list(self._with_drafts.values())
        [logits] = execute(StepPlan.of(chunks, rows_to_sample(chunks)), None)
        self._logits[self._rows(chunks)] = logits
        self.chunks |= self._with_drafts
        self.drafted, self._with_drafts = 0, {}

    def _rows(self, chunks: list[Chunk]) -> Tensor:
        rows = [self._row_of[chunk.request_id, chunk.end - 1] for chunk in chunks if chunk.samples]
        return upload(self._platform, rows)

    def _was_drafted(self, sequence: Sequence) -> bool:
        chunk, position = self.chunks[sequence.request.id], sequence.computed
        if position >= chunk.end:
            return False
        [drafted] = self._samples.known([chunk.token_ids[position - chunk.start]])
        return drafted == sequence.tokens[position]
