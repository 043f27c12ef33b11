"""Reads JSON as models write it, and writes valid JSON as it goes. Valid JSON passes unchanged.

It mends raw line breaks, stray quotes and backslashes in strings, single quotes, bare keys,
Python's constants, trailing and missing commas, and brackets that a closing tag finds still open.
"""

import re
from collections.abc import Sequence
from typing import Any

import pydantic_core

from shoal.frontend.chat.cursor import Cursor, Step, Write
from shoal.frontend.chat.markup import as_json

_NOT_JSON = "<`"  # outside a string, these begin the tag that closes a call
_AFTER_A_KEY = ("", *",:}]", *_NOT_JSON)
_AFTER_ARGUMENTS = ("", *",;}][", *_NOT_JSON)
_VALUE_START = re.compile(r"""["'{\[\dtfnTFN-]""")
_CLOSERS = {"{": "}", "[": "]"}
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_IN_A_KEY, _IN_A_VALUE = re.compile(r"[^:{}<\n]"), re.compile(r"[^,}\]<`\n]")
_HEX, _WORD = re.compile("[0-9a-fA-F]"), re.compile(r"\w")
_LONGEST_WORD = 4096


class JsonReader:
    """Reads one value. `raw_quote`s enclose unescaped text, and one of `marks` may follow it."""

    def __init__(
        self, cursor: Cursor, write: Write, raw_quote: str = "", marks: Sequence[str] = ()
    ) -> None:
        self._cursor, self._write, self._raw_quote = cursor, write, raw_quote
        self._tags = [mark for mark in marks if mark[0] in _NOT_JSON]
        self._closers: list[str] = []
        self._last = ""  # the last punctuation, or a quote after any other value
        self._strays = self._brackets = 0  # quotes, and open brackets, within the current string

    def value(self) -> Step[bool]:
        """Writes it, and returns whether it was whole."""
        cursor, closers = self._cursor, self._closers
        while character := (yield from cursor.peek()):
            is_raw = self._raw_quote and (yield from cursor.sees(self._raw_quote))
            if is_raw or character in "\"'":
                if not (yield from self._string(self._raw_quote if is_raw else character)):
                    return False
            elif character in _NOT_JSON or (not closers and character in ",:}] \t\r\n"):
                if is_whole := bool(closers) and self._last != ":":
                    self._write("".join(reversed(closers)))
                return is_whole
            elif character in "{[]}:, \t\r\n":
                yield from self._punctuation(character)
            elif not (yield from self._word()):
                return False
            if not closers:
                return True
        return False

    @property
    def _is_at_key(self) -> bool:
        return self._closers[-1:] == ["}"] and self._last != ":"

    def _punctuation(self, character: str) -> Step[None]:
        self._cursor.position += 1
        self._last = character.strip() or self._last
        if character in _CLOSERS:
            self._closers.append(_CLOSERS[character])
        elif character in "}]":
            character = self._closers.pop()
        elif character == "," and (yield from self._is_trailing()):
            character = ""
        self._write(character)

    def _is_trailing(self) -> Step[bool]:
        """Whether no value follows the comma that was just read."""
        cursor, start = self._cursor, self._cursor.position
        is_string = self._raw_quote and (yield from cursor.accept_marks([self._raw_quote]))
        cursor.position = start
        return not is_string and (yield from cursor.next_visible()) in (*"}]", *_NOT_JSON)

    def _word(self) -> Step[bool]:
        is_key = self._is_at_key
        word = yield from self._cursor.run(_IN_A_KEY if is_key else _IN_A_VALUE, _LONGEST_WORD)
        if self._closers and not (yield from self._cursor.peek()):
            self._write(word)
            return False
        self._last, bare = '"', word.rstrip()
        scalar = _PYTHON.get(bare, bare)
        is_scalar = not is_key and _SCALAR.fullmatch(scalar)
        self._write((scalar if is_scalar else as_json(bare)) + word[len(bare) :])
        return True

    def _string(self, quote: str) -> Step[bool]:
        cursor, is_key = self._cursor, self._is_at_key
        self._write(', "' if self._last in ('"', "}", "]") else '"')
        self._last, self._strays, self._brackets = '"', 0, 0
        cursor.position += len(quote)
        stops = [quote] if quote == self._raw_quote else [quote, "\\"]
        while found := (yield from cursor.until(stops, self._write_in_string)):
            cursor.position += len(found)
            if found != quote:
                self._write((yield from self._escape(quote)))
                continue
            start = cursor.position
            is_end = yield from self._ends_string(is_key)
            cursor.position = start
            self._write('"' if is_end else escaped(quote))
            if is_end:
                return True
            self._strays += 1
        return False

    def _write_in_string(self, text: str) -> None:
        self._brackets += sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))
        self._write(escaped(text))

    def _escape(self, quote: str) -> Step[str]:
        """What a backslash begins. One that begins nothing stands for itself."""
        cursor = self._cursor
        start, letter = cursor.position, (yield from cursor.peek())
        cursor.position += len(letter)
        if letter == quote == "'":
            return quote
        if letter == "u" and len(digits := (yield from cursor.run(_HEX, 4))) == 4:
            return rf"\u{digits}"
        if letter in '"\\/bfnrt':  # or the text's end
            return "\\" + letter
        cursor.position = start
        return r"\\"

    def _ends_string(self, is_key: bool) -> Step[bool]:
        """Whether the JSON can go on from the quote that was just read. It moves the cursor."""
        cursor = self._cursor
        if is_key:
            return (yield from cursor.next_visible()) in _AFTER_A_KEY
        if self._strays % 2 and self._brackets > 0:  # it closes a string in code, as in d["k"]
            return False
        for closer in reversed(self._closers):
            has_comma = yield from cursor.accept_marks([","])
            yield from cursor.skip()
            if (yield from cursor.accept(closer, "}")):
                continue
            if not (yield from cursor.peek()) or (yield from cursor.accept(*self._tags)):
                return True
            if has_comma and (self._raw_quote or closer == "]"):
                return bool(self._raw_quote or _VALUE_START.match(cursor.text, cursor.position))
            return closer == "}" and (yield from self._accept_key(has_comma))
        return not self._strays or (yield from cursor.next_visible()) in _AFTER_ARGUMENTS

    def _accept_key(self, has_comma: bool) -> Step[bool]:
        """With its colon. The more slips it would take to be a key, the less likely it is one."""
        cursor = self._cursor
        if (quote := (yield from cursor.peek())) in "\"'":
            if not has_comma and not cursor.text[cursor.position - 1].isspace():
                return False
            cursor.position += 1
            while (yield from cursor.until([quote, "\\"], lambda _: None)) == "\\":
                cursor.position += 1
                cursor.position += len((yield from cursor.peek()))
            yield from cursor.accept(quote)
        elif not has_comma or self._strays or not (yield from cursor.run(_WORD, _LONGEST_WORD)):
            return False
        after = yield from cursor.next_visible()
        return after == ":" or (not after and has_comma and not self._strays)


def escaped(text: str) -> str:
    """As it stands within a JSON string."""
    return as_json(text)[1:-1]


def whole_value(text: str) -> str:
    """The mended JSON. Raises `ValueError` unless the text is one array or object."""
    mended, rest = _read_text(text)
    if rest or not mended.startswith(tuple(_CLOSERS)):
        raise ValueError(text)
    return mended


def read_object(text: str) -> dict[str, Any]:
    """Whatever can be saved of a call's arguments, which may have been cut off."""
    try:
        value = pydantic_core.from_json(_read_text(text)[0], allow_partial="trailing-strings")
    except ValueError:
        value = None
    return (
        value if isinstance(value, dict) and (value or len(text.strip()) < 3) else {"input": text}
    )


def _read_text(text: str) -> tuple[str, str]:
    """The value that a text begins with, and the rest of the text."""
    cursor, parts = Cursor(), list[str]()
    cursor.text, cursor.is_complete = text.strip(), True
    next(JsonReader(cursor, parts.append).value(), None)
    return "".join(parts), cursor.text[cursor.position :]
