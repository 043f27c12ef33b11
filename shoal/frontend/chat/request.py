"""The internal form of a chat request, which every protocol and `LLM.chat` convert to."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from shoal.errors import RequestError
from shoal.frontend.bounded_json import parse_json
from shoal.frontend.chat.lenient_json import read_object
from shoal.frontend.chat.tools import Tool, ToolChoice, read_tools
from shoal.frontend.images.parts import IMAGE_TYPES, JOIN, ImagePart, marker

Message = Mapping[str, Any]

MAX_MESSAGES = 10_000  # and as many tool calls in all of them
_ROLES = ("system", "developer", "user", "assistant", "tool")
_REWRITTEN = ("tool_calls", "reasoning", "reasoning_content")
# Claude Code begins its system prompt with this line, which differs in each request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_MOST_MENDED = 256 << 10  # characters of a request's broken arguments, since mending is slow


@dataclass(frozen=True)
class ChatRequest:
    """A validated conversation, with its tools and the options for its template."""

    messages: list[Message]  # each with its content as one string
    tools: list[Tool] = field(default_factory=list)  # that the model is shown
    forced: list[Tool] = field(default_factory=list)  # if any, the reply is calls to these
    allowed: list[Tool] = field(default_factory=list)  # if any, it may call only these
    is_parallel: bool = True
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    adds_header: bool = True  # whether the prompt ends by opening the assistant's message
    continues: bool = False  # whether the reply goes on with the last message instead
    images: Sequence[ImagePart] = ()  # which markers in the messages' content stand for

    @property
    def callable_tools(self) -> list[Tool]:
        return self.forced or self.allowed or self.tools

    @classmethod
    def read(
        cls,
        messages: Sequence[object],
        tools: Sequence[object] | None = None,
        tool_choice: object = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> Self:
        """From the keys of OpenAI's chat completions, and those that vLLM adds."""
        if not messages:
            raise RequestError("messages", "must not be empty")
        calls = (each.get("tool_calls") for each in messages if isinstance(each, Mapping))
        if len(messages) > MAX_MESSAGES:
            raise RequestError("messages", f"there are over {MAX_MESSAGES:,}")
        if sum(len(each) for each in calls if isinstance(each, list)) > MAX_MESSAGES:
            raise RequestError("messages", f"they have over {MAX_MESSAGES:,} tool calls")
        offered = read_tools(tools or [])
        choice, reader = ToolChoice.read(tool_choice, offered), _MessageReader()
        return cls(
            messages=reader.read_all(messages),
            tools=[] if choice.mode == "none" else offered,
            forced=choice.tools if choice.mode == "required" else [],
            allowed=choice.tools if choice.mode == "auto" else [],
            is_parallel=parallel_tool_calls and not choice.is_named,
            variables=chat_template_kwargs or {},
            adds_header=add_generation_prompt and not continue_final_message,
            continues=continue_final_message,
            images=reader.images,
        )


class _MessageReader:
    """Brings one request's messages to the form that chat templates expect."""

    def __init__(self) -> None:
        self._mendable = _MOST_MENDED
        self._is_after_result = False
        self.images: list[ImagePart] = []

    def read_all(self, messages: Sequence[object]) -> list[Message]:
        read = []
        for index, message in enumerate(messages):
            try:
                read.append(self._read(index, message))
            except ValueError as error:
                raise RequestError("messages", f"message {index} {error}") from None
            self._is_after_result = read[-1]["role"] == "tool"
        return read

    def _read(self, index: int, message: object) -> Message:
        if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
            raise ValueError(f"needs a role: one of {', '.join(_ROLES)}")
        role, content, calls = message["role"], message.get("content"), message.get("tool_calls")
        # Templates test for a key, not for its value.
        plain = {k: v for k, v in message.items() if v is not None and k not in _REWRITTEN}
        plain["role"] = "system" if role == "developer" else role
        # Clients put a tool's images in a user message, where its result can't hold them.
        is_result = role == "tool" or (role == "user" and self._is_after_result)
        is_empty = content is None and role == "assistant"
        if role in ("user", "tool") and isinstance(content, list) and any(map(_is_image, content)):
            parts = (self._read_part(index, part, is_result=is_result) for part in content)
            plain["content"] = JOIN.join(parts)
        else:
            plain["content"] = "" if is_empty else _joined(content, has_placeholders=is_result)
        if plain["role"] == "system":
            plain["content"] = _BILLING_LINE.sub("", plain["content"])
        if calls:
            listed = calls if isinstance(calls, list) else [None]
            plain["tool_calls"] = list(map(self._read_call, listed))
        if reasoning := message.get("reasoning_content") or message.get("reasoning"):
            plain["reasoning_content"] = plain["reasoning"] = _joined(reasoning)
        return plain

    def _read_part(self, index: int, part: Any, *, is_result: bool) -> str:
        if not _is_image(part):
            return _joined([part], has_placeholders=is_result)
        self.images.append(ImagePart(index, part, is_result, len(self.images) + 1))
        return marker(len(self.images) - 1)

    def _read_call(self, call: Any) -> dict[str, Any]:
        match call:
            case {"function": {"name": str(name)} as function}:
                arguments = self._read_arguments(function.get("arguments") or {})
            case _:
                raise ValueError("needs tool_calls to be a list, each with a function's name")
        function = {"name": name, "arguments": arguments}
        return {"id": str(call.get("id") or ""), "type": "function", "function": function}

    def _read_arguments(self, arguments: object) -> Mapping[str, Any]:
        """Always an object, as templates need, though the model wrote it badly or was cut off."""
        if isinstance(text := arguments, str):
            with suppress(ValueError):
                arguments = parse_json(text)
            if arguments is text and len(text) <= self._mendable:
                self._mendable -= len(text)
                arguments = read_object(text)
        return arguments if isinstance(arguments, Mapping) else {"input": arguments}


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def _joined(content: object, *, has_placeholders: bool = False) -> str:
    """With `has_placeholders`, a part that isn't text is named, and not refused."""
    if not isinstance(content, str | list):
        raise ValueError("needs content: text, or a list of text parts")
    texts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"type": "text", "text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case {"type": "tool_reference", "tool_name": str(name)} if has_placeholders:
                texts.append(f"[The tool {name} is now available.]")
            case {"type": str(kind)} if kind != "text" and has_placeholders:
                noun = kind[:40].removeprefix("input_").removesuffix("_url")
                texts.append(f"[{noun} left out: this model reads only text]")
            case {"type": str(kind)} if kind in IMAGE_TYPES:
                places = "a user's message or a tool's result"
                raise ValueError(f"has a part of type {kind!r}, which may be only in {places}")
            case {"type": str(kind)} if kind != "text":
                raise ValueError(f"has a part of type {kind[:40]!r}, which isn't supported")
            case _:
                raise ValueError("has a part without text")
    return "\n".join(texts)
