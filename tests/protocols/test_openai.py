"""Chat completions and responses, through OpenAI's client and its typed helpers."""

import json

import anthropic
import openai
import pytest

from tests.protocols.lines import FUNCTIONS, QUESTION, SCHEMA, THOUGHT_AND_CALLS, TOOLS, Capital

GREEDY = {"model": "smol", "temperature": 0}
FLAT_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]


def functions(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls]


def test_parsing_into_a_class_whole_and_streamed(client):
    request = GREEDY | {"messages": QUESTION, "response_format": Capital}
    parsed = client.chat.completions.parse(**request).choices[0].message.parsed
    assert parsed.city == "Paris"
    with client.chat.completions.stream(**request) as stream:
        assert [event.parsed for event in stream if event.type == "content.done"] == [parsed]


@pytest.mark.parametrize(
    "constraint",
    [
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "n", "schema": SCHEMA | {"additionalProperties": False}},
            }
        },
        {"structured_outputs": {"regex": r'\{"port": "(Brest|Cork)"\}', "json": None}},
        {"structured_outputs": {"json": json.dumps(SCHEMA | {"additionalProperties": False})}},
        {"guided_choice": ['{"port": "Cork"}', '{"port": "Brest"}']},
    ],
)
def test_each_spelling_of_a_constraint_on_both_routes(client, constraint):
    request = {"model": "moe", "max_tokens": 200, "seed": 1, "extra_body": constraint}
    chat = client.chat.completions.create(messages=QUESTION, **request).choices[0].message.content
    text = client.completions.create(prompt="a", **request).choices[0].text
    assert {json.loads(chat)["port"], json.loads(text)["port"]} <= {"Brest", "Cork"}


def test_json_object(client, actor):
    actor.recite('{"a": [1, null]} is my answer')
    form = {"type": "json_object"}
    reply = client.chat.completions.create(model="actor", messages=QUESTION, response_format=form)
    assert reply.choices[0].message.content == '{"a": [1, null]}'


def test_an_unsupported_schema_is_a_400_before_the_stream(client):
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"uniqueItems": True}}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems") as refusal:
        client.chat.completions.create(
            **GREEDY, messages=QUESTION, response_format=form, stream=True
        )
    assert refusal.value.param == "response_format"


def test_a_model_without_tools_of_its_own_is_forced_to_call_one(client):
    tool = openai.pydantic_function_tool(Capital)
    request = GREEDY | {"messages": QUESTION, "tools": [*TOOLS, tool]}
    named = {"type": "function", "function": {"name": "Capital"}}
    [choice] = client.chat.completions.create(**request, tool_choice=named).choices
    [(name, arguments)] = functions(choice.message)
    assert (name, choice.finish_reason, choice.message.content) == ("Capital", "tool_calls", None)
    with client.chat.completions.stream(**request | {"tools": [tool]}, tool_choice=named) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.parsed_arguments.city == Capital.model_validate_json(arguments).city


def test_required_calls_fit_their_schemas_at_any_temperature(client):
    request = {"messages": QUESTION, "tools": TOOLS, "tool_choice": "required", "seed": 1}
    request["reasoning_effort"] = "none"
    reply = client.chat.completions.create(model="actor", **request, n=16, temperature=5)
    calls = [functions(choice.message) for choice in reply.choices]
    assert max(map(len, calls)) > 1
    seen = {(name, str(json.loads(arguments))) for each in calls for name, arguments in each}
    assert seen == {("moon", "{}"), ("tide", "{'port': 'Brest'}"), ("tide", "{'port': 'Cork'}")}
    single = client.chat.completions.create(
        model="actor", **request, n=16, parallel_tool_calls=False
    )
    assert {len(choice.message.tool_calls) for choice in single.choices} == {1}


def test_reasoning_text_and_parallel_calls(client, actor):
    actor.recite(THOUGHT_AND_CALLS)
    request = {"model": "actor", "messages": QUESTION, "tools": TOOLS}
    reply = client.chat.completions.create(**request)
    [whole] = reply.choices
    actor.slow_down(0.01)
    with client.chat.completions.stream(**request) as stream:
        assert sum(event.type == "tool_calls.function.arguments.delta" for event in stream) > 2
        [streamed] = stream.get_final_completion().choices
    for choice in (whole, streamed):
        message = choice.message
        assert (message.reasoning, message.reasoning_content) == ("Ask 🐠.", "Ask 🐠.")
        assert (message.content, choice.finish_reason) == ("One moment.", "tool_calls")
        assert functions(message) == [("tide", '{"port": "Cork"}'), ("moon", "{}")]
        assert len({call.id for call in message.tool_calls}) == 2
    thought = actor.tokenizer.encode("<think>\nAsk 🐠.\n</think>")
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(thought)

    [unread] = client.chat.completions.create(**request, tool_choice="none").choices
    assert (unread.message.tool_calls, unread.finish_reason) == (None, "stop")
    cut = client.chat.completions.create(**request, max_tokens=reply.usage.completion_tokens - 2)
    assert cut.choices[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("variables", "said", "reasoning", "content"),
    [
        ({}, "<think>Hm.</think>Yes.", "Hm.", "Yes."),
        ({}, "Hm.</think>Yes.", None, "Hm.</think>Yes."),
        ({"opens": True}, "Hm.</think>Yes.", "Hm.", "Yes."),
        ({"enable_thinking": False}, "<think>Hm.", None, "<think>Hm."),
    ],
)
def test_the_prompt_gives_the_parser_its_start(client, actor, variables, said, reasoning, content):
    actor.recite(said)
    extra = {"chat_template_kwargs": variables}
    reply = client.chat.completions.create(model="actor", messages=QUESTION, extra_body=extra)
    message = reply.choices[0].message
    assert (getattr(message, "reasoning", None), message.content) == (reasoning, content)


def test_a_model_may_think_before_its_json(client, actor):
    actor.recite('<think>{ no JSON</think>\n{"city": "Paris", "is_large": true} and more')
    reply = client.chat.completions.parse(model="actor", messages=QUESTION, response_format=Capital)
    message = reply.choices[0].message
    assert (message.reasoning, message.parsed) == (
        "{ no JSON",
        Capital(city="Paris", is_large=True),
    )


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_either_name_for_reasoning_is_accepted(client, actor, key):
    earlier = {"role": "assistant", "content": "Paris.", key: "Hm."}
    client.chat.completions.create(model="actor", messages=[*QUESTION, earlier], max_tokens=1)
    assert "<think>Hm.</think>Paris." in actor.last_prompt


def test_a_response_equals_the_chat_completion(client):
    messages = [{"role": "developer", "content": "Be brief."}, *QUESTION]
    expected = client.chat.completions.create(**GREEDY, messages=messages)
    parts = [{"type": "input_text", "text": QUESTION[0]["content"]}]
    for request in (
        {
            "instructions": "Be brief.",
            "input": QUESTION[0]["content"],
            "tools": [{"type": "web_search"}],
        },
        {"input": [messages[0], {"type": "message", "role": "user", "content": parts}]},
    ):
        response = client.responses.create(**GREEDY, **request)
        assert (response.status, response.output_text) == (
            "completed",
            expected.choices[0].message.content,
        )
        assert response.usage.total_tokens == expected.usage.total_tokens


def test_parsing_a_response_whole_and_streamed(client):
    request = GREEDY | {"input": QUESTION, "text_format": Capital}
    parsed = client.responses.parse(**request).output_parsed
    assert parsed.city == "Paris"
    with client.responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == parsed


def test_a_responses_events_and_sending_its_items_back(client, actor):
    actor.recite(THOUGHT_AND_CALLS)
    actor.slow_down(0.01)
    request = {"model": "actor", "input": QUESTION, "tools": FLAT_TOOLS}
    *events, last = client.responses.create(**request, stream=True)
    output = last.response.output
    assert [event.sequence_number for event in [*events, last]] == list(range(len(events) + 1))
    assert (events[0].type, last.type) == ("response.created", "response.completed")
    assert events[0].response.id == last.response.id
    assert [item.type for item in output] == ["reasoning", "message", *["function_call"] * 2]
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    deltas = [e for e in events if e.type.endswith(".delta")]
    texts = ["".join(e.delta for e in deltas if e.item_id == item.id) for item in output]
    assert texts == ["Ask 🐠.", "One moment.", '{"port": "Cork"}', "{}"]
    with client.responses.stream(**request) as stream:
        assert stream.get_final_response().output_text == "One moment."

    result = {"type": "function_call_output", "call_id": output[2].call_id, "output": "noon"}
    client.responses.create(
        **request | {"input": [*QUESTION, *output, result]}, max_output_tokens=1
    )
    assert actor.last_prompt.endswith(
        "assistant\n<think>Ask 🐠.</think>One moment."
        '<tool_call>{"name": "tide", "arguments": {"port": "Cork"}}</tool_call>'
        '<tool_call>{"name": "moon", "arguments": {}}</tool_call><|im_end|>\n'
        "<|im_start|>tool\nnoon<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_response_that_is_forced_cut_short_or_refused(client):
    request = {"model": "moe", "input": "a", "extra_body": {"seed": 1}}
    named = {"type": "function", "name": "moon"}
    [call] = client.responses.create(**request, tools=FLAT_TOOLS, tool_choice=named).output
    assert (call.name, json.loads(call.arguments)) == ("moon", {})

    *_, last = client.responses.create(**request, max_output_tokens=3, stream=True)
    assert (last.type, last.response.output[0].status) == ("response.incomplete", "incomplete")
    assert last.response.incomplete_details.reason == "max_output_tokens"

    image = {"type": "input_image", "image_url": "data:,"}
    with pytest.raises(openai.BadRequestError, match=r"input: .*input_image"):
        client.responses.create(model="moe", input=[{"role": "user", "content": [image]}])


def test_a_failure_within_a_stream_raises_in_every_client(client, claude, actor):
    def fail(plan):
        if plan.counts[0] == 1:
            raise MemoryError

    streams = [
        lambda: client.chat.completions.create(model="actor", messages=QUESTION, stream=True),
        lambda: client.responses.create(model="actor", input="a", stream=True),
        lambda: claude.messages.create(model="actor", messages=QUESTION, max_tokens=9, stream=True),
    ]
    for stream in streams:
        actor.before_step = fail
        next(events := stream())
        with pytest.raises((openai.APIError, anthropic.APIError), match="memory"):
            list(events)
        actor.before_step = lambda _: None
        assert client.completions.create(model="actor", prompt="a").choices
