"""The grammar and the parser of each format agree: what one allows, the other reads as valid."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest

from shoal import RequestError, SamplingParams
from shoal.engine.messages import Update
from shoal.frontend.chat.formats import TOOL_CALL_FORMATS
from shoal.frontend.chat.request import ChatRequest
from shoal.frontend.chat.tools import CustomTool
from tests.frontend.chat.helpers import function, matcher_for
from tests.frontend.chat.templates import THINKER

QUESTION = [{"role": "user", "content": "When?"}]
NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}}
KINDS = ["tags as text", "tags as tokens"]
SYNTAXES = ["hermes", "qwen3_coder", "glm45", "glm47", "minimax_m2", "deepseek_v32", "gemma4"]
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^0[0-9]{2}$"},
        "count": {"type": "integer", "minimum": 1, "maximum": 20},
        "day": {"type": "string", "format": "date"},
        "mode": {"enum": ["1", "fast", 2]},
        "name": {"type": "string", "minLength": 2, "maxLength": 5},
        "note": {"type": ["string", "null"]},
        "tree": {"$ref": "#/$defs/tree"},
    },
    "required": ["code", "count"],
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {
                "kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2},
                "ripe": {"type": "boolean"},
            },
            "additionalProperties": False,
        }
    },
}
GOOD = {"code": "007", "count": 3, "day": "2024-02-29", "mode": "1", "name": "<é\n"}
GOOD |= {"note": "a\n</b>\n", "tree": {"kids": [{"ripe": True}, {}]}}
BAD = {"code": "7", "count": 0, "day": "2023-02-29", "mode": "slow", "name": "abcdef"}
BAD |= {"tree": {"kids": [{"rotten": True}]}, "zoo": 1}
PATCH = r"""
start: begin hunk+ end  // a comment
begin: "*** Begin Patch" LF
end: "*** End Patch" LF?
hunk: "*** Add File: " filename LF line+
filename: /(.+)/
line: ("+" | "0".."9") /(.*)/ LF -> added
%import common.LF
"""
SUMS = 'start: INT | "(" start "\\"+" start ")"\n%import common.INT\n%import common.WS\n%ignore WS'


def write(name, arguments):
    return TOOL_CALL_FORMATS[name].write([{"name": "f", "arguments": arguments}])


def forced(tool):
    return ChatRequest.read(QUESTION, [tool], function("f"), **NO_THOUGHT)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", SYNTAXES)
def test_each_keyword_is_enforced(chat_with, name, kind):
    chat = chat_with(THINKER, kind, tool_call_parser=name)
    accepts = matcher_for(chat, forced(function("f", SCHEMA, strict=True)))
    assert accepts(write(name, GOOD))
    assert accepts(write(name, {"code": "007", "count": 20}))
    assert not accepts(write(name, {"code": "007"}))
    assert [key for key in BAD if accepts(write(name, GOOD | {key: BAD[key]}))] == []


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", SYNTAXES)
def test_a_loose_tool_beside_a_strict_one_takes_any_arguments(chat_with, name, kind):
    tools = [function("f", SCHEMA), function("g", strict=True)]
    chat = chat_with(THINKER, kind, tool_call_parser=name)
    assert matcher_for(chat, ChatRequest.read(QUESTION, tools))(write(name, BAD))


def random_reply(chat, request, form, rng):
    """Follows the grammar with pieces of markup where it can, so that it soon comes to an end."""
    [reply] = chat.open_replies(request, SamplingParams())
    matcher = chat.processor.compiler.compile(reply.answer.request.grammar).deep_copy()
    words = re.split(r"(?=<)|(?<=>)|(\n)", form.sample)
    words += [*'"}]{[,:07\n', *SCHEMA["properties"], "</", "null", "é", "\\"]
    words += [getattr(form.arguments, "closing_tag", "")] * 3
    pieces, tokens = [chat.processor.tokenizer.encode(word) for word in words if word], []
    while not matcher.is_accepting():
        fitting = [piece for piece in pieces if matcher.validate_tokens(piece) == len(piece)]
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        is_piece = fitting and rng.random() < 0.9
        piece = rng.choice(fitting) if is_piece else [int(rng.choice(np.flatnonzero(mask)))]
        assert matcher.consume_tokens(piece)
        tokens += piece
    reply.read(reply.answer.advance(Update("", token_ids=tokens, finish_reason="stop")))
    return reply


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", [*SYNTAXES, "kimi_k2", "openai"])
def test_all_that_a_grammar_allows_parses_to_valid_arguments(chat_with, name, kind):
    chat, rng = chat_with(THINKER, kind, tool_call_parser=name), random.Random(0)
    request = forced(function("f", SCHEMA, strict=True))
    for _ in range(15):
        reply = random_reply(chat, request, TOOL_CALL_FORMATS[name], rng)
        [call] = reply.blocks
        assert reply.has_whole_calls, reply.answer.whole.text
        jsonschema.validate(
            json.loads(call.text), SCHEMA, format_checker=jsonschema.FormatChecker()
        )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize(
    ("syntax", "definition", "good", "bad"),
    [
        (
            "lark",
            PATCH,
            '*** Begin Patch\n*** Add File: a\\b\n+\t"é"\n7\n*** End Patch\n',
            "*** Begin Patch\n*** Add File: a\nb\n*** End Patch",
        ),
        ("lark", SUMS, '(1 "+\n(2"+3))', '(1"+2'),
        ("lark", r"start: /[\s\S]+/", 'a\n"b"\\', ""),
        ("lark", "start: N\n%import common.NUMBER -> N", "1.5", "a"),
        ("regex", r"\Aab\z", "ab", "abc"),
        ("regex", r'^"[^"\s]+"\n?\\\d$', '"a\\b"\n\\7', '"a\nb"\\7'),
    ],
)
def test_a_custom_tools_grammar(chat_with, name, kind, syntax, definition, good, bad):
    tool = CustomTool(name="f", grammar={"syntax": syntax, "definition": definition})
    chat = chat_with(THINKER, kind, tool_call_parser=name)
    accepts = matcher_for(chat, ChatRequest.read(QUESTION, [tool]))
    assert [accepts(write(name, {"input": text})) for text in (good, bad)] == [True, False]


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ("begin: /a/", "doesn't define start"),
        ("start: a", "doesn't define a"),
        ('start: %json {"type": "string"}', "can't have '%json'"),
        ("start: /(?=a)/", "tools: "),
    ],
)
def test_a_bad_custom_grammar_is_refused(chat_with, definition, cause):
    tool = CustomTool(name="f", grammar={"syntax": "lark", "definition": definition})
    with pytest.raises(RequestError, match=cause):
        matcher_for(chat_with(THINKER), ChatRequest.read(QUESTION, [tool]))


@pytest.mark.parametrize("kind", KINDS)
def test_harmonys_grammar(chat_with, kind):
    chat = chat_with(THINKER, kind, tool_call_parser="openai", reasoning_parser="openai_gptoss")
    then, call = "<|end|><|start|>assistant", write("openai", {"code": "007", "count": 3})
    thought, final = f"<|channel|>analysis<|message|>Hm.{then}", "<|channel|>final<|message|>"
    free = matcher_for(chat, ChatRequest.read(QUESTION, [function("f", SCHEMA, strict=True)]))
    aside = f"<|channel|>commentary<|message|>Wait.{then}"
    assert all(map(free, [call, thought + call, thought + aside + call, f"{thought}{final}No."]))
    assert not free(thought + call.replace("007", "7"))
    chosen = matcher_for(chat, ChatRequest.read(QUESTION), choice=["yes"])
    assert [chosen(thought + text) for text in (f"{final}yes", f"{final}no", "yes")] == [
        True,
        False,
        False,
    ]


def test_allowed_tools_are_shown_with_the_rest_but_alone_can_be_called(chat_with):
    tools, chat = [function("f"), function("hidden")], chat_with(THINKER)
    other = write("hermes", {}).replace('"f"', '"hidden"')
    for mode in ("auto", "required"):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools[:1]}}
        request = ChatRequest.read(QUESTION, tools, choice)
        accepts = matcher_for(chat, request)
        assert list(map(accepts, [write("hermes", {}), other, "No."])) == [
            True,
            False,
            mode == "auto",
        ]
        assert chat.render(request) == chat.render(ChatRequest.read(QUESTION, tools))


def test_a_strict_schema_that_the_format_cant_enforce_is_refused(chat_with):
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    for name in ("gemma4", "qwen3_coder"):
        chat = chat_with(THINKER, tool_call_parser=name)
        with pytest.raises(RequestError, match=r"tools: .*uniqueItems"):
            matcher_for(chat, forced(function("f", schema, strict=True)))
