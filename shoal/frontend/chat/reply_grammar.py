"""The grammar of a whole reply: any reasoning, then tool calls or a constrained answer."""

from collections.abc import Iterator
from typing import Any

from shoal.frontend.chat.arguments_grammar import arguments_rules
from shoal.frontend.chat.markup import ReasoningFormat, ToolCallFormat
from shoal.frontend.chat.reply_parser import ReplyFormat
from shoal.frontend.chat.request import ChatRequest
from shoal.frontend.chat.tools import Tool
from shoal.frontend.grammar.compiler import answer_rules, json_rule
from shoal.frontend.grammar.lark_text import Speller, text_without
from shoal.frontend.sampling_params import SamplingParams

Schema = dict[str, Any]

_PLAIN_KEYS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


def constrains_calls(request: ChatRequest) -> bool:
    """Whether tool calls need a grammar. Otherwise they are written freely, at no cost."""
    is_held = any(tool.strict or tool.input_grammar for tool in request.tools)
    is_bound = is_held or request.allowed or not request.is_parallel
    return bool(request.forced or (request.tools and is_bound))


class ReplyGrammar:
    """Writes the Lark rules for one chat reply."""

    def __init__(self, expected: ReplyFormat, spell: Speller) -> None:
        self._expected, self._spell = expected, spell

    def rules(self, request: ChatRequest, params: SamplingParams) -> Iterator[str]:
        reasoning, calls, spell = self._expected.reasoning, self._expected.calls, self._spell
        if reasoning:
            yield from self._thought(reasoning, may_indent=not params.constraint)
            yield f"start: thought{'' if self._expected.is_thinking else '?'} reply"
        else:
            yield "start: reply"

        if calls and not calls.trigger and not request.forced and params.json_schema is not None:
            schema = _answer_or_call(params.json_schema, calls, request)
            yield f"reply: {json_rule(schema, 'tools')}"
            return
        if params.constraint and not request.forced:
            yield from answer_rules(params)
        header = spell(reasoning.answer_opening) if reasoning and reasoning.channels else ""
        if not calls:
            yield f"reply: {header} answer"
            return
        yield from self._calls(calls, request)
        triggered = f"{spell(calls.trigger or '')} calls"
        if request.forced:
            yield f"reply: {triggered}"
        elif params.constraint:
            yield f"reply: {header} answer | {triggered}"
        elif channels := calls.channels:
            yield f"PROSE: {text_without([channels.end])}"
            yield spell.up_to("preamble", "PROSE", channels.end + channels.start)
            aside = f"{spell(channels.header('commentary'))} preamble"
            yield f"reply: {spell(channels.header('final'))} PROSE | ({aside})? {triggered}"
        else:
            yield from self._prose_or_calls(calls)

    def _thought(self, form: ReasoningFormat, *, may_indent: bool) -> Iterator[str]:
        """It drafts no call, since the parser may take that for one."""
        calls = self._expected.calls
        triggers = calls.triggers if calls and not form.channels else ()
        closing = form.channels.end if form.channels else form.closing
        yield self._spell.up_to("reasoning", text_without([closing, *triggers]), form.closing)
        opening = (r'"\n"? ' if may_indent else "") + self._spell(form.opening)
        gap = "" if form.channels else r"/\n\n?/?"
        yield f"thought: {'' if self._expected.is_thinking else opening} reasoning {gap}"

    def _prose_or_calls(self, form: ToolCallFormat) -> Iterator[str]:
        """Wherever the parser would find a call, the grammar must find one too."""
        yield f"PROSE: {text_without(form.triggers)}"
        if not form.trigger:
            yield r"NO_CALL: PROSE & /[^{;\s](?s:.*)/"
            yield f"reply: NO_CALL | ({' | '.join(map(self._spell, form.triggers))})? calls"
            return
        triggers = dict(enumerate((form.trigger, *form.other_triggers)))
        for index, trigger in triggers.items():
            yield self._spell.up_to(f"preamble_{index}", "PROSE", trigger)
        yield f"reply: PROSE | ({' | '.join(f'preamble_{index}' for index in triggers)}) calls"

    def _calls(self, form: ToolCallFormat, request: ChatRequest) -> Iterator[str]:
        """The rules for all that follows the first trigger."""
        tools, spell = request.callable_tools, self._spell
        for index, tool in enumerate(tools):
            head, tail = map(spell, form.around_arguments(tool.name))
            if form.number_prefix:
                name = spell(form.name_prefix + tool.name + form.number_prefix)
                head = f"{name} /[0-9]{{1,6}}/ {spell(form.between or '')}"
            yield f"call_{index}: {head} arguments_{index} {tail}"
            schema = _arguments_schema(tool, request)
            yield from arguments_rules(f"arguments_{index}", form, spell, tool, schema)
        names = " | ".join(f"call_{index}" for index in range(len(tools)))
        yield f"call: ({names}) {spell(form.after)}"
        first = spell((form.opening + form.before).removeprefix(form.trigger or ""))
        more = f"({spell(form.separator + form.before)} call)*" if request.is_parallel else ""
        yield f"calls: {first} call {more} {spell(form.closing)}"


def _answer_or_call(answer: Schema, form: ToolCallFormat, request: ChatRequest) -> Schema:
    """Two rules that both begin with a brace can't be alternatives, but two schemas can.

    Each part has an $id, so that its references stay within it.
    """
    options = [answer | {"$id": "urn:answer"}]
    for index, tool in enumerate(request.callable_tools):
        arguments = _arguments_schema(tool, request) | {"$id": f"urn:tool:{index}"}
        keys = {"name": {"const": tool.name}, form.arguments_key: arguments}
        closed = {"required": list(keys), "additionalProperties": False}
        options.append({"type": "object", "properties": keys} | closed)
    return {"anyOf": options}


def _arguments_schema(tool: Tool, request: ChatRequest) -> Schema:
    """JSON Schema allows any further key, but a function doesn't."""
    if not request.forced and not tool.strict and not tool.input_grammar:
        return {"type": "object"}
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    known, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= _PLAIN_KEYS and isinstance(required, list)
    if is_plain and isinstance(known, dict) and all(str(name) in known for name in required):
        return schema | {"additionalProperties": False}
    return schema
