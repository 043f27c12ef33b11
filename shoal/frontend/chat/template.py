"""Renders a chat request with the model's chat template."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from shoal.errors import RequestError, first_line
from shoal.frontend.chat.history import fit_history
from shoal.frontend.chat.markup import ToolCallFormat
from shoal.frontend.chat.request import ChatRequest, Message
from shoal.frontend.chat.template_probe import EFFORTS, TemplateProbe
from shoal.frontend.chat.tools import Tool
from shoal.frontend.images.parts import ImagePart, has_images, split_content


def render_prompt(
    request: ChatRequest, template: TemplateProbe, calls: ToolCallFormat
) -> tuple[str, list[ImagePart]]:
    """The prompt, and its images in their order there.

    Tools, calls and results are written in where the template would drop them.
    """
    for name in request.variables:
        if not template.tokenizer.is_template_variable(name):
            raise RequestError("chat_template_kwargs", f"{name!r} can't be set")
    messages, tools = request.messages, request.tools
    if tools and not template.shows_tools:
        messages, tools = _with_preface(messages, _describe(tools, calls)), []
    messages = fit_history(messages, template, calls)
    images = [request.images[index] for index in image_indices(messages)]
    try:
        prompt = template.render(
            list(map(_with_image_parts, messages)),
            tools,
            add_generation_prompt=request.adds_header,
            continue_final_message=request.continues,
            **_with_known_effort(request.variables, template),
        )
    except Exception as error:
        problem = f"the chat template refused them: {first_line(error)[:300]}"
        raise RequestError("messages", problem) from None
    return prompt, images


def image_indices(messages: Sequence[Message]) -> list[int]:
    contents = (message["content"] for message in messages if has_images(message["content"]))
    return [each for text in contents for each in split_content(text) if isinstance(each, int)]


def _with_image_parts(message: Message) -> Message:
    if not has_images(message["content"]):
        return message
    parts = [
        {"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image"}
        for piece in split_content(message["content"])
    ]
    return {**message, "content": parts}


def _with_known_effort(variables: Mapping[str, Any], template: TemplateProbe) -> Mapping[str, Any]:
    """Agents ask for OpenAI's levels. For one that a template refuses, it gets the nearest."""
    effort = variables.get("reasoning_effort")
    if effort not in EFFORTS or effort in template.efforts:
        return variables
    others = {name: value for name, value in variables.items() if name != "reasoning_effort"}
    levels = [each for each in reversed(template.efforts) if each != "none"]
    if effort == "none" or not levels:
        return others
    nearest = min(levels, key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)))
    return others | {"reasoning_effort": nearest}


def _describe(tools: Sequence[Tool], calls: ToolCallFormat) -> str:
    listed = (json.dumps(tool.described()["function"], ensure_ascii=False) for tool in tools)
    example = calls.write([{"name": "TOOL", "arguments": {"ARGUMENT": "VALUE"}}])
    return "\n".join(["You can use these tools:", *listed, "", "To call one, write:", example])


def _with_preface(messages: Sequence[Message], preface: str) -> list[Message]:
    first, *others = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{preface}"}, *others]
    return [{"role": "system", "content": preface}, *messages]
