"""The Responses API's input: items, some of which name what an earlier response stored."""

import re
from functools import cache
from typing import Protocol

import msgspec

from shoal.errors import RequestError
from shoal.frontend.chat.request import MAX_MESSAGES
from shoal.frontend.chat.tools import INPUT
from shoal.protocols.errors import HttpError
from shoal.protocols.fields import Json
from shoal.protocols.response_tools import flat_name

MAX_RECALLED_BYTES = 16 << 20  # of the stored items that one request refers to
MAX_RECALLED_BYTES_WITH_IMAGES = 32 << 20
_MAX_ITEMS = 3 * MAX_MESSAGES  # a message may be reasoning, text and a call
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9]+")  # holds its response's id, and its index


class ResponseStore(Protocol):
    """Keeps responses for later requests. Every call blocks, and may raise `HttpError`."""

    is_on: bool

    def put(self, response: Json, conversation: list[object]) -> bool:
        """Whether it was stored. The conversation is its input's items, and then its output's."""

    def response(self, response_id: str) -> Json | None: ...

    def conversation(self, response_id: str) -> list[object] | None: ...


def not_stored(name: str, field: str | None = None) -> HttpError:
    causes = "it has expired, was deleted, or was made with store: false"
    message = f"{f'{field}: ' if field else ''}{name[:100]!r} was not found: {causes}"
    code = "previous_response_not_found" if field == "previous_response_id" else "not_found"
    return HttpError(404, message, code, field)


def whole_input(
    given: object, previous: str | None, store: ResponseStore | None, *, takes_images: bool
) -> list[object]:
    """All of a conversation's items, with the stored ones in place of references to them."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list) or not (items or previous):
        raise RequestError("input", "must be text, or a list of items that isn't empty")
    whole: list[object] = []
    if previous:
        if not store or (earlier := store.conversation(previous)) is None:
            raise not_stored(previous, "previous_response_id")
        whole += earlier
    if len(whole) + len(items) > _MAX_ITEMS:
        raise RequestError("input", f"there are over {_MAX_ITEMS:,} items")

    @cache
    def output_of(response_id: str) -> dict[str, Json]:
        response = store and store.response(response_id)
        return {item["id"]: item for item in response["output"]} if response else {}

    size = len(msgspec.json.encode(whole))
    most = MAX_RECALLED_BYTES_WITH_IMAGES if takes_images else MAX_RECALLED_BYTES
    for item in items:
        if (name := _reference(item)) is not None:
            owner = _ITEM_ID.fullmatch(name)
            if not (item := owner and output_of(f"resp_{owner[1]}").get(name)):
                raise not_stored(name, "input")
            size += len(msgspec.json.encode(item))
        if size > most:
            raise RequestError("input", f"its stored items are over {most >> 20} MiB")
        whole.append(item)
    return whole


def _reference(item: object) -> str | None:
    match item:
        case {"type": "item_reference", "id": str(name)}:
            return name
        case {"id": str(name), **rest} if not any(rest.values()):  # its type may be left out
            return name
    return None


def as_messages(instructions: str, items: list[object]) -> list[Json]:
    """A run of the assistant's items was one reply, and becomes one message again."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []

    def reply(*, lacking: str = "") -> Json:
        if not messages or messages[-1]["role"] != "assistant" or lacking in messages[-1]:
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        item = item if isinstance(item, dict) else {}
        match item:
            case {"type": "function_call" | "custom_tool_call" as kind}:
                is_custom = kind == "custom_tool_call"
                arguments = {INPUT: item.get("input")} if is_custom else item.get("arguments")
                function = {"name": flat_name(item), "arguments": arguments}
                call = {"id": item.get("call_id"), "function": function}
                reply().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output" | "custom_tool_call_output"}:
                call_id, output = item.get("call_id"), _plain(item.get("output"))
                messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
            case {"type": "additional_tools"}:
                pass  # shown with the request's own
            case {"type": "reasoning"}:
                reasoning = _plain(item.get("content") or item.get("summary"))
                reply(lacking="content")["reasoning"] = reasoning
            case {"role": "assistant"}:
                reply(lacking="content")["content"] = _plain(item.get("content"))
            case {"role": role}:
                messages.append({"role": role, "content": _plain(item.get("content"))})
            case _:
                kinds = "a message, reasoning, a call to a function or custom tool, or its output"
                raise RequestError("input", f"item {index} is not {kinds}")
    return messages


def _plain(content: object) -> object:
    """Text parts have many types here. Any other part is left for `ChatRequest`."""
    if not isinstance(content, list):
        return content
    return [
        part["text"] if isinstance(part, dict) and part.get("text") is not None else part
        for part in content
    ]
