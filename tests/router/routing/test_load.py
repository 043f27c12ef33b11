"""The queue's bound, several gateways, growing, and shutting down."""

import json
import threading

import pytest

from shoal.actors.autoscaling_policy import demand
from shoal.engine.messages import Stats
from tests.cluster.helpers import events, eventually
from tests.engine.test_scheduler import Simulation
from tests.in_process import furthest
from tests.router.routing.test_failover import BODY, complete, in_background


@pytest.fixture
def release():
    yield (event := threading.Event())
    event.set()


def open_requests(cluster, gateway=0):
    return {name: replica.open for name, replica in cluster.gateways[gateway].ready.items()}


def test_a_new_gateway_serves_one_model_during_anothers_outage(cluster, folder, monkeypatch):
    models = [{"model": str(folder), "served_model_name": name} for name in ("lost", "kept")]
    lost, _ = cluster.start(1, models=models, failover_timeout=0)
    lost.die()
    monkeypatch.setattr("shoal.router.routing.replica_set._STRAGGLER_SECONDS", 1)
    gateway = cluster.add_gateway()
    for name, status in (("lost", 503), ("kept", 200)):
        body = {"model": name, "prompt": [5], "max_tokens": 1}
        assert gateway.post("/v1/completions", json=body).status_code == status


def test_tokens_that_wait_to_be_merged_need_no_later_step(cluster, release, monkeypatch):
    monkeypatch.setattr("shoal.actors.wire.HEARTBEAT_SECONDS", 1000)  # it would send them too
    [only] = cluster.start(1, max_retries=0)
    only.before_step = lambda plan: furthest(plan) > 6 and release.wait()
    body = BODY | {"prompt": [5], "max_tokens": 9, "stream": True}
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    with cluster.http.stream("POST", "/v1/completions", json=body) as response:
        chunks = (json.loads(line.removeprefix("data:")) for line in response.iter_lines() if line)
        assert 6 in (chunk["usage"]["completion_tokens"] for chunk in chunks)


def test_past_the_bound_comes_a_429_on_every_gateway(cluster, release):
    [only] = cluster.start(1, max_num_seqs=2, max_queue=3)
    other = cluster.add_gateway()
    only.before_step = lambda _: release.wait()
    admitted = [in_background(complete, cluster) for _ in range(5)]
    eventually(lambda: open_requests(cluster, gateway=1) == {"r0": 5})
    for http in (cluster.http, other):
        response = http.post("/v1/completions", json=BODY | {"stream": True})
        assert (response.status_code, response.headers["retry-after"]) == (429, "2")
        assert response.json()["error"]["type"] == "rate_limit_error"
        assert http.get("/health").status_code == 200
    release.set()
    assert len({str(each.result()) for each in admitted}) == 1
    eventually(lambda: other.post("/v1/completions", json=BODY).status_code == 200)
    assert cluster.status()["gateway"]["refused"] == 1


def test_urgent_requests_get_past_a_full_queue_and_finish_first(cluster, release):
    [only] = cluster.start(1, max_num_seqs=1, max_queue=1)
    only.before_step, finished = lambda _: release.wait(), []

    def commit(chunk, token, commit=only.engine._scheduler.commit):
        priority = only.engine._scheduler.sequences[chunk.request_id].request.priority
        finished.extend([priority] * chunk.is_last)
        return commit(chunk, token)

    only.engine._scheduler.commit, sent = commit, []
    for priority, is_taken in [(5, 1), (5, 1), (5, 0), (0, 1), (-1, 1), (-2, 0)]:
        body = BODY | {"priority": priority}
        if is_taken:
            sent.append(in_background(complete, cluster, priority=priority))
            eventually(lambda: open_requests(cluster) == {"r0": len(sent)})
        else:
            assert cluster.http.post("/v1/completions", json=body).status_code == 429
    release.set()
    assert len({str(each.result()) for each in sent}) == 1
    assert finished == [-1, 0, 5, 5]
    assert cluster.gateways[0].ready["r0"].less_urgent(-9) == (0, 0)
    for bad in ("high", 1.5, True, 1 << 63):
        error = cluster.http.post("/v1/completions", json=BODY | {"priority": bad}).json()["error"]
        assert error["param"] == "priority"


def test_a_gateway_avoids_the_replica_that_another_has_loaded(cluster, release):
    for replica in cluster.start(2):
        replica.before_step = lambda _: release.wait()
    other = cluster.add_gateway()
    sent = [in_background(complete, cluster, n=4)]
    eventually(lambda: sum(open_requests(cluster, gateway=1).values()) == 4)
    sent += [in_background(other.post, "/v1/completions", json=BODY) for _ in range(2)]
    eventually(lambda: sorted(open_requests(cluster).values()) == [2, 4], seconds=20)

    lost = max(cluster.replicas, key=lambda replica: open_requests(cluster)[replica.name])
    lost.die()
    release.set()
    assert [bool(each.result()) for each in sent] == [True] * 3
    assert len(cluster.failures(1)) == 1  # though both gateways saw it


def test_a_new_replica_takes_requests_that_were_waiting(cluster, release):
    [first] = cluster.start(1, max_num_seqs=1, max_retries=0)
    first.before_step = lambda _: release.wait(0.05)
    sent = [in_background(complete, cluster, max_tokens=1000) for _ in range(4)]
    eventually(lambda: cluster.states("waiting") == {"r0": 3})
    second = cluster.add_replica()
    eventually(lambda: second.engine.stats().finished == 2, seconds=40)
    release.set()
    assert len({str(each.result()) for each in sent}) == 1


def test_closing_lets_requests_finish_and_fails_the_rest_loudly(cluster):
    [only] = cluster.start(1)
    only.slow_down(0.01)
    short = in_background(complete, cluster)
    body = BODY | {"max_tokens": 4000, "stream": True}
    endless = in_background(cluster.http.post, "/v1/completions", json=body)
    eventually(lambda: cluster.states("running") == {"r0": 2})
    api = cluster.gateways[0].api
    patient = in_background(cluster.run, api.close(60))
    eventually(lambda: cluster.http.get("/health").status_code == 503)
    assert cluster.http.post("/v1/completions", json=BODY).status_code == 503
    assert short.result()[0]["finish_reason"] == "length"

    cluster.run(api.close(0))
    assert events(endless.result().iter_lines())[-1]["error"]["code"] == "shutting_down"
    patient.result()


def test_a_client_that_stops_reading_loses_its_places(cluster, monkeypatch):
    monkeypatch.setattr("shoal.router.http.transport.UNREAD_SECONDS", 0.5)
    cluster.start(1, max_queue=0, kv_cache_tokens=300_000)
    body = BODY | {"n": 64, "max_tokens": 4000, "logprobs": 20, "stream": True}
    with cluster.http.stream("POST", "/v1/completions", json=body):
        assert cluster.http.post("/v1/completions", json=BODY).status_code == 429
        eventually(lambda: cluster.http.post("/v1/completions", json=BODY).status_code == 200, 60)
        assert cluster.states("finished") == {"r0": 1}


def test_demand_counts_what_a_replica_can_really_run():
    assert demand(Stats(running=16, kv_pages_total=100), max_num_seqs=64) == 0.25
    assert demand(Stats(running=64, waiting=64, kv_pages_total=100), max_num_seqs=64) == 2
    short_of_pages = Simulation(pages=10, page_size=1)
    for token in range(6):
        short_of_pages.add([token] * 4, max_tokens=2)
    short_of_pages.step()
    assert demand(short_of_pages.scheduler.stats(), max_num_seqs=64) == 3
