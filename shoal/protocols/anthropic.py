"""Anthropic's Messages API."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal

import pydantic_core
from pydantic import BaseModel, Field, NonNegativeInt

from shoal.errors import ContextLengthError, RequestError, ShoalError
from shoal.frontend.chat.blocks import Block
from shoal.frontend.chat.chat import Chat
from shoal.frontend.chat.request import MAX_MESSAGES, ChatRequest
from shoal.frontend.chat.tools import INPUT
from shoal.frontend.output_state import OutputState
from shoal.frontend.sampling_params import FAIL_FAST, validate
from shoal.protocols.anthropic_tools import as_function
from shoal.protocols.content_blocks import CHOICES_ONLY_KEYS, BlocksCall
from shoal.protocols.errors import status_of
from shoal.protocols.fields import Json, refuse, sampling_params, schema_of, thinking_variables

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class ToolChoice(BaseModel):
    """A request's `tool_choice`: whether the model must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def as_openai(self) -> object:
        renamed = {"any": "required", "tool": {"function": {"name": self.name}}}
        return renamed.get(self.type, self.type)


class ConversationBody(BaseModel):
    """The keys that make the prompt, for a message or for counting its tokens."""

    messages: Annotated[list[Json], Field(max_length=MAX_MESSAGES), FAIL_FAST]
    system: Any = None
    tools: Annotated[list[Json], FAIL_FAST] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Json = {}


class MessageBody(BaseModel):
    """The keys that shape a message's reply, beside those of `SamplingParams`."""

    max_tokens: NonNegativeInt | None = None
    stream: bool = False
    output_config: Json = {}
    thinking: Json = {}


class AnthropicMessage(BlocksCall):
    """One call to `/v1/messages`."""

    id_prefix = "msg_"
    aliases = {  # noqa: RUF012
        "stop": "stop_sequences",
        "json_schema": "output_config",
        "thinking_token_budget": "thinking",
    }

    def _read(self, fields: Json, chat: Chat) -> list[OutputState]:
        refuse(fields, CHOICES_ONLY_KEYS)
        body = validate(MessageBody, fields)
        form = body.output_config.get("format") or fields.get("output_format")
        schema = schema_of(form, "output_config")
        overrides: Json = {} if schema is None else {"json_schema": schema}
        if "budget_tokens" in body.thinking:
            overrides["thinking_token_budget"] = body.thinking["budget_tokens"]
        stop = fields.get("stop_sequences", fields.get("stop"))
        params = sampling_params(fields, stop=stop, **overrides)
        [self._reply] = chat.open_replies(read_chat(fields), params, self.id)
        self.is_streamed = body.stream
        self._is_shortened = self._reply.answer.request.max_tokens < (body.max_tokens or 0)
        return [self._reply.answer]

    @staticmethod
    def error_body(error: ShoalError) -> Json:
        kind = _ERROR_TYPES.get(status_of(error), "invalid_request_error")
        message = str(error)
        if isinstance(error, ContextLengthError):  # Claude Code compacts when it reads these words
            counts = f": {error.needed} tokens > {error.limit} maximum" if error.needed else ""
            message = f"prompt is too long{counts} ({message})"
        return {"type": "error", "error": {"type": kind, "message": message}}

    def whole(self) -> Json:
        self._reply.read(self._reply.answer.whole)
        return self._empty() | {"content": list(map(_content, self._reply.blocks))} | self._stop()

    def last_events(self) -> list[Json]:
        outcome = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return [outcome, {"type": "message_stop"}]

    def idle_events(self) -> list[Json]:
        return [{"type": "ping"}]

    def _begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._empty()}

    def _open(self, index: int, block: Block) -> Iterator[Json]:
        content = _content(replace(block, text=""))
        content |= {"signature": ""} if block.kind == "reasoning" else {}
        yield {"type": "content_block_start", "index": index, "content_block": content}

    def _grow(self, index: int, block: Block, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": index, "delta": {"type": kind, key: text}}

    def _close(self, index: int, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _content(block)["signature"]}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}

    def _empty(self) -> Json:
        header = {"id": self.id, "type": "message", "role": "assistant"} | self.model_keys()
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return header | unfinished | {"usage": self._usage()}

    def _stop(self) -> Json:
        answer = self._reply.answer
        if answer.whole.finish_reason == "length":
            reason = "model_context_window_exceeded" if self._is_shortened else "max_tokens"
        elif answer.stop_string:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if self._reply.has_whole_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": answer.stop_string}

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # as Anthropic counts
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def read_chat(fields: Json) -> ChatRequest:
    """Converts Anthropic's keys. A last message from the assistant is continued."""
    body = validate(ConversationBody, fields)
    if not body.messages:
        raise RequestError("messages", "must not be empty")
    messages: list[Json] = [{"role": "system", "content": body.system}] if body.system else []
    for message in body.messages:
        messages += _as_openai(message)
    tools = [{"function": function} for function in map(as_function, body.tools) if function]
    thinks = body.thinking.get("type") != "disabled" if body.thinking else None
    is_prefilled = messages[-1]["role"] == "assistant" and bool(messages[-1]["content"])
    return ChatRequest.read(
        messages,
        tools,
        body.tool_choice.as_openai(),
        not body.tool_choice.disable_parallel_tool_use,
        thinking_variables(thinks, fields),
        continue_final_message=is_prefilled,
    )


def _as_openai(message: Json) -> list[Json]:
    """Each tool result becomes a message of its own, ahead of the rest."""
    role, content = message.get("role"), message.get("content")
    if not isinstance(content, list):
        return [{"role": role, "content": content}]
    results: list[Json] = []
    rest: Json = {"role": role, "content": [], "reasoning": [], "tool_calls": []}
    for block in content:
        match block:
            case {"type": "tool_result"}:
                call_id, output = block.get("tool_use_id"), block.get("content") or ""
                if block.get("is_error"):
                    output = _as_error(output)
                results.append({"role": "tool", "tool_call_id": call_id, "content": output})
            case {"type": "tool_use"}:
                function = {"name": block.get("name"), "arguments": block.get("input")}
                rest["tool_calls"].append({"id": block.get("id"), "function": function})
            case {"type": "thinking" | "redacted_thinking"}:
                rest["reasoning"] += filter(None, [block.get("thinking")])
            case _:
                rest["content"].append(block)
    return results if results and not rest["content"] else [*results, rest]


def _as_error(output: object) -> object:
    return ["Error:", *output] if isinstance(output, list) else f"Error: {output}"


def _content(block: Block) -> Json:
    if block.kind == "reasoning":  # clients send back only what is signed; nothing checks it
        return {"type": "thinking", "thinking": block.text, "signature": block.id}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments: object = {INPUT: block.text} if block.text else {}  # if it couldn't be mended
    with suppress(ValueError):  # partial, as Anthropic's client reads a stream that was cut short
        arguments = pydantic_core.from_json(block.text, allow_partial=True)
    call = {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name}
    return call | {"input": arguments if isinstance(arguments, dict) else {}}
