"""Streams that go on from `Last-Event-ID`, on a gateway that has never seen them."""

import json
import re
from itertools import islice

import pytest

from shoal.actors.answer_cache import AnswerCache
from shoal.engine.messages import Request, Update
from tests.protocols.lines import FUNCTIONS, QUESTION, THOUGHT_AND_CALLS, TOOLS

RESUMABLE = {"model": "actor", "stream": True, "stream_options": {"resumable": True}}
PLAIN = RESUMABLE | {"prompt": [5, 6, 7], "max_tokens": 40, "ignore_eos": True}
CLAUDES_TOOLS = [
    {"name": each["name"], "input_schema": each.get("parameters", {"type": "object"})}
    for each in FUNCTIONS
]
CALLS = {
    "chat/completions": {"messages": QUESTION, "tools": TOOLS, "n": 2, "logprobs": True},
    "responses": {"input": QUESTION, "tools": [{"type": "function"} | f for f in FUNCTIONS]},
    "messages": {"messages": QUESTION, "tools": CLAUDES_TOOLS, "max_tokens": 200},
}


@pytest.fixture(scope="module")
def other(cluster):
    (other := cluster.add_gateway()).headers["authorization"] = "Bearer sesame"
    return other


@pytest.fixture
def forget(cluster):
    def forget():
        cluster.replicas[0].server._answers = AnswerCache()

    return forget


def stream(http, body, after=None, route="completions", most=None):
    """Each event's id and data. Where the cache served the prompt is no part of the answer."""
    headers, found, last_id = {"last-event-id": after} if after else {}, [], None
    with http.stream("POST", f"/v1/{route}", json=body, headers=headers) as response:
        assert response.status_code == 200, response.read()
        for line in islice((x for x in response.iter_lines() if re.match("id|data", x)), most):
            name, _, value = line.partition(": ")
            if name == "id":
                last_id = value
            elif value != "[DONE]":
                value = re.sub(r'"(cached_tokens|\w*input_tokens)":\d+', '"cache":0', value)
                found.append((last_id, json.loads(value)))
                last_id = None
    return found


@pytest.mark.parametrize("route", CALLS)
def test_reasoning_and_calls_go_on_from_any_event(http, other, actor, forget, route):
    actor.recite(THOUGHT_AND_CALLS)
    body = RESUMABLE | CALLS[route]
    whole = stream(http, body, route=route)
    assert re.search("(call|toolu)_[0-9a-f]{24}", str(whole))
    for cut in sorted({*range(0, len(whole), 9), 1, *range(len(whole))[-3:]}):
        if cut % 2:
            forget()
        assert stream(other, body, whole[cut][0], route) == whole[cut + 1 :]


@pytest.mark.parametrize(
    "changes",
    [
        {"stream_options": {"resumable": True, "include_usage": True}},
        {"prompt": [[5] * 300, [6], [6]], "n": 2, "stop": [" the", "s "], "return_token_ids": True},
        {"prompt": "Été", "echo": True, "logprobs": 2, "seed": 7},
        {"max_tokens": 0, "n": 2},
    ],
)
def test_sampled_answers_go_on_though_the_replica_has_forgotten_them(http, other, forget, changes):
    whole = stream(http, body := PLAIN | changes)
    for cut in (0, len(whole) // 2, len(whole) - 1):
        forget()
        assert stream(other, body, whole[cut][0]) == whole[cut + 1 :]


def test_it_has_the_text_of_any_other_stream(http):
    body = PLAIN | {"seed": 3, "stop": ["qqq", "e  "], "logprobs": 1}
    [whole] = http.post("/v1/completions", json=body | {"stream": False}).json()["choices"]
    pieces = [event["choices"][0] for _, event in stream(http, body)]
    assert "".join(piece["text"] for piece in pieces) == whole["text"]
    for key, values in whole["logprobs"].items():
        assert [value for piece in pieces for value in piece["logprobs"][key]] == values


def test_without_a_seed_each_stream_and_each_prompt_has_its_own(http):
    events = [event for _ in range(2) for _, event in stream(http, PLAIN | {"prompt": [[5], [5]]})]
    assert len({event["choices"][0]["text"] for event in events[:2] + events[80:82]}) == 4


def test_a_replica_that_has_the_tokens_doesnt_decode_them_again(http, other, actor):
    actor.slow_down(0.002)
    begun = stream(http, body := PLAIN | {"max_tokens": 300}, most=2 * 100)
    decoded = []
    actor.before_step = lambda plan: decoded.extend(plan.starts)
    rest = stream(other, body, begun[-1][0])
    assert min(decoded) > 90
    assert stream(other, body, begun[0][0]) == begun[1:] + rest
    assert len(begun + rest) == 300


def test_usage_is_that_of_the_unbroken_stream(http, other):
    options = {"resumable": True, "continuous_usage_stats": True}
    body = PLAIN | {"prompt": list(range(5, 45)), "stream_options": options}
    stream(http, body)
    event_id = stream(http, body)[9][0]  # of a stream that found the prompt cached
    reply = other.post("/v1/completions", json=body, headers={"last-event-id": event_id})
    assert re.findall(r'"completion_tokens":(\d+)', reply.text) == list(map(str, range(11, 41)))
    assert set(re.findall(r'"cached_tokens":(\d+)', reply.text)) == {"32"}


def test_other_tokens_end_the_stream_with_an_error(http, actor, forget):
    whole = stream(http, body := PLAIN | {"ignore_eos": False})
    for recited in ("Some other words, which go on for longer.", "Few."):
        forget()
        actor.recite(recited)
        [(event_id, event)] = stream(http, body, whole[5][0])
        assert (event_id, event["error"]["code"]) == (None, "stream_diverged")


def test_refusals(http):
    [(event_id, _)] = stream(http, PLAIN, most=2)
    for header, changes, status, words in [
        (event_id, {"prompt": [5, 6]}, 409, "another body"),
        (event_id, {"temperature": 0.5}, 409, "another body"),
        (event_id, {"stream": False}, 400, "needs stream and stream_options.resumable"),
        (event_id, {"stream_options": {}}, 400, "needs stream and stream_options.resumable"),
        (event_id[:30], {}, 400, "is not the id"),
        ("17", {}, 400, "is not the id"),
        ("é".encode(), {}, 400, "is not the id"),
        ("", {"stream_options": {"resumable": "maybe"}}, 400, "resumable"),
    ]:
        reply = http.post(
            "/v1/completions", json=PLAIN | changes, headers={"last-event-id": header}
        )
        assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True)


def test_other_streams_have_no_ids(http):
    assert {event_id for event_id, _ in stream(http, PLAIN | {"stream_options": {}})} == {None}


def test_openais_client_reads_a_resumed_stream(http, client):
    whole = stream(http, PLAIN)
    keys = {key: PLAIN[key] for key in PLAIN.keys() - {"ignore_eos"}}
    extras = {"extra_body": {"ignore_eos": True}, "extra_headers": {"Last-Event-ID": whole[9][0]}}
    lenient = client.with_options()  # a chunk's finish_reason is null, which its types forbid
    lenient._strict_response_validation = False
    texts = [chunk.choices[0].text for chunk in lenient.completions.create(**keys, **extras)]
    assert texts == [event["choices"][0]["text"] for _, event in whole[10:]]


def test_the_answer_cache_is_bounded_and_follows_the_latest_request():
    cache = AnswerCache(most_tokens=300)

    def resume(name, key, **changes):
        _, kept = cache.resume(Request(name, [1], 99, stream_key=key, **changes))
        return kept.token_ids if kept else []

    for name in "ab":
        resume(name, name)
        cache.record(Update(name, token_ids=[1, 2]))
    assert resume("a2", "a", answered=[1]) == [2]
    cache.record(Update("a", token_ids=[9]))  # its gateway is frozen, so it runs on
    cache.record(Update("a2", token_ids=[3] * 41))
    assert resume("a3", "a") == [1, 2, *[3] * 41]
    assert resume("a4", "a", answered=[8]) == []
    assert resume("b2", "b") == []  # it made room
    cache.record(Update("b2", token_ids=[1]))
    assert resume("b3", "b", weight_version=1) == []
