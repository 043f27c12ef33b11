"""The Responses API's output: each block of a reply as an item, and as the item's events."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pydantic_core

from shoal.frontend.chat.blocks import Block
from shoal.frontend.chat.lenient_json import read_object
from shoal.frontend.chat.tools import INPUT
from shoal.protocols.fields import Json
from shoal.protocols.response_tools import DeclaredTool

# By an item's type: its id's prefix, its events' name, and the key of its whole text.
_SPELLINGS = {
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "message": ("msg", "response.output_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}
_INPUT_START = re.compile(rf'\{{\s*"{INPUT}"\s*:\s*"')
_IN_A_STRING = re.compile(r'(?:[^"\\]+|\\u....|\\[^u])+')


class OutputItem:
    """Writes one block as an item. `tool` is the one that it calls, if it is a call."""

    def __init__(self, response_id: str, index: int, block: Block, tool: DeclaredTool | None):
        self._index, self._block, self._tool = index, block, tool
        self._type = "reasoning" if block.kind == "reasoning" else "message"
        if tool:
            self._type = "custom_tool_call" if tool.is_custom else "function_call"
        prefix, self._events, self._key = _SPELLINGS[self._type]
        self._id = f"{prefix}_{response_id.removeprefix('resp_')}{index}"
        self._decoded = self._sent = 0  # characters of a custom tool's arguments, and of its input

    def whole(self, status: str) -> Json:
        return self._item(self._text(), status)

    def opened(self) -> Iterator[Json]:
        item: Json = self._item("", "in_progress") | ({} if self._tool else {"content": []})
        yield {"type": "response.output_item.added", "output_index": self._index, "item": item}
        if not self._tool:
            yield self._event("response.content_part.added", part=self._part(""))

    def grown(self, text: str) -> Iterator[Json]:
        if self._type == "custom_tool_call":
            text = self._new_input()
        if text:
            yield self._event(f"{self._events}.delta", delta=text, logprobs=[])

    def closed(self, status: str) -> Iterator[Json]:
        text = self._text()
        if self._type == "custom_tool_call" and (rest := text[self._sent :]):
            yield self._event(f"{self._events}.delta", delta=rest)
        details: Json = {"name": self._tool.name} if self._tool else {"logprobs": []}
        yield self._event(f"{self._events}.done", **{self._key: text}, **details)
        if not self._tool:
            yield self._event("response.content_part.done", part=self._part(text))
        item = self._item(text, status)
        yield {"type": "response.output_item.done", "output_index": self._index, "item": item}

    def _text(self) -> str:
        """A custom tool's input is the only argument, whatever the model has called it."""
        if self._type != "custom_tool_call":
            return self._block.text
        if text := _input_so_far(self._block.text):
            return text
        match list(read_object(self._block.text).values()):
            case []:
                return ""
            case [str(text)]:
                return text
        return self._block.text

    def _new_input(self) -> str:
        """Decodes only what is new, so that a long input takes linear time."""
        arguments = self._block.text
        if not self._decoded and (start := _INPUT_START.match(arguments)):
            self._decoded = start.end()
        if self._decoded and (run := _IN_A_STRING.match(arguments, self._decoded)):
            with suppress(ValueError):  # half of a surrogate pair waits for the other
                text = str(pydantic_core.from_json(f'"{run[0]}"'))
                self._decoded, self._sent = run.end(), self._sent + len(text)
                return text
        return ""

    def _event(self, kind: str, **details: Any) -> Json:
        within = {} if self._tool else {"content_index": 0}
        return {"type": kind, "item_id": self._id, "output_index": self._index, **within, **details}

    def _part(self, text: str) -> Json:
        if self._type == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _item(self, text: str, status: str) -> Json:
        item: Json = {"id": self._id, "status": status, "type": self._type}
        if tool := self._tool:
            item |= {"call_id": f"call_{self._block.id}", "name": tool.name, self._key: text}
            return item | ({"namespace": tool.namespace} if tool.namespace else {})
        own: Json = {"summary": []} if self._type == "reasoning" else {"role": "assistant"}
        return item | own | {"content": [self._part(text)]}


def _input_so_far(arguments: str) -> str:
    with suppress(ValueError):
        match pydantic_core.from_json(arguments, allow_partial="trailing-strings"):
            case dict(found) if isinstance(found.get(INPUT), str):
                return str(found[INPUT])
    return ""
