"""Hides the tokens that a request forbids: by its grammar, lists, least length or thinking budget.

A mask is an integer with a bit for each token, set if the token is allowed.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from shoal.engine.messages import Request
from shoal.engine.sampling.grammar_errors import complaint
from shoal.engine.sampling.thinking import ThinkingState
from shoal.engine.sequence import Sequence
from shoal.errors import RequestError
from shoal.kernels.platforms import Platform
from shoal.kernels.transfers import upload

if TYPE_CHECKING:
    from llguidance import LLMatcher


class _SequenceMask:
    """One sequence's masks. They follow from its tokens alone, so a failover changes none."""

    def __init__(self, request: Request, compiled: "LLMatcher | None") -> None:
        self._request, self._matcher = request, compiled
        self._followed: int | None = None  # how many of the sequence's tokens
        self._thinking = request.thinking_budget and ThinkingState(request.thinking_budget)
        self._thought = len(request.prompt)  # how many tokens that has followed

    @property
    def bounds_thinking(self) -> bool:
        return bool(self._thinking and not self._thinking.is_over)

    def allowed(self, tokens: list[int], width: int) -> int:
        """For the token after these. Raises `RequestError` if none is."""
        request, answered = self._request, len(tokens) - len(self._request.prompt)
        # The embedding may have more rows than the tokenizer has tokens, or fewer.
        mask = (1 << min(width, request.sampling.vocabulary or width)) - 1
        if request.grammar and not (mask := mask & self._grammar_mask(tokens)):
            raise _unheld("none of the model's tokens can continue it")
        if request.allowed_token_ids and not (mask := mask & self._listed):
            raise RequestError("allowed_token_ids", "none of them can continue the answer")
        for length, endings in self._bad_endings.items():
            if length <= answered and (bad := endings.get(tuple(tokens[len(tokens) - length :]))):
                mask &= ~_mask_of(bad)
        if not mask:
            raise RequestError("bad_words", "they leave no token that can continue the answer")
        if (due := self._due_token(tokens)) is not None and mask >> due & 1:
            return 1 << due
        if answered < request.min_tokens:  # but an answer that can only end, ends
            return mask & ~self._stops or mask
        return mask

    def _due_token(self, tokens: list[int]) -> int | None:
        if not self._thinking:
            return None
        for token in tokens[self._thought :]:
            self._thinking.follow(token)
        self._thought = len(tokens)
        return self._thinking.due_token

    def _grammar_mask(self, tokens: list[int]) -> int:
        assert self._matcher
        if self._followed is None:  # copied only now, so that a long queue holds no copies
            self._matcher, self._followed = self._matcher.deep_copy(), len(self._request.prompt)
        self._matcher.consume_tokens(tokens[self._followed :])
        self._followed = len(tokens)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise _unheld(complaint(self._matcher))
        return int.from_bytes(mask, "little")

    @cached_property
    def _listed(self) -> int:
        return _mask_of(self._request.allowed_token_ids or ())

    @cached_property
    def _stops(self) -> int:
        return _mask_of(self._request.stop_token_ids)

    @cached_property
    def _bad_endings(self) -> dict[int, dict[tuple[int, ...], list[int]]]:
        """The tokens that would complete a bad word, by those before them, and by how many."""
        endings = defaultdict[int, dict[tuple[int, ...], list[int]]](dict)
        for *before, last in self._request.bad_words:
            endings[len(before)].setdefault(tuple(before), []).append(last)
        return endings


class GrammarMasks:
    """Applies each sequence's mask to its row of a step's logits."""

    def __init__(self, platform: Platform, device: torch.device) -> None:
        self._platform = platform
        self._grammar_masks = WeakKeyDictionary[Sequence, _SequenceMask]()
        self._bits = 1 << torch.arange(8, dtype=torch.uint8, device=device)

    def add(self, sequence: Sequence, compiled: "LLMatcher | None") -> None:
        if self.masks(sequence) or sequence.request.thinking_budget:
            self._grammar_masks[sequence] = _SequenceMask(sequence.request, compiled)

    def masks(self, sequence: Sequence) -> bool:
        request = sequence.request
        is_early = len(sequence.tokens) - len(request.prompt) < request.min_tokens
        if request.thinking_budget and (own := self._grammar_masks.get(sequence)):
            is_early = is_early or own.bounds_thinking
        return bool(is_early or request.grammar or request.allowed_token_ids or request.bad_words)

    def masks_any(self, sequences: list[Sequence]) -> bool:
        return bool(self._grammar_masks) and any(map(self.masks, sequences))

    def apply(self, logits: Tensor, sequences: list[Sequence]) -> dict[str, str]:
        """The host must know all their tokens. Returns why any can't go on, by request id."""
        width, masks, dead_ends = logits.shape[1], {}, {}
        for row, sequence in enumerate(sequences if self._grammar_masks else ()):
            if not self.masks(sequence):
                continue
            try:
                allowed = self._grammar_masks[sequence].allowed(sequence.tokens, width)
                masks[row] = np.frombuffer(allowed.to_bytes((width + 7) // 8, "little"), np.uint8)
            except RequestError as error:
                dead_ends[sequence.request.id] = str(error)
        if masks:
            rows = upload(self._platform, list(masks), np.int64)
            packed = upload(self._platform, list(masks.values()), np.uint8)
            is_hidden = (packed[:, :, None] & self._bits).flatten(1)[:, :width] == 0
            logits.index_copy_(0, rows, logits[rows].masked_fill_(is_hidden, -torch.inf))
        return dead_ends


def _mask_of(tokens: Iterable[int]) -> int:
    is_listed = np.bincount(np.fromiter(tokens, np.int64)) > 0
    return int.from_bytes(np.packbits(is_listed, bitorder="little").tobytes(), "little")


def _unheld(cause: str) -> RequestError:
    return RequestError(None, f"the answer can't be held to its format: {cause}")
