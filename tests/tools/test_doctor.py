import os
import subprocess
from dataclasses import replace

import pytest
import torch

from shoal.engine.checks.kernel_cases import Sizes
from shoal.engine.checks.kernel_checks import check_kernels
from shoal.kernels.cpu.kernels import CpuKernels, instruction_sets
from shoal.tools.cuda_stack import CudaStack
from tests.cluster.helpers import shoal

SOUND = CudaStack((13, 0), (13, 0), (2, 29, 7), (2, 29, 7), nccl_wheels=(13,))


def test_a_healthy_machine(tiny_folder):
    finished = shoal("doctor", tiny_folder, "--threads", 3)
    rows = {line[:21].strip(): line[22:].strip() for line in finished.stdout.splitlines()}
    assert (finished.returncode, rows["Threads"]) == (0, "3")
    assert rows["Platform"].startswith("cpu")
    assert rows["Kernels"].startswith(f"cpu ({instruction_sets()[0]}")
    assert all(
        float(rows[n].split()[0].replace(",", "")) >= 0 for n in ("Memory bandwidth", "Arithmetic")
    )
    in_bytes = CpuKernels(instruction_sets()[0], threads=1).int8_activation_kinds
    assert sum(row.startswith("ok ") for row in rows.values()) == 57 + len(in_bytes)


@pytest.mark.skipif(bool(torch.version.cuda), reason="needs the CPU build of torch")
def test_a_driver_that_torch_cannot_use(tmp_path):
    source = "int cuDriverGetVersion(int* version) { *version = 12080; return 0; }"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    finished = shoal("doctor", "--device", "cuda", env=environment)
    assert (finished.returncode, finished.stderr) == (1, "")
    assert "the driver supports CUDA 12.8, but torch has none" in finished.stdout
    assert "'cuda' is not available" in finished.stdout


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({}, None),
        ({"torch_cuda": (13, 2), "loaded_nccl": (2, 30, 1)}, None),
        ({"driver": ()}, None),
        ({"driver": (12, 8)}, "update the driver, or install torch for CUDA 12"),
        ({"nccl_wheels": (12, 13)}, "nvidia-nccl-cu12 overwrites"),
        ({"loaded_nccl": (2, 21, 5)}, "reinstall nvidia-nccl-cu13==2.29.7"),
    ],
)
def test_mismatches_of_driver_cuda_and_nccl(changes, advice):
    failures = [each.detail for each in replace(SOUND, **changes).findings() if each.has_failed]
    assert [advice in detail for detail in failures] == [True] * bool(advice)


def test_wrong_and_crashing_kernels_are_named_and_the_rest_still_run():
    class Faulty(CpuKernels):
        def swiglu(self, gate_up):
            return super().swiglu(gate_up) * 1.001

        def attention(self, queries, pages, pattern, batch, blocks=None):
            return super().attention(queries, pages, replace(pattern, window=None), batch, blocks)

        def linear(self, x, weight, bias=None):
            return super().linear(x, weight, bias) + 1e-6 * (len(x) > 100)

        def log_softmax(self, logits):
            return logits * torch.nan

        def embed(self, token_ids, weight):
            raise RuntimeError("illegal memory access")

    findings = check_kernels(Faulty(instruction_sets()[0], 1), torch.bfloat16, Sizes())
    failed = {finding.name: finding.detail for finding in findings if finding.has_failed}
    assert failed.pop("embed") == "RuntimeError: illegal memory access"
    assert failed.keys() == {
        "swiglu",
        "attention, window",
        "log_softmax",
        "linear, exactness",
        "int4, exactness",
    }
