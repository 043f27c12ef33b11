"""Tells the engine how to find the reasoning in an answer's tokens, and how to close it."""

from functools import cached_property

from shoal.engine.messages import ThinkingBudget
from shoal.frontend.chat.markup import ReasoningFormat
from shoal.frontend.tokenizer import Tokenizer


class ThinkingBudgets:
    """Makes the engine's budgets for one model. Its tags may be spelt by many runs of tokens."""

    def __init__(self, tokenizer: Tokenizer, form: ReasoningFormat) -> None:
        self._tokenizer, self._opening = tokenizer, form.opening
        self._closing = form.channels.end if form.channels else form.closing

    def of(self, tokens: int, *, is_thinking: bool) -> ThinkingBudget:
        closing_ids = self._tokenizer.encode(self._closing, add_special_tokens=False)
        opening = b"" if is_thinking else self._opening.encode()
        return ThinkingBudget(tokens, opening, self._closing.encode(), closing_ids, self._spellings)

    @cached_property
    def _spellings(self) -> dict[int, bytes]:
        """Of the tokens that are blank, or could hold any part of a tag."""
        tags = (self._opening.encode(), self._closing.encode())
        starts = tuple(tag[:end] for tag in tags for end in range(1, len(tag)))
        ends = tuple(tag[start:] for tag in tags for start in range(1, len(tag)))
        spelt = map(self._tokenizer.token_bytes, range(self._tokenizer.size))
        return {
            token: text
            for token, text in enumerate(spelt)
            if text.isspace()
            or text.endswith(starts)
            or text.startswith(ends)
            or any(text in tag or tag in text for tag in tags)
        }
