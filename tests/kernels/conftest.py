import subprocess

import pytest
import torch

from shoal.kernels.cpu.kernels import CpuKernels, instruction_sets
from shoal.kernels.reference import ReferenceKernels
from tests.kernels import emulator


@pytest.fixture(scope="session", params=[*instruction_sets(), "emulated-neon", "emulated-wide"])
def kernels(request, tmp_path_factory):
    """The C++ kernels, once for each instruction set that can be run or emulated here."""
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
