"""The tokens of resumable streams, which a replica keeps for a while after their gateway is lost.

Without them a stream is decoded again from its start, which is slow, and on a GPU without `exact`
may give other tokens.
"""

from array import array
from collections import OrderedDict
from dataclasses import dataclass, replace

from shoal.engine.messages import Request, Update

MOST_TOKENS = 4 << 20
_ENTRY_TOKENS = 128  # what an entry's own memory counts as


@dataclass
class _Answer:
    """An answer's tokens so far, and the request that is adding to them."""

    request_id: str
    tokens: "array[int]"
    cached_tokens: int  # of its prompt, when it began


class AnswerCache:
    """Lets a stream that is sent again go on from where it was. The stalest is dropped first."""

    def __init__(self, most_tokens: int = MOST_TOKENS) -> None:
        self._room = most_tokens
        self._answers = OrderedDict[tuple[str, int | None], _Answer]()
        self._keys: dict[str, tuple[str, int | None]] = {}  # by request id

    def resume(self, request: Request) -> tuple[Request, Update | None]:
        """The request for the engine, and any tokens that it no longer has to generate."""
        has_logprobs = request.logprobs is not None or request.prompt_logprobs is not None
        if not request.stream_key or has_logprobs:
            return request, None
        key = (request.stream_key, request.weight_version)
        answer, count = _Answer(request.id, array("I", request.answered), 0), len(request.answered)
        if key in self._answers and (kept := self._drop(key)).tokens[:count] == answer.tokens:
            answer = replace(kept, request_id=request.id)
        self._answers[key], self._keys[request.id] = answer, key
        self._take_room(_ENTRY_TOKENS + len(known := answer.tokens.tolist()))
        update = Update(request.id, token_ids=known[count:], cached_tokens=answer.cached_tokens)
        return replace(request, answered=known), update if update.token_ids else None

    def record(self, update: Update) -> None:
        """An answer's last token isn't kept, so that the engine always has one to end it with."""
        if (key := self._keys.get(update.request_id)) and not update.is_last:
            if not (answer := self._answers[key]).tokens:
                answer.cached_tokens = update.cached_tokens
            answer.tokens.extend(update.token_ids)
            self._answers.move_to_end(key)
            self._take_room(len(update.token_ids))

    def _take_room(self, tokens: int) -> None:
        self._room -= tokens
        while self._room < 0:
            self._drop(next(iter(self._answers)))

    def _drop(self, key: tuple[str, int | None]) -> _Answer:
        answer = self._answers.pop(key)
        del self._keys[answer.request_id]
        self._room += _ENTRY_TOKENS + len(answer.tokens)
        return answer
