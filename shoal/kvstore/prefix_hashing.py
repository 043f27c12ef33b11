"""Names for full pages, by content."""

import hashlib
import struct
from collections.abc import Mapping


def root_hash(fingerprint: bytes, salt: str, weight_version: int = 0, lora: str = "") -> bytes:
    """What every chain starts from: all that a page's bits depend on, and who may share it."""
    if weight_version:  # the fingerprint is of the weights that were first loaded
        fingerprint = hashlib.sha256(b"weights %d " % weight_version + fingerprint).digest()
    if lora:  # its digest
        fingerprint = hashlib.sha256(b"lora %b " % lora.encode() + fingerprint).digest()
    return hashlib.sha256(fingerprint + salt.encode()).digest()


def extend_hashes(
    hashes: list[bytes],
    tokens: list[int],
    page_size: int,
    root: bytes = b"",
    images: Mapping[int, bytes] | None = None,
) -> None:
    """Append a hash for each full page of `tokens` that has none yet.

    Each covers the hash before it, and so stands for the whole prefix. It resists collisions,
    since one would hand a request another's keys and values. Different roots share nothing.
    All images have the same tokens, so `images` gives each one's digest, by its first position.
    """
    for start in range(len(hashes) * page_size, len(tokens) - page_size + 1, page_size):
        parent = hashes[-1] if hashes else root
        # Signed, since a draft model's tokens may be placeholders. It shares no pages.
        page = struct.pack(f"<{page_size}i", *tokens[start : start + page_size])
        if images:
            for position in filter(images.__contains__, range(start, start + page_size)):
                page += struct.pack("<i", position) + images[position]
        hashes.append(hashlib.sha256(parent + page).digest())
