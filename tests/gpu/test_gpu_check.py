"""benchmarks/gpu_check.py at toy size, where Ray and the built extension can't be imported."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.conftest import PLUGIN, needs_triton

SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu_check.py"
ABSENT = ["ray", "msgspec", "starlette", "uvicorn", "shoal.kernels.cpu._native"]

pytestmark = needs_triton


@pytest.fixture
def gpu_check(tmp_path):
    def run(*flags, sabotage=""):
        hide = f"import os, sys, quick_interpreter\nsys.modules.update(dict.fromkeys({ABSENT}))\n"
        (tmp_path / "sitecustomize.py").write_text(hide + sabotage)
        path = os.pathsep.join([str(tmp_path), str(PLUGIN)])
        environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, SCRIPT, "--toy", *flags]
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)

    return run


@pytest.mark.exhaustive
def test_it_runs_to_its_end(gpu_check):
    finished = gpu_check("--json")
    rows = json.loads(finished.stdout)
    assert [row for row in rows if row["verdict"] == "FAILED"] == []
    assert finished.returncode == 0
    verdicts = {row["name"]: row["verdict"] for row in rows}
    assert verdicts["graph replay against eager, exact"] == "ok"
    assert (verdicts["gloo, tp 2, ep 0"], verdicts["gloo, tp 1, ep 1"]) == ("ok", "ok")
    assert list(verdicts.values()).count("ok") == 105
    assert sum("tokens/s" in row["detail"] for row in rows) == 16


def test_its_collectives(gpu_check):
    finished = gpu_check("--json", "--only", "ranks")
    verdicts = [row["verdict"] for row in json.loads(finished.stdout)]
    assert (finished.returncode, "FAILED" in verdicts) == (0, False)
    assert len(verdicts) >= 4


def test_it_goes_on_past_a_crash(gpu_check):
    sabotage = "if sys.argv[-3:-1] == ['--section', 'kernels bf16']: os._exit(9)"
    finished = gpu_check("--only", "kernels bf16", sabotage=sabotage)
    crashed, *others = finished.stdout.splitlines()
    assert finished.returncode == 1
    assert crashed.split() == [
        "kernels",
        "bf16",
        "FAILED",
        *["its", "process", "ended", "with", "status", "9"],
    ]
    assert len(others) == 25


def test_without_the_device_it_says_so_and_stops(gpu_check):
    finished = gpu_check("--device", "nvidia")
    assert finished.returncode == 1
    assert "Install NVIDIA's driver" in finished.stdout.splitlines()[-1]
