"""Two replicas and their KV block store as real actors, with signals. The tests share a server."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from shoal import LLM, SamplingParams
from shoal.tools.local_server import local_server
from tests.cluster.helpers import (
    Streamer,
    eventually,
    family,
    shoal,
    survivors,
)
from tests.tiny import random_tokens, write_fine_tune, write_llama

KEY = {"authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("model"), max_position_embeddings=100_000)


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return tmp_path_factory.mktemp("output") / "stdout"


@pytest.fixture(scope="module")
def pair(folder, output):
    options = {"model": folder.name, "replicas": 2, "api_key": "sesame"}
    options |= {"routing": "round_robin", "kv_fetch": "always"}  # this model computes too quickly
    options |= {"enable_admin": True}
    settings = {"cwd": folder.parent, "process_group": 0, "stderr": subprocess.PIPE}
    settings["env"] = os.environ | {"PYTHONUNBUFFERED": "1"}
    with output.open("w") as stdout, local_server(options, stdout=stdout, **settings) as server:
        yield server


@pytest.fixture(scope="module")
def streamer(pair):
    return Streamer(pair.url, headers=KEY)


def test_a_second_server_with_a_key(http, pair, folder):
    request = {"model": folder.name, "prompt": [5, 6], "seed": 1}
    stranger = openai.OpenAI(base_url=f"{pair.url}/v1", api_key="guess")
    with pytest.raises(openai.AuthenticationError):
        stranger.completions.create(**request)
    assert httpx.get(f"{pair.url}/status").status_code == 401

    client = stranger.with_options(api_key="sesame")
    reply = client.completions.create(**request, extra_body={"return_token_ids": True})
    [expected] = LLM(folder).generate([5, 6], SamplingParams(seed=1, max_tokens=16))
    assert reply.choices[0].token_ids == expected.token_ids
    assert http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 200


def test_a_prefix_computed_on_one_replica_serves_the_other(streamer):
    prompt, before = random_tokens(500), streamer.status()
    expected, cached = streamer.complete(prompt)
    assert cached == 0
    eventually(lambda: streamer.status()["kv_store"]["pages"] >= before["kv_store"]["pages"] + 31)
    assert streamer.complete(prompt) == (expected, 496)
    assert sorted(r["kv_pages_fetched"] for r in streamer.status()["replicas"]) == [0, 31]
    assert streamer.complete(prompt, cache_salt="mine") == (expected, 0)


def test_killing_the_store_fails_no_request_and_it_is_refilled(streamer):
    time.sleep(1)  # for earlier pages to be published
    prompt, pages = random_tokens(500, seed=1), streamer.status()["kv_store"]["pages"]
    expected, _ = streamer.complete(prompt)
    store = eventually(
        lambda: (now := streamer.status()["kv_store"])["pages"] >= pages + 31 and now
    )
    os.kill(store["pid"], signal.SIGKILL)

    def is_refilled():
        assert streamer.complete([5] * 99, max_tokens=1)[0]
        now = streamer.status()["kv_store"]
        return now["pid"] not in (None, store["pid"]) and now["pages"] >= store["pages"]

    eventually(is_refilled)
    time.sleep(2)  # for a replica that had no pages of its own to register too
    assert [streamer.complete(prompt) for _ in range(2)] == [(expected, 496)] * 2
    assert streamer.status()["failures"] == []


def test_a_drained_replica_is_replaced_and_not_reported_dead(pair, streamer, output):
    def drain(replica):
        httpx.post(f"{pair.url}/replicas/{replica['id']}/drain", headers=KEY).raise_for_status()

    start = len(output.read_text())
    choices, _, drained = streamer.disturbed(drain)
    assert choices == streamer.undisturbed
    eventually(lambda: not psutil.pid_exists(drained["ranks"][0]["pid"]))
    eventually(lambda: len(streamer.status()["replicas"]) == 2)
    assert streamer.status()["failures"] == []
    assert "died" not in output.read_text()[start:]


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "rank 0 died"), (signal.SIGSTOP, "rank 0 hung")]
)
def test_a_stream_outlives_its_replica(pair, streamer, number, cause):
    lost, failure = streamer.outlives(lambda replica: os.kill(replica["ranks"][0]["pid"], number))
    assert failure["cause"].startswith(cause)
    assert (failure["pid"], failure["node"]) == (lost["ranks"][0]["pid"], lost["ranks"][0]["node"])
    assert Path(failure["log"]).is_file()
    shown = shoal("status", "--url", pair.url, "--api-key", "sesame").stdout
    assert all(text in shown for text in (cause, failure["log"], failure["requests"][0]))

    eventually(lambda: len(streamer.status()["replicas"]) == 2)
    eventually(lambda: not psutil.pid_exists(failure["pid"]))


class TestAWeightUpdate:
    PROMPTS = tuple(random_tokens(100, seed) for seed in range(10, 14))

    @classmethod
    def rollout(cls, url, index):
        """The version that answered, and its choices."""
        body = Streamer.BODY | {"prompt": cls.PROMPTS[index], "max_tokens": 150, "logprobs": 2}
        reply = httpx.post(f"{url}/v1/completions", json=body | {"n": 2}, headers=KEY, timeout=300)
        return reply.raise_for_status().json()["weight_version"], reply.json()["choices"]

    @pytest.fixture(scope="class")
    @classmethod
    def new(cls, folder, tmp_path_factory):
        return write_fine_tune(folder, tmp_path_factory.mktemp("trained") / "step-1")

    @pytest.fixture(scope="class")
    @classmethod
    def fresh(cls, new):
        with local_server({"model": str(new)}) as server:
            return [cls.rollout(server.url, index)[1] for index in range(4)]

    def test_under_load_gives_a_fresh_servers_bits(self, pair, streamer, new, fresh):
        old, seen = [self.rollout(pair.url, index)[1] for index in range(4)], []
        assert all(before != after for before, after in zip(old, fresh, strict=True))

        def keep_asking(index):
            versions = []
            while versions.count(1) < 3:
                version, choices = self.rollout(pair.url, index)
                assert choices == [old, fresh][version][index]
                versions.append(version)
                seen.append(index)
            assert versions == sorted(versions)

        url, body = f"{pair.url}/update_weights", {"path": str(new)}
        assert httpx.post(url, json=body).status_code == 401
        with ThreadPoolExecutor() as threads:
            clients = [threads.submit(keep_asking, index) for index in range(4)]
            eventually(lambda: len(set(seen)) == 4)
            reply = httpx.post(url, json=body, headers=KEY, timeout=300).json()
            assert (reply["weight_version"], len(reply["replicas"])) == (1, 2)
            served = {each["id"]: each["finished"] for each in streamer.status()["replicas"]}
            assert self.rollout(pair.url, 0) == (1, fresh[0])
            for client in clients:
                client.result()
        assert all(each["finished"] > served[each["id"]] for each in streamer.status()["replicas"])

    def test_a_rollouts_logprobs_are_those_of_scoring_it(self, streamer, fresh):
        for choice in fresh[0]:
            tokens = self.PROMPTS[0] + choice["token_ids"]
            [scored], _ = streamer.complete(tokens, max_tokens=0, echo=True)
            for key in ("token_logprobs", "top_logprobs"):
                assert scored["logprobs"][key][100:] == choice["logprobs"][key]
            assert len(choice["logprobs"]["token_logprobs"]) == 150

    def test_outlives_every_replica_and_the_gateway(self, pair, streamer, fresh):
        before = streamer.status()
        pids = [before["gateway"]["pid"], *(r["ranks"][0]["pid"] for r in before["replicas"])]
        for pid in pids:
            os.kill(pid, signal.SIGKILL)

        def replacements():
            with suppress(httpx.TransportError):
                now = streamer.status()["replicas"]
                return [each for each in now if each["ranks"][0]["pid"] not in pids]
            return []

        eventually(lambda: len(replacements()) == 2)
        assert [each["weight_version"] for each in replacements()] == [1, 1]
        assert [self.rollout(pair.url, index) for index in range(4)] == [(1, c) for c in fresh]

    def test_drops_the_stores_pages_and_later_ones_are_shared(self, pair, streamer, new):
        def store():
            return streamer.status()["kv_store"]

        def compute_on_one_and_fetch_on_the_other():
            pages, (expected, cached) = store()["pages"], streamer.complete(prompt)
            assert cached == 0
            eventually(lambda: store()["pages"] >= pages + 31)
            assert streamer.complete(prompt) == (expected, 496)
            assert store()["cold_pages"] >= 31

        prompt = random_tokens(500, seed=20)
        for _ in range(2):  # the same weights each time
            body = {"path": str(new)}
            httpx.post(f"{pair.url}/update_weights", json=body, headers=KEY, timeout=300)
            eventually(lambda: store()["pages"] == store()["cold_pages"] == 0)
            compute_on_one_and_fetch_on_the_other()


def test_ctrl_c_ends_streams_with_an_error_and_leaves_nothing(http, pair, folder):
    client = openai.OpenAI(base_url=f"{pair.url}/v1", api_key="sesame")
    request = {"model": folder.name, "prompt": [5], "extra_body": {"ignore_eos": True}}
    next(stream := client.completions.create(**request, max_tokens=99_000, stream=True))
    processes = family(pair.process.pid)
    os.killpg(pair.process.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
    with pytest.raises(openai.APIError, match="the server shut down"):
        list(stream)
    assert (pair.process.wait(), pair.process.stderr.read()) == (0, b"")
    assert survivors(processes) == []
    assert http.get("/health").status_code == 200
