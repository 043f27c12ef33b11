"""benchmarks/gpu_check.py at toy size, from a bare checkout with only the packages it names."""

import json
import os
import subprocess

import psutil
import pytest

from tests.gpu.bare import copy_checkout, make_environment
from tests.gpu.plugins import PLUGIN, needs_triton

PACKAGES = ["torch", "triton", "transformers", "pydantic"]
STAGES = ["machine", "accuracy", "kernels bf16", "replay", "speed"]
STAGES += [f"replay {proposer}" for proposer in ("mtp", "draft", "ngram")]
STAGES += [f"kernels {dtype} exact" for dtype in ("bf16", "fp16", "fp32")]
STAGES += ["sparse DeepSeek-V3.2", "sparse DeepSeek-V4-Flash"]
SPEEDS = ["operations", "exact", "fp8", "cold tier", "int4", "transformers"]
SPEEDS += ["Qwen3-30B-A3B", "gpt-oss-20b", "Qwen3.5-0.8B"]
STAGES += ["ranks", *(f"speed {name}" for name in SPEEDS)]
# In place of a stage: notes that it began, writes a row, meets its fate, and ends.
QUICK_STAGES = """
import json, os, signal, subprocess, sys, time
if "--stage" in sys.argv:
    stage, path = sys.argv[-2:]
    print(stage, file=open("began", "a"), flush=True)
    row = dict(name=stage, verdict="ok", detail="")
    print(json.dumps(row), file=open(path, "a"), flush=True)
    exec({fates}.get(stage, ""))
    os._exit(0)
"""

pytestmark = needs_triton


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    copy_checkout(folder)
    return [make_environment(folder / "venv", PACKAGES), folder / "benchmarks/gpu_check.py"]


@pytest.fixture
def gpu_check(bare, tmp_path):
    def run(*flags, fates=None):
        start = "import quick_interpreter" if fates is None else QUICK_STAGES.format(fates=fates)
        (tmp_path / "sitecustomize.py").write_text(start)
        path = os.pathsep.join([str(tmp_path), str(PLUGIN)])
        environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
        environment["PYTHONDONTWRITEBYTECODE"] = "1"  # sitecustomize changes between runs
        command = [*bare, "--toy", "--json", *flags]
        (tmp_path / "began").write_text("")
        finished = subprocess.run(command, env=environment, cwd=tmp_path, stdout=subprocess.PIPE)
        finished.rows = json.loads(finished.stdout or "[]")
        finished.failed = {
            r["name"]: r["detail"] for r in finished.rows if r["verdict"] == "FAILED"
        }
        finished.began = set((tmp_path / "began").read_text().splitlines())
        return finished

    return run


def test_the_environment_is_bare(bare):
    code = """from importlib import metadata, util
print(*filter(util.find_spec, ["torch", "ray", "llguidance", "psutil", "msgspec", "shoal"]))
print(*metadata.distributions(name="shoal"))"""
    assert subprocess.check_output([bare[0], "-I", "-c", code], text=True) == "torch\n\n"


@pytest.mark.exhaustive
def test_it_runs_to_its_end(gpu_check):
    finished = gpu_check("--seconds", "2000")
    assert (finished.returncode, finished.failed) == (0, {})
    verdicts = {row["name"]: row["verdict"] for row in finished.rows}
    assert verdicts["graph replay against eager, exact"] == "ok"
    assert verdicts["gloo, tp 2, ep 0, symmetric memory"] == "ok"
    assert list(verdicts.values()).count("ok") == 247
    assert sum("tokens/s" in row["detail"] for row in finished.rows) == 7 * 6 + 4
    assert sum("as fast as torch" in row["detail"] for row in finished.rows) == 25


def test_a_stage_that_starts_engines(gpu_check):
    """Every stage's process imports the modules of all."""
    finished = gpu_check("--only", "accuracy")
    assert (finished.returncode, finished.failed, len(finished.rows)) == (0, {}, 2)


def test_ranks_share_a_device_if_they_must(gpu_check, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    finished = gpu_check("--only", "ranks")
    assert (finished.returncode, finished.failed) == (0, {})
    assert [row["verdict"] for row in finished.rows] == ["", *["ok"] * 4, "", *["ok"] * 9]
    assert all(row["detail"].endswith("(2 workers shared one device)") for row in finished.rows)


def test_what_the_slow_stages_import_on_first_use(bare, tiny_folder):
    code = f"""from shoal import LLM, SamplingParams
llm = LLM({str(tiny_folder)!r}, kernels="reference", load_format="dummy", quantization="int4")
params = SamplingParams(max_tokens=2, ignore_eos=True, top_p=0.9, logit_bias={{7: 1}}, logprobs=1)
print(len(llm.generate([5], params)[0].token_ids))"""
    assert subprocess.check_output([bare[0], "-c", code], cwd=bare[1].parents[1]) == b"2\n"


def test_without_the_device_it_says_so_and_stops(gpu_check):
    finished = gpu_check("--device", "nvidia")
    assert finished.returncode == 1
    assert "Install NVIDIA's driver" in finished.rows[-1]["detail"]


def test_it_goes_on_past_a_crash_and_resumes_there(gpu_check):
    finished = gpu_check(fates={"accuracy": "os._exit(9)"})
    assert (finished.returncode, finished.began) == (1, set(STAGES))
    assert finished.failed == {"accuracy": "its process ended with status 9"}
    assert len(finished.rows) == len(STAGES) + 1  # the row from before the crash is kept

    assert gpu_check("--resume", "--device", "other", fates={}).returncode == 2
    finished = gpu_check("--resume", fates={})
    assert (finished.returncode, finished.began) == (0, {"accuracy"})
    assert sorted(row["name"] for row in finished.rows) == sorted(STAGES)


def test_a_stage_that_hangs_is_ended_with_its_children(gpu_check, tmp_path):
    hang = "child = subprocess.Popen(['sleep', '600']); open('pid', 'w').write(str(child.pid))"
    fates = {"speed": f"{hang}; time.sleep(600)"}
    finished = gpu_check("--only", "speed", "--seconds", "20", fates=fates)
    assert (list(finished.failed), len(finished.began)) == (["speed"], 1 + len(SPEEDS))
    assert "ran out of time" in finished.failed["speed"]
    children = (each for each in psutil.process_iter(["status"]) if each.info["status"] != "zombie")
    assert int((tmp_path / "pid").read_text()) not in [each.pid for each in children]


def test_a_run_that_is_killed_keeps_the_stages_that_ended(gpu_check):
    assert gpu_check(fates={"speed": "os.kill(os.getppid(), signal.SIGKILL)"}).returncode == -9
    assert gpu_check("--resume", fates={}).began == set(STAGES[4:])
