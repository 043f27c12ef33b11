"""Building blocks for parsing a text while it streams.

Each step is a generator, which yields while it needs more text. So a parser made of them reads as
if it had the whole, and where the text was cut into pieces can't affect it.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Step: TypeAlias = Generator[None, None, T]
Write = Callable[[str], object]


class Cursor:
    """A position in a growing text, with steps that wait for the characters that they need."""

    def __init__(self) -> None:
        self.text, self.position, self.is_complete = "", 0, False

    def peek(self) -> Step[str]:
        """The next character, or nothing at the end."""
        while self.position == len(self.text) and not self.is_complete:
            yield
        return self.text[self.position : self.position + 1]

    def sees(self, literal: str) -> Step[bool]:
        while True:
            ahead = self.text[self.position : self.position + len(literal)]
            if ahead == literal or self.is_complete or not literal.startswith(ahead):
                return ahead == literal
            yield

    def accept(self, *literals: str) -> Step[bool]:
        """Consumes the first of the literals that comes next, and returns whether one did."""
        for literal in literals:
            if (yield from self.sees(literal)):
                self.position += len(literal)
                return True
        return False

    def skip(self, *literals: str) -> Step[None]:
        """Consumes any run of whitespace and of these literals."""
        while True:
            if (yield from self.peek()).isspace():
                self.position += 1
            elif not (yield from self.accept(*literals)):
                return

    def accept_marks(self, marks: Sequence[str]) -> Step[bool]:
        """Consumes all of these, with any whitespace before each, or else nothing."""
        start = self.position
        for mark in marks:
            yield from self.skip()
            if not (yield from self.accept(mark)):
                self.position = start
                return False
        return True

    def next_visible(self) -> Step[str]:
        """The next character that isn't whitespace, or nothing at the end. Consumes nothing."""
        start = self.position
        yield from self.skip()
        character = yield from self.peek()
        self.position = start
        return character

    def run(self, characters: re.Pattern[str], most: int) -> Step[str]:
        """Consumes up to `most` characters, each of which matches, and returns them."""
        start = self.position
        while self.position - start < most and characters.fullmatch((yield from self.peek())):
            self.position += 1
        return self.text[start : self.position]

    def until(self, literals: Sequence[str], write: Write) -> Step[str | None]:
        """Write all before the first of them, and return it. None if the text ends first."""
        initials = re.escape("".join(literal[0] for literal in literals))
        plain = re.compile(f".[^{initials}]*" if initials else ".+", re.DOTALL)
        while (yield from self.peek()):
            for literal in literals:
                if (yield from self.sees(literal)):
                    return literal
            run = plain.match(self.text, self.position)
            assert run
            self.position = run.end()
            write(run[0])
        return None
