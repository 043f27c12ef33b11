"""Reads JSON as models write it, and writes valid JSON as it goes. Valid JSON passes unchanged.

It mends raw line breaks, stray quotes and backslashes in strings, single quotes, bare keys,
Python's constants, trailing commas, and brackets that a closing tag finds still open.
"""

import re
from collections.abc import Sequence
from typing import Any

import pydantic_core

from shoal.frontend.chat.cursor import Cursor, Step, Write
from shoal.frontend.chat.markup import as_json

_NOT_JSON = "<`"  # outside a string, these begin the tag that closes a call
_AFTER_A_STRING = ("", *",:}]", *_NOT_JSON)
_CLOSERS = {"{": "}", "[": "]"}
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_IN_A_KEY, _IN_A_VALUE = re.compile(r"[^:{}<\n]"), re.compile(r"[^,}\]<`\n]")
_HEX = re.compile("[0-9a-fA-F]")
_LONGEST_WORD = 4096


def escaped(text: str) -> str:
    """As it stands within a JSON string."""
    return as_json(text)[1:-1]


def read_value(cursor: Cursor, write: Write, raw_quote: str | None = None) -> Step[bool]:
    """Writes one value, and returns whether it was whole. `raw_quote`s enclose unescaped text."""
    closers: list[str] = []
    last = ""  # the last punctuation, or a quote after any other value
    while character := (yield from cursor.peek()):
        if raw_quote and (yield from cursor.accept(raw_quote)):
            last = '"'
            if not (yield from _raw_string(cursor, write, raw_quote, bool(closers))):
                return False
        elif character in "\"'":
            last = '"'
            if not (yield from _string(cursor, write, bool(closers))):
                return False
        elif character in _NOT_JSON or (not closers and character in ",:}] \t\r\n"):
            if is_whole := bool(closers) and last != ":":
                write("".join(reversed(closers)))
            return is_whole
        elif character in "{[]}:, \t\r\n":
            cursor.position += 1
            last = character.strip() or last
            if character in _CLOSERS:
                closers.append(_CLOSERS[character])
            elif character in "}]":
                character = closers.pop()
            elif character == "," and (yield from _is_trailing(cursor, raw_quote)):
                character = ""
            write(character)
        else:
            is_key = closers[-1:] == ["}"] and last != ":"
            word = yield from cursor.run(_IN_A_KEY if is_key else _IN_A_VALUE, _LONGEST_WORD)
            if closers and not (yield from cursor.peek()):
                write(word)
                return False
            last, bare = '"', word.rstrip()
            scalar = _PYTHON.get(bare, bare)
            is_scalar = not is_key and _SCALAR.fullmatch(scalar)
            write((scalar if is_scalar else as_json(bare)) + word[len(bare) :])
        if not closers:
            return True
    return False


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
    next(read_value(cursor, parts.append), None)
    return "".join(parts), cursor.text[cursor.position :]


def _is_trailing(cursor: Cursor, raw_quote: str | None) -> Step[bool]:
    """Whether no value follows the comma that was just read."""
    start = cursor.position
    is_string = bool(raw_quote) and (yield from cursor.accept_marks([raw_quote or ""]))
    cursor.position = start
    return not is_string and (yield from cursor.next_visible()) in (*"}]", *_NOT_JSON)


def _string(cursor: Cursor, write: Write, is_nested: bool) -> Step[bool]:
    quote = cursor.text[cursor.position]
    cursor.position += 1
    write('"')
    while found := (yield from _escaping_until(cursor, [quote, "\\"], write)):
        cursor.position += 1
        if found != quote:
            write((yield from _escape(cursor, quote)))
        elif (yield from _ends_string(cursor, is_nested)):
            write('"')
            return True
        else:
            write(escaped(quote))
    return False


def _escape(cursor: Cursor, quote: str) -> Step[str]:
    """What a backslash begins. One that begins nothing stands for itself."""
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


def _raw_string(cursor: Cursor, write: Write, quote: str, is_nested: bool) -> Step[bool]:
    write('"')
    while (yield from _escaping_until(cursor, [quote], write)):
        cursor.position += len(quote)
        if (yield from _ends_string(cursor, is_nested)):
            write('"')
            return True
        write(escaped(quote))
    return False


def _ends_string(cursor: Cursor, is_nested: bool) -> Step[bool]:
    """Whether the quote that was just read is followed by what may follow a string."""
    return not is_nested or (yield from cursor.next_visible()) in _AFTER_A_STRING


def _escaping_until(cursor: Cursor, literals: Sequence[str], write: Write) -> Step[str | None]:
    return cursor.until(literals, lambda text: write(escaped(text)))
