"""Text files as people's editors save them."""

import codecs
from pathlib import Path

from shoal.errors import ShoalError


def encoding_of(start: bytes) -> str:
    """From a file's first four bytes. The codec drops any byte order mark."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if 0 in start[:2]:  # UTF-16 with no mark
        return "utf-16-le" if start[0] else "utf-16-be"
    return "utf-8-sig"


def read_text(path: Path) -> str:
    """With every line ended by a line feed."""
    try:
        raw = path.read_bytes()
        return raw.decode(encoding_of(raw[:4])).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise ShoalError(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ShoalError(f"{path} is not UTF-8 or UTF-16 text: see line {line}") from None
