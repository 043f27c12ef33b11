"""Adds draft tokens to a step, where computing them is likely to pay."""

from shoal.engine.engine_spec import EngineSpec
from shoal.engine.scheduler import Scheduler
from shoal.engine.sequence import Sequence
from shoal.engine.spec_decode.acceptance import Verification
from shoal.engine.spec_decode.draft_samples import DraftSamples
from shoal.engine.spec_decode.proposer import DraftBudget, Proposer
from shoal.engine.step_plan import MOST_DRAFT_TOKENS, Chunk

_MOST_FOR_ONE = 11
_MEMORY = 0.95  # the weight that past steps keep
# Until it is measured: the tokens that take as long to compute as the weights take to read.
_FREE_ON_A_CPU, _FREE_ON_AN_ACCELERATOR = 12, 100


class StepCosts:
    """A running fit of a decode step's seconds to its tokens."""

    def __init__(self, free_tokens: int) -> None:
        self._free_tokens = free_tokens
        self.seconds = self._tokens = self._answered = self._variance = self._covariance = 0.0

    @property
    def rate(self) -> float:
        """Of answers' tokens, in a second."""
        return self._answered / self.seconds

    @property
    def token_seconds(self) -> float:
        """To compute one more. While steps are all of a size, it goes back to the assumed one."""
        assumed = self.seconds / (self._free_tokens + self._tokens)
        return max((self._covariance + assumed) / (self._variance + 1), assumed / 4)

    def note(self, tokens: int, answered: int, seconds: float) -> None:
        share = 1 - _MEMORY if self.seconds else 1
        extra, longer = tokens - self._tokens, seconds - self.seconds
        self._tokens += share * extra
        self.seconds += share * longer
        self._answered += share * (answered - self._answered)
        self._variance = (1 - share) * (self._variance + share * extra * extra)
        self._covariance = (1 - share) * (self._covariance + share * extra * longer)


class SpecDecoder:
    """Asks the proposer for as many draft tokens as a step can afford, and counts the outcome."""

    def __init__(self, proposer: Proposer, spec: EngineSpec) -> None:
        self._proposer, self._spec = proposer, spec
        is_accelerator = spec.platform.is_accelerator
        self._costs = StepCosts(_FREE_ON_AN_ACCELERATOR if is_accelerator else _FREE_ON_A_CPU)
        self.drafted = self.accepted = 0

    def begin(self, chunks: list[Chunk], scheduler: Scheduler, most_tokens: int) -> Verification:
        """Draft tokens may bring the step up to `most_tokens`."""
        spare = most_tokens - sum(len(chunk.token_ids) for chunk in chunks)
        own = {scheduler.sequences[chunk.request_id]: chunk for chunk in chunks}
        limits = {
            sequence: min(_MOST_FOR_ONE, _tokens_left(sequence) - 1)
            for sequence, chunk in own.items()
            if chunk.samples
        }
        drafts: dict[Sequence, list[int]] = {}
        # Only the first stage of a pipeline could fill in a placeholder.
        on_device = self._spec.platform.is_accelerator and self._spec.config.pp == 1
        samples = DraftSamples(on_device=on_device)
        # A sequence's last step has given up its pages already, and a draft might write to them.
        # A scored prompt's logits come in pieces, which a verification doesn't keep.
        is_plain = not any(chunk.is_last or chunk.scored for chunk in chunks)
        if spare > 0 and limits and self._costs.seconds and is_plain:
            terms = (min(spare, MOST_DRAFT_TOKENS), self._costs.token_seconds, self._costs.rate)
            drafts = self._proposer.propose(limits, DraftBudget(*terms, own, samples))
        wider = [
            scheduler.with_draft_tokens(chunk, drafts.get(sequence, []))
            for sequence, chunk in own.items()
        ]
        return Verification(self._spec, own, wider, samples)

    def end(self, step: Verification, seconds: float) -> None:
        self.drafted += step.drafted
        self.accepted += step.accepted
        if step.is_decode:
            self._costs.note(step.tokens, len(step.chunks) + step.accepted, seconds)


def _tokens_left(sequence: Sequence) -> int:
    return len(sequence.request.prompt) + sequence.request.max_tokens - len(sequence.tokens)
