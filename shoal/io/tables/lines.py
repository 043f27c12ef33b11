"""A text file's lines. One that can't be read is marked, so that it spoils only its own row."""

import codecs
import io
from collections.abc import Iterator
from enum import StrEnum
from typing import Any

from shoal.io.text_files import NAME_THE_ENCODING, declared_encoding

MAX_ROW_CHARACTERS = 16 << 20  # as many as an HTTP request of text may have bytes
# Halves of surrogate pairs, which no decoded text holds.
_UNDECODABLE, _TOO_LONG = "\udfff", "\udffe"

codecs.register_error("shoal.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


class BadLine(StrEnum):
    """The problems with a row that some readers treat specially. Each value is its message."""

    TOO_LONG = f"the row is over {MAX_ROW_CHARACTERS >> 20} MiB"
    NOT_DECODED = (
        f"the text is not UTF-8, or not in the encoding given for the file; {NAME_THE_ENCODING}"
    )
    FENCE = "the line is a Markdown code fence, not a row; delete it"


def read_lines(file: "io.BufferedReader[Any]", encoding: str | None, longest: int) -> Iterator[str]:
    """Only CR and LF end a line, and each line's end becomes LF."""
    text = io.TextIOWrapper(file, declared_encoding(file.peek(4)[:4], encoding), "shoal.mark")
    while line := text.readline(longest + 1):
        if len(line) <= longest:
            yield line.lstrip("\ufeff")  # files that were joined keep their marks
            continue
        while line and not line.endswith("\n"):
            line = text.readline(longest)
        yield f"{_TOO_LONG}\n"


def problem_in(text: str) -> BadLine | None:
    if _TOO_LONG in text:
        return BadLine.TOO_LONG
    return BadLine.NOT_DECODED if _UNDECODABLE in text else None
