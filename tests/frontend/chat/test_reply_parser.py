"""Each family's reasoning and tool calls, cut into pieces in every way."""

import json
from typing import get_args

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from shoal.config import CallFormatName, ThoughtFormatName
from shoal.frontend.chat.formats import REASONING_FORMATS, TOOL_CALL_FORMATS, reasoning_format
from shoal.frontend.chat.reply_parser import ReasoningSplitter, ReplyFormat, ReplyParser
from tests.frontend.chat.templates import TAGS

NAMES = dict.fromkeys(("tide", "tide_table", "function"))
THINK = REASONING_FORMATS["qwen3"]
HARMONY = REASONING_FORMATS["openai_gptoss"]
TWO_CALLS = [("call", "tide", '{"port": "Brest"}'), ("call", "tide_table", "{}")]

# Written out by hand, so that a mistake in the table of formats can't hide itself.
SAMPLES = [
    (
        "hermes",
        '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "tide_table", "arguments": {}}\n</tool_call>',
    ),
    (
        "llama3_json",
        '{"name": "tide", "parameters": {"port": "Brest"}}; '
        '{"name": "tide_table", "parameters": {}}',
    ),
    (
        "llama3_json",
        '<|python_tag|>{"type": "function", "name": "tide", "parameters": {"port": "Brest"}}\n'
        '{"name": "tide_table"}',
    ),
    (
        "mistral",
        '[TOOL_CALLS] [{"name": "tide", "arguments": {"port": "Brest"}, "id": "abcdefghi"}, '
        '{"name": "tide_table", "arguments": {}}]',
    ),
    (
        "mistral_v11",
        '[TOOL_CALLS]tide[CALL_ID]abcdefghi[ARGS]{"port": "Brest"}[TOOL_CALLS]tide_table[ARGS]{}',
    ),
    (
        "granite",
        '<|tool_call|>[{"arguments": {"port": "Brest"}, "name": "tide"},'
        '{"arguments": {}, "name": "tide_table"}]',
    ),
    (
        "granite",
        '<tool_call>[\n {"name": "tide", "arguments": "{\\"port\\": \\"Brest\\"}"},\n'
        ' {"name": "tide_table", "arguments": null}\n]',
    ),
    (
        "deepseek_v3",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>tide\n```json\n"
        '{"port": "Brest"}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>'
        "tide_table\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseek_v31",
        '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tide<｜tool▁sep｜>{"port": "Brest"}'
        "<｜tool▁call▁end｜><｜tool▁call▁begin｜>tide_table<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
        "<｜tool▁calls▁end｜>",
    ),
    (
        "qwen3_coder",
        "<tool_call><function=tide><parameter=port>Brest</parameter></function></tool_call>"
        "<tool_call>\n<function=tide_table>\n</function>\n</tool_call>",
    ),
    (
        "qwen3_coder",
        "<function=tide>\n<parameter=port>\nBrest\n</parameter>\n</function>\n"
        "<function=tide_table></function>",
    ),
    (
        "glm47",
        "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Brest</arg_value>\n</tool_call>\n"
        "<tool_call>tide_table</tool_call>",
    ),
    (
        "minimax_m2",
        '<minimax:tool_call><invoke name="tide"><parameter name="port">Brest</parameter></invoke>'
        '<invoke name="tide_table"></invoke></minimax:tool_call>',
    ),
    (
        "kimi_k2",
        "<|tool_calls_section_begin|>\n<|tool_call_begin|> functions.tide:17 "
        '<|tool_call_argument_begin|> {"port": "Brest"} <|tool_call_end|>\n<|tool_call_begin|>'
        "tide_table<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    (
        "gemma4",
        '<|tool_call>call:tide{port: <|"|>Brest<|"|>}<tool_call|>'
        "<|tool_call>call:tide_table{}<tool_call|>",
    ),
]


def read(pieces, **expected):
    """The blocks, as a client would put them together from the stream."""
    parser, joined = ReplyParser(ReplyFormat(**{"tools": NAMES} | expected)), []
    for number, text in enumerate([*pieces, ""]):
        for piece in parser.read(text, is_last=number == len(pieces)):
            if piece.is_first:
                joined.append([piece.block.kind, piece.block.name, ""])
            assert piece.index == len(joined) - 1
            joined[-1][2] += piece.text
    assert joined == [[block.kind, block.name, block.text] for block in parser.blocks]
    return list(map(tuple, joined))


def blocks(text, **expected):
    """They must be the same whole, cut at any one point, and cut at all of them."""
    whole = read([text], **expected)
    assert read(text, **expected) == whole
    for cut in range(len(text)):
        assert read([text[:cut], text[cut:]], **expected) == whole
    return whole


@pytest.mark.parametrize(("name", "text"), SAMPLES)
def test_each_family(name, text):
    form = TOOL_CALL_FORMATS[name]
    assert blocks(text, calls=form) == TWO_CALLS
    reasoning = [("reasoning", "", "Ask.")]
    assert (
        blocks(f"<think>\nAsk.\n</think>\n\n{text}", calls=form, reasoning=THINK)
        == reasoning + TWO_CALLS
    )
    if form.trigger:
        assert blocks(f"One moment.\n{text}", calls=form) == [
            ("text", "", "One moment."),
            *TWO_CALLS,
        ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "Write <tool_call> and then JSON. "),
        ("hermes", '<tool_call>\n{"name": "sink", "arguments": {}}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "ti'),
        ("hermes", " a < b <tool"),
        ("llama3_json", '{"name": "Ada", "age": 36}'),
        ("llama3_json", 'Say {"name": "tide", "parameters": {}}'),
        ("granite", "<|tool_call|>[1, 2]"),
        ("mistral_v11", "[TOOL_CALLS]tide is {high}"),
        ("glm47", "<tool_call>tide is high"),
        ("qwen3_coder", "<tool_call>\n<function=sink>\n</function>\n</tool_call>"),
    ],
)
def test_what_is_no_call_stays_text_whole(name, text):
    assert blocks(text, calls=TOOL_CALL_FORMATS[name], reasoning=THINK) == [("text", "", text)]


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ('{"a": "}</tool_call>\\"\\\\"}}</tool_call>', ['{"a": "}</tool_call>\\"\\\\"}']),
        ('{"a": [1, {"b"', ['{"a": [1, {"b"']),
        ('{"a": 1</tool_call> Done.', ['{"a": 1}', "Done."]),
        ('{"a": "1\n\t2"}}', ['{"a": "1\\n\\t2"}']),
        (r'{"a": "C:\users\d \u00e9"}}', [r'{"a": "C:\\users\\d \u00e9"}']),
        ('{"a": "say "hi" twice"}}', [r'{"a": "say \"hi\" twice"}']),
        ("""{'a': 'it\\'s "x"', b: True,}}""", [r"""{"a": "it's \"x\"", "b": true}"""]),
        ('{"a": [1, None, ]}}', ['{"a": [1, null ]}']),
        ("{}}</tool_call>\nDone.\n", ["{}", "Done.\n"]),
    ],
)
def test_awkward_arguments(rest, expected):
    text = '<tool_call>{"name": "tide", "arguments": ' + rest
    assert [text for *_, text in blocks(text, calls=TOOL_CALL_FORMATS["hermes"])] == expected


@pytest.mark.parametrize(
    ("name", "after"),
    [
        ("granite", "[1] says so."),
        ("hermes", '<tool_call>{"name": "sink"}</tool_call>'),
        ("deepseek_v3", "```sh\nls\n```"),
    ],
)
def test_text_after_a_call_is_whole(name, after):
    form = TOOL_CALL_FORMATS[name]
    call = form.write([{"name": "tide_table", "arguments": {}}])
    assert blocks(f"{call}\n{after}", calls=form) == [TWO_CALLS[1], ("text", "", after)]


@pytest.mark.parametrize("name", ["hermes", "kimi_k2", "mistral_v11", "deepseek_v3", "openai"])
@pytest.mark.parametrize("rest", [{}, {"path": "a.py"}])
@pytest.mark.parametrize(
    "code",
    [
        'x = d["k"]\nprint(x)\n',
        's = "<b>hi</b>"\nmore',
        'print("hi", x)',
        'f("a", "b")',
        'd = {"a": {"b": "c"}, "e": "f"}',
        'if a == "b": pass',
        'a, b = "c", "d"',
        'run "`pwd`"',
        '"""A docstring."""\n',
        'a 5" nail',
    ],
)
def test_code_whose_quotes_arent_escaped(name, rest, code):
    form = TOOL_CALL_FORMATS[name]
    text = form.write([{"name": "tide", "arguments": {"code": "CODE"} | rest}])
    [(_, _, arguments)] = blocks(text.replace("CODE", code), calls=form)
    assert json.loads(arguments) == {"code": code} | rest


@pytest.mark.parametrize(
    ("written", "is_cut", "arguments"),
    [
        ('{"a": "b" "c": "d"}', False, '{"a": "b" , "c": "d"}'),
        ('"{\\"a\\": \\"b\nc\\"}"', False, r'{"a": "b\nc"}'),
        ('{"a": 1: 2}', False, '{"a": "1: 2"}'),
        ('{"a", "b"}', True, '{"a", "b"}'),
    ],
)
def test_a_call_is_whole_only_if_its_arguments_are_json(written, is_cut, arguments):
    parser = ReplyParser(ReplyFormat(calls=TOOL_CALL_FORMATS["hermes"], tools=NAMES))
    parser.read(f'<tool_call>{{"name": "tide", "arguments": {written}}}</tool_call>', is_last=True)
    assert [(call.is_cut, call.text) for call in parser.blocks] == [(is_cut, arguments)]


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        ("qwen3_coder", "</parameter>"),
        ("qwen3_coder", "</function>"),
        ("glm47", "</arg_value>"),
        ("minimax_m2", "</parameter>\n"),
    ],
)
def test_a_missing_tag_doesnt_join_two_calls(name, tag):
    form = TOOL_CALL_FORMATS[name]
    text = form.write([{"name": "tide", "arguments": {"port": "Brest"}}] * 2)
    slip = text.replace(tag + "\n" * (name == "qwen3_coder"), "", 1)
    assert blocks(slip, calls=form) == TWO_CALLS[:1] * 2


@pytest.mark.parametrize(
    ("name", "draft"),
    [
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"port": "... no.'),
        ("qwen3_coder", "<function=tide><parameter=port> perhaps."),
    ],
)
def test_an_unfinished_draft_stays_in_the_reasoning(name, draft):
    expected = {"calls": (form := TOOL_CALL_FORMATS[name]), "reasoning": THINK}
    thought, call = ("reasoning", "", draft), {"name": "tide", "arguments": {"port": "Brest"}}
    assert blocks(f"<think>{draft}\n</think>\n\nNo.", **expected) == [thought, ("text", "", "No.")]
    text = f"<think>{draft}</think>{form.write([call])}"
    assert blocks(text, **expected) == [thought, TWO_CALLS[0]]


CALLED = "<|channel|>commentary to=functions.tide"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|channel|>final Hello there", [("text", "", "Hello there")]),
        (CALLED + ' {"port": "Brest"}', TWO_CALLS[:1]),
        (
            "<|channel|>analysis<|message|>Hm.<|start|>assistant"
            f'{CALLED}<|message|>{{"port": "Brest"}}',
            [("reasoning", "", "Hm."), TWO_CALLS[0]],
        ),
        (CALLED + "<|message|>*** Add\n+a", [("call", "tide", r'{"input": "*** Add\n+a"}')]),
        (
            "<|channel|>commentary<|message|>A.<|end|><|start|>assistant<|channel|>final<|message|>B.",
            [("text", "", "A.\n\nB.")],
        ),
    ],
)
def test_harmonys_slips(text, expected):
    assert blocks(text, calls=TOOL_CALL_FORMATS["openai"], reasoning=HARMONY) == expected


def test_arguments_stream_before_they_end():
    parser = ReplyParser(ReplyFormat(calls=TOOL_CALL_FORMATS["hermes"], tools=NAMES))
    [piece] = parser.read('<tool_call>\n{"name": "tide", "arguments": {"po', is_last=False)
    assert (piece.block.name, piece.text) == ("tide", '{"po')


@pytest.mark.parametrize(
    ("name", "is_thinking", "text", "reasoning", "answer"),
    [
        ("qwen3", False, "<think>\nHm.\n\nSo.\n</think>\n\nYes.\n", "Hm.\n\nSo.", "Yes.\n"),
        ("qwen3", False, "\n<think>\n\n</think>\n\nYes.", None, "Yes."),
        ("qwen3", False, " Use <think>a</think>", None, " Use <think>a</think>"),
        ("qwen3", False, "<think>Hm </thi", "Hm </thi", None),
        ("deepseek_r1", True, "Hm.\n</think>Yes.", "Hm.", "Yes."),
        ("mistral", False, "[THINK]Hm.[/THINK]Yes.", "Hm.", "Yes."),
        ("granite_v33", False, "<think>Hm.</think><response>Yes.</response>", "Hm.", "Yes."),
        (
            "granite",
            False,
            "Here is my thought process:\nHm.\nHere is my response:\nYes.",
            "Hm.",
            "Yes.",
        ),
    ],
)
def test_reasoning(name, is_thinking, text, reasoning, answer):
    expected = [
        (kind, "", part) for kind, part in (("reasoning", reasoning), ("text", answer)) if part
    ]
    assert blocks(text, reasoning=REASONING_FORMATS[name], is_thinking=is_thinking) == expected


json_values = st.recursive(
    st.none() | st.integers() | st.text('ab"\\{}[]<>`, \né🐠') | st.sampled_from(TAGS),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text("a_ 1").map("k{}k".format), inner, max_size=3)
    ),
    max_leaves=5,
)
functions = st.fixed_dictionaries(
    {
        "name": st.sampled_from(sorted(NAMES)),
        "arguments": st.dictionaries(st.text("ab", min_size=1), json_values),
    }
)


def schema_of(value):
    kinds = {str: "string", int: "integer", list: "array", dict: "object", type(None): "null"}
    return {"type": kinds[type(value)]}


@settings(max_examples=1000)
@given(st.sampled_from(list(TOOL_CALL_FORMATS)), functions, st.integers(1, 3))
def test_what_a_format_writes_it_reads(name, call, count):
    form = TOOL_CALL_FORMATS[name]
    # With nothing escaped, a quote before punctuation does end a string.
    assume(name != "gemma4" or '<|\\"|>' not in json.dumps(call))
    schema = {"properties": {key: schema_of(each) for key, each in call["arguments"].items()}}
    found = read(form.write([call] * count), calls=form, tools={call["name"]: schema})
    assert [{"name": n, "arguments": json.loads(text)} for _, n, text in found] == [call] * count


@given(json_values, st.sampled_from([None, 2]), st.booleans())
def test_valid_json_passes_unchanged(value, indent, is_ascii):
    text = json.dumps({"a": value, "b": -1.5e-7}, indent=indent, ensure_ascii=is_ascii)
    call = f'<tool_call>{{"name": "tide", "arguments": {text}}}</tool_call>'
    assert read(call, calls=TOOL_CALL_FORMATS["hermes"]) == [("call", "tide", text)]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "7", "7"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string"}, "\n a\n", "\n a\n"),
        ({"type": "string"}, "a</parameter> b\n</function>\nc", "a</parameter> b\n</function>\nc"),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "7", 7),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': [None, 'b']}", {"a": [None, "b"]}),
        ({"type": "array"}, '["a\nb",]', ["a\nb"]),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "007", "007"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "true", "true"),
        ({"$ref": "#/properties/a"}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"const": 1}, "1", 1),
        ({}, "[1]", [1]),
        ({}, "007", "007"),
        ({}, "[see] below", "[see] below"),
        ({}, "[see below]", "[see below]"),
    ],
)
def test_a_tagged_value_takes_its_type_from_the_schema(schema, text, value):
    tools = {"f": {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}}
    call = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>"
    [(_, _, arguments)] = blocks(call, calls=TOOL_CALL_FORMATS["qwen3_coder"], tools=tools)
    assert json.dumps(json.loads(arguments)) == json.dumps({"a": value})


def test_a_tagged_string_streams_and_may_lack_its_last_closing_tag():
    expected = {"calls": TOOL_CALL_FORMATS["qwen3_coder"]}
    expected["tools"] = {"f": {"properties": {"a": {"type": "string"}}}}
    begun = '<tool_call>\n<function=f>\n<parameter=a>\nsay "h'
    parser = ReplyParser(ReplyFormat(**expected))
    assert [piece.text for piece in parser.read(begun, is_last=False)] == [r'{"a": "say \"h']
    parser.read("", is_last=True)
    assert parser.blocks[0].is_cut
    unclosed = begun + "\n</function>\n</tool_call>"
    assert blocks(unclosed, **expected) == [("call", "f", r'{"a": "say \"h"}')]


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm47", "kimi_k2"])
def test_a_call_within_the_reasoning_counts_if_no_answer_follows(name):
    expected = {"calls": (form := TOOL_CALL_FORMATS[name]), "reasoning": THINK}
    call, thought = form.write([{"name": "tide_table", "arguments": {}}]), ("reasoning", "", "Ask.")
    assert blocks(f"<think>Ask.\n{call}", **expected) == [thought, TWO_CALLS[1]]
    assert blocks(f"<think>Ask.\n{call}\n</think>\n", **expected) == [thought, TWO_CALLS[1]]
    drafted = [("reasoning", "", f"Say {call}?"), ("text", "", "No.")]
    assert blocks(f"<think>Say {call}?</think>No.", **expected) == drafted

    parser = ReplyParser(ReplyFormat(tools=NAMES, **expected))
    parser.read(f"<think>Say {call}? But", is_last=True, is_cut=True)
    assert [(block.kind, block.text) for block in parser.blocks] == [
        ("reasoning", f"Say {call}? But")
    ]


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.tide <|constrain|>json",
        "<|channel|>analysis to=functions.tide code",
        " to=functions.tide<|channel|>commentary json",
    ],
)
def test_harmonys_channels(header):
    expected = {"calls": TOOL_CALL_FORMATS["openai"], "reasoning": HARMONY}
    call, then = header + '<|message|>{"port": "Brest"}', "<|end|><|start|>assistant"
    thought, aside = "<|channel|>analysis<|message|>Ask.", "<|channel|>commentary<|message|>Wait."
    assert blocks(call, **expected) == TWO_CALLS[:1]
    assert blocks(then.join([thought, aside, call]), **expected) == [
        ("reasoning", "", "Ask."),
        ("text", "", "Wait."),
        TWO_CALLS[0],
    ]
    answered = blocks(f"{thought}{then}<|channel|>final<|message|> Noon.\n", reasoning=HARMONY)
    assert answered == [("reasoning", "", "Ask."), ("text", "", " Noon.\n")]


@pytest.mark.parametrize("name", REASONING_FORMATS)
def test_the_splitter_gives_out_all_the_text_once(name):
    form = REASONING_FORMATS[name]
    text = f"{form.opening}Hm.{form.closing}{form.answer_opening}Yes."
    split = ReasoningSplitter(ReplyFormat(form))
    pieces = [split(character, False) for character in text] + [split("", True)]
    reasoning, answer = map("".join, zip(*pieces, strict=True))
    assert (reasoning + answer, "Hm." in reasoning, "Yes." in answer) == (text, True, True)


FRAGMENTS = [*TAGS, *'{}[]",:; \n\\<', "tide", '{"name": "tide"', '"arguments": ', '{"a": 1}', "é"]


@settings(max_examples=1000)
@given(st.sampled_from(SAMPLES), st.sampled_from([None, *REASONING_FORMATS.values()]), st.data())
def test_any_text_reads_the_same_under_any_chunking(sample, reasoning, data):
    name, good = sample
    parts = st.sampled_from(FRAGMENTS) | st.slices(len(good)).map(lambda s: good[s.start : s.stop])
    text = "".join(data.draw(st.lists(parts | st.just(good), max_size=8)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    expected = {
        "calls": TOOL_CALL_FORMATS[name],
        "reasoning": reasoning,
        "is_thinking": data.draw(st.booleans()),
    }
    assert read(pieces, **expected) == read(text, **expected) == read([text], **expected)


def test_reasoning_may_be_left_in_the_text():
    assert reasoning_format("auto", "</think>") is THINK
    assert reasoning_format("none", "</think>") is None


def test_each_format_is_an_option():
    assert set(get_args(CallFormatName)) == {"auto", *TOOL_CALL_FORMATS}
    assert set(get_args(ThoughtFormatName)) == {"auto", "none", *REASONING_FORMATS}


@pytest.mark.parametrize(
    "answer",
    ['{"name": "tide"}', '{"name": "tide", "height": 4}', '{"port": "Cork", "name": "tide"}'],
)
def test_a_json_answer_that_has_a_tools_name_is_no_call(answer):
    for pieces in ([answer], list(answer)):
        assert read(pieces, calls=TOOL_CALL_FORMATS["llama3_json"]) == [("text", "", answer)]
