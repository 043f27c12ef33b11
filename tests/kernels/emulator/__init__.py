"""The C++ kernels for instruction sets that this host lacks, run in a child process."""

import os
import platform
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from shoal.kernels.cpu.kernels import CpuKernels, instruction_sets

HERE = Path(__file__).parent
SOURCE = HERE.parents[2] / "shoal/kernels/cpu/csrc"

# For each: the compiler with its flags, and what runs the result.
TOOLCHAINS = {
    "neon": (["aarch64-linux-gnu-g++", "-O2", "-static"], ["qemu-aarch64"]),
    "neondot": (["aarch64-linux-gnu-g++", "-O2", "-static"], ["qemu-aarch64"]),
    "wide": (["g++", "-O1", "-mavx2", "-mfma", "-mf16c", "-Wno-psabi"], []),
}


def build(isa, folder):
    """The command that starts a driver for `isa`."""
    compiler, runner = TOOLCHAINS[isa]
    if platform.machine() != "x86_64":
        pytest.skip("the emulated builds need an x86-64 host")
    for program in compiler[:1] + runner:
        if not shutil.which(program):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    flags = ["-std=c++17", "-ffp-contract=off", "-pthread", f"-DSHOAL_ISA={isa}"]
    sources = [
        HERE / "driver.cpp",
        *(SOURCE / f"{name}.cpp" for name in ("ops", "thread_pool", "channel")),
    ]
    includes = ["-I", SOURCE, "-I", HERE]
    subprocess.run([*compiler, *flags, *includes, *sources, "-o", folder / isa], check=True)
    return [*runner, folder / isa]


class EmulatedKernels(CpuKernels):
    def __init__(self, driver):
        super().__init__(instruction_sets()[0], threads=1)
        self._driver = driver
        self._column_multiple, has_bytes = struct.unpack("<q?", driver.stdout.read(9))
        self.int8_activation_kinds = ("int4", "int8") if has_bytes else ("int4",)
        self.has_matrix_unit = has_bytes  # in each emulated processor
        self.has_spare_adders = self._column_multiple == 64  # for the shapes that AMX leaves

    def record(self, step):
        return step

    def call(self, kernel, *arguments):
        signature = "".join("r" if isinstance(a, float) else "i" for a in arguments)
        write, buffers = self._driver.stdin.write, []
        for text in (kernel, signature):
            write(struct.pack("<q", len(text)) + text.encode())
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                buffers.append(
                    argument.as_strided([argument.numel()], [1]).view(torch.uint8).numpy()
                )
                write(struct.pack("<qq", 0, len(buffers[-1])) + buffers[-1].tobytes())
            elif isinstance(argument, float):
                write(struct.pack("<dq", argument, -1))
            else:
                write(struct.pack("<qq", argument or 0, -1))
        self._driver.stdin.flush()
        for buffer in buffers:
            assert self._driver.stdout.readinto(buffer) == len(buffer), f"{kernel} crashed"
