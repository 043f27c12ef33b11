import importlib.util
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from shoal import LLM
from shoal.models.hub import find_model
from tests.frontend.chat.templates import write_tagged_tokenizer
from tests.gpu.plugins import PLUGIN, needs_triton
from tests.tiny import SMOLLM, write_llama

if importlib.util.find_spec("triton"):
    importlib.import_module("tests.gpu.plugin.quick_interpreter")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# `--fast` leaves out what starts Ray, runs a real model, interprets, emulates or waits on timers,
# and the longest sweeps.
SLOW_PATHS = """
    batch/test_on_ray.py batch/test_resume.py benchmarks cluster distributed
    frontend/chat/test_real_templates.py frontend/chat/test_call_grammars.py
    frontend/test_grammars.py frontend/test_tokenizers.py models/test_published.py
    models/test_quantised.py models/test_releases.py protocols/test_properties.py router/http
    router/routing/test_load.py router/routing/test_failover.py router/routing/test_upgrades.py
    router/routing/test_weight_update.py test_image.py tools
"""
SLOW_FIXTURES = {"smollm"}
SLOW_WORDS = (
    "triton",
    "emulated",
    "any_drafts",
    "compare_finds",
    "padded_graphs",
    "bounded_number",
)


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="run only the quick tests")


def pytest_ignore_collect(collection_path, config):
    is_slow = any(collection_path == Path(__file__).parent / path for path in SLOW_PATHS.split())
    return (is_slow and config.getoption("fast")) or None


def is_slow(item):
    is_marked = needs_triton.mark in item.own_markers
    is_named = any(word in item.nodeid for word in SLOW_WORDS)
    return is_marked or is_named or SLOW_FIXTURES & set(item.fixturenames)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A folder's tests share servers, builds and models, so one worker takes them all."""
    if config.getoption("fast"):
        items[:] = [item for item in items if not is_slow(item)]
    items.sort(key=lambda item: item.path.parent.name != "cluster")  # the longest, so it goes first
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name))
        if item.get_closest_marker("exhaustive") and not os.environ.get("EXHAUSTIVE"):
            item.add_marker(pytest.mark.skip(reason="slow: set EXHAUSTIVE=1"))


@pytest.fixture(scope="session")
def smollm_folder():
    return find_model(SMOLLM)


@pytest.fixture(scope="session")
def smollm(smollm_folder):
    with LLM(smollm_folder, kernels="cpu") as llm:
        yield llm


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random model with no tokenizer. Don't change it: use `tiny_copy`."""
    return write_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tagged_folder(tmp_path_factory, smollm_folder):
    """A random model whose tokenizer has every family's tags, and whose embedding is padded."""
    folder = tmp_path_factory.mktemp("tagged")
    size = write_tagged_tokenizer(smollm_folder, folder)
    return write_llama(folder, vocab_size=size + 500, max_position_embeddings=2048)


@pytest.fixture
def tiny_copy(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    with LLM(tiny_folder, kernels="cpu") as llm:
        yield llm


@pytest.fixture
def imitation(monkeypatch):
    """The plug-in, installed. While it is, `device="auto"` means its device."""
    monkeypatch.syspath_prepend(PLUGIN)
    module = importlib.import_module("imitation")
    module.reset()
    return module


@pytest.fixture
def padded_cpp(imitation, monkeypatch):
    """The C++ kernels, which are quick and exact, under an accelerator's way of running."""
    monkeypatch.setattr("shoal.kernels.cpu.kernels.CpuKernels.captures_graphs", True)
    return lambda folder, **options: LLM(folder, device="imitation", kernels="cpu", **options)


@pytest.fixture
def free_drafts(monkeypatch):
    """So that what is drafted doesn't depend on this machine's speed."""
    monkeypatch.setattr("shoal.engine.spec_decode.spec_decoder.StepCosts.rate", 0)
