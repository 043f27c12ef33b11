"""The parts of a reply, and what is new in them while it streams."""

import hashlib
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """One part of a reply: its reasoning, a run of text, or a tool call."""

    kind: Kind
    name: str = ""  # of a call's tool
    text: str = ""  # of a call, its arguments as JSON
    is_cut: bool = False  # whether a call's arguments ended before they were whole
    id: str = field(default="", compare=False)


@dataclass(frozen=True)
class BlockDelta:
    """Text that was just added to a block. A block's first delta may be empty."""

    index: int  # of the block
    block: Block
    text: str
    is_first: bool


class BlockWriter:
    """Collects a parser's output into blocks, and hands over what is new."""

    def __init__(self, name: str = "") -> None:
        """The blocks' ids follow from the reply's `name`, so a resumed stream has the same."""
        self._name = name or uuid.uuid4().hex
        self.blocks: list[Block] = []
        self._fresh = defaultdict[int, list[str]](list)  # by block, since the last `take`
        self._taken = 0  # blocks
        self._spaces = ""  # held back, since those between two blocks belong to neither

    def take(self) -> list[BlockDelta]:
        deltas = []
        for index, parts in self._fresh.items():
            block = self.blocks[index]
            deltas.append(BlockDelta(index, block, "".join(parts), index >= self._taken))
            block.text += deltas[-1].text
        self._fresh.clear()
        self._taken = len(self.blocks)
        return deltas

    def open_call(self, name: str) -> None:
        self._open("call", name)
        self.append("call", "")
        self.drop_spaces()

    def append(self, kind: Kind, text: str) -> None:
        if not self.blocks or self.blocks[-1].kind != kind:
            self._open(kind)
        self._fresh[len(self.blocks) - 1].append(text)

    def append_words(self, kind: Kind, text: str) -> None:
        """Like `append`, but whitespace at the end waits until more words follow it."""
        if words := text.rstrip():
            is_begun = bool(self.blocks) and self.blocks[-1].kind == kind
            held = self._spaces + words
            self.append(kind, held if is_begun or kind == "text" else held.lstrip())
            self.drop_spaces()
        self._spaces += text[len(words) :]

    def drop_spaces(self) -> None:
        self._spaces = ""

    def finish(self) -> None:
        if self._spaces and (not self.blocks or self.blocks[-1].kind != "call"):
            self.append("text", self._spaces)

    def _open(self, kind: Kind, name: str = "") -> None:
        digest = hashlib.sha256(f"{self._name}/{len(self.blocks)}".encode())
        self.blocks.append(Block(kind, name, id=digest.hexdigest()[:24]))
