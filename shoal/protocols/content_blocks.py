"""What the Responses and Anthropic protocols share: one reply, streamed as content blocks."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from shoal.frontend.chat.blocks import Block
from shoal.frontend.chat.chat import Reply
from shoal.frontend.output_state import Delta
from shoal.protocols.base import ApiCall
from shoal.protocols.fields import Json

_GUIDED = ("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice")
# Keys that only completions and chat completions honour, each with its harmless values.
CHOICES_ONLY_KEYS: dict[str, tuple[Any, ...]] = {"n": (1,)}
CHOICES_ONLY_KEYS |= dict.fromkeys((*_GUIDED, "prompt_logprobs"), ())


class BlocksCall(ApiCall):
    """A call whose reply streams as content blocks, each closed before the next is opened."""

    _reply: Reply
    _is_begun = False

    def events(self, deltas: dict[int, Delta]) -> list[Json]:
        delta, blocks = deltas[0], self._reply.blocks
        events = self._begin_once()
        for piece in self._reply.read(delta):
            if piece.is_first:
                if piece.index:
                    events += self._close(piece.index - 1, blocks[piece.index - 1])
                events += self._open(piece.index, piece.block)
            if piece.text:
                events += self._grow(piece.index, piece.block, piece.text)
        if delta.finish_reason and blocks:
            events += self._close(len(blocks) - 1, blocks[-1])
        return events

    def _begin_once(self) -> list[Json]:
        was_begun, self._is_begun = self._is_begun, True
        return [] if was_begun else list(self._begin())

    @abstractmethod
    def _begin(self) -> Iterable[Json]: ...

    @abstractmethod
    def _open(self, index: int, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _grow(self, index: int, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def _close(self, index: int, block: Block) -> Iterable[Json]: ...
