"""Turns one request's updates into text: whole characters only, cut at the first stop string."""

import codecs
import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from shoal.engine.messages import FinishReason, LoraRequest, Request, TokenLogprob, Update
from shoal.errors import GenerationError, RequestError
from shoal.frontend.sampling_params import SamplingParams
from shoal.frontend.stop_strings import StopStrings
from shoal.frontend.tokenizer import Tokenizer

# Given more of a reply, and whether that is the last, it gives out what it has found to be
# reasoning, and what to be the answer.
Splitter = Callable[[str, bool], tuple[str, str]]


@dataclass
class PackedLogprobs:
    """Holds a running answer's logprobs in one buffer.

    As objects they take eight times the memory, and leave Python's heap too fragmented to shrink.
    """

    _pickles: bytearray = field(default_factory=bytearray)

    def extend(self, entries: Iterable[TokenLogprob]) -> None:
        for entry in entries:
            self._pickles += pickle.dumps((entry.token_id, entry.logprob, entry.top, entry.rank))

    def __iter__(self) -> Iterator[TokenLogprob]:
        stream = io.BytesIO(self._pickles)
        while stream.tell() < len(self._pickles):
            yield TokenLogprob(*pickle.load(stream))


@dataclass
class Delta:
    """The new tokens and text of an answer, or all of them. Text may lag behind tokens."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    text_offsets: list[int] = field(default_factory=list)  # where in the answer each token begins
    logprobs: list[TokenLogprob] | PackedLogprobs = field(default_factory=list)
    finish_reason: FinishReason | None = None
    shown: list[int] = field(default_factory=list)  # the characters of `text` that each let out

    def by_token(self) -> Iterator["Delta"]:
        """The deltas that its tokens would have made one at a time."""
        start, logprobs, last = 0, list(self.logprobs), max(len(self.token_ids) - 1, 0)
        for index in range(last + 1):
            own, is_last = slice(index, index + 1), index == last
            text = self.text[start : None if is_last else start + self.shown[index]]
            reason, start = self.finish_reason if is_last else None, start + len(text)
            yield Delta(text, self.token_ids[own], self.text_offsets[own], logprobs[own], reason)

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        self.text_offsets += later.text_offsets
        self.shown += later.shown
        self.logprobs.extend(later.logprobs)
        self.finish_reason = later.finish_reason


class Detokenizer:
    """Decodes tokens to text incrementally. Bytes that never make a character become U+FFFD."""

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


class OutputState:
    """Accumulates one request's output: detokenises it, and applies its stop strings.

    It goes token by token, so how tokens are grouped into updates changes nothing.
    """

    def __init__(
        self,
        request: Request,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        shown_ids: frozenset[int] = frozenset(),
        split_reasoning: Splitter | None = None,
    ) -> None:
        """The special tokens in `shown_ids` are never skipped. No stop string ends reasoning."""
        self.request = request
        self.whole = Delta(logprobs=PackedLogprobs())
        self.prompt_logprobs = PackedLogprobs()
        self.cached_tokens = 0
        self.pooled = b""
        self.weight_version = 0  # it can change only until the answer `has_begun`
        self._stops = StopStrings(params.stop, includes_stop=params.include_stop_str_in_output)
        self._split_reasoning = split_reasoning
        self._tokenizer, self._decoder = tokenizer, Detokenizer(tokenizer)
        skipped = tokenizer.special_ids if tokenizer and params.skip_special_tokens else frozenset()
        self._skipped, self._shown_ids = skipped, shown_ids
        self._shows_stop_token = params.include_stop_str_in_output

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the answer, if one did."""
        return self._stops.found

    @property
    def is_finished(self) -> bool:
        return self.whole.finish_reason is not None

    @property
    def has_begun(self) -> bool:
        return bool(self.whole.token_ids) or self.is_finished

    def remainder(self) -> Request:
        """The request with which another engine would go on from here."""
        request = replace(self.request, weight_version=self.weight_version)
        if not self.whole.token_ids:
            self.prompt_logprobs = PackedLogprobs()  # any that have come will come again
            return request
        return replace(request, answered=list(self.whole.token_ids), prompt_logprobs=None)

    def advance(self, update: Update) -> Delta:
        """Applies an update. The engine knows no stop strings: if one ends it, abort it there."""
        if error := update.error:
            raise RequestError(None, error) if update.is_refusal else GenerationError(error)
        if not self.whole.token_ids:
            self.cached_tokens = update.cached_tokens
        self.prompt_logprobs.extend(update.prompt_logprobs)
        self.pooled = update.pooled
        delta = Delta()
        for token in update.token_ids:
            delta.token_ids.append(token)
            delta.text_offsets.append(self._decoder.length)
            before = len(delta.text)
            self._release(self._text_of(token), delta)
            delta.shown.append(len(delta.text) - before)
            if delta.finish_reason:
                break
        delta.logprobs = update.logprobs[: len(delta.token_ids)]
        if update.finish_reason and not delta.finish_reason:
            self._release(self._decoder.finish(), delta, is_last=True)
            delta.text += self._stops.finish()
            delta.finish_reason = delta.finish_reason or update.finish_reason
        self.whole.extend(delta)
        return delta

    def _text_of(self, token: int) -> str:
        is_skipped = token in self._skipped and token not in self._shown_ids
        if token in self.request.stop_token_ids and (is_skipped or not self._shows_stop_token):
            return ""
        if is_skipped and self._tokenizer:
            return self._stops.placeholder(self._tokenizer.token_bytes(token).decode())
        return self._decoder.add(token)

    def _release(self, text: str, delta: Delta, *, is_last: bool = False) -> None:
        if self._split_reasoning:
            reasoning, text = self._split_reasoning(text, is_last)
            delta.text += self._stops.shown(reasoning)
        tokens = len(self.whole.token_ids) + len(delta.token_ids)
        delta.text += self._stops.add(text, may_stop=tokens > self.request.min_tokens)
        if self._stops.found:
            delta.finish_reason = "stop"


def with_lora(answers: list[OutputState], lora: LoraRequest | None) -> list[OutputState]:
    """Has answers that are yet to begin use this adapter, and returns them."""
    for answer in answers if lora else ():
        answer.request = replace(answer.request, lora=lora)
    return answers
