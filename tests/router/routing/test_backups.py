"""Running sequences' pages, which outlive their replica in the cold tier."""

import asyncio
import time
from unittest import mock

import pytest

from shoal.actors.kv_store import KVStore
from shoal.kvstore.cold_tier import PageBundle
from tests.cluster.helpers import eventually
from tests.in_process import in_process_cluster
from tests.models.zoo import build, save
from tests.router.routing.test_failover import complete, in_background
from tests.tiny import random_tokens, write_fine_tune

LONG = {"prompt": random_tokens(100), "max_tokens": 80, "logprobs": 1}
HELD_AT = 150


@pytest.fixture(autouse=True)
def quick_rounds(monkeypatch):
    monkeypatch.setattr("shoal.actors.page_backup.ROUND_SECONDS", 0.02)


def start_held(cluster, first, **changes):
    is_held, release = first.hold_at(HELD_AT)
    request = in_background(complete, cluster, **LONG | changes)
    assert is_held.wait(20)
    return request, release


def is_backed_up(cluster, replica):
    connector = replica.engine._connector
    for sequence in list(replica.engine.sequences.values()):
        keys = connector.cache.keys_to_reuse(sequence.table.hashes[: HELD_AT // 16])
        if not all(map(cluster.store.state._tier.is_durable, keys)):
            return False
    return True


def start(cluster, **options):
    """One replica of a pool that may grow."""
    [first] = cluster.start(1, store=True, **options)
    cluster.http.post(f"/replicas/{first.name}/drain")
    eventually(lambda: not cluster.states("id"))
    return cluster.add_replica(replicas="1:2")


def fail_over(cluster, first, request):
    """Returns the answer, and the first position that the next replica computes."""
    starts = []
    cluster.add_replica(lambda plan: starts.extend(plan.starts), replicas="1:2")
    time.sleep(0.1)  # what it has so far is sent
    first.die()
    return request.result(), min(starts)


SLOW = [pytest.param(name, marks=pytest.mark.exhaustive) for name in ("gemma4", "deepseek_v4")]


@pytest.mark.parametrize("name", ["qwen3_5", "mistral", *SLOW])
def test_every_answer_resumes_from_its_last_page(tmp_path, name):
    with in_process_cluster(save(name, build(name), tmp_path)) as cluster:
        first = start(cluster, kv_fetch="always")
        expected = complete(cluster, **LONG, n=2, cache_salt="undisturbed")
        request, release = start_held(cluster, first, n=2)
        eventually(lambda: is_backed_up(cluster, first), 20)
        assert fail_over(cluster, first, request) == (expected, 144)
        release.set()


def test_a_new_store_gets_the_copies_again(cluster):
    first = start(cluster, kv_fetch="always")
    expected = complete(cluster, **LONG, cache_salt="undisturbed")
    request, release = start_held(cluster, first)
    eventually(lambda: is_backed_up(cluster, first), 20)
    cluster.replace_store()
    eventually(lambda: is_backed_up(cluster, first), 20)
    assert fail_over(cluster, first, request) == (expected, 144)
    release.set()


def test_without_the_store_it_is_computed(cluster):
    first = start(cluster, kv_fetch="always")
    expected = complete(cluster, **LONG, cache_salt="undisturbed")
    request, release = start_held(cluster, first)
    cluster.store.is_dead = True
    assert fail_over(cluster, first, request) == (expected, 0)
    release.set()


@pytest.mark.parametrize(
    ("replicas", "token_seconds", "is_copied"),
    [("1:2", 0.01, True), ("1:2", 0.002, False), (1, 0.01, False)],
    ids=["slow to compute", "quick to compute", "no other replica"],
)
def test_only_what_is_worth_it_is_copied(cluster, replicas, token_seconds, is_copied):
    [first] = cluster.start(1, store=True)
    if replicas != 1:
        first.die()
        first = cluster.add_replica(replicas=replicas)
    first.engine.timer.token_seconds = token_seconds
    first.engine.timer.end = lambda: None
    request, release = start_held(cluster, first)
    if is_copied:
        eventually(lambda: is_backed_up(cluster, first), 20)
    else:
        time.sleep(0.3)
        assert len(cluster.store.state._tier) == 0
    release.set()
    request.result()


def test_a_lost_replicas_copies_serve_no_later_weights(cluster, folder, tmp_path):
    first = start(cluster, kv_fetch="always", enable_admin=True)
    request, release = start_held(cluster, first)
    eventually(lambda: is_backed_up(cluster, first), 20)
    fail_over(cluster, first, request)
    release.set()
    body = {"path": str(write_fine_tune(folder, tmp_path / "new"))}
    with mock.patch.object(cluster.store.state._tier, "drop"):  # the hashes alone must do it
        cluster.http.post("/update_weights", json=body).raise_for_status()
        usage = cluster.http.post("/v1/completions", json=LONG).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    assert len(cluster.store.state._tier) >= 9
    cluster.http.post("/update_weights", json=body).raise_for_status()
    eventually(lambda: len(cluster.store.state._tier) == 0, 20)


def test_backups_share_half_the_tier_and_only_they_outlive_their_sender(monkeypatch):
    monkeypatch.setattr("shoal.actors.kv_store._own", lambda contents: f"a copy of {contents}")

    async def scene():
        store = KVStore(cold_bytes=20)
        for name in "ab":
            await store.enrol(name, [])
        await store.shelve(PageBundle("export", 2, [b"x", b"y"], "a", 0, 1))
        assert await store.protect("a", [b"x"], 6) == (10, [b"x"])
        await store.shelve(PageBundle("backup", 1, [b"x"], "a", 0, 1, "backup"))
        assert await store.protect("a", [b"x"], 6) == (10, [])
        assert await store.protect("b", [b"z"], 5) == (4, None)
        await store.forget("a")
        assert await store.find([b"x", b"y"], 0) == [("a copy of backup", [0])]
        assert await store.protect("b", [b"z"], 5) == (10, [b"z"])

    asyncio.run(scene())


def test_a_weight_update_drops_the_backups_of_a_replica_not_yet_known_to_be_dead(monkeypatch):
    monkeypatch.setattr("shoal.actors.kv_store._own", str)

    async def scene():
        store = KVStore(cold_bytes=20)
        for name in ("dead", "first", "second"):
            await store.enrol(name, [])
        await store.shelve(PageBundle("old", 1, [b"old"], "dead", 0, 1, "backup"))
        await store.drop_cold("first", version=1)
        await store.shelve(PageBundle("new", 1, [b"new"], "first", 0, 1, "backup"))
        await store.drop_cold("second", version=1)
        return [await store.find([page], 0) for page in (b"old", b"new")]

    assert asyncio.run(scene()) == [[], [("new", [0])]]


@pytest.mark.parametrize(("room", "kept"), [(101, "xabcd"), (24, "bcd")])
def test_copies_never_overfill_the_heads_object_store(monkeypatch, room, kept):
    monkeypatch.setattr("shoal.actors.kv_store._own", str)
    monkeypatch.setattr("shoal.actors.kv_store._object_store_bytes", lambda: room)

    async def scene():
        store = KVStore(cold_bytes=100)
        await store.enrol("r", [])
        await store.shelve(PageBundle("x", 50, [b"x"], "r", 0, 1, "eviction"))
        for name in "abcd":
            await store.shelve(PageBundle(name, 4, [name.encode()], "r", 0, 1, "backup"))
        assert await store.find([b"x"], 0)
        await store.forget("r")
        return "".join([name for name in "xabcd" if await store.find([name.encode()], 0)])

    assert asyncio.run(scene()) == kept
