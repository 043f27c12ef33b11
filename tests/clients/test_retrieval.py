"""The retrieval example, against one server with its three models."""

import sys
from pathlib import Path

import yaml

from shoal.tools.local_server import local_server
from tests.clients.agents import run

ROOT = Path(__file__).parents[2]


def test_the_example_finds_its_answer(tmp_path):
    with local_server(yaml.safe_load((ROOT / "configs/retrieval.yaml").read_text())) as server:
        example = [sys.executable, ROOT / "examples/retrieval/answer.py"]
        finished = run(example, tmp_path, SHOAL_URL=server.url)
    print(finished.stdout)
    source, _, answer = finished.stdout.partition("Answer:")
    assert ("9:15" in source, "9:15" in answer) == (True, True), finished.stderr
