"""Closes an answer's reasoning when it has used up its budget."""

from shoal.engine.messages import ThinkingBudget

_OTHER = b"\0"  # stands for a token that is no part of a tag


class ThinkingState:
    """Follows one answer's reasoning. It depends on the tokens alone, so a failover keeps it."""

    def __init__(self, budget: ThinkingBudget) -> None:
        self.is_over = False  # whether the reasoning has ended, or never began
        self._budget, self._text = budget, b""  # the text's end, as far as a tag may reach back
        self._spent = None if budget.opening else 0  # tokens, once it has begun
        self._forced = 0  # how many of the closing's tokens the answer ends with

    @property
    def due_token(self) -> int | None:
        """The token that must come next, if any."""
        if self.is_over or self._spent is None or self._spent < self._budget.tokens:
            return None
        return self._budget.closing_ids[self._forced]

    def follow(self, token: int) -> None:
        budget = self._budget
        if self.is_over:
            return
        self._forced = self._forced + 1 if token == self.due_token else 0
        self._text += budget.spellings.get(token, _OTHER)
        if self._spent is not None:
            self._spent += 1
            self.is_over = budget.closing in self._text or self._forced == len(budget.closing_ids)
            self._text = self._text[-len(budget.closing) :]
        elif (head := self._text.lstrip()).startswith(budget.opening):
            self._spent, self._text = 0, head.removeprefix(budget.opening)
        else:
            self.is_over = not budget.opening.startswith(head)
