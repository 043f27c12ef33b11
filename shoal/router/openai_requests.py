"""Reads OpenAI's request bodies. Unknown keys and explicit nulls are ignored."""

from dataclasses import dataclass
from typing import Any, Self

import pydantic_core
from pydantic import BaseModel, NonNegativeInt, ValidationError

from shoal.engine.answer import Answer
from shoal.engine.frontend import Frontend, Prompt
from shoal.engine.params import SamplingParams, TopCount, as_request_error
from shoal.errors import RequestError
from shoal.router.errors import HttpError

MAX_ANSWERS = 1024  # prompts times n
_COMPLETION_MAX_TOKENS = 16  # OpenAI's default
# Keys that would change the answer, and so can't be ignored, with their harmless values.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "suffix": ("",),
    "best_of": (1,),
    "min_tokens": (0,),
    "use_beam_search": (False,),
}


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(BaseModel):
    """The keys beside those of `SamplingParams`."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @classmethod
    def parse(cls, fields: dict[str, Any], served_name: str) -> Self:
        try:
            body = cls.model_validate(fields)
        except ValidationError as error:
            raise as_request_error(error) from None
        check_model_name(body.model or served_name, served_name)
        return body


class CompletionBody(Body):
    prompt: Any
    echo: bool = False
    logprobs: TopCount | None = None


class ChatBody(Body):
    messages: list[Any]
    max_completion_tokens: NonNegativeInt | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0


@dataclass(frozen=True)
class Job:
    """A checked request: `n` answers for each prompt, side by side."""

    body: Body
    answers: list[Answer]
    n: int
    echoed: list[Prompt] | None = None  # the prompts as sent, if they are to be repeated


def read_completion(raw: bytes, frontend: Frontend, served_name: str) -> Job:
    fields = _read_fields(raw)
    body = CompletionBody.parse(fields, served_name)
    params = _sampling_params(
        fields, logprobs=body.logprobs, prompt_logprobs=body.logprobs if body.echo else None
    )
    prompts = _as_prompts(body.prompt)
    if len(prompts) * params.n > MAX_ANSWERS:
        raise RequestError("prompt", f"the number of prompts times n is over {MAX_ANSWERS}")
    answers = []
    for prompt in prompts:
        tokens = frontend.encode(prompt)
        answers += frontend.open_answers(tokens, params, default_length=_COMPLETION_MAX_TOKENS)
    return Job(body, answers, params.n, prompts if body.echo else None)


def read_chat(raw: bytes, frontend: Frontend, served_name: str) -> Job:
    fields = _read_fields(raw)
    body = ChatBody.parse(fields, served_name)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    if body.max_completion_tokens is not None:
        fields["max_tokens"] = body.max_completion_tokens
    params = _sampling_params(
        fields, logprobs=body.top_logprobs if body.logprobs else None, prompt_logprobs=None
    )
    return Job(body, frontend.open_answers(frontend.encode_chat(body.messages), params), params.n)


def check_model_name(name: str, served_name: str) -> None:
    if name != served_name:
        message = f"model: {name[:200]!r} is not served here; use {served_name!r}"
        raise HttpError(404, message, "model_not_found")


def _read_fields(raw: bytes) -> dict[str, Any]:
    try:
        content = pydantic_core.from_json(raw.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise RequestError(None, f"the body is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise RequestError(None, "the body must be a JSON object")
    fields = {key: value for key, value in content.items() if value is not None}
    for key, harmless in _UNSUPPORTED.items():
        if key in fields and fields[key] not in harmless:
            raise RequestError(key, "is not supported in this version")
    return fields


def _sampling_params(fields: dict[str, Any], **overrides: Any) -> SamplingParams:
    settings = {key: fields[key] for key in SamplingParams.model_fields if key in fields}
    return SamplingParams(**settings | overrides)


def _as_prompts(prompt: Any) -> list[Prompt]:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if is_batch else [prompt]
    if not all(isinstance(each, str | list) for each in prompts):
        raise RequestError("prompt", "must be text, a list of token ids, or a list of either")
    return list(prompts)
