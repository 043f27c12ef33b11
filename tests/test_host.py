import os

import pytest

from shoal.host import available_memory_bytes, usable_cores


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
