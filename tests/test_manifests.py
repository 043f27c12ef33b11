"""The parts of k8s/ that are made from configs/."""

import runpy
import shutil
from pathlib import Path

import pytest

from shoal import ShoalError

ROOT = Path(__file__).parents[1]
generated_files = runpy.run_path(str(ROOT / "scripts/manifests.py"))["generated_files"]


def stale(root):
    files = generated_files(root)
    return [str(path.relative_to(root)) for path, text in files.items() if path.read_text() != text]


@pytest.fixture
def copy(tmp_path):
    for name in ("configs", "k8s"):
        shutil.copytree(ROOT / name, tmp_path / name)
    return tmp_path


def test_the_manifests_have_the_configs_settings():
    assert stale(ROOT) == [], "run `make manifests`"


def test_a_changed_config_is_noticed(copy):
    with (copy / "configs/one-gpu.yaml").open("a") as config:
        config.write("max_num_seqs: 8\n")
    assert stale(copy) == ["k8s/overlays/one-gpu/model.yaml"]


def test_a_key_is_kept_out_of_the_manifests(copy):
    with (copy / "configs/cpu.yaml").open("a") as config:
        config.write("api_key: secret\n")
    with pytest.raises(ShoalError, match="put it in the Secret"):
        generated_files(copy)
