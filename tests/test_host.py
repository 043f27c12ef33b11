import os

import pytest

from shoal.host import available_memory_bytes, numa_nodes, usable_cores
from tests.topology import write_topology


def machine(root, cgroup, files):
    texts = {"proc/self/cgroup": cgroup} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/", {}, 8),
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000"}, 8),
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("2:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_cores_obey_affinity_and_quota(tmp_path, monkeypatch, cgroup, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert usable_cores(machine(tmp_path, cgroup, files)) == cores


@pytest.mark.parametrize(
    ("allowed", "quota", "cores"),
    [
        (range(16), "max", 8),
        (range(8), "max", 8),
        ([0, 1, 8, 9], "max", 2),
        ([0, 9, 10], "max", 3),
        (range(16), "600000", 6),
        (range(16), "1200000", 8),
    ],
)
def test_hyperthreads_count_once(tmp_path, monkeypatch, allowed, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    machine(write_topology(tmp_path, 2, 4), "0::/", {"cpu.max": f"{quota} 100000"})
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("allowed", "nodes"),
    [
        (range(8), [[{0, 4}, {1, 5}], [{2, 6}, {3, 7}]]),
        ([1, 2, 6], [[{1}], [{2, 6}]]),
        ([2, 3], [[{2}, {3}]]),
    ],
)
def test_nodes_hold_the_cores_that_are_allowed(tmp_path, monkeypatch, allowed, nodes):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    assert numa_nodes(write_topology(tmp_path, 2, 2)) == nodes


def test_without_sysfs_there_is_one_node(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    assert numa_nodes(tmp_path) == [[{0}, {1}]]


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/a", {"a/memory.max": "5000", "a/memory.stat": "anon 1000\nfile 3000"}),
        (
            "4:memory:/",
            {"memory/memory.limit_in_bytes": "5000", "memory/memory.stat": "total_rss 1000"},
        ),
    ],
)
def test_memory_obeys_the_limit(tmp_path, cgroup, files):
    assert available_memory_bytes(machine(tmp_path, cgroup, files)) == 4000
