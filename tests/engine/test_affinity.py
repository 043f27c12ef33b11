"""Which cores a tensor-parallel rank is pinned to."""

import os
import sys
import threading
import uuid

import pytest

from shoal.config import EngineConfig
from shoal.engine.executor import affinity
from shoal.engine.executor.affinity import CorePinning
from shoal.engine.executor.worker_proc import WorkerProc
from shoal.host import usable_cores
from tests.test_host import machine
from tests.topology import write_topology

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins")


@pytest.fixture(autouse=True)
def own_claims(monkeypatch):
    """Other tests' ranks may hold this machine's cores."""
    monkeypatch.setattr(affinity, "_CLAIM", f"\0{uuid.uuid4()}/")


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a replica on two nodes of six cores. Returns each rank's threads and first CPUs."""
    pinnings, given = [], []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(24)))
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: given.append(set(cpus)))
    write_topology(tmp_path, 2, 6)

    def start_rank(rank, ranks, threads):
        given.clear()
        pinnings.append(CorePinning(tmp_path))
        threads = pinnings[-1].pin(rank, ranks, threads)
        cores = given and sorted(cpu for cpu in given[0] if cpu < 12)
        assert not given or given[0] == {*cores, *(12 + core for core in cores)}
        return threads, cores

    def start(ranks, threads=None):
        return [start_rank(rank, ranks, threads) for rank in range(ranks)]

    start.pinnings = pinnings
    yield start
    for pinning in pinnings:
        pinning.release()


@pytest.mark.parametrize(
    ("ranks", "shares"),
    [
        (2, [(0, 6), (6, 12)]),
        (3, [(0, 4), (4, 8), (8, 12)]),
        (4, [(0, 3), (3, 6), (6, 9), (9, 12)]),
        (5, [(0, 2), (2, 4), (4, 7), (7, 9), (9, 12)]),
    ],
)
def test_each_rank_gets_a_node_or_an_even_share(start, ranks, shares):
    assert start(ranks) == [(end - first, list(range(first, end))) for first, end in shares]


def test_unequal_nodes_are_not_crossed(start, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {*range(4, 12), *range(16, 24)})
    assert start(2) == [(2, [4, 5]), (6, [6, 7, 8, 9, 10, 11])]


def test_replicas_never_share_a_pinned_core(start):
    assert start(2, threads=3) == [(3, [0, 1, 2]), (3, [6, 7, 8])]
    assert start(2) == [(6, []), (6, [])]
    assert start(2, threads=3) == [(3, [3, 4, 5]), (3, [9, 10, 11])]
    assert start(2, threads=3) == [(3, []), (3, [])]


def test_a_replacement_takes_the_cores_that_were_freed(start):
    first = start(2)
    for pinning in start.pinnings:
        pinning.release()
    assert start(2) == first


@pytest.mark.parametrize(
    ("ranks", "threads", "expected"), [(1, None, 12), (1, 3, 3), (2, 7, 7), (13, None, 1)]
)
def test_a_lone_or_crowded_rank_is_not_pinned(start, ranks, threads, expected):
    assert start(ranks, threads) == [(expected, [])] * ranks


def test_a_quota_limits_the_threads_but_not_the_cores(start, tmp_path):
    machine(tmp_path, "0::/", {"cpu.max": "400000 100000"})
    assert start(2) == [(2, list(range(6))), (2, list(range(6, 12)))]


def test_pinning_can_be_turned_off(start, monkeypatch):
    monkeypatch.setenv("SHOAL_PIN_CORES", "0")
    assert start(2) == [(6, []), (6, [])]


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
def test_a_worker_pins_all_its_threads_until_it_unloads(tiny_folder):
    whole, done = os.sched_getaffinity(0), threading.Event()
    (earlier := threading.Thread(target=done.wait)).start()
    worker = WorkerProc(1, "127.0.0.1", ["node", "node"])
    try:
        worker.resolve(EngineConfig(model=str(tiny_folder), tp=2, device="cpu"), None)
        assert os.sched_getaffinity(earlier.native_id) == os.sched_getaffinity(0) < whole
        worker.unload()
        assert os.sched_getaffinity(earlier.native_id) == os.sched_getaffinity(0) == whole
    finally:
        worker.unload()
        done.set()
