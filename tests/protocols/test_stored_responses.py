"""Stored responses, on gateways that share one key-value store."""

import os
import threading
import time

import openai
import pytest

from shoal import ray_compat
from shoal.router import response_store
from tests.protocols.lines import FUNCTIONS, THOUGHT_AND_CALLS

ASKED = {"model": "actor", "input": "First?", "max_output_tokens": 99}


def client_of(cluster, **options):
    url = f"{cluster.add_gateway(**options).base_url}/v1"
    return openai.OpenAI(base_url=url, api_key="sesame", max_retries=0)


@pytest.fixture(scope="module")
def other(cluster):
    return client_of(cluster)


def stored_bytes():
    kv = ray_compat.InternalKV("shoal/test")
    return sum(len(kv.get(key)) for key in kv.keys("responses/"))


@pytest.mark.parametrize("is_streamed", [False, True])
def test_another_gateway_goes_on_from_a_response(client, other, actor, is_streamed):
    actor.recite(THOUGHT_AND_CALLS)
    tools = [{"type": "function", **function} for function in FUNCTIONS]
    first = client.responses.create(**ASKED, tools=tools, instructions="OLD", stream=is_streamed)
    first = list(first)[-1].response if is_streamed else first
    assert other.responses.retrieve(first.id).model_dump() == first.model_dump()

    actor.recite("Noon.")
    asked = [{"role": "user", "content": "First?"}]
    result = [{"type": "function_call_output", "call_id": first.output[2].call_id, "output": "12"}]
    other.responses.create(model="actor", input=[*asked, *first.output, *result], store=False)
    expected = actor.last_prompt
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    other.responses.create(model="actor", input=[*asked, *references, *result])
    assert actor.last_prompt == expected
    second = other.responses.create(model="actor", input=result, previous_response_id=first.id)
    assert (actor.last_prompt, second.previous_response_id) == (expected, first.id)

    other.responses.delete(first.id)
    client.responses.create(model="actor", input="Then?", previous_response_id=second.id)
    assert actor.last_prompt.startswith(expected + "Noon.")


def assert_is_gone(client, response):
    reference = {"type": "item_reference", "id": response.output[0].id}
    for ask in (
        lambda: client.responses.retrieve(response.id),
        lambda: client.responses.delete(response.id),
        lambda: client.responses.create(model="actor", input=[reference]),
        lambda: client.responses.create(**ASKED, previous_response_id=response.id),
    ):
        with pytest.raises(openai.NotFoundError, match="was not found: it has expired") as error:
            ask()
    assert (error.value.code, error.value.param) == (
        "previous_response_not_found",
        "previous_response_id",
    )


def test_one_that_isnt_stored_or_is_deleted_or_has_expired(cluster, client, actor):
    actor.recite("Yes.")
    before = stored_bytes()
    unstored = client.responses.create(**ASKED, store=False)
    never = client_of(cluster, response_store_memory=0).responses.create(**ASKED)
    deleted = client.responses.create(**ASKED)
    client.responses.delete(deleted.id)
    assert (unstored.store, never.store, deleted.store, stored_bytes()) == (
        False,
        False,
        True,
        before,
    )
    for response in (unstored, never, deleted):
        assert_is_gone(client, response)

    brief = client_of(cluster, response_store_seconds=0.2)
    expired = brief.responses.create(**ASKED)
    time.sleep(0.2)
    assert_is_gone(brief, expired)
    cluster.gateways[-1].api.responses._sweep()
    assert stored_bytes() == 0


def test_the_oldest_make_room_and_one_too_large_is_not_stored(cluster, actor):
    actor.recite("Yes.")
    memory, made = 256 << 10, []
    small = client_of(cluster, response_store_memory=memory)
    for _ in range(30):
        made.append(small.responses.create(**ASKED, metadata={"a": os.urandom(20_000).hex()}))
        assert stored_bytes() <= memory
    assert_is_gone(small, made[0])
    large = small.responses.create(**ASKED, metadata={"a": os.urandom(40_000).hex()})
    assert not large.store
    assert all(small.responses.retrieve(response.id).store for response in made[-8:])


def test_answers_go_on_while_rays_head_is_away(client, actor, monkeypatch):
    actor.recite("Yes.")
    earlier, is_back = client.responses.create(**ASKED), threading.Event()
    monkeypatch.setattr(response_store, "_WAIT_SECONDS", 0.1)
    for name in ("_internal_kv_put", "_internal_kv_get"):
        monkeypatch.setattr(ray_compat.internal_kv, name, lambda *_, **__: is_back.wait() and b"")
    try:
        response = client.responses.create(**ASKED)
        assert (response.output_text, response.store) == ("Yes.", False)
        with pytest.raises(openai.InternalServerError, match="can't be reached") as error:
            client.responses.retrieve(earlier.id)
        assert error.value.status_code == 503
    finally:
        is_back.set()
