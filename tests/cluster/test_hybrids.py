"""Hybrids and Gemma on real replicas of both roles: their pages travel, and outlive a replica."""

import os
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal.tools.local_server import local_server
from tests.cluster.helpers import Streamer, endless_stream, eventually, goes_on
from tests.models.zoo import build, save
from tests.tiny import random_tokens, write_llama

SLOW = [
    pytest.param(name, shape, marks=pytest.mark.exhaustive)
    for name, shape in [
        ("nemotron_h", {}),
        ("gemma4", {}),
        ("qwen3_5", {"tp": 2}),
        ("qwen3_5", {"pp": 2}),
    ]
]
SPLIT = {"prefill_replicas": 1, "prefill_threshold": 600, "max_num_batched_tokens": 128}


def replicas_of(streamer, role):
    return [each for each in streamer.status()["replicas"] if each["role"] == role]


def total(streamer, key):
    return sum(each[key] for each in replicas_of(streamer, "decode"))


def share_a_prefix(streamer):
    expected, cached = streamer.complete(prompt := random_tokens(510))
    assert cached == 0
    eventually(lambda: not total(streamer, "kv_pages_used"))
    eventually(lambda: streamer.status()["kv_store"]["pages"] > 32)
    assert streamer.complete(prompt) == (expected, 496)
    assert min(each["kv_pages_fetched"] for each in replicas_of(streamer, "decode")) == 0


def split_a_prompt_and_freeze_the_prefill_replica(streamer):
    expected, cached = streamer.complete(prompt := random_tokens(700, seed=1))
    assert (cached, total(streamer, "remote_prefills")) == (0, 1)
    [prefill] = replicas_of(streamer, "prefill")
    os.kill(prefill["ranks"][0]["pid"], signal.SIGSTOP)
    assert streamer.complete(prompt, cache_salt="computed where it is decoded") == (expected, 0)
    assert total(streamer, "remote_prefills") == 1
    [failure] = eventually(lambda: streamer.status()["failures"])
    assert (failure["replica"], failure["cause"][-14:]) == (prefill["id"], "silent for 3 s")
    os.kill(prefill["ranks"][0]["pid"], signal.SIGCONT)
    assert eventually(lambda: replicas_of(streamer, "prefill"))[0]["id"] == prefill["id"]


def resume_from_a_backup(streamer, url):
    cold, stream = streamer.status()["kv_store"]["cold_pages"], {"cache_salt": "backed up"}
    with endless_stream(url, **stream) as chunks:
        eventually(lambda: streamer.status()["kv_store"]["cold_pages"] > cold)
        sizes = {streamer.status()["kv_store"]["cold_pages"]}  # a later copy shows one is whole
        eventually(lambda: sizes.add(streamer.status()["kv_store"]["cold_pages"]) or len(sizes) > 1)
        other, lost = sorted(replicas_of(streamer, "decode"), key=lambda each: each["running"])
        os.kill(lost["ranks"][0]["pid"], signal.SIGKILL)
        eventually(lambda: streamer.status()["failures"][-1]["replica"] == lost["id"])
        eventually(lambda: total(streamer, "running"))
        tokens = goes_on(chunks)
    assert total(streamer, "kv_pages_fetched") > other["kv_pages_fetched"]
    [expected], _ = streamer.complete([5, 6], max_tokens=len(tokens))
    assert tokens == expected["token_ids"]


@pytest.mark.parametrize(("name", "shape"), [("qwen3_5", {}), *SLOW])
def test_pages_travel_and_outlive_their_replica(tmp_path, name, shape):
    folder = save(name, build(name, max_position_embeddings=100_000), tmp_path)
    options = {"model": str(folder), "replicas": 2, "routing": "round_robin", "kv_fetch": "always"}
    with local_server(options | SPLIT | shape | {"speculate": "ngram"}) as server:
        streamer = Streamer(server.url)
        share_a_prefix(streamer)
        split_a_prompt_and_freeze_the_prefill_replica(streamer)
        resume_from_a_backup(streamer, server.url)


@pytest.mark.exhaustive
def test_the_prefill_pool_grows_alone_and_outlasts_a_frozen_caller(tmp_path):
    folder = write_llama(tmp_path, max_position_embeddings=20_000)
    options = {"model": str(folder), "replicas": "1:2", "scale_up_delay": 0}
    options |= SPLIT | {"prefill_replicas": "1:2", "kv_cache_tokens": 100_000}
    prompt, is_over = random_tokens(16_000), threading.Event()
    with local_server(options) as server, ThreadPoolExecutor() as threads:
        streamer = Streamer(server.url)
        expected, _ = streamer.complete(prompt)

        def ask_until_over():
            while not is_over.is_set():
                assert streamer.complete(prompt, cache_salt=uuid.uuid4().hex)[0] == expected

        clients = [threads.submit(ask_until_over) for _ in range(4)]
        try:
            eventually(lambda: len(replicas_of(streamer, "prefill")) == 2)
            [decode] = replicas_of(streamer, "decode")
            os.kill(decode["ranks"][0]["pid"], signal.SIGSTOP)
            eventually(lambda: streamer.status()["failures"])
            eventually(lambda: not any(r["kv_pages_used"] for r in streamer.status()["replicas"]))
            os.kill(decode["ranks"][0]["pid"], signal.SIGCONT)
        finally:
            is_over.set()
        for client in clients:
            client.result()
        assert [each["replica"] for each in streamer.status()["failures"]] == [decode["id"]]
