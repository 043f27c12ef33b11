"""Text files as people's editors save them."""

import codecs
import os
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


def check_writable(path: Path) -> None:
    """Before long work, whose result would otherwise be lost. It changes nothing."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        is_absent = not path.parent.is_dir()
        reason = "its folder doesn't exist" if is_absent else "it is a folder, or read-only"
        raise ShoalError(f"can't write {path}: {reason}")


def write_text(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ShoalError(f"can't write {path}: {error.strerror}") from None
