"""Prompts from templates, and the grammars that force calls."""

import json

import pytest

from shoal import LLM, RequestError, SamplingParams, ShoalError
from shoal.config import EngineConfig
from shoal.frontend.chat.chat import Chat
from shoal.frontend.chat.formats import TOOL_CALL_FORMATS
from shoal.frontend.chat.request import ChatRequest
from shoal.models.hub import find_model
from tests.frontend.chat.helpers import frontend_of, matcher_for
from tests.frontend.chat.templates import BARE, STRICT_IDS, THINKER
from tests.tiny import GRANITE

PORT = {"type": "object", "properties": {"port": {"enum": ["Brest", "Cork"]}}, "required": ["port"]}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "parameters": PORT, "strict": True}},
    {"type": "function", "function": {"name": "tide_table", "strict": True}},
]
CALLS = [{"name": "tide", "arguments": {"port": "Cork"}}, {"name": "tide_table", "arguments": {}}]
QUESTION = [{"role": "user", "content": "When?"}]
HISTORY = [
    *QUESTION,
    {
        "role": "assistant",
        "reasoning": "Ask.",
        "tool_calls": [
            {"id": f"call_{n}", "function": call | {"arguments": json.dumps(call["arguments"])}}
            for n, call in enumerate(CALLS)
        ],
    },
    {"role": "tool", "tool_call_id": "call_1", "content": "none"},
    {"role": "tool", "tool_call_id": "call_0", "content": [{"type": "text", "text": "noon"}]},
]


def test_a_template_that_knows_tools_gets_them_as_data(chat_with):
    prompt = chat_with(THINKER).render(ChatRequest.read(HISTORY, TOOLS))
    assert prompt.startswith('Tools, to use within <tool_call>: [{"type": "function"')
    assert f"<think>Ask.</think><tool_call>{json.dumps(CALLS[0])}</tool_call>" in prompt
    assert "<|im_start|>tool\nnoon" in prompt
    assert "Tools" not in chat_with(THINKER).render(ChatRequest.read(HISTORY, TOOLS, "none"))


def test_a_template_that_knows_none_still_shows_everything(chat_with):
    asked, called, answered, _ = chat_with(BARE).render(ChatRequest.read(HISTORY, TOOLS)).split(";")
    assert json.dumps(PORT) in asked
    assert asked.endswith("\n\nWhen?")
    assert called == f"assistant: {TOOL_CALL_FORMATS['hermes'].write(CALLS)}"
    assert answered == "user: " + "\n".join(
        f"<tool_response>\n{result}\n</tool_response>" for result in ("none", "noon")
    )


def test_granites_template_drops_calls_so_they_are_written_in():
    chat = Chat(frontend_of(find_model(GRANITE, weights=False)), EngineConfig(model="m"))
    prompt = chat.render(ChatRequest.read(HISTORY, TOOLS))
    assert "<|start_of_role|>tools<|end_of_role|>" in prompt
    assert f"assistant<|end_of_role|><|tool_call|>{json.dumps(CALLS)}<|end_of_text|>" in prompt


def test_call_ids_are_fitted_to_mistrals_rule(chat_with):
    calls = '[TOOL_CALLS]000000000{"port": "Cork"}[TOOL_CALLS]000000001{}'
    expected = f"When?;{calls};none@000000001;noon@000000000;"
    assert (
        chat_with(STRICT_IDS, tool_call_parser="mistral").render(ChatRequest.read(HISTORY))
        == expected
    )


@pytest.mark.parametrize(
    "escape",
    [
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{{ cycler.__init__.__globals__.os.getpid() }}",
        "{{ messages.append(1) }}",
        "{% include 'pyproject.toml' %}",
    ],
)
def test_templates_are_sandboxed(chat_with, escape):
    with pytest.raises(RequestError, match=r"unsafe|no loader"):
        chat_with(escape).render(ChatRequest.read(QUESTION))


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "tools", "messages", "self"])
def test_a_variable_cant_change_how_the_template_is_run(chat_with, name):
    with pytest.raises(RequestError, match=f"chat_template_kwargs: '{name}' can't be set"):
        chat_with(THINKER).render(
            ChatRequest.read(QUESTION, chat_template_kwargs={name: "{{ 1 }}"})
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_from_a_file(chat_with, tmp_path, encoding):
    (path := tmp_path / "t.jinja").write_text("é\n{{ mood }}", encoding, newline="\r\n")
    request = ChatRequest.read(QUESTION, chat_template_kwargs={"mood": "calm"})
    assert chat_with(str(path)).render(request) == "é\ncalm"


def test_bad_templates_are_refused_at_the_start(chat_with, tmp_path):
    with pytest.raises(ShoalError, match="option chat_template: line 2: unexpected"):
        chat_with("a\n{{ b }")
    with pytest.raises(ShoalError, match=r"option chat_template: can't read gone\.jinja"):
        EngineConfig.parse({"model": "m", "chat_template": "gone.jinja"})
    (tmp_path / "notes").write_text("no template")
    with pytest.raises(ShoalError, match="is not a Jinja template"):
        EngineConfig.parse({"model": "m", "chat_template": str(tmp_path / "notes")})


@pytest.mark.parametrize("kind", ["tags as text", "tags as tokens"])
@pytest.mark.parametrize("name", [name for name in TOOL_CALL_FORMATS if name != "openai"])
def test_a_grammar_takes_the_formats_calls_and_no_others(chat_with, name, kind):
    form, chat = TOOL_CALL_FORMATS[name], chat_with(THINKER, kind, tool_call_parser=name)
    one, both, reasoning = form.write(CALLS[:1]), form.write(CALLS), "<think>\nHm.\n</think>\n\n"
    wrong = [
        one.replace("Cork", "Rome"),
        one.replace("tide", "tidy"),
        form.write([{"name": "tide", "arguments": {"port": "Cork", "z": 1}}]),
    ]

    required = matcher_for(chat, ChatRequest.read(QUESTION, TOOLS, "required"))
    assert all(map(required, [one, both, reasoning + both]))
    assert not any(map(required, ["", "Noon.", reasoning, *wrong]))

    named = matcher_for(chat, ChatRequest.read(QUESTION, TOOLS, TOOLS[0]))
    assert (named(one), named(both), named(form.write(CALLS[1:]))) == (True, False, False)

    free = matcher_for(chat, ChatRequest.read(QUESTION, TOOLS))
    assert all(map(free, ["Noon.", both, reasoning + one, "Wait. " + one]))
    assert not any(map(free, wrong))
    for trigger in form.other_triggers:
        respelt = [trigger + text.removeprefix(form.trigger or "") for text in (one, wrong[0])]
        assert list(map(free, respelt)) == [True, False]
    assert not free(wrong[0] if form.trigger else f"; {wrong[0]}", by_character=True)

    named = {"type": "object", "properties": {"name": {"$ref": "#/$defs/a"}, "twin": {"$ref": "#"}}}
    named |= {"$defs": {"a": {"const": "Ada"}}, "additionalProperties": False}
    either = matcher_for(chat, ChatRequest.read(QUESTION, TOOLS), json_schema=named)
    assert all(map(either, [one, '{"name": "Ada"}', '{"twin": {"name": "Ada"}}']))
    assert not any(map(either, ["Noon.", '{"name": "Bob"}', f'{{"twin": {one}}}', *wrong]))


@pytest.mark.parametrize("kind", ["tags as text", "tags as tokens"])
def test_a_format_begins_where_the_reasoning_ends(chat_with, kind):
    def accepted(**variables):
        request = ChatRequest.read(QUESTION, chat_template_kwargs=variables)
        accepts = matcher_for(chat_with(THINKER, kind), request, choice=["yes"])
        return [
            accepts(text) for text in ("yes", "<think>Hm.</think>\nyes", "Hm.</think>yes", "Hm.")
        ]

    assert accepted() == [True, True, False, False]
    assert accepted(enable_thinking=False) == [True, False, False, False]
    assert [accepted(opens=True)[case] for case in (0, 2, 3)] == [False, True, False]


def test_constraints_that_cant_be_met_are_refused_at_once(chat_with):
    chat = chat_with(THINKER, "tags as tokens")
    with pytest.raises(RequestError, match="regex: is not supported: no text can match"):
        chat.open_replies(ChatRequest.read(QUESTION), SamplingParams(regex=r"[^\s\S]"))
    begun = ChatRequest.read(
        [*QUESTION, {"role": "assistant", "content": "y"}], continue_final_message=True
    )
    with pytest.raises(RequestError, match=r"choice: .* that is continued"):
        chat.open_replies(begun, SamplingParams(choice=["yes"]))


def test_tools_from_python(smollm):
    [result] = smollm.chat(QUESTION, SamplingParams(seed=1), tools=TOOLS, tool_choice=TOOLS[0])
    [call] = result.tool_calls
    assert (result.text, call.name, list(json.loads(call.arguments))) == ("", "tide", ["port"])


def test_a_model_without_a_template_can_be_given_one(tagged_folder):
    with LLM(tagged_folder, chat_template="{{ messages[0].content }}") as llm:
        [result] = llm.chat(QUESTION, SamplingParams(max_tokens=1))
        assert result.prompt_token_ids == llm.encode("When?")
