"""The engine at real models' sizes, compiled for real GPUs. See dry_run.py."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from shoal.kernels.gguf_types import GGUF_TYPES
from tests.gpu.plugins import needs_triton
from tests.gpu.targets import SHARED_BYTES

ROOT = Path(__file__).parents[2]
# So no blocking copy, no host tensor in a device's operation, and no other kind of wait.
EVENTS = {"replay", "record", "wait", "queued copy to cpu", "queued copy to meta"}

TARGETS = [
    pytest.param(name, marks=[] if name == "sm_90" else pytest.mark.exhaustive)
    for name in SHARED_BYTES
]

pytestmark = [needs_triton, pytest.mark.parametrize("target", TARGETS, scope="module")]


@pytest.fixture(scope="module")
def report(target):
    command = [sys.executable, "-m", "tests.gpu.dry_run", target]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))


def test_every_kernel_compiles_and_fits_in_shared_memory(report, target):
    source = "".join(path.read_text() for path in ROOT.glob("shoal/kernels/triton/*.py"))
    kernels = report["kernels"]
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"^ +(_\w+)\[", source, re.M))
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > SHARED_BYTES[target]] == []


def test_attention_and_matmul_use_the_tensor_cores(report):
    for kernel in report["kernels"]:
        multiplies = kernel["name"] in ("_attend", "_attend_to_all", "_matmul", "_select_blocks")
        multiplies |= kernel["name"] in (
            "_prepare_chunks",
            "_prepare_channel_chunks",
            "_carry_state",
        )
        multiplies |= kernel["name"] in ("_project_absorbed", "_expand", "_attend_expanded")
        multiplies |= kernel["name"] in ("_lora_shrink", "_lora_expand")
        multiplies |= kernel["name"] in ("_score_rows", "_attend_to_rows", "_project_streams")
        assert bool(kernel["matrix_instructions"]) == multiplies


def test_hoppers_matmuls_take_the_instruction_of_their_type(report, target):
    found = {
        (kernel["kind"], instruction.split()[0], instruction.split()[-1])
        for kernel in report["kernels"]
        if kernel["name"] == "_matmul" and kernel["kind"] != "float"
        for instruction in kernel["matrix_instructions"]
    }
    if target != "sm_90":
        pytest.skip("only Hopper has been tuned")
    gguf = GGUF_TYPES if os.environ.get("EXHAUSTIVE") else ["q5_k"]
    widened = {(kind, "wgmma", "f16") for kind in ("int4", "int8", "mxfp4", "nvfp4", *gguf)}
    native = {("fp8", "wgmma", "e4m3"), ("w8a8", "wgmma", "s8"), ("mxfp4", "wgmma", "bf16")}
    assert found == widened | native


def test_hoppers_hot_loops_spill_nothing(report, target):
    if target != "sm_90":
        pytest.skip("only Hopper has been tuned")
    hot = [kernel for kernel in report["kernels"] if kernel["is_hot"]]
    assert len(hot) > 40
    assert [kernel for kernel in hot if kernel["spills_in_loop"] != 0] == []


def test_no_product_reads_registers_that_the_next_step_writes(report):
    """On an H100, that gave wrong sums at random. See `_settle` in matmul.py."""
    assert [kernel for kernel in report["kernels"] if kernel["leaves_products_running"]] == []


def test_the_variants_of_an_exact_kernel_sum_alike(report):
    """Bits can't be compared without the chip, but what decides the order of a sum can."""
    families = {}
    for kernel in report["kernels"]:
        if kernel["exact_family"]:
            families.setdefault(kernel["exact_family"], []).append(kernel["summation"])
    assert sum(len(summations) >= 2 for summations in families.values()) >= 6
    for summations in families.values():
        assert summations[0]
        assert all(summation == summations[0] for summation in summations)


def test_no_batch_size_or_length_compiles_anything(report):
    assert {run["late"] for run in report["runs"] + report["speculative"]} == {0}


def test_a_step_has_one_copy_back_and_one_wait(report):
    for events in (run["events"] for run in report["runs"]):
        steps = events["record"]
        assert steps > 30
        assert 20 < events["replay"] < events["queued copy to cpu"] <= events["wait"] <= steps
        assert events.keys() == EVENTS


def test_a_speculative_step_is_replays_and_then_one_copy_back_and_one_wait(report):
    for run in report["speculative"]:
        events = run["events"]
        assert (run["eager"], events.keys()) == (0, EVENTS)
        assert run["accepted"] > 100
        assert events["queued copy to cpu"] == events["wait"] == run["steps"] < events["replay"]
