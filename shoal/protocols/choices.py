"""What OpenAI's completions and chat completions share: keys, and a list of choices."""

from abc import abstractmethod
from typing import Any, ClassVar

import msgspec
from pydantic import BaseModel

from shoal.engine.messages import TokenLogprob
from shoal.errors import RequestError
from shoal.frontend.chat.chat import Chat
from shoal.frontend.output_state import Delta, OutputState
from shoal.frontend.sampling_params import SamplingParams, TopCount
from shoal.protocols.base import ApiCall
from shoal.protocols.fields import Json, sampling_params, schema_of, without_nulls

_LEAST_LOGPROB = -9999.0  # JSON has no minus infinity
# vLLM's names, within `structured_outputs` or after "guided_".
_CONSTRAINTS = {"json": "json_schema", "regex": "regex", "choice": "choice"}


class StreamOptions(BaseModel):
    """A request's `stream_options`: when its stream reports usage."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChoicesBody(BaseModel):
    """The keys that completions and chat completions share, beside those of `SamplingParams`."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    structured_outputs: Json = {}


class ChoicesCall(ApiCall):
    """A call whose response is a list of choices, whole or streamed as chunks."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    ending = b"data: [DONE]\n\n"

    def whole(self) -> Json:
        choices = [self._choice(i, a.whole, is_first=True) for i, a in enumerate(self.answers)]
        return self._header(self.whole_object) | {"choices": choices, "usage": self._usage()}

    def events(self, deltas: dict[int, Delta]) -> list[Json]:
        header = self._header(self.chunk_object)
        self._streamed += sum(len(delta.token_ids) for delta in deltas.values())
        if self._body.stream_options.continuous_usage_stats:  # the answers may be further on
            header["usage"] = self._usage(self._streamed)
        choices = [self._choice(i, delta, i not in self._begun) for i, delta in deltas.items()]
        self._begun.update(deltas)
        return [header | {"choices": [choice]} for choice in choices]

    def last_events(self) -> list[Json]:
        if not self._body.stream_options.include_usage:
            return []
        return [self._header(self.chunk_object) | {"choices": [], "usage": self._usage()}]

    def frame(self, event: Json) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(event)

    @abstractmethod
    def _content(self, index: int, delta: Delta, is_first: bool) -> Json:
        """The keys that carry a choice's text and logprobs."""

    def _read_shared(
        self, body: ChoicesBody, fields: Json, chat: Chat, top: int | None, prompt_top: int | None
    ) -> SamplingParams:
        """`top` and `prompt_top` become `logprobs` and `prompt_logprobs`."""
        self._body, self._tokenizer, self.is_streamed = body, chat.processor.tokenizer, body.stream
        self._begun: set[int] = set()
        self._streamed = 0  # tokens
        if body.stream and body.prompt_logprobs:
            raise RequestError("prompt_logprobs", "can't be streamed")
        asked = _constraints(body, fields)
        if len(asked) > 1:
            raise RequestError(asked[1][0], f"can't be combined with {asked[0][0]}")
        self.aliases = {**self.aliases, **{ours: theirs for theirs, ours, _ in asked}}
        constraint = {ours: value for _, ours, value in asked}
        return sampling_params(fields, logprobs=top, prompt_logprobs=prompt_top, **constraint)

    def _header(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self.created} | self.model_keys()

    def _choice(self, index: int, delta: Delta, is_first: bool) -> Json:
        choice = {"index": index, "finish_reason": delta.finish_reason}
        ids = {"token_ids": delta.token_ids} if self._body.return_token_ids else {}
        return choice | self._content(index, delta, is_first) | ids

    def _usage(self, generated: int | None = None) -> Json:
        usage = self.usage()
        generated = usage.completion_tokens if generated is None else generated
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": usage.prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b"token_id:%d" % token

    def _text(self, token: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._bytes(token).decode(errors="replace")

    def _prompt_logprobs(self, answer: OutputState) -> Json:
        """vLLM's key, if it was asked for. The first token has none."""
        if self._body.prompt_logprobs is None or self.is_streamed:
            return {}
        ranked = map(self._ranked, answer.prompt_logprobs)
        return {"prompt_logprobs": [None, *map(as_json, ranked)]}

    def _ranked(self, entry: TokenLogprob) -> Json:
        """By id: the prompt's own token, then the likeliest."""
        top = enumerate(entry.top[: self._body.prompt_logprobs], 1)
        ranked = ((entry.rank, (entry.token_id, entry.logprob)), *top)
        return {
            str(token): {"logprob": finite(value), "rank": rank, "decoded_token": self._text(token)}
            for rank, (token, value) in ranked
        }


def as_json(position: Json) -> msgspec.Raw:
    """A position's logprobs as JSON. As objects, a long reply's would take hundreds of MiB."""
    return msgspec.Raw(msgspec.json.encode(position))


def finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)


def _constraints(body: ChoicesBody, fields: Json) -> list[tuple[str, str, Any]]:
    """For each that is asked for: the client's key, ours, and the value."""
    asked: list[tuple[str, str, Any]] = []
    if (schema := schema_of(fields.get("response_format"), "response_format")) is not None:
        asked.append(("response_format", "json_schema", schema))
    structured = without_nulls(body.structured_outputs)
    if structured.get("json_object"):
        asked.append(("structured_outputs", "json_schema", {"type": "object"}))
    if structured.keys() & {"grammar", "structural_tag"}:
        raise RequestError("structured_outputs", "only json, regex and choice are supported")
    for name, ours in _CONSTRAINTS.items():
        if name in structured:
            asked.append(("structured_outputs", ours, structured[name]))
        asked += [(key, ours, fields[key]) for key in (f"guided_{name}", ours) if key in fields]
    return asked
