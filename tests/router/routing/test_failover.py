"""What a client sees when replicas die, hang, fail and leave."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
import torch

from shoal.actors.failures import Failure, backoff_seconds
from shoal.engine.step_plan import StepPlan
from shoal.engine.step_timer import StepTimer
from tests.cluster.helpers import assembled, error_line, events, eventually, metric, shoal
from tests.in_process import furthest, in_process_cluster
from tests.models.zoo import build, save
from tests.tiny import random_tokens

BODY = {"prompt": random_tokens(30), "max_tokens": 60, "ignore_eos": True, "seed": 3}
BODY |= {"return_token_ids": True}
KINDS = {
    "greedy": {"temperature": 0},
    "penalised": {"frequency_penalty": 1, "repetition_penalty": 1.3, "top_p": 0.9},
    "three choices": {"n": 3, "logprobs": 2},
    "two prompts, echoed": {"prompt": [random_tokens(30), [5, 6]], "echo": True, "logprobs": 1},
}


def complete(cluster, **changes):
    response = cluster.http.post("/v1/completions", json=BODY | changes)
    if changes.get("stream"):
        return assembled(events(response.iter_lines()))
    return response.raise_for_status().json()["choices"]


def in_background(function, *arguments, **named):
    return ThreadPoolExecutor().submit(function, *arguments, **named)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_an_answer_outlives_two_replicas_unchanged(cluster, kind, stream):
    """One dies within the prompt, and the next within the answer."""
    replicas = cluster.start(3, max_num_batched_tokens=8, routing="least_loaded")
    expected = complete(cluster, **KINDS[kind])
    deaths = [20, 50]

    def sabotage(replica):
        def before_step(plan):
            is_alive = not replica.server.shutdown.done()
            if is_alive and deaths and furthest(plan) > deaths[0]:
                deaths.pop(0)
                time.sleep(0.06)  # what it has so far is sent
                replica.die()

        replica.before_step = before_step

    for replica in replicas:
        sabotage(replica)
    assert complete(cluster, **KINDS[kind], stream=stream) == expected
    assert len(cluster.failures(2)) == 2
    eventually(lambda: list(cluster.states("kv_pages_used").values()) == [0])


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h", "gemma4"])
def test_a_hybrids_answer_outlives_its_replica(tmp_path, name):
    with in_process_cluster(save(name, build(name), tmp_path)) as cluster:
        replicas = cluster.start(2, max_num_batched_tokens=8)
        expected = complete(cluster, **KINDS["three choices"])

        def die_once(replica, plan):
            if furthest(plan) > 50 and not any(r.server.shutdown.done() for r in replicas):
                time.sleep(0.06)  # what it has so far is sent
                replica.die()

        for replica in replicas:
            replica.before_step = partial(die_once, replica)
        assert complete(cluster, **KINDS["three choices"], stream=True) == expected
        assert len(cluster.failures(1)) == 1


def test_an_unseeded_answer_keeps_the_seed_that_it_was_given(cluster):
    first, second = cluster.start(2, routing="round_robin")
    seen = []
    for replica in (first, second):
        add = replica.engine.add
        replica.engine.add = lambda request, _, add=add: (seen.append(request), add(request))
    next(r for r in (first, second) if r.name == next(iter(cluster.states("id")))).die_at(50)
    choices = complete(cluster, seed=None)
    assert [len(request.answered) for request in seen] == [0, 21]
    assert complete(cluster, seed=seen[0].sampling.seed) == choices


def test_a_stop_string_that_spans_the_break(cluster):
    [first] = cluster.start(1)
    [whole] = complete(cluster, logprobs=0)
    offset = whole["logprobs"]["text_offset"][21]
    stop = whole["text"][offset - 2 : offset + 2]
    expected = complete(cluster, stop=stop)
    assert len(expected[0]["token_ids"]) > 21
    first.die_at(50)
    resumed = in_background(complete, cluster, stop=stop, stream=True)
    cluster.failures(1)
    cluster.add_replica()
    assert resumed.result() == expected


def test_a_stream_waits_for_its_only_replicas_replacement(cluster, monkeypatch):
    monkeypatch.setattr("shoal.router.http.transport.KEEP_ALIVE_SECONDS", 0.1)
    [first] = cluster.start(1)
    expected = complete(cluster)
    first.die_at(50)
    body = BODY | {"stream": True, "stream_options": {"include_usage": True}}
    with cluster.http.stream("POST", "/v1/completions", json=body) as response:
        lines, early = response.iter_lines(), []
        [failure] = cluster.failures(1)
        while early.count(": keep-alive") < 3:
            early.append(next(lines))
        assert cluster.http.get("/health").status_code == 503
        newcomer = in_background(complete, cluster)
        cluster.add_replica()
        chunks = events([*early, *lines])
    assert assembled(chunks) == newcomer.result() == expected
    usage = chunks[-1]["usage"]
    assert (usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (60, 16)
    assert (failure["replica"], failure["requests"]) == ("r0", [chunks[0]["id"]])


def test_the_wait_has_a_deadline(cluster):
    [only] = cluster.start(1, failover_timeout=0.3)
    only.die_at(50)
    *chunks, last = events(
        cluster.http.post("/v1/completions", json=BODY | {"stream": True}).iter_lines()
    )
    assert (len(assembled(chunks)[0]["token_ids"]), last["error"]["code"]) == (21, "no_replica")
    response = cluster.http.post("/v1/completions", json=BODY)
    assert (response.status_code, response.headers["retry-after"]) == (503, "2")


@pytest.mark.parametrize("stream", [False, True])
def test_a_poisonous_request_takes_only_so_many_replicas(cluster, stream):
    def choke(plan):
        if any(
            plan.token_ids[sum(plan.counts[:i])] == 13
            for i, start in enumerate(plan.starts)
            if not start
        ):
            raise RuntimeError("unlucky")

    for replica in cluster.start(4):
        replica.before_step = choke
    client = openai.OpenAI(
        base_url=f"{cluster.http.base_url}/v1", api_key="unused"
    )  # it would retry
    with pytest.raises(openai.APIError, match=r"lost 3 replicas.*rank 0 failed: unlucky"):
        list(client.completions.create(model=str(cluster.folder), prompt=[13], stream=stream))
    assert [each["cause"] for each in cluster.failures(3)] == ["rank 0 failed: unlucky"] * 3
    assert len(complete(cluster)[0]["token_ids"]) == 60


def test_a_hung_engine_is_given_up(cluster):
    [first] = cluster.start(1, stall_timeout=2)
    expected, release = complete(cluster), threading.Event()
    first.before_step = lambda plan: furthest(plan) > 50 and release.wait()
    resumed = in_background(complete, cluster)
    cluster.add_replica()
    assert resumed.result() == expected
    assert "rank 0 hung: no step has ended" in cluster.failures(1)[0]["cause"]
    release.set()


def test_a_silent_replica_is_given_up_and_taken_back(cluster):
    [only] = cluster.start(1, heartbeat_timeout=1)
    expected = complete(cluster)
    only.server._flush = lambda: None
    resumed = in_background(complete, cluster)
    assert "silent" in cluster.failures(1)[0]["cause"]
    del only.server._flush
    [registry] = cluster.registries
    eventually(lambda: registry.register(only.info) or resumed.done())  # as its health check does
    assert resumed.result() == expected


def test_new_requests_avoid_a_replica_that_has_gone_quiet(cluster):
    quiet, _ = cluster.start(2, heartbeat_timeout=60, routing="round_robin")
    quiet.server._flush = lambda: None
    eventually(lambda: cluster.gateways[0].ready[quiet.name].is_suspect)
    assert complete(cluster) == complete(cluster)
    assert quiet.engine.stats().served == 0


def test_slow_steps_and_a_long_queue_are_not_sickness(cluster):
    [only] = cluster.start(1, stall_timeout=2, max_num_seqs=1, max_num_batched_tokens=10)
    only.slow_down(0.6)
    prompts = [random_tokens(30, seed) for seed in range(2)]
    assert len(complete(cluster, prompt=prompts, max_tokens=1)) == 2
    assert cluster.status()["failures"] == []


def test_a_step_longer_than_the_heartbeat_timeout_or_a_pause_of_the_machine_is_no_freeze(cluster):
    [only] = cluster.start(1, heartbeat_timeout=1.5)
    only.slow_down(2)
    request = in_background(complete, cluster, max_tokens=1)

    async def pause_the_gateway_and_the_replica():
        flush, only.server._flush = only.server._flush, lambda: None
        for _ in range(2):  # the gateway runs in between, and the replica only afterwards
            time.sleep(1)  # noqa: ASYNC251
            await asyncio.sleep(0.01)
        only.server._flush = flush
        flush()

    cluster.run(pause_the_gateway_and_the_replica())
    assert len(request.result()) == 1
    assert cluster.status()["failures"] == []


def test_a_larger_step_is_allowed_longer(smollm):
    def allowance(tokens, start=0):
        timer = StepTimer(smollm._engine.spec)
        timer.begin(StepPlan([0], [start], [tokens], [0] * tokens))
        return timer.allowance

    assert allowance(1) < 0.1 < allowance(4096) < allowance(4096, start=100_000) / 5


@pytest.mark.parametrize("kind", ["not_finite", "out_of_memory"])
def test_a_failed_step_is_counted_and_caches_nothing_and_repeats_end_the_replica(cluster, kind):
    [only] = cluster.start(1)
    expected, model = complete(cluster), only.engine._model
    bad = {"prompt": [13, *BODY["prompt"]]}
    logits = model.logits

    def fail():
        def broken(hidden):
            if kind == "out_of_memory":
                raise torch.OutOfMemoryError("tried to allocate")
            return logits(hidden) * torch.nan

        model.logits = broken
        response = cluster.http.post("/v1/completions", json=BODY | bad)
        model.logits = logits
        assert (response.status_code, response.headers["x-should-retry"]) == (500, "false")
        return response.json()["error"]["message"]

    assert (
        f'kind="{kind}",model="{cluster.folder}",replica="r0"}} 0.0'
        in cluster.http.get("/metrics").text
    )
    assert kind.replace("_", " ") in fail()
    fail()
    assert cluster.states("errors") == {"r0": {kind: 2}}
    usage = cluster.http.post("/v1/completions", json=BODY | bad).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    fail()
    assert complete(cluster) == expected  # an answer between failures clears the count
    fail()
    fail()
    only.slow_down(0.005)
    assert (
        complete(cluster, stop=expected[0]["text"][:3])[0]["finish_reason"] == "stop"
    )  # as this does
    eventually(lambda: cluster.states("running") == {"r0": 0})
    for _ in range(3):
        fail()
    assert cluster.failures(1)[0]["cause"].endswith("3 times in a row")
    assert metric(cluster.http, "engine_errors_total", kind=kind) == 8  # though the replica is gone
    assert "shoal_running_sequences{" not in cluster.http.get("/metrics").text


def test_a_crash_loop_backs_off():
    def history(*finished):
        return [Failure(1000, "r", "rank 0", 1, "n", None, "died", [], each) for each in finished]

    delays = [backoff_seconds(history(9, *[0] * length), now=1001) for length in range(9)]
    assert delays == [0, 0, 5, 10, 20, 40, 80, 120, 120]
    assert backoff_seconds(history(0, 0, 0, 5), now=1001) == 0
    assert backoff_seconds(history(0, 0, 0), now=2000) == 0


def test_draining_hands_over_and_is_no_failure(cluster):
    [first] = cluster.start(1, max_retries=0, api_key="sesame")
    cluster.http.headers["authorization"] = "Bearer sesame"
    expected, release = complete(cluster), threading.Event()
    first.before_step = lambda plan: furthest(plan) > 50 and release.wait()
    resumed = in_background(complete, cluster)
    eventually(lambda: cluster.states("running") == {"r0": 1})
    cluster.add_replica()

    flags = ["--url", cluster.http.base_url]
    assert "answered 401" in error_line("drain", "r0", *flags)
    flags += ["--api-key", "sesame"]
    assert "no replica is called 'r9'" in error_line("drain", "r9", *flags)
    assert cluster.http.post("/replicas/r0/drain", headers={"origin": "null"}).status_code == 403
    assert shoal("drain", "r0", *flags).returncode == 0
    assert resumed.result() == expected
    assert (list(cluster.states("id")), cluster.status()["failures"]) == (["r1"], [])
    release.set()


def test_only_a_replica_that_fits_the_request_gets_it(cluster):
    [first] = cluster.start(1)
    expected = complete(cluster)
    first.die_at(50)
    resumed = in_background(complete, cluster)
    cluster.failures(1)
    other_model = cluster.add_replica(model=f"{cluster.folder}/.")
    too_short = cluster.add_replica(max_model_len=64)
    eventually(lambda: too_short.name in cluster.states("id"))
    assert cluster.http.post("/v1/completions", json=BODY).status_code == 400
    cluster.add_replica()
    assert resumed.result() == expected
    assert other_model.engine.stats().served == too_short.engine.stats().served == 0
