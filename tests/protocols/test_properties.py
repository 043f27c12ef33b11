"""Generated requests, and generated ways for an answer to arrive."""

import copy
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from urllib.parse import quote

import jiter
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal import RequestError, SamplingParams
from shoal.config import EngineConfig
from shoal.engine.messages import Update
from shoal.frontend.chat.chat import Chat
from shoal.frontend.chat.request import ChatRequest
from shoal.frontend.output_state import Delta
from shoal.protocols import PROTOCOLS
from tests.cluster.helpers import eventually
from tests.frontend.chat.helpers import function
from tests.frontend.chat.templates import TAGS
from tests.frontend.chat.test_call_grammars import GOOD as GOOD_ARGUMENTS
from tests.frontend.chat.test_call_grammars import SCHEMA as RICH_SCHEMA
from tests.protocols.lines import FUNCTIONS, QUESTION, SCHEMA, THOUGHT_AND_CALLS, TOOLS
from tests.schemas import CATCH

CALL = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
CHAT = {
    "messages": [
        {"role": "system", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": None, "reasoning": "a", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "a"},
    ],
    "tools": TOOLS,
    "tool_choice": {"type": "function", "function": {"name": "tide"}},
    "chat_template_kwargs": {"opens": True},
    "continue_final_message": False,
    "reasoning_effort": "low",
}
BASH = {"type": "bash_20250124", "name": "bash"}
MESSAGES = {
    "system": [{"type": "text", "text": "a"}],
    "messages": [
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "a"},
                {"type": "tool_use", "id": "1", "name": "tide", "input": {}},
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "1",
                    "content": [{"type": "image"}],
                    "is_error": True,
                }
            ],
        },
    ],
    "tools": [{"name": "tide", "input_schema": SCHEMA, "strict": True}, BASH],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "stop_sequences": ["a"],
    "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
}
RESPONSES = {
    "instructions": "a",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "summary": [{"text": "a"}]},
        {"type": "function_call", "call_id": "1", "name": "tide", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "a"},
    ],
    "tools": [{"type": "function", **FUNCTIONS[0]}],
    "tool_choice": "required",
    "reasoning": {"effort": "none"},
    "text": {"format": {"type": "text"}},
}
GRAMMAR = {
    "type": "grammar",
    "syntax": "lark",
    "definition": 'start: "a" /[b\\n]/ LF\n%import common.LF',
}
CUSTOM = {"type": "custom", "name": "run", "format": GRAMMAR}
AGENT = {
    "input": [
        {"role": "developer", "content": "a"},
        {"role": "user", "content": "a"},
        {"type": "item_reference", "id": "STORED_ITEM"},
        {"type": "custom_tool_call", "call_id": "1", "namespace": "n", "name": "run", "input": "a"},
        {"type": "custom_tool_call_output", "call_id": "1", "output": [{"type": "input_image"}]},
    ],
    "previous_response_id": "STORED_RESPONSE",
    "tools": [{"type": "namespace", "name": "n", "description": "a", "tools": [CUSTOM]}],
    "tool_choice": {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "custom", "namespace": "n", "name": "run"}],
    },
    "truncation": "auto",
    "thinking_token_budget": 1,
    "store": True,
    "metadata": {"a": "b"},
}
GOOD = [
    ("/v1/chat/completions", CHAT),
    (
        "/v1/chat/completions",
        {
            "messages": QUESTION,
            "response_format": {"type": "json_schema", "json_schema": {"schema": CATCH}},
        },
    ),
    (
        "/v1/completions",
        {"prompt": "a", "structured_outputs": {"regex": "a+"}, "logit_bias": {"5": 1}},
    ),
    (
        "/v1/completions",
        {"prompt": [[5]], "guided_choice": ["a", "b"], "echo": True, "logprobs": 1},
    ),
    ("/v1/messages", MESSAGES),
    ("/v1/messages/count_tokens", MESSAGES),
    ("/v1/responses", RESPONSES),
    ("/v1/responses", AGENT),
    ("/tokenize", CHAT),
    ("/detokenize", {"tokens": [5, 49_600], "model": "actor"}),
]
PATHS = ["/v1/responses/{}", "/v1/responses/resp_{}", "/v1/models/{}", "/tokenizer_info?model={}"]
PATHS += ["/replicas/x{}/drain", "/page/{}.js", "/health?{}", "/status?{}", "/metrics?{}", "/?{}"]

words = st.sampled_from(
    ["", "type", "text", "user", "assistant", "required", "$ref", "#", "(", *TAGS]
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | words
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=3,
)


def slots(node):
    for key in (
        node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    ):
        yield node, key
        yield from slots(node[key])


def spoilt(body, data):
    body = copy.deepcopy(body)
    for _ in range(data.draw(st.integers(1, 2))):
        parent, key = data.draw(st.sampled_from(list(slots(body))))
        parent[key] = data.draw(values)
    return body


@contextmanager
def stream_beside(http):
    """A seeded stream runs again and again meanwhile, and must never differ by a bit."""
    body = {"prompt": "The sea", "max_tokens": 200, "ignore_eos": True, "seed": 1, "logprobs": 0}

    def logprobs():
        with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
            lines = [line[6:] for line in response.iter_lines() if line.startswith("data: {")]
        return [
            p for e in map(json.loads, lines) for p in e["choices"][0]["logprobs"]["token_logprobs"]
        ]

    def repeat():
        return [logprobs() == alone for _ in iter(is_over.is_set, True)]

    alone, is_over = logprobs(), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        repeating = thread.submit(repeat)
        try:
            yield
        finally:
            is_over.set()
    assert (len(alone), set(repeating.result())) == (200, {True})


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("count", [800, pytest.param(20_000, marks=pytest.mark.exhaustive)])
def test_no_request_gives_a_500_or_hurts_a_stream(cluster, http, count):
    def post(path, body):
        text = json.dumps(body | {"max_tokens": 4, "max_output_tokens": 4, "seed": 1})
        text = text.replace("STORED_RESPONSE", stored["id"])
        return http.post(path, content=text.replace("STORED_ITEM", stored["output"][0]["id"]))

    def check(response):
        statuses.append(response.status_code)
        assert response.status_code in (200, 307, 400, 404, 405)
        assert not re.search('"(server|api)_error"', response.text)

    @settings(max_examples=count)
    @given(st.sampled_from(GOOD), st.booleans(), st.data())
    def spoil(request, stream, data):
        check(post(request[0], spoilt(request[1], data) | {"stream": stream}))

    @settings(max_examples=count // 10)
    @given(st.sampled_from(["GET", "DELETE", "POST"]), st.sampled_from(PATHS), st.text())
    def wander(method, path, text):
        check(http.request(method, path.format(quote(text, safe=""))))

    stored = http.post("/v1/responses", json={"input": "a", "max_output_tokens": 4}).json()
    statuses = []
    assert [post(*request).status_code for request in GOOD] == [200] * len(GOOD)
    with stream_beside(http):
        spoil()
        wander()
    assert len(statuses) >= count
    assert min(statuses.count(200), statuses.count(400)) > count // 8
    assert cluster.status()["failures"] == []
    eventually(lambda: set(cluster.states("kv_pages_used").values()) == {0}, 10)


@pytest.mark.parametrize("name", ["qwen3_coder", "deepseek_v32", "gemma4"])
def test_no_schema_breaks_a_tagged_formats_grammar_or_parser(cluster, name):
    processor = cluster.gateways[0].api.models["actor"].chat.processor
    chat = Chat(processor, EngineConfig(model="m", tool_call_parser=name))
    said = chat.call_format.write([{"name": "f", "arguments": GOOD_ARGUMENTS}])

    @settings(max_examples=300)
    @given(st.data())
    def spoil(data):
        tool = function("f", spoilt(RICH_SCHEMA, data), strict=data.draw(st.booleans()))
        with suppress(RequestError):
            [reply] = chat.open_replies(ChatRequest.read(QUESTION, [tool]), SamplingParams())
            reply.read(Delta(said, finish_reason="stop"))
            assert json.loads(reply.calls[0].text).keys() == GOOD_ARGUMENTS.keys()

    spoil()


def joined_chat(events):
    message, calls = {"content": "", "reasoning": ""}, {}
    for choice in (event["choices"][0] for event in events):
        for key in message:
            message[key] += choice["delta"].get(key) or ""
        for call in choice["delta"].get("tool_calls", []):
            calls.setdefault(call["index"], call["function"] | {"arguments": ""})
            calls[call["index"]]["arguments"] += call["function"]["arguments"]
    return message, list(calls.values()), choice["finish_reason"]


def whole_chat(body):
    [choice] = body["choices"]
    message = {key: choice["message"].get(key) or "" for key in ("content", "reasoning")}
    calls = [call["function"] for call in choice["message"].get("tool_calls", [])]
    return message, calls, choice["finish_reason"]


def joined_response(events):
    texts = {e["item"]["id"]: "" for e in events if e["type"] == "response.output_item.added"}
    for event in events:
        if event["type"].endswith(".delta"):
            texts[event["item_id"]] += event["delta"]
    final = events[-1]["response"]
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == final[
        "output"
    ]
    return list(texts.values()), final["status"], final["usage"]


def whole_response(body):
    texts = [
        i["arguments"] if "arguments" in i else i["content"][0]["text"] for i in body["output"]
    ]
    return texts, body["status"], body["usage"]


def joined_message(events):
    blocks = [e["content_block"] for e in events if e["type"] == "content_block_start"]
    for event in (e for e in events if e["type"] == "content_block_delta"):
        block = blocks[event["index"]]
        for key in event["delta"].keys() - {"type"}:
            block[key] = block.get(key, "") + event["delta"][key]
    for block in blocks:
        with suppress(KeyError, ValueError):
            arguments = jiter.from_json(block["partial_json"].encode(), partial_mode=True)
            block["input"] = arguments if isinstance(arguments, dict) else {}
    assert [e["index"] for e in events if e["type"] == "content_block_stop"] == list(
        range(len(blocks))
    )
    return whole_message({"content": blocks, **events[-2]["delta"], "usage": events[-2]["usage"]})


def whole_message(body):
    keys = ("text", "thinking", "name", "input")
    blocks = [[block.get(key) for key in keys] for block in body["content"]]
    return blocks, body["stop_reason"], body["stop_sequence"], body["usage"]


CLIENTS = {
    "/v1/chat/completions": ({"messages": QUESTION, "tools": TOOLS}, joined_chat, whole_chat),
    "/v1/responses": ({"input": "a", "tools": RESPONSES["tools"]}, joined_response, whole_response),
    "/v1/messages": ({"messages": QUESTION, "tools": FUNCTIONS}, joined_message, whole_message),
}
lines = st.slices(len(THOUGHT_AND_CALLS)).map(lambda s: THOUGHT_AND_CALLS[s.start : s.stop])


@settings(max_examples=500)
@given(
    st.sampled_from(list(CLIENTS)),
    st.lists(st.just(THOUGHT_AND_CALLS) | lines | words, max_size=3).map("".join),
    st.lists(st.sampled_from(["🐠.", "moment", 'k"}', "\n\nTwo"]), max_size=2),
    st.sampled_from(["stop", "length"]),
    st.data(),
)
def test_streamed_equals_unstreamed_under_any_chunking(cluster, path, text, stops, reason, data):
    chat, (body, joined, whole) = cluster.gateways[0].api.models["actor"].chat, CLIENTS[path]
    body = body | {"stop": stops, "stop_sequences": stops}
    tokens = [*chat.processor.tokenizer.encode(text), 2]

    unstreamed = PROTOCOLS[path](body, chat, "actor", "id")
    unstreamed.answers[0].advance(Update("", token_ids=tokens, finish_reason=reason))

    streamed, events = PROTOCOLS[path](body | {"stream": True}, chat, "actor", "id"), []
    while not streamed.answers[0].is_finished:
        size = data.draw(st.integers(1, 9))
        update = Update(
            "", token_ids=tokens[:size], finish_reason=None if tokens[size:] else reason
        )
        events += streamed.events({0: streamed.answers[0].advance(update)})
        tokens = tokens[size:]
    assert joined(events + streamed.last_events()) == whole(unstreamed.whole())
