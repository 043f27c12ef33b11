"""Finds out what a chat template can show, by rendering small conversations with it.

Many templates drop what they don't know in silence, and many refuse an order of roles.
"""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import TemplateSyntaxError

from shoal.frontend.chat.formats import TOOL_CALL_FORMATS
from shoal.frontend.chat.lenient_json import read_object
from shoal.frontend.chat.markup import ToolCallFormat
from shoal.frontend.chat.reply_parser import ReplyFormat, ReplyParser
from shoal.frontend.chat.request import Message
from shoal.frontend.chat.tools import Tool
from shoal.frontend.tokenizer import Tokenizer

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# Takes the place of the image token in a template, to tell an image from that token as text.
IMAGE_SLOT = f"<{uuid.uuid4().hex}>"

_FIRST, _SECOND = "shoal_probe_1", "shoal_probe_2"
_QUESTION, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}
_CALL_ID = "0" * 9  # as Mistral's templates demand


class TemplateProbe:
    """A chat template, with what it is found to show. Each probe is rendered once."""

    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self.tokenizer, self.source = tokenizer, source

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), /, **variables: Any
    ) -> str:
        if self._needs_parts:
            messages = list(map(_with_parts, messages))
        described = [tool.described() for tool in tools] or None
        return self.tokenizer.render_chat(self.source, messages, tools=described, **variables)

    def syntax_error(self) -> str | None:
        try:
            self.render([_QUESTION])
        except Exception as error:  # any other may depend on the messages
            if isinstance(error, TemplateSyntaxError):
                return f"line {error.lineno}: {error.message}"
        return None

    def call_format(self) -> ToolCallFormat | None:
        """The format that reads back the template's own call. None if it writes one that none can.

        A template that writes no call has the format that it names, or else Hermes's, which most
        models have seen.
        """
        forms = TOOL_CALL_FORMATS.values()
        call = {"name": "f", "arguments": {"a": _FIRST}}
        if _FIRST not in (whole := self._rendered([_QUESTION, _calling(_FIRST), _result("!")])):
            named = (f for f in forms if f.marker in self.source)
            hermes = TOOL_CALL_FORMATS["hermes"]
            return next((form for form in named if (form.trigger or "") in self.source), hermes)
        prompt = self._rendered([_QUESTION], add_generation_prompt=True)
        reply = whole.removeprefix(prompt)  # a format with no trigger is found only at its start
        readers = (form for form in forms if call in _calls_in(reply, form))
        return max(
            readers,
            key=lambda form: (form.write([call]) in whole, form.marker in self.source),
            default=None,
        )

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether even text must come as a list of parts, as in SmolVLM's first template."""

        def shows(message: Message) -> bool:
            with suppress(Exception):
                return _FIRST in self.tokenizer.render_chat(self.source, [message])
            return False

        return not shows(_user(_FIRST)) and shows(_with_parts(_user(_FIRST)))

    @cached_property
    def shows_result_images(self) -> bool:
        """For a template that has been made to write `IMAGE_SLOT`."""
        reply = _calling("!") if self.shows_a_call else _ANSWER
        result = {**_result(""), "content": [{"type": "image"}]}
        return IMAGE_SLOT in self._rendered([_QUESTION, reply, result])

    @cached_property
    def shows_system(self) -> bool:
        return self._shows([_system(_FIRST), _user(_SECOND)])

    @cached_property
    def shows_second_system(self) -> bool:
        return self._shows([_system(_FIRST), _system(_SECOND), _QUESTION])

    @cached_property
    def shows_later_system(self) -> bool:
        """Where it stands. One that is moved to the top would spoil the cached prefix."""
        return self._shows([_user(_FIRST), _system(_SECOND), _ANSWER, _QUESTION])

    @cached_property
    def shows_repeated_roles(self) -> bool:
        answers = [{**_ANSWER, "content": text} for text in (_FIRST, _SECOND)]
        questions = [_user(_FIRST), _user(_SECOND)]
        return self._shows(questions) and self._shows([_QUESTION, *answers, _QUESTION])

    @cached_property
    def shows_tools(self) -> bool:
        return _FIRST in self._rendered([_QUESTION], [Tool(name=_FIRST)])

    @cached_property
    def shows_a_call(self) -> bool:
        return _FIRST in self._rendered([_QUESTION, _calling(_FIRST), _result("!")])

    @cached_property
    def shows_parallel_calls(self) -> bool:
        return self._shows([_QUESTION, _calling(_FIRST, _SECOND), _result("!"), _result("!")])

    @cached_property
    def shows_results(self) -> bool:
        reply = _calling("!") if self.shows_a_call else _ANSWER
        return _FIRST in self._rendered([_QUESTION, reply, _result(_FIRST)])

    @cached_property
    def shows_user_after_result(self) -> bool:
        reply = _calling("!") if self.shows_a_call else _ANSWER
        return self._shows([_QUESTION, reply, _result(_FIRST), _user(_SECOND)])

    @cached_property
    def takes_call_without_result(self) -> bool:
        return self._shows([_QUESTION, _calling(_FIRST), _user(_SECOND)])

    @cached_property
    def takes_empty_answer(self) -> bool:
        return self._shows([_user(_FIRST), {**_ANSWER, "content": ""}, _user(_SECOND)])

    @cached_property
    def takes_answer_first(self) -> bool:
        return self._shows([{**_ANSWER, "content": _FIRST}, _user(_SECOND)])

    @cached_property
    def reasoning_key(self) -> str:
        """Under which a message that makes a call must have its reasoning."""
        for key in ("reasoning_content", "reasoning", "thinking"):
            if _FIRST in self._rendered([_QUESTION, {**_calling("!"), key: _FIRST}, _result("!")]):
                return key
        return "reasoning_content"

    @cached_property
    def efforts(self) -> list[str]:
        """The levels of `reasoning_effort` that it doesn't refuse."""
        return [each for each in EFFORTS if self._rendered([_QUESTION], **_asking_for(each))]

    @cached_property
    def takes_text_with_reasoning(self) -> bool:
        """In a message that makes a call."""
        both = {**_calling("!"), self.reasoning_key: "!", "content": "!"}
        return bool(self._rendered([_QUESTION, both, _result("!")]))

    @cached_property
    def puts_text_after_results(self) -> bool:
        """As Gemma 4's does with the text beside a call. It then ends the model's turn."""
        return self._shows([_QUESTION, {**_calling("!"), "content": _SECOND}, _result(_FIRST)])

    def _shows(self, messages: Sequence[Message]) -> bool:
        return _SECOND in self._rendered(messages).partition(_FIRST)[2]

    def _rendered(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), **variables: Any
    ) -> str:
        """Empty if the template refuses. Some refuse any conversation that has no tools."""
        for offered in (tools, tools or [Tool(name="f")]):
            with suppress(Exception):
                return self.render(messages, offered, **variables)
        return ""


def _calls_in(reply: str, form: ToolCallFormat) -> Iterator[dict[str, Any]]:
    parser = ReplyParser(ReplyFormat(calls=form, tools={"f": None}))
    parser.read(reply, is_last=True)
    for block in parser.blocks:
        if block.kind == "call" and not block.is_cut:
            yield {"name": block.name, "arguments": read_object(block.text)}


def _asking_for(effort: str) -> dict[str, Any]:
    is_on = effort != "none"
    return {"reasoning_effort": effort, "enable_thinking": is_on, "add_generation_prompt": True}


def _with_parts(message: Message) -> Message:
    if not isinstance(text := message["content"], str):
        return message
    return {**message, "content": [{"type": "text", "text": text}]}


def _system(content: str) -> Message:
    return {"role": "system", "content": content}


def _user(content: str) -> Message:
    return {"role": "user", "content": content}


def _result(content: str) -> Message:
    return {"role": "tool", "tool_call_id": _CALL_ID, "content": content}


def _calling(*values: str) -> Message:
    functions = [{"name": "f", "arguments": {"a": value}} for value in values]
    calls = [{"id": _CALL_ID, "type": "function", "function": each} for each in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}
