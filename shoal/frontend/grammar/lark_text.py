"""Spells text in Lark, where a tag that is one token must be named by its id."""

import re
from collections.abc import Iterable, Mapping

from shoal.frontend.grammar.compiler import literal

ANY_TEXT = "/(?s:.*)/"


def text_without(tags: Iterable[str]) -> str:
    """Ordinary tokens could spell a tag too, and a parser can't tell the difference."""
    return f"{ANY_TEXT} & ~({ANY_TEXT} ({' | '.join(map(literal, tags))}) {ANY_TEXT})"


class Speller:
    """Writes the Lark for fixed text. `tags` are the tokens that such text may hold."""

    def __init__(self, tags: Mapping[str, int]) -> None:
        self._tags = tags
        longest_first = sorted(tags, key=len, reverse=True)
        self._any_tag = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def __call__(self, text: str) -> str:
        # The lexer never backs up, so each tag and line break is a lexeme of its own.
        parts = (
            [f"<[{self._tags[part]}]>"]
            if part in self._tags
            else map(literal, filter(None, re.split(r"(<[^<>]+>|\n)", part)))
            for part in self._any_tag.split(text)
        )
        return " ".join(word for words in parts for word in words)

    def up_to(self, rule: str, terminal: str, ending: str) -> str:
        """Defines a rule for text that matches `terminal`, and stops with the first `ending`."""
        head = self._any_tag.split(ending, maxsplit=1)[0]
        text = f"{rule.upper()}_TEXT"
        definition = f"{text}: ({terminal}) {literal(head) if head else ''}\n"
        if head == ending:
            return f"{definition}{rule}[lazy]: {text}"
        return f"{definition}{rule}: {text} {self(ending.removeprefix(head))}"  # no text is a token
