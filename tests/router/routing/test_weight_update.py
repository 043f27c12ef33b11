"""`POST /update_weights`, while clients stream and replicas and gateways come and go."""

import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from shoal.actors.registry import Registry
from shoal.cli.status import status as show_status
from shoal.engine.weight_updater import WeightUpdater
from shoal.router.routing.replica_client import ReplicaClient
from tests.cluster.helpers import assembled, events, eventually
from tests.in_process import furthest, in_process_cluster
from tests.tiny import edit_json, random_tokens, write_fine_tune, write_llama

BODY = {"prompt": random_tokens(40), "max_tokens": 30, "ignore_eos": True, "seed": 3}
BODY |= {"return_token_ids": True, "logprobs": 1}


@pytest.fixture(scope="module")
def versions(folder, tmp_path_factory):
    parent = tmp_path_factory.mktemp("versions")
    return [folder, *(write_fine_tune(folder, parent / str(seed), seed) for seed in (1, 2))]


@pytest.fixture(scope="module")
def expected(versions):
    """From a fresh server on each."""
    models = [{"model": str(each)} for each in versions]
    with in_process_cluster() as cluster:
        cluster.start(1, models=models)
        found = [complete(cluster.http, **model)[1] for model in models]
    assert found[0] != found[1] != found[2]
    return found


@pytest.fixture(autouse=True)
def quick_following(monkeypatch):
    monkeypatch.setattr("shoal.actors.weight_sync._FOLLOW_SECONDS", 0.02)


def complete(http, **changes):
    reply = http.post("/v1/completions", json=BODY | changes).raise_for_status().json()
    return reply["weight_version"], reply["choices"]


def update(http, path, **changes):
    return http.post("/update_weights", json={"path": str(path)} | changes)


def refusal(response):
    return response.status_code, response.json()["error"]["message"]


def in_background(function, *arguments, **named):
    return ThreadPoolExecutor().submit(function, *arguments, **named)


@contextmanager
def held_stream(cluster, replicas):
    """A stream that has begun, and whose replica steps no further than its commands need.

    Yields that replica, a function that lets it go on, and the future of the stream's lines.
    """
    holder, has_begun = [], threading.Event()

    def hold(replica):
        def before_step(plan):
            if furthest(plan) == 45 and not holder:
                holder.append(replica)
                replica.engine.step = lambda: threading.Event().wait(0.005) or []

        return before_step

    def read():
        lines = []
        with cluster.http.stream("POST", "/v1/completions", json=BODY | {"stream": True}) as stream:
            for line in stream.iter_lines():
                lines.append(line)
                has_begun.set()
        return lines

    def go_on():
        vars(holder[0].engine).pop("step", None)

    for replica in replicas:
        replica.before_step = hold(replica)
    lines = in_background(read)
    eventually(lambda: holder and has_begun.is_set(), 20)
    try:
        yield holder[0], go_on, lines
    finally:
        go_on()


def last_error(lines):
    *chunks, last = events(lines)
    assert {chunk["weight_version"] for chunk in chunks} == {0}
    return last["error"]


def test_it_is_off_by_default(cluster, versions):
    cluster.start(1)
    status, message = refusal(update(cluster.http, versions[1]))
    assert (status, "--enable-admin" in message) == (404, True)


def test_bodies_and_several_models(cluster, versions, expected):
    models = [{"model": str(versions[0]), "served_model_name": name} for name in "ab"]
    cluster.start(1, models=models, enable_admin=True)
    http = cluster.http
    assert refusal(update(http, versions[1])) == (400, "model: must say which: 'a', 'b'")
    assert update(http, versions[1], model="c").status_code == 404
    for changes in ({"path": None}, {"path": 3}, {"path": "relative"}, {"path": "/a\0"}):
        response = http.post("/update_weights", json={"model": "b"} | changes)
        assert (response.status_code, response.json()["error"]["param"]) == (400, "path")
    assert update(http, versions[1], model="b", drain_timeout=-1).status_code == 400
    body, page = {"model": "b", "path": str(versions[1])}, {"origin": str(http.base_url)}
    assert http.post("/update_weights", json=body, headers=page).status_code == 403

    assert update(http, versions[1], model="b").json()["model"] == "b"
    assert [complete(http, model=name) for name in "ab"] == [(0, expected[0]), (1, expected[1])]


def test_every_protocol_names_the_version(cluster, tagged_folder):
    cluster.folder = tagged_folder
    cluster.start(1, enable_admin=True, chat_template="{{ messages[0].content }}")
    update(cluster.http, tagged_folder).raise_for_status()
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    for route, body, holder in [
        ("chat/completions", chat, None),
        ("messages", chat, "message"),
        ("responses", {"input": "Hi", "max_output_tokens": 16}, "response"),
    ]:
        assert cluster.http.post(f"/v1/{route}", json=body).json()["weight_version"] == 1
        lines = cluster.http.post(f"/v1/{route}", json=body | {"stream": True}).iter_lines()
        sent = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        named = [event[holder] for event in sent if holder in event] if holder else sent
        assert named[-1]["weight_version"] == 1


def test_a_stream_finishes_on_its_version_while_new_requests_take_the_next(
    cluster, versions, expected
):
    replicas = cluster.start(2, enable_admin=True)
    with held_stream(cluster, replicas) as (holder, go_on, lines):
        updating = in_background(update, cluster.http, versions[1])
        eventually(lambda: 1 in cluster.states("weight_version").values(), 20)
        assert [complete(cluster.http) for _ in range(2)] == [(1, expected[1])] * 2
        assert cluster.states("state")[holder.name] == "outdated"
        assert not updating.done()
        go_on()
        chunks = events(lines.result())
    assert ({each["weight_version"] for each in chunks}, assembled(chunks)) == ({0}, expected[0])
    assert updating.result().json()["replicas"] == ["r0", "r1"]
    assert holder.engine._cache.pool.hashes() == []


def test_a_stream_that_outlasts_the_drain_ends_with_an_error(cluster, versions, expected):
    [replica] = cluster.start(1, enable_admin=True, max_num_seqs=1)
    with held_stream(cluster, [replica]) as (_, go_on, lines):
        queued = in_background(complete, cluster.http)
        eventually(lambda: cluster.states("waiting") == {"r0": 1}, 20)
        update(cluster.http, versions[1], drain_timeout=0).raise_for_status()
        error = last_error(lines.result())
        go_on()
    assert (error["code"], "began on version 0" in error["message"]) == ("weights_changed", True)
    assert queued.result() == (1, expected[1])  # it had no token yet, so it started again


def test_a_failover_never_crosses_versions(cluster, versions):
    replicas = cluster.start(2, enable_admin=True)
    with held_stream(cluster, replicas) as (holder, _, lines):
        updating = in_background(update, cluster.http, versions[1])
        eventually(lambda: 1 in cluster.states("weight_version").values(), 20)
        holder.die()
        assert last_error(lines.result())["code"] == "weights_changed"
    assert updating.result().json()["replicas"] == [r.name for r in replicas if r is not holder]


def test_a_failover_goes_on_where_its_version_is_left(cluster, versions, expected, monkeypatch):
    replicas, may_swap = cluster.start(3, enable_admin=True), threading.Event()
    with held_stream(cluster, replicas) as (holder, _, lines):
        swapped, slow = (each for each in replicas if each is not holder)
        monkeypatch.setattr(slow.server._weights, "_has_requests", lambda: not may_swap.is_set())
        updating = in_background(update, cluster.http, versions[1])
        eventually(lambda: cluster.states("weight_version")[swapped.name], 20)
        holder.die()
        assert assembled(events(lines.result())) == expected[0]
    may_swap.set()
    assert updating.result().json()["replicas"] == [swapped.name, slow.name]


@pytest.mark.parametrize("fault", ["unreadable", "other files", "lost"])
def test_one_replicas_fault_changes_none(cluster, versions, expected, tmp_path, fault):
    _, second = cluster.start(2, enable_admin=True, routing="round_robin")
    updater = second.engine.updater

    def read_folder(_):  # as on a host with another volume at that path
        if fault == "lost":
            second.die()
        WeightUpdater.read_folder(
            updater, versions[2] if fault == "other files" else tmp_path / "x"
        )

    updater.read_folder = read_folder
    status, message = refusal(update(cluster.http, versions[1]))
    cause = {"unreadable": "r1 refuses it: there is no folder", "other files": "different files"}
    assert cause.get(fault, "r1 was lost") in message
    assert status == (503 if fault == "lost" else 400)
    assert [complete(cluster.http) for _ in range(2)] == [(0, expected[0])] * 2
    assert cluster.registries[0].newest_weights(None) is None
    eventually(lambda: not any(r.engine._worker._writer for r in cluster.replicas), 20)

    del updater.read_folder
    assert update(cluster.http, versions[1]).json()["weight_version"] == 1


def test_a_read_that_hangs_is_given_up(cluster, versions, monkeypatch):
    [replica] = cluster.start(1, enable_admin=True)
    with monkeypatch.context() as patch:
        patch.setattr("shoal.actors.weight_sync._STAGE_SECONDS", 0.05)
        patch.setattr(replica.engine.updater, "poll", lambda: None)
        assert "took over 0.05 s" in refusal(update(cluster.http, versions[1]))[1]
    assert refusal(update(cluster.http, versions[1], drain_timout=0))[1].startswith("drain_timout")
    assert update(cluster.http, versions[1]).json()["weight_version"] == 1


def test_a_bad_folder_is_a_400_that_names_the_cause(cluster, versions, tmp_path):
    cluster.start(1, enable_admin=True)
    status, message = refusal(update(cluster.http, write_llama(tmp_path, hidden_size=72)))
    assert (status, "its hidden_size is 72, not 60" in message) == (400, True)
    edit_json(tmp_path / "config.json", model_type="unheard_of")
    assert "unheard_of" in refusal(update(cluster.http, tmp_path))[1]


def test_updates_from_two_gateways_take_turns(cluster, versions, expected):
    cluster.start(2, enable_admin=True, routing="round_robin")
    gateways, order, is_over = [cluster.http, cluster.add_gateway()], [1, 2, 2, 1, 0, 2], []

    def keep_asking(http):
        seen = [complete(http)]
        while not is_over:
            seen.append(complete(http))
        return seen

    with ThreadPoolExecutor(8) as threads:
        clients = [threads.submit(keep_asking, http) for http in gateways]
        try:
            replies = list(threads.map(update, gateways * 3, [versions[each] for each in order]))
        finally:
            is_over.append(True)
    loaded = {0: 0} | {r.json()["weight_version"]: n for r, n in zip(replies, order, strict=True)}
    assert sorted(loaded) == list(range(7))
    for version, choices in (each for client in clients for each in client.result()):
        assert choices == expected[loaded[version]]
    assert [complete(http) for http in gateways * 2] == [(6, expected[loaded[6]])] * 4


def test_a_number_that_another_gateway_took_is_skipped(cluster, versions, monkeypatch):
    cluster.start(1, enable_admin=True)
    record = Registry.record_weights

    def second_to_record(registry, revision, version):
        if version.number == 1:
            assert record(registry, revision, version)
        return record(registry, revision, version)

    monkeypatch.setattr(Registry, "record_weights", second_to_record)
    assert update(cluster.http, versions[1]).json()["weight_version"] == 2


def test_an_update_that_is_recorded_needs_no_gateway(cluster, versions, expected, monkeypatch):
    replicas, ask = cluster.start(2, enable_admin=True), ReplicaClient.ask

    async def cut_at_commit(replica, command):
        if command.action == "commit":
            replica._writer.transport.abort()
        return await ask(replica, command)

    monkeypatch.setattr(ReplicaClient, "ask", cut_at_commit)
    assert update(cluster.http, versions[1]).json()["replicas"] == []
    eventually(lambda: all(each.engine.updater.version for each in replicas), 20)
    assert complete(cluster.add_gateway()) == (1, expected[1])


def test_a_new_replica_starts_on_the_newest(cluster, versions, expected):
    [first] = cluster.start(1, enable_admin=True)
    for folder in versions[1:]:
        update(cluster.http, folder).raise_for_status()
    first.die()
    assert cluster.add_replica().engine.weight_version == 2
    assert complete(cluster.add_gateway()) == (2, expected[2])
    assert cluster.add_replica(revision="v2").engine.weight_version == 0


def test_a_new_replica_that_cant_load_the_newest_serves_nothing_until_it_can(
    cluster, versions, expected, tmp_path, capsys
):
    [first], path = cluster.start(1, enable_admin=True), tmp_path / "latest"
    update(cluster.http, shutil.copytree(versions[1], path)).raise_for_status()
    shutil.copytree(versions[2], path, dirs_exist_ok=True)
    late = cluster.add_replica()
    eventually(lambda: cluster.states("state").get(late.name) == "outdated", 20)
    assert "have changed since the update" in cluster.states("weights_error")[late.name]
    assert [complete(cluster.http) for _ in range(2)] == [(1, expected[1])] * 2
    assert cluster.http.get("/health").status_code == 200
    assert re.search(r"^shoal_replicas_ready\S+ 1.0$", cluster.http.get("/metrics").text, re.M)
    show_status(str(cluster.http.base_url))
    assert f"{late.name} takes no new requests, since it can't load" in capsys.readouterr().out

    first.die()
    http = cluster.add_gateway()
    status, message = refusal(http.post("/v1/completions", json=BODY))
    assert (status, "can't load version 1 of the weights" in message) == (503, True)
    assert http.get("/health").status_code == 503
    assert update(http, path).json()["replicas"] == [late.name]
    assert http.get("/health").status_code == 200
    assert complete(http) == (2, expected[2])


def test_an_upgrade_that_turns_admin_off_ends_on_the_first_weights(cluster, versions, expected):
    [old] = cluster.start(1, enable_admin=True)
    update(cluster.http, versions[1]).raise_for_status()
    cluster.add_replica(enable_admin=False)
    http = cluster.add_gateway(enable_admin=False, replicas=2)
    assert complete(http) == (1, expected[1])
    old.die()
    assert complete(http) == (0, expected[0])


def test_a_long_swap_is_no_hang(cluster, versions, monkeypatch):
    [replica], seen = cluster.start(1, enable_admin=True), []
    on_workers = replica.engine.updater._on_workers

    def watch(method, *arguments):
        seen.extend([replica.server._thread.progress] * (method.__name__ == "write"))
        return on_workers(method, *arguments)

    monkeypatch.setattr("shoal.engine.worker.weight_writer._WRITE_SECONDS", -1)
    replica.engine.updater._on_workers = watch
    update(cluster.http, versions[1]).raise_for_status()
    assert len(set(seen)) == len(seen) > 10
