"""The other commands, and the examples."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from shoal import SamplingParams
from shoal.tools.local_server import free_port
from tests.cluster.helpers import error_line, shoal
from tests.tiny import SMOLLM

ROOT = Path(__file__).parents[2]
GREEDY = SamplingParams(max_tokens=12, temperature=0)
GREEDY_FLAGS = ["--max-tokens", 12, "--temperature", 0]


def test_generate(smollm):
    flags = [*GREEDY_FLAGS, "--config", ROOT / "configs/laptop.yaml", "--tensor-parallel-size", 1]
    finished = shoal("generate", SMOLLM, "Fish are", *flags)
    assert (finished.stdout, finished.stderr) == (
        smollm.generate("Fish are", GREEDY)[0].text + "\n",
        "",
    )


def test_a_flag_overrides_the_config_file(smollm_folder):
    flags = ["--config", ROOT / "configs/laptop.yaml", "--max-model-len", 8, *GREEDY_FLAGS]
    assert "maximum context length is 8" in error_line("generate", SMOLLM, "Fish are", *flags)


def test_chat_remembers_until_reset(smollm):
    def reply(*turns):
        messages = [
            {"role": r, "content": t}
            for r, t in zip(["user", "assistant"] * 2, turns, strict=False)
        ]
        return smollm.chat(messages, GREEDY)[0].text

    first = reply("I am Ada.")
    expected = [first, reply("I am Ada.", first, "Who am I?"), reply("Who am I?")]
    finished = shoal(
        "chat", SMOLLM, *GREEDY_FLAGS, input="I am Ada.\nWho am I?\n/reset\nWho am I?\n"
    )
    assert finished.stdout == "\n".join(expected) + "\n"


def test_bench_against_a_url(server):
    sizes = ["--requests", 3, "--prompt-tokens", 8, "--shared-tokens", 32, "--new-tokens", 10]
    summary = json.loads(shoal("bench", "--url", f"{server.url}/v1", *sizes, "--json").stdout)
    counts = [summary[f"{kind}_tokens"] for kind in ("prompt", "cached", "output")]
    assert (summary["model"], counts) == (SMOLLM, [120, 64, 30])
    assert summary["inter_token_latency_ms"].keys() == {"median", "p99"}


@pytest.mark.exhaustive
def test_bench_starts_its_own_server(tiny_folder):
    finished = shoal("bench", tiny_folder, "--workload", "single", "--vocab-size", 200)
    assert "Output tokens        128\n" in finished.stdout


def test_bench_reports_failures(server):
    assert "can't benchmark" in error_line("bench", "--url", f"http://127.0.0.1:{free_port()}")
    assert "answered 404" in error_line("bench", "gpt-4", "--url", server.url)


EXAMPLES = {
    "openai_client.py": "Paris",
    "batch_generate.py": "Tokyo",
    "score_choices.py": "Best: fish",
    "grpo.py": "held out, version 1: reward",
}


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples(server, example):
    environment = os.environ | {"SHOAL_URL": server.url}
    command = [sys.executable, example, *["1"] * (example.name == "grpo.py")]  # one step
    output = subprocess.check_output(command, env=environment, text=True)
    assert EXAMPLES[example.name] in output


@pytest.mark.exhaustive
def test_the_peer_benchmark_runs(server):
    command = [sys.executable, ROOT / "benchmarks/peers.py", "--peer", f"twin={server.url}"]
    command += ["--workload", "single", "--rounds", "1", "--json"]
    report = json.loads(subprocess.check_output(command))
    assert report["workloads"]["single"]["seconds"].keys() == {"shoal", "twin"}


@pytest.mark.exhaustive
def test_the_cluster_check_passes_on_gloo():
    output = subprocess.check_output(
        [sys.executable, ROOT / "benchmarks/cluster_check.py"], text=True
    )
    assert output.startswith("tp 2, ep 2   ok      4 actors over gloo on cpu")
