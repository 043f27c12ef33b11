"""Processes of two releases in one cluster, which share Ray's key-value store."""

import asyncio
from dataclasses import fields
from types import SimpleNamespace

import msgspec
import pytest

from shoal.actors import wire
from shoal.actors.failures import Failure
from shoal.actors.kv_store import KVStore
from shoal.actors.registry import MetricSample, SharedMetrics
from shoal.actors.store_handle import StoreError, StoreHandle
from shoal.actors.wire import ReplicaOutput, Shutdown
from shoal.cluster.app import pool_names
from shoal.engine.messages import Grammar, Request, Sampling, Stats, Update
from shoal.kvstore.cold_tier import PageBundle
from shoal.ray_compat import InternalKV
from tests.cluster.helpers import eventually

FAILURE = Failure(1.0, "r9", "rank 0", 1, "node", None, "died", [], 0)


def write(key, record):
    InternalKV("shoal/test").put(key, msgspec.msgpack.encode(record))


def read(key):
    return msgspec.msgpack.decode(InternalKV("shoal/test").get(key))


def info_key(cluster, replica):
    return f"{pool_names(cluster.configs)[0]}/card/{replica}"


def without(name):
    return lambda info: info | {"order_fields": list({*info.get("order_fields", ())} - {name})}


@pytest.mark.parametrize(
    "change",
    [
        lambda info: {k: v for k, v in info.items() if k not in ("version", "order_fields")},
        without("Sampling.top_k"),
        lambda info: info | {"version": 2},
        lambda info: {k: v for k, v in info.items() if k != "seats"},
        lambda info: [1, 2],
    ],
    ids=["unversioned", "lacks a setting", "later version", "lacks a field", "another form"],
)
def test_a_replica_of_another_release_gets_no_request_and_hides_no_other(cluster, change, caplog):
    other, own = cluster.start(2)
    write(info_key(cluster, other.name), record := change(read(info_key(cluster, other.name))))
    gateway = cluster.add_gateway(replicas=1)
    for _ in range(3):
        gateway.post("/v1/completions", json={"prompt": [5], "max_tokens": 1}).raise_for_status()
    assert [each["id"] for each in gateway.get("/status").json()["replicas"]] == [own.name]
    assert other.engine.stats().served == 0
    assert caplog.text.count(f"Skipping card/{other.name}, of another release") == 1
    assert read(info_key(cluster, other.name)) == record  # its own gateways still need it


def test_a_newer_replica_is_used_so_that_an_old_gateways_streams_go_on(cluster):
    [replica] = cluster.start(1)
    info = read(info_key(cluster, replica.name))
    settings = (Request, Sampling, Grammar)
    assert {f"{k.__name__}.{f.name}" for k in settings for f in fields(k)} < {*info["order_fields"]}
    newer = info | {"order_fields": [*info["order_fields"], "Request.lora"], "adapters": []}
    write(info_key(cluster, replica.name), newer)
    gateway = cluster.add_gateway()
    gateway.post("/v1/completions", json={"prompt": [5], "max_tokens": 1}).raise_for_status()


def test_what_the_first_release_reads_keeps_its_spelling(cluster):
    [replica] = cluster.start(1, max_num_seqs=3)
    info = read(info_key(cluster, replica.name))
    assert (info["version"], info["seats"], info["secret"]) == (1, 3, replica.info.secret)
    inputs = ("start", "work", "fetch", "abort", "are_finished", "drain")
    fetch = ("Fetch.hashes", "Fetch.first", "Fetch.peer")
    assert {*(f"Orders.{name}" for name in inputs), *fetch} < {*info["order_fields"]}
    output = ReplicaOutput([], Stats(), 0, 0, 1, shutdown=Shutdown("drained"))
    assert msgspec.to_builtins(output)["farewell"]["cause"] == "drained"
    methods = "status enrol publish forget locate shelve find gather next_wish fall_short"
    assert set(methods.split()) <= vars(KVStore).keys()


def test_the_first_releases_gateway_is_served_by_a_replica_that_splits_prefill(cluster):
    decode, prefill = cluster.start(1, prefill_replicas=1, prefill_threshold=16)
    request = {"id": "old", "prompt": list(range(5, 105)), "max_tokens": 1}

    async def as_that_gateway():
        reader, writer = await asyncio.open_connection(decode.info.host, decode.info.port)
        writer.write(decode.info.secret)
        wire.send(writer, {"start": [request], "work": [100], "fetch": None})
        while not (updates := (await wire.receive(reader, dict))["updates"]):
            pass
        writer.close()
        return updates

    [update] = msgspec.convert(cluster.run(as_that_gateway()), list[Update])
    assert (len(update.token_ids), update.error) == (1, None)
    assert prefill.engine.stats().served == 0


def test_the_first_releases_pages_go_with_their_replica():
    bundle = PageBundle("pages", 1, [b"x"], "old", 0, 1)
    del vars(bundle)["reason"], vars(bundle)["is_durable"]  # as it is unpickled

    async def cold_pages():
        store = KVStore(cold_bytes=10)
        await store.enrol("old", [])
        await store.shelve(bundle)
        before = (await store.status()).cold_pages
        await store.forget("old")
        return before, (await store.status()).cold_pages

    assert asyncio.run(cold_pages()) == (1, 0)


def test_an_update_of_the_revision_mixes_no_weights(cluster):
    [old] = cluster.start(1)
    new = cluster.add_replica(revision="v2")
    updated = cluster.add_gateway(revision="v2")
    later = cluster.add_replica()
    eventually(
        lambda: later.name in cluster.states("id"), 20
    )  # so it has seen the new one's record
    assert set(cluster.states("id")) == {old.name, later.name}
    assert [each["id"] for each in updated.get("/status").json()["replicas"]] == [new.name]


def test_failures_and_counts_are_read_if_they_can_be_and_else_skipped(cluster):
    cluster.start(1)
    for name, record in {
        "unversioned": vars(FAILURE),
        "later": vars(FAILURE) | {"replica": "later", "version": 2},
        "unreadable": vars(FAILURE) | {"requests": 3},
    }.items():
        write(f"{pool_names(cluster.configs)[0]}/failure/{name}", record)
    assert cluster.registries[0].failures() == [FAILURE]  # as a replica reads them, when it starts
    failures = eventually(lambda: cluster.status()["failures"], 5)
    assert [each["replica"] for each in failures] == ["r9"]

    shared, reading = SharedMetrics("test"), MetricSample("shoal_failovers", "total", {}, 1)
    shared.exchange("a", [reading])
    notice = read("traffic/a")
    write("traffic/a", {key: notice[key] for key in ("gateway", "time", "readings")})
    write("traffic/b", notice | {"version": 2})
    write("traffic/c", notice | {"readings": "text"})
    assert shared.exchange("own", []) == [reading]


@pytest.mark.parametrize("method", ["absent", "locate"])
def test_a_store_that_lacks_a_method_or_an_argument_is_done_without(method):
    store = StoreHandle("store")
    store._find = lambda: SimpleNamespace(locate=SimpleNamespace(remote=lambda: None))
    with pytest.raises(StoreError):
        asyncio.run(store.call(method, [b"hash"], seconds=60))
    with pytest.raises(StoreError):
        store.call_and_block(method, [b"hash"])
