"""The engine at Llama-3.1-8B's and DeepSeek-V3's sizes, compiled for real GPUs. See dry_run.py."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.gpu.conftest import needs_triton
from tests.gpu.targets import SHARED_BYTES

ROOT = Path(__file__).parents[2]

pytestmark = [needs_triton, pytest.mark.parametrize("target", SHARED_BYTES)]


@pytest.fixture(scope="module")
def reports():
    def dry_run(target):
        command = [sys.executable, "-m", "tests.gpu.dry_run", target]
        environment = os.environ | {"TRITON_INTERPRET": "0"}
        return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))

    with ThreadPoolExecutor() as threads:
        return dict(zip(SHARED_BYTES, threads.map(dry_run, SHARED_BYTES), strict=True))


def test_every_kernel_compiles_and_fits_in_shared_memory(reports, target):
    source = "".join(path.read_text() for path in ROOT.glob("shoal/kernels/triton/*.py"))
    kernels = reports[target]["kernels"]
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"^ +(_\w+)\[", source, re.M))
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > SHARED_BYTES[target]] == []


def test_attention_and_matmul_use_the_tensor_cores(reports, target):
    for kernel in reports[target]["kernels"]:
        assert bool(kernel["matrix_instructions"]) == (kernel["name"] in ("_attend", "_matmul"))


def test_the_variants_of_an_exact_kernel_sum_alike(reports, target):
    """Bits can't be compared without the chip, but what decides the order of a sum can."""
    families = {}
    for kernel in reports[target]["kernels"]:
        if kernel["exact_family"]:
            families.setdefault(kernel["exact_family"], []).append(kernel["summation"])
    assert len(families) >= 6
    for summations in families.values():
        assert len(summations) >= 2
        assert summations[0]
        assert all(summation == summations[0] for summation in summations)


def test_no_batch_size_or_length_compiles_anything(reports, target):
    assert [run["late"] for run in reports[target]["runs"]] == [0, 0, 0]


def test_a_step_has_one_copy_back_and_one_wait(reports, target):
    for run in reports[target]["runs"]:
        steps = run.pop("record")
        assert steps > 30
        assert 20 < run["replay"] < run["queued copy to cpu"] <= run["wait"] <= steps
        # So there was no blocking copy, no host tensor in a device's operation, and no other wait.
        assert run.keys() == {"late", "replay", "wait", "queued copy to cpu", "queued copy to meta"}
