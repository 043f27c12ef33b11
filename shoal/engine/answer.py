"""Turns one request's updates into text: whole characters only, cut at the first stop string."""

import codecs
from dataclasses import dataclass, field, replace

from shoal.engine.messages import FinishReason, Request, TokenLogprob, Update
from shoal.engine.params import SamplingParams
from shoal.engine.tokenizer import Tokenizer
from shoal.errors import GenerationError, RequestError


@dataclass
class Delta:
    """A part of an answer. Its text may lag behind its tokens."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    text_offsets: list[int] = field(default_factory=list)  # where in the answer each token begins
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        self.text_offsets += later.text_offsets
        self.logprobs += later.logprobs
        self.finish_reason = later.finish_reason


class TextDecoder:
    """Decodes token by token. Bytes that never make a character become U+FFFD."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.length = 0  # characters so far

    def add(self, token: int) -> str:
        text = self._utf8.decode(self._tokenizer.token_bytes(token)) if self._tokenizer else ""
        self.length += len(text)
        return text

    def finish(self) -> str:
        return self._utf8.decode(b"", final=True)


class Answer:
    """It goes token by token, so how tokens are grouped into updates changes nothing."""

    def __init__(
        self,
        request: Request,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        shown_ids: frozenset[int] = frozenset(),
    ) -> None:
        """The special tokens in `shown_ids` are never skipped."""
        self.request = request
        self.whole = Delta()
        self.prompt_logprobs: list[TokenLogprob] = []
        self.cached_tokens = 0
        self.stop_string: str | None = None  # the one that ended it
        self._stops = params.stop
        self._decoder = TextDecoder(tokenizer)
        skipped = tokenizer.special_ids if tokenizer and params.skip_special_tokens else frozenset()
        self._silent = (skipped - shown_ids) | request.stop_token_ids
        self._held = ""  # text that may yet turn out to begin a stop string

    @property
    def is_finished(self) -> bool:
        return self.whole.finish_reason is not None

    def remainder(self) -> Request:
        """The request with which another engine would go on from here."""
        if not self.whole.token_ids:
            self.prompt_logprobs = []  # any that have come will come again
            return self.request
        return replace(self.request, answered=list(self.whole.token_ids), prompt_logprobs=None)

    def advance(self, update: Update) -> Delta:
        """The new part. A stop string finishes the answer unknown to the engine: abort it there."""
        if update.error and update.is_refusal:
            raise RequestError(None, update.error)
        if update.error:
            raise GenerationError(update.error)
        if not self.whole.token_ids:
            self.cached_tokens = update.cached_tokens
        self.prompt_logprobs += update.prompt_logprobs
        delta = Delta()
        for token in update.token_ids:
            delta.token_ids.append(token)
            delta.text_offsets.append(self._decoder.length)
            if token not in self._silent:
                self._release(self._decoder.add(token), delta)
            if delta.finish_reason:
                break
        delta.logprobs = update.logprobs[: len(delta.token_ids)]
        if update.finish_reason and not delta.finish_reason:
            delta.text += self._held + self._decoder.finish()
            delta.finish_reason = update.finish_reason
        self.whole.extend(delta)
        return delta

    def _release(self, new_text: str, delta: Delta) -> None:
        text = self._held + new_text
        if found := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            (end, self.stop_string), delta.finish_reason = min(found), "stop"
        else:
            undecided = (i for i in range(len(text)) if self._could_begin_stop(text[i:]))
            end = next(undecided, len(text))
        delta.text += text[:end]
        self._held = text[end:]

    def _could_begin_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
