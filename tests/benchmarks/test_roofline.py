"""benchmarks/roofline.py on models' first four layers, against sums made from their configs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.plugins import needs_triton

pytestmark = needs_triton

MODELS = ["Llama-3.1-8B", "Qwen3.5-0.8B", "Qwen3-30B-A3B", "gpt-oss-20b", "DeepSeek-V3"]


@pytest.fixture(scope="module")
def steps():
    script = Path(__file__).parents[2] / "benchmarks/roofline.py"
    command = [sys.executable, script, "--json", "--layers", "4", "--models", *MODELS]
    return {(s["model"], s["batch"]): s for s in json.loads(subprocess.check_output(command))}


def test_a_step_is_one_graph_and_reads_nothing_back(steps):
    assert [(step["graphs"], step["host_reads"]) for step in steps.values()] == [(1, 0)] * 10


@pytest.mark.parametrize("batch", [1, 32])
def test_a_dense_model(steps, batch):
    step = steps["Llama-3.1-8B", batch]
    matrices = 4 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14_336) + 128_256 * 4096
    assert step["weight_bytes"] == 2 * (matrices + batch * 4096)
    assert step["operations"] == 2 * batch * (matrices + 4 * 2 * 512 * 4096)
    moved = step["weight_bytes"] + step["cache_bytes"] + step["other_bytes"]
    assert step["seconds"] == pytest.approx(moved / 2970e9)
    # A layer has four matmuls, two norms, RoPE, attention and SwiGLU.
    in_graph = 4 * 9 + len(["embedding", "attention's schedule", "last norm"])
    inputs, placeholders = 3 * 2, 7  # an input is uploaded, and then copied into its buffer
    sampling = len(
        ["head", "settings", "peaks", "candidates", "draw", "to fp32", "join", "copy back"]
    )
    assert step["launches"] == in_graph + inputs + placeholders + sampling


@pytest.mark.parametrize(("batch", "experts"), [(1, 8), (32, 111.77)])
def test_only_the_chosen_experts_count(steps, batch, experts):
    layer = 2048 * (2 * 4096 + 2 * 512 + 128 + experts * 3 * 768)
    expected = 2 * (4 * layer + (151_936 + batch) * 2048)
    assert steps["Qwen3-30B-A3B", batch]["weight_bytes"] == pytest.approx(expected, rel=1e-4)


def test_quantised_weights_count_with_their_scales(steps):
    experts = 4 * 3 * 2880 * (2880 * 4.25 / 8 + 2)  # a row has a bias
    others = 2 * (2881 * (4096 + 2 * 512 + 32) + 4097 * 2880)
    expected = 4 * (experts + others) + 2 * (201_088 + 1) * 2880
    assert steps["gpt-oss-20b", 1]["weight_bytes"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("model", "each"),
    [  # An attention layer reads its context, and writes one position.
        ("Llama-3.1-8B", 4 * 513 * 2 * 8 * 128 * 2),
        ("gpt-oss-20b", (2 * 513 + 2 * 129) * 2 * 8 * 64 * 2),
        ("DeepSeek-V3", 4 * 513 * (512 + 64) * 2),
        ("Qwen3.5-0.8B", 513 * 2 * 2 * 256 * 2 + 3 * 2 * (16 * 128 * 128 + 3 * 6144) * 4),
    ],
)
def test_only_a_sequences_own_cache_counts(steps, model, each):
    assert [steps[model, batch]["cache_bytes"] for batch in (1, 32)] == [each, 32 * each]
