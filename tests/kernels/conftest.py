import os
import subprocess
from dataclasses import replace

import pytest
import torch

from shoal.kernels.cpu.kernels import CpuKernels, instruction_sets
from shoal.kernels.platforms import CPU
from shoal.kernels.reference import ReferenceKernels
from tests.kernels import emulator

SETS = [*instruction_sets(), "emulated-neondot", "emulated-wide", "triton"]
if os.environ.get("EXHAUSTIVE"):
    SETS.append("emulated-neon")  # it differs only in products of bytes
HOPPER = {"backend": "cuda", "arch": "90", "multiprocessors": 132, "shared_bytes": 227 << 10}


def interpreted(dtype=torch.float32, exact=True, **chip):
    """`chip` has it choose tiles as for a real one."""
    pytest.importorskip("triton")
    from shoal.kernels.triton.kernels import Chip, TritonKernels

    return TritonKernels(CPU, replace(Chip.of(CPU), **chip), dtype, exact=exact, graphs=False)


@pytest.fixture(scope="session", params=SETS)
def kernels(request, tmp_path_factory):
    """Each exact kernel set that can be run, emulated or interpreted here, in fp32."""
    if request.param == "triton":
        yield interpreted()
        return
    if request.param in instruction_sets():
        yield CpuKernels(request.param, threads=3)
        return
    command = emulator.build(
        request.param.removeprefix("emulated-"), tmp_path_factory.mktemp("isa")
    )
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        yield emulator.EmulatedKernels(driver)


@pytest.fixture(scope="session")
def reference():
    return ReferenceKernels()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
