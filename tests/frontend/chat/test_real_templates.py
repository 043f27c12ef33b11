"""Published chat templates: the format that each gets, and what it makes of an agent's history."""

import json
from functools import cache

import pytest

from shoal import RequestError, SamplingParams
from shoal.frontend.chat.formats import REASONING_FORMATS, TOOL_CALL_FORMATS, reasoning_format
from shoal.frontend.chat.reply_parser import ReplyFormat, ReplyParser
from shoal.frontend.chat.request import ChatRequest
from shoal.frontend.chat.template_probe import EFFORTS
from shoal.frontend.output_state import Delta
from shoal.protocols.anthropic import read_chat
from shoal.protocols.fields import effort_variables
from shoal.protocols.response_input import as_messages
from tests.frontend.chat.helpers import function
from tests.frontend.chat.real_templates import real_templates

# Every family that Shoal runs, but Jiuge and Kimi Linear, whose templates neither package has.
FORMATS = {
    "smollm2": ("hermes", None),
    "smollm3": ("hermes", "qwen3"),
    "llama3": ("llama3_json", None),
    "llama3_1": ("llama3_json", None),
    "llama3_2": ("llama3_json", None),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("hermes", None),
    "meetkai-functionary-medium-v3.1": ("functionary", None),
    "qwen2_5": ("hermes", None),
    "qwen3": ("hermes", "qwen3"),
    "qwen3_thinking_2507": ("hermes", "qwen3"),
    "qwen3_coder": ("qwen3_coder", None),
    "qwen3_coder_v2": ("qwen3_coder", None),
    "qwen3_coder_next": ("qwen3_coder", None),
    "qwen3_5_think": ("qwen3_coder", "qwen3"),
    "qwen3_5_nothink": ("qwen3_coder", "qwen3"),
    "qwen3_6": ("qwen3_coder", "qwen3"),
    "qwen3_8": ("qwen3_coder", "qwen3"),
    "NVIDIA-Nemotron-Nano-v2": ("nemotron_json", "qwen3"),
    "nemotron_3_nano": ("qwen3_coder", "qwen3"),
    "nemotron_3_5_lightning": ("qwen3_coder", "qwen3"),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite", "granite_v33"),
    "ibm-granite-granite-4.0": ("hermes", None),
    "gemma": ("hermes", None),
    "gemma3": ("hermes", None),
    "gemma4": ("gemma4", "gemma4"),
    "gemma4_v10": ("gemma4", "gemma4"),
    "gptoss": ("openai", "openai_gptoss"),
    "glm4moe": ("glm45", "qwen3"),
    "glm4_7": ("glm47", "qwen3"),
    "glm5": ("glm47", "qwen3"),
    "glm5_2": ("glm47", "qwen3"),
    "MiniMax-M1": ("minimax", None),
    "MiniMax-M2": ("minimax_m2", "qwen3"),
    "moonshotai-Kimi-K2": ("kimi_k2", None),
    "deepseekv3": ("deepseek_v3", "qwen3"),
    "deepseekv3_v4": ("deepseek_v3", None),
    "deepseekv3_v5": ("deepseek_v31", "qwen3"),
    "deepseek-ai-DeepSeek-V3.2": ("deepseek_v32", "qwen3"),
    "deepseek-ai-DeepSeek-V4": ("deepseek_v4", "qwen3"),
    "deepseek_v32": ("deepseek_v32", "qwen3"),
    "deepseek_v4": ("deepseek_v4", "qwen3"),
    "deepseekv4_1_flash": ("deepseek_v41", "qwen3"),
    "ByteDance-Seed-OSS": ("seed_oss", "seed_oss"),
    "mistral_v2": ("hermes", None),
    "mistral_7b_v0_3": ("mistral", None),
    "mistral_nemo": ("mistral", None),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral_v11", None),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral_v11", "mistral"),
    "phi3_5": ("hermes", None),
    "phi4": ("hermes", None),
    "phi4_mini": ("hermes", None),
}
CODE = 'if (a < b) {\n\t"</div>\\n" </parameter> </arg_value> x </tool_call> <|"|> é🐠\n}\n'
ARGUMENTS = {
    "code": CODE,
    "count": 7,
    "dry": False,
    "id": "007",
    "options": {"deep": {"list": [1, "2", None, True, {"x": 1.5}]}, "tag": "<b>'\"</b>"},
    "title": "true",
    "version": "1.10",
}
TYPES = {str: "string", int: "integer", bool: "boolean", dict: "object"}
PROPERTIES = {k: {"type": TYPES[type(v)], "description": k} for k, v in ARGUMENTS.items()}
SCHEMA = {"type": "object", "properties": PROPERTIES}
TOOLS = [function("edit", SCHEMA), function("list")]
CALLS = [{"name": "edit", "arguments": ARGUMENTS}, {"name": "list", "arguments": {}}]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*functions, **more):
    calls = [{"id": f"id{n}", "function": each} for n, each in enumerate(functions)]
    return said("assistant", more.pop("content", ""), tool_calls=calls, **more)


def result(content, number=0):
    return said("tool", content, tool_call_id=f"id{number}")


@pytest.fixture(scope="module")
def chat_of(chat_with):
    return cache(lambda name: chat_with(real_templates()[name], "tags as tokens"))


@pytest.mark.parametrize("name", FORMATS)
def test_the_template_chooses_the_formats(chat_of, name):
    calls, reasoning = FORMATS[name]
    assert chat_of(name).call_format is TOOL_CALL_FORMATS[calls]
    assert reasoning_format("auto", real_templates()[name]) is REASONING_FORMATS.get(reasoning)


@pytest.mark.parametrize(
    "name", ["lfm2_2_5", "olmo3_instruct", "Kimi-K3", "MiniMax-M3", "minicpm5"]
)
def test_an_unknown_format_refuses_only_tools(chat_of, chat_with, name):
    assert "Hi" in chat_of(name).render(ChatRequest.read([said("user", "Hi")]))
    with_tools = ChatRequest.read([said("user", "Hi")], TOOLS)
    with pytest.raises(RequestError, match=r"^tools: .*can't parse.*--tool-call-parser"):
        chat_of(name).render(with_tools)
    assert "edit" in chat_with(real_templates()[name], tool_call_parser="hermes").render(with_tools)


def calls_in(pieces, form):
    parser = ReplyParser(ReplyFormat(calls=form, tools={"edit": SCHEMA, "list": None}))
    for piece in pieces:
        parser.read(piece, is_last=False)
    parser.read("", is_last=True)
    calls = [block for block in parser.blocks if block.kind == "call" and not block.is_cut]
    return json.dumps(
        [{"name": c.name, "arguments": json.loads(c.text)} for c in calls], sort_keys=True
    )


@pytest.mark.parametrize("name", FORMATS)
def test_a_rendered_call_parses_back_whole_and_cut_anywhere(chat_of, name):
    chat, form = chat_of(name), chat_of(name).call_format
    calls = CALLS[:1] if name.startswith(("llama3_", "gptoss")) else CALLS  # as their templates do
    history = [said("user", "QUESTION"), calling(*calls), result("RESULT")]
    text = chat.render(ChatRequest.read(history, TOOLS))
    text = text[text.index("QUESTION") : text.rindex("RESULT")]
    first = " to=functions" if form.channels else form.trigger or '{"name"'
    text = text[text.index(first) :].partition("<|call|>")[0]

    expected = json.dumps(calls, sort_keys=True)
    assert calls_in([text], form) == calls_in(text, form) == expected
    for cut in range(len(text)):
        assert calls_in([text[:cut], text[cut:]], form) == expected


@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        "qwen3_5_think",
        "qwen3_8",
        "nemotron_3_nano",
        "gemma4_v10",
        "gptoss",
        "glm4moe",
        "glm4_7",
        "MiniMax-M2",
        "glm5_2",
        "deepseek_v32",
        "deepseek_v4",
        "deepseekv4_1_flash",
        "ByteDance-Seed-OSS",
    ],
)
def test_reasoning_goes_into_the_template_and_comes_back(chat_of, name):
    chat, asked = chat_of(name), [said("user", "QUESTION")]
    history = [*asked, calling(CALLS[1], reasoning="Let me look."), result("RESULT")]
    first, second = (
        ChatRequest.read(each, TOOLS, chat_template_kwargs={"enable_thinking": True})
        for each in (asked, history)
    )
    prompt, whole = chat.render(first), chat.render(second)
    assert whole.startswith(prompt)
    [reply] = chat.open_replies(first, SamplingParams())
    reply.read(Delta(whole.removeprefix(prompt), finish_reason="stop"))
    assert [(block.kind, block.name or block.text) for block in reply.blocks[:2]] == [
        ("reasoning", "Let me look."),
        ("call", "list"),
    ]


AGENT = [
    said("developer", "MARK-a"),
    said("developer", "MARK-b"),
    said("user", "MARK-c"),
    said("user", "MARK-d"),
    said("system", "MARK-e"),
    calling(
        {"name": "edit", "arguments": '{"id": "MARK-f", "code": "raw\nline", "title": "cut of'},
        {"name": "edit", "arguments": "MARK-g is no JSON"},
        reasoning="Hm.",
        content="One moment.",
    ),
    result([{"type": "image_url", "image_url": {}}, {"type": "text", "text": "MARK-h"}]),
    result("MARK-i", 1),
    said("system", "MARK-j"),
    said("user", "MARK-k"),
    said("assistant", "MARK-l"),
    said("assistant", "MARK-m"),
    said("user", "MARK-n"),
]


@pytest.mark.parametrize("name", FORMATS)
def test_an_agents_history_is_shown_whole_and_once(chat_of, name):
    prompt = chat_of(name).render(ChatRequest.read(AGENT, TOOLS))
    assert {mark: prompt.count(f"MARK-{mark}") for mark in "abcdefghijklmn"} == dict.fromkeys(
        "abcdefghijklmn", 1
    )
    assert "image left out" in prompt


@pytest.mark.parametrize("name", FORMATS)
def test_each_step_of_a_task_keeps_the_prompt_before_it(chat_of, name):
    history = [
        said("system", "Be careful. " * 100),
        said("user", "Fix it."),
        said("system", "Now."),
    ]
    prompts = []
    for step in range(3):
        history += [calling(CALLS[1]), result(f"step {step} " * 100), said("system", "Go on.")]
        prompts.append(chat_of(name).render(ChatRequest.read(history, TOOLS)))
    assert prompts[2].startswith(prompts[1][: int(0.95 * len(prompts[1]))])


@pytest.mark.parametrize("name", FORMATS)
def test_every_protocol_and_effort_gets_through(chat_of, name):
    thought = {"type": "thinking", "thinking": "Hm."}
    used = {"type": "tool_use", "id": "1", "name": "list", "input": {}}
    returned = {"type": "tool_result", "tool_use_id": "1", "content": "RESULT"}
    messages = [said("user", "Hi"), said("assistant", [thought, used]), said("user", [returned])]
    request = read_chat({"messages": messages, "tools": [{"name": "list", "input_schema": SCHEMA}]})
    assert "RESULT" in chat_of(name).render(request)

    items = [
        said("user", [{"type": "input_text", "text": "Hi"}]),
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "1", "name": "list", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "RESULT"},
    ]
    for effort in EFFORTS:
        variables = effort_variables(effort, {})
        request = ChatRequest.read(as_messages("", items), TOOLS, chat_template_kwargs=variables)
        assert "RESULT" in chat_of(name).render(request)


@pytest.mark.parametrize(
    ("name", "asked", "given"),
    [
        ("qwen3_8", "high", "xhigh"),
        ("qwen3_8", "minimal", "low"),
        ("mistral_medium_3_5", "low", "high"),
    ],
)
def test_an_effort_that_is_refused_becomes_the_nearest(chat_of, name, asked, given):
    def prompt(effort):
        variables = {"reasoning_effort": effort}
        return chat_of(name).render(
            ChatRequest.read([said("user", "Hi")], None, None, True, variables)
        )

    assert prompt(asked) == prompt(given)
    assert given in prompt(asked)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "history",
    [
        [said("user", "MARK"), calling(CALLS[1]), said("user", "MARK")],
        [said("user", "MARK"), said("assistant", "", reasoning="Hm"), said("user", "MARK")],
        [said("system", "Be kind."), said("assistant", "MARK"), said("user", "MARK")],
    ],
    ids=["an interrupted call", "only reasoning", "a greeting"],
)
def test_an_uneven_history(chat_of, name, history):
    assert chat_of(name).render(ChatRequest.read(history, TOOLS)).count("MARK") == 2


@pytest.mark.parametrize("name", FORMATS)
def test_text_after_a_call_is_part_of_the_same_reply(chat_of, name):
    split, whole = (
        chat_of(name).render(ChatRequest.read([said("user", "Go."), *reply, result("MARK")], TOOLS))
        for reply in (
            [calling(CALLS[1]), said("assistant", "So.")],
            [calling(CALLS[1], content="So.")],
        )
    )
    assert (split, "MARK" in split) == (whole, True)


@pytest.mark.parametrize("name", FORMATS)
def test_text_beside_a_call_doesnt_change_what_follows_its_result(chat_of, name):
    histories = (
        [said("user", "Go."), calling(CALLS[1], content=t), result("MARK")] for t in ("", "So.")
    )
    bare, worded = (chat_of(name).render(ChatRequest.read(each, TOOLS)) for each in histories)
    assert worded.partition("MARK")[2] == bare.partition("MARK")[2]
    assert "So." in worded or not name.startswith("gemma4")


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4", "deepseek-ai-DeepSeek-V4"])
def test_results_come_in_the_order_of_their_calls(chat_of, name):
    asked, results = [said("user", "Go."), calling(*CALLS)], [result("A"), result("B", 1)]
    usual, swapped = (
        chat_of(name).render(ChatRequest.read([*asked, *each], TOOLS))
        for each in (results, results[::-1])
    )
    assert swapped == usual
