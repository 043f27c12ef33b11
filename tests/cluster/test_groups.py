"""One replica of several actors, behind two gateways. The tests share one server."""

import os
import signal
from pathlib import Path

import httpx
import psutil
import pytest

from shoal.tools.local_server import local_server
from tests.cluster.helpers import Streamer, eventually, survivors
from tests.models.zoo import build, save
from tests.tiny import random_tokens


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    model = build("mixtral", max_position_embeddings=100_000, sliding_window=None)
    options = {"model": str(save("mixtral", model, tmp_path_factory.mktemp("model")))}
    options |= {"tp": 2, "kv_cache_tokens": 4096, "kv_fetch": "always"}
    with local_server(options | {"gateways": 2, "drain_timeout": 300}) as server:
        yield server


@pytest.fixture(scope="module")
def streamer(group):
    return Streamer(group.url)


def test_expert_load_is_shown_by_both_gateways(streamer):
    streamer.complete([5], max_tokens=16)
    agreeing = set()

    def both_agree():
        status = streamer.status()
        layers = status["replicas"][0]["expert_load"]["layers"]
        if [sum(layer["tokens"]) for layer in layers] == [16 * 2] * 2:
            agreeing.add(status["gateway"]["pid"])
        return len(agreeing) == 2

    eventually(both_agree)


def test_each_ranks_evicted_pages_come_back_from_the_tier(streamer):
    prompt = random_tokens(500)
    expected, _ = streamer.complete(prompt)
    streamer.complete(random_tokens(4090, seed=1), max_tokens=6)  # which takes the whole pool
    eventually(
        lambda: (s := streamer.status()["kv_store"])["cold_pages"] >= 32 and s["pages"] == 255
    )
    assert streamer.complete(prompt) == (expected, 496)
    eventually(lambda: streamer.status()["replicas"][0]["kv_pages_fetched"] == 31)


def test_a_stream_waits_out_a_frozen_rank(streamer):
    processes = []

    def stop_a_rank(replica):
        processes.extend(psutil.Process(rank["pid"]) for rank in replica["ranks"])
        os.kill(replica["ranks"][1]["pid"], signal.SIGSTOP)

    lost, failure = streamer.outlives(stop_a_rank)
    assert failure["cause"].startswith("rank 1 froze")
    assert (failure["actor"], failure["pid"]) == ("rank 1", lost["ranks"][1]["pid"])
    assert Path(failure["log"]).is_file()
    eventually(lambda: not survivors(processes))


def test_sigterm_lets_a_stream_finish(group, streamer):
    def terminate(_):
        group.process.terminate()
        eventually(lambda: httpx.get(f"{group.url}/health").status_code == 503)

    assert streamer.disturbed(terminate)[0] == streamer.undisturbed
    assert group.process.wait() == 0
