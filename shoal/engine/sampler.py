"""From logits to tokens and logprobs. It keeps no state: all follows from a sequence's tokens."""

import hashlib
import struct

import torch
from torch import Tensor

from shoal.engine.messages import Sampling, TokenLogprob
from shoal.engine.scheduler import Sequence
from shoal.kernels import Kernels, SamplingRow


def draw(seed: int, choice: int, position: int) -> float:
    """A uniform number in [0, 1) that depends on these three alone."""
    digest = hashlib.blake2b(struct.pack("<3Q", seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


def sample(kernels: Kernels, logits: Tensor, sequences: list[Sequence]) -> list[int]:
    """Each sequence's next token, or -1 where its logits aren't finite. Alters `logits`."""
    settings = []
    for row, sequence in enumerate(sequences):
        rule = sequence.request.sampling
        _adjust(logits[row], rule, sequence.tokens, len(sequence.request.prompt))
        uniform = draw(rule.seed, rule.choice, len(sequence.tokens))
        settings.append(SamplingRow(rule.temperature, rule.top_k, rule.top_p, rule.min_p, uniform))
    return kernels.sample(logits, logits.new_tensor(settings, dtype=torch.float64)).tolist()


def describe(logprobs: Tensor, token: int, top: int, vocabulary: int | None) -> TokenLogprob:
    """One position's entry, from its row of log-probabilities."""
    real = logprobs[:vocabulary]
    values, ids = real.topk(min(top, len(real)))
    likeliest = list(zip(ids.tolist(), values.tolist(), strict=True))
    return TokenLogprob(token, float(logprobs[token]), likeliest)


def _adjust(logits: Tensor, rule: Sampling, tokens: list[int], prompt_length: int) -> None:
    if rule.logit_bias:
        logits[list(rule.logit_bias)] += logits.new_tensor(list(rule.logit_bias.values()))
    if rule.repetition_penalty != 1:  # counts the prompt too, as in transformers
        seen = torch.tensor(list(set(tokens)))
        old, penalty = logits[seen], rule.repetition_penalty
        logits[seen] = torch.where(old > 0, old / penalty, old * penalty)
    if (rule.presence_penalty or rule.frequency_penalty) and len(tokens) > prompt_length:
        said, counts = torch.tensor(tokens[prompt_length:]).unique(return_counts=True)
        logits[said] -= counts * rule.frequency_penalty + rule.presence_penalty
    if rule.vocabulary is not None and rule.vocabulary < logits.shape[0]:
        logits[rule.vocabulary :] = -torch.inf
