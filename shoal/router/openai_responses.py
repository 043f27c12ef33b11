"""Writes OpenAI's responses, whole or as stream chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from itertools import accumulate
from typing import Any

from shoal.engine.answer import Delta, TextDecoder
from shoal.engine.frontend import Prompt
from shoal.engine.messages import TokenLogprob
from shoal.engine.tokenizer import Tokenizer
from shoal.router.openai_requests import Job

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no minus infinity


class Writer(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, job: Job, tokenizer: Tokenizer | None, model: str) -> None:
        self._job = job
        self._tokenizer = tokenizer
        self.request_id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._header = {"id": self.request_id, "created": int(time.time()), "model": model}

    def whole(self) -> Json:
        choices = [
            self._choice(index, answer.whole, is_first=True)
            for index, answer in enumerate(self._job.answers)
        ]
        content = {"object": self.whole_object, "choices": choices, "usage": self._usage()}
        return self._header | content

    async def chunks(self, progress: AsyncIterator[dict[int, Delta]]) -> AsyncIterator[list[Json]]:
        options = self._job.body.stream_options
        header = self._header | {"object": self.chunk_object}
        begun: set[int] = set()
        async for deltas in progress:
            usage = {"usage": self._usage()} if options.continuous_usage_stats else {}
            yield [
                header | {"choices": [self._choice(index, delta, index not in begun)]} | usage
                for index, delta in deltas.items()
            ]
            begun.update(deltas)
        if options.include_usage:
            yield [header | {"choices": [], "usage": self._usage()}]

    @abstractmethod
    def _content(self, index: int, delta: Delta, is_first: bool) -> Json:
        """The keys that carry a choice's text and logprobs."""

    def _choice(self, index: int, delta: Delta, is_first: bool) -> Json:
        choice = {"index": index, **self._content(index, delta, is_first)}
        if self._job.body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice | {"finish_reason": delta.finish_reason}

    def _usage(self) -> Json:
        one_per_prompt = self._job.answers[:: self._job.n]
        prompt_tokens = sum(len(answer.request.prompt) for answer in one_per_prompt)
        completion_tokens = sum(len(answer.whole.token_ids) for answer in self._job.answers)
        cached_tokens = sum(answer.cached_tokens for answer in one_per_prompt)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b"token_id:%d" % token

    def _text(self, token: int) -> str:
        return self._bytes(token).decode(errors="replace")


class CompletionWriter(Writer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, job: Job, tokenizer: Tokenizer | None, model: str) -> None:
        super().__init__(job, tokenizer, model)
        self._echo_lengths: dict[int, int] = {}  # in characters, by choice

    def _content(self, index: int, delta: Delta, is_first: bool) -> Json:
        answer = self._job.answers[index]
        text, tokens = delta.text, delta.token_ids
        entries: list[TokenLogprob | None] = list(delta.logprobs)
        offsets: list[int] = []
        if self._job.echoed and is_first:
            echo, offsets = self._echo(
                answer.request.prompt, self._job.echoed[index // self._job.n]
            )
            self._echo_lengths[index] = len(echo)
            text, tokens = echo + text, answer.request.prompt + tokens
            entries = [None, *answer.prompt_logprobs, *entries]
        if answer.request.logprobs is None:
            return {"text": text, "logprobs": None}
        offsets += [self._echo_lengths.get(index, 0) + offset for offset in delta.text_offsets]
        logprobs = {
            "tokens": [self._text(token) for token in tokens],
            "token_logprobs": [entry and _finite(entry.logprob) for entry in entries],
            "top_logprobs": [entry and self._top(entry) for entry in entries],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _echo(self, tokens: list[int], as_sent: Prompt) -> tuple[str, list[int]]:
        """The prompt's text, and where in it each token begins."""
        decoder = TextDecoder(self._tokenizer)
        pieces = [decoder.add(token) for token in tokens]
        starts = accumulate(map(len, pieces[:-1]), initial=0)
        decoded = "".join(pieces) + decoder.finish()
        if not isinstance(as_sent, str):
            return decoded, list(starts)
        added = max(decoded.rfind(as_sent), 0)  # the tokenizer's BOS, which isn't echoed
        return as_sent, [min(max(start - added, 0), len(as_sent)) for start in starts]

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token_id, entry.logprob)):
            top.setdefault(self._text(token), _finite(logprob))  # of look-alikes, the likeliest
        return top


class ChatWriter(Writer):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _content(self, index: int, delta: Delta, is_first: bool) -> Json:
        # The role rides with the first token: an earlier chunk would fake a quick first token.
        message = ({"role": "assistant"} if is_first else {}) | {"content": delta.text}
        logprobs = None
        if self._job.answers[index].request.logprobs is not None:
            logprobs = {"content": [self._position(entry) for entry in delta.logprobs]}
        return {"delta" if self._job.body.stream else "message": message, "logprobs": logprobs}

    def _position(self, entry: TokenLogprob) -> Json:
        top = [self._token(token, logprob) for token, logprob in entry.top]
        return self._token(entry.token_id, entry.logprob) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Json:
        raw = list(self._bytes(token))
        return {"token": self._text(token), "logprob": _finite(logprob), "bytes": raw}


def _finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)
