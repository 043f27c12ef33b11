"""What agents need of each protocol: long conversations, their own tools, and keep-alives."""

import json
import time

import anthropic
import openai
import pytest

from shoal.router.http import transport
from tests.protocols.lines import FUNCTIONS, QUESTION, SCHEMA

LONG = [{"role": "user", "content": "fish " * 2100}]
ASKED = {"model": "actor", "messages": QUESTION}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def events_of(http, path, body):
    with http.stream("POST", path, json=body | {"model": "actor", "stream": True}) as response:
        return [
            json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")
        ]


def test_an_overflow_is_recognisable(client, claude):
    for ask in (
        lambda: client.chat.completions.create(model="actor", messages=LONG),
        lambda: client.responses.create(model="actor", input=LONG),
        lambda: client.completions.create(model="actor", prompt="a", max_tokens=9000),
    ):
        with pytest.raises(openai.BadRequestError, match="maximum context length is 2048") as error:
            ask()
        assert error.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError) as error:
        claude.messages.create(model="actor", messages=LONG, max_tokens=1)
    counted = claude.messages.count_tokens(model="actor", messages=LONG).input_tokens
    expected = f"prompt is too long: {counted} tokens > 2048 maximum"
    assert error.value.body["error"]["message"].startswith(expected)


def test_max_tokens_is_cut_to_fit(client):
    endless = {"model": "moe", "extra_body": {"ignore_eos": True}}
    reply = client.chat.completions.create(**endless, messages=QUESTION, max_tokens=32_000)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (256, "length")
    response = client.responses.create(**endless, input="a", max_output_tokens=32_000)
    assert (response.usage.total_tokens, response.status) == (256, "incomplete")


def test_truncation_keeps_the_instructions_the_task_and_whole_calls(client, actor):
    items, hits = [{"role": "user", "content": "TASK"}], []
    for step in range(60):
        arguments = json.dumps({"step": f"call {step}."})
        items += [
            {"type": "function_call", "call_id": str(step), "name": "moon", "arguments": arguments},
            {"type": "function_call_output", "call_id": str(step), "output": f"result {step}." * 4},
        ]
        if step >= 48:
            request = {"model": "actor", "instructions": "RULES", "max_output_tokens": 1}
            usage = client.responses.create(**request, input=items, truncation="auto").usage
            hits.append(usage.input_tokens_details.cached_tokens > 0.9 * usage.input_tokens)
            prompt = actor.last_prompt
            assert prompt.startswith("<|im_start|>system\nRULES<|im_end|>\n<|im_start|>user\nTASK")
            calls = [n for n in range(60) if f"call {n}." in prompt]
            assert calls == [n for n in range(60) if f"result {n}." in prompt]
            assert (calls[0] > 0, calls[-1], usage.input_tokens > 1500) == (True, step, True)
    assert sum(hits) >= 8
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        client.responses.create(model="actor", input=[*items, *LONG], truncation="auto")


def test_claude_codes_billing_line_doesnt_spoil_the_cache(claude, actor):
    for version in ("1.a", "2.b"):
        texts = [f"x-anthropic-billing-header: cc_version={version}; cch=1;", "Be brief. " * 100]
        system = [{"type": "text", "text": text} for text in texts]
        usage = claude.messages.create(**ASKED, system=system, max_tokens=1).usage
    assert usage.input_tokens <= 16
    assert actor.last_prompt.startswith("<|im_start|>system\nBe brief.")


def test_max_tokens_of_zero_fills_the_cache(claude):
    request = ASKED | {"system": "Warm me. " * 100}
    warmed = claude.messages.create(**request, max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert claude.messages.create(**request, max_tokens=1).usage.input_tokens <= 16
    with claude.messages.stream(**request, max_tokens=0) as stream:
        assert stream.get_final_message().stop_reason == "max_tokens"


def test_results_that_failed_or_arent_text(claude, client, actor):
    parts = [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
        {"type": "document", "source": {"type": "url", "url": "data:,"}},
        {"type": "tool_reference", "tool_name": "tide"},
    ]
    used = [{"type": "tool_use", "id": name, "name": "moon", "input": {}} for name in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": parts},
        {"type": "tool_result", "tool_use_id": "b", "content": "no such file", "is_error": True},
    ]
    history = [{"role": "assistant", "content": used}, {"role": "user", "content": results}]
    claude.messages.create(model="actor", messages=QUESTION + history, max_tokens=1)
    for shown in ("[image left", "[document left", "tool tide is now", "Error: no such file"):
        assert shown in actor.last_prompt

    image = [{"type": "input_image", "image_url": "data:,"}]
    output = {"type": "function_call_output", "call_id": "a", "output": image}
    items = [*QUESTION, output, {"role": "user", "content": image}]
    client.responses.create(model="actor", input=items, max_output_tokens=1)
    assert actor.last_prompt.count("[image left out") == 2


def test_a_raw_line_break_in_an_argument_is_kept(claude, actor):
    actor.recite(call("tide", port="a\nb").replace("\\n", "\n"))
    request = ASKED | {"tools": [{"name": "tide", "input_schema": SCHEMA}], "max_tokens": 99}
    assert claude.messages.create(**request).content[0].input == {"port": "a\nb"}
    with claude.messages.stream(**request) as stream:
        assert stream.get_final_message().content[0].input == {"port": "a\nb"}


def test_anthropics_typed_tools(claude, actor):
    tools = [
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
    ]
    actor.recite(call("bash", command="ls") + call(tools[1]["name"], command="view", path="a"))
    message = claude.messages.create(**ASKED, tools=tools, max_tokens=99)
    assert [(each.name, each.input["command"]) for each in message.content] == [
        ("bash", "ls"),
        (tools[1]["name"], "view"),
    ]
    assert all(key in actor.last_prompt for key in ("restart", "old_str", "insert_text"))


def test_namespaces_and_custom_tools(client, actor):
    grammar = {"type": "grammar", "syntax": "regex", "definition": r'say "\w+"\n'}
    members = [{"type": "function", **FUNCTIONS[0]}, {"type": "custom", "name": "note"}]
    tools = [
        {"type": "namespace", "name": "sea", "description": "Of the sea.", "tools": members},
        {"type": "custom", "name": "run", "format": grammar},
    ]
    calls = [call("sea__tide", port="Cork"), call("sea__note", text="a\nb")]
    actor.recite("\n".join([*calls, call("run", input='say "hello"\n')]))
    actor.slow_down(0.005)
    *events, last = client.responses.create(model="actor", input="a", tools=tools, stream=True)
    tide, note, run = output = last.response.output
    assert (tide.type, tide.namespace, tide.name) == ("function_call", "sea", "tide")
    assert (note.type, note.namespace, note.input) == ("custom_tool_call", "sea", "a\nb")
    assert (run.name, run.namespace, run.input) == ("run", None, 'say "hello"\n')
    deltas = [e for e in events if e.type == "response.custom_tool_call_input.delta"]
    for item in (note, run):
        assert "".join(e.delta for e in deltas if e.item_id == item.id) == item.input
    assert all(text in actor.last_prompt for text in ("Of the sea.", "It must match this regex"))

    result = {"type": "custom_tool_call_output", "call_id": run.call_id, "output": "said"}
    actor.recite(call("run", input="say 1"))
    request = {"model": "actor", "input": [*QUESTION, *output, result], "tools": tools}
    choice = {"type": "allowed_tools", "mode": "required", "tools": [tools[1]]}
    [held] = client.responses.create(
        **request,
        tool_choice=choice,
        parallel_tool_calls=False,
        extra_body={"logit_bias": {actor.tokenizer.encode("\\")[0]: 50}, "enable_thinking": False},
    ).output
    assert (held.name, held.input[:5], held.input[-2:]) == ("run", 'say "', '"\n')
    for shown in (
        '"name": "sea__tide", "arguments"',
        r'{"input": "say \"hello\"\n"}',
        "tool\nsaid",
    ):
        assert shown in actor.last_prompt


def test_a_custom_tools_input_streams_in_pieces(client, actor):
    actor.recite(call("note", input=(text := 'a\\ "é🐠"\n' * 3)))
    actor.slow_down(0.005)
    tools = [{"type": "custom", "name": "note"}]
    events = list(client.responses.create(model="actor", input="a", tools=tools, stream=True))
    deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    assert ("".join(deltas), len(deltas) > 1) == (text, True)


def test_tools_that_an_item_adds(client, actor):
    members = [{"type": "function", "name": "tide", "description": "The new one."}]
    tools = [{"type": "namespace", "name": "functions", "description": "", "tools": members}]
    added = {"type": "additional_tools", "role": "developer", "tools": tools}
    own = [
        {"type": "function", "name": name, "description": f"Old {name}."}
        for name in ("tide", "moon")
    ]
    actor.recite(call("tide"))
    [made] = client.responses.create(model="actor", input=[added, *QUESTION], tools=own).output
    assert (made.namespace, made.name) == ("functions", "tide")
    shown = [text in actor.last_prompt for text in ("The new one.", "Old moon.", "Old tide.")]
    assert shown == [True, True, False]


@pytest.mark.parametrize("opens", [False, True])
@pytest.mark.parametrize("budget", [0, 7])
def test_a_thinking_budget(client, claude, actor, budget, opens):
    actor.recite("<think>" * (not opens) + "fish" + " fish" * 30)
    extra = {"chat_template_kwargs": {"opens": opens}, "thinking_token_budget": budget}
    thought = " ".join(["fish"] * budget)
    reply = client.chat.completions.create(**ASKED, extra_body=extra).choices[0].message
    assert (getattr(reply, "reasoning", ""), "fish" in reply.content) == (thought, True)
    *reasoning, _ = client.responses.create(model="actor", input="a", extra_body=extra).output
    assert "".join(item.content[0].text for item in reasoning) == thought

    thinking = {"type": "enabled", "budget_tokens": extra.pop("thinking_token_budget")}
    message = claude.messages.create(**ASKED, max_tokens=99, thinking=thinking, extra_body=extra)
    assert "".join(block.thinking for block in message.content[:-1]) == thought


@pytest.mark.parametrize("said", ["<think>Hm.</think>" + " fish" * 30, "fish" + " fish" * 30])
def test_a_budget_that_isnt_reached_changes_nothing(client, actor, said):
    actor.recite(said)
    reply = client.chat.completions.create(**ASKED, extra_body={"thinking_token_budget": 5})
    assert reply.choices[0].message.content == said.removeprefix("<think>Hm.</think> ")


def test_a_long_prefill_sends_events(http, client, claude, actor, monkeypatch):
    monkeypatch.setattr(transport, "KEEP_ALIVE_SECONDS", 0.05)
    actor.recite("Yes.")
    actor.before_step = lambda plan: time.sleep(0.3 * (plan.counts[0] > 1))
    kinds = [event["type"] for event in events_of(http, "/v1/responses", {"input": "a b"})]
    assert (kinds.count("response.created"), kinds[-1]) == (1, "response.completed")
    assert kinds[1:4] == ["response.in_progress"] * 3
    kinds = [event["type"] for event in events_of(http, "/v1/messages", ASKED)]
    assert (kinds[:2], kinds[-1]) == (["ping"] * 2, "message_stop")

    with client.responses.stream(model="actor", input="a b") as stream:
        assert stream.get_final_response().output_text == "Yes."
    with claude.messages.stream(**ASKED, max_tokens=9) as stream:
        assert stream.get_final_text() == "Yes."


def test_a_failure_ends_with_response_failed(http, actor):
    def fail(_):
        raise MemoryError

    actor.before_step = fail
    created, _, error, failed = events_of(http, "/v1/responses", {"input": "a"})
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    response = failed["response"]
    assert (response["id"], response["status"]) == (created["response"]["id"], "failed")
    assert (response["error"]["code"], "memory" in response["error"]["message"]) == (
        "server_error",
        True,
    )
