"""Downloads, revisions, and the digest that tells two sets of weights apart."""

import hashlib
import os
import shutil
import time
from itertools import islice

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer as Backend
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from shoal import LLM, ShoalError
from shoal.config import EngineConfig
from shoal.engine.engine_spec import EngineSpec
from shoal.frontend.tokenizer import Tokenizer
from shoal.models.hub import find_model
from shoal.tools.convert import convert
from shoal.tools.doctor import run_checks
from tests.models.hub_server import NAME, running_hub
from tests.models.zoo import build, save
from tests.tiny import edit_json, write_fine_tunes

TEMPLATES = {"default": "{{ 'plain' }}", "tool_use": "{{ 'with tools' }}"}


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path / "cache") as hub:
        yield hub


@pytest.fixture
def published(tiny_copy):
    backend = Backend(WordLevel({"?": 0, "fish": 1}, unk_token="?"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATES)
    tokenizer.save_pretrained(tiny_copy)
    assert (tiny_copy / "additional_chat_templates/tool_use.jinja").exists()
    return tiny_copy


def double_the_head(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: each * (1 + (name == "lm_head.weight")) for name, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def cache_as_transformers_does_for_a_model():
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(NAME, name)


def test_a_cache_with_only_the_weights_is_completed_once(hub, published):
    hub.push(published)
    cache_as_transformers_does_for_a_model()
    assert (find_model(NAME) / "tokenizer.json").exists()
    hub.requests.clear()
    assert LLM(NAME).encode("fish") == [1]
    assert hub.requests == []


@pytest.mark.parametrize("has_a_list_of_files", [True, False])
def test_a_cache_that_cannot_be_completed_says_so(
    hub, published, monkeypatch, caplog, has_a_list_of_files
):
    hub.push(published)
    cache_as_transformers_does_for_a_model()
    if has_a_list_of_files:
        huggingface_hub.snapshot_download(NAME, allow_patterns="config.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    if has_a_list_of_files:
        with pytest.raises(ShoalError, match=r"cached copy of owner/model lacks .*tokenizer\.json"):
            find_model(NAME)
    else:  # the model may have none
        find_model(NAME)
        assert "which lacks a tokenizer" in caplog.text


def test_a_whole_cache_needs_no_network(hub, published, monkeypatch, caplog):
    hub.push(published)
    folder = find_model(NAME)
    shutil.rmtree(folder.parents[1] / "trees")  # as an older client leaves it
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert (find_model(NAME), caplog.text) == (folder, "")


@pytest.mark.parametrize("step", ["downloading", "converting"])
def test_named_templates_are_kept(hub, published, tmp_path, step):
    if step == "downloading":
        hub.push(published)
        folder = find_model(NAME)
    else:
        convert(EngineConfig(model=str(published)), folder := tmp_path / "converted")
    assert Tokenizer.load(folder).chat_template(with_tools=True) == TEMPLATES["tool_use"]


def test_a_revision_chooses_the_weights_and_download_dir_their_place(
    hub, tiny, tiny_copy, tmp_path
):
    old, expected = hub.push(tiny_copy, "old"), tiny.logits([5, 6])
    hub.push(double_the_head(tiny_copy))
    for revision, factor in ((None, 2), ("old", 1), (old, 1)):
        llm = LLM(NAME, revision=revision, download_dir=tmp_path / "elsewhere")
        assert torch.equal(llm.logits([5, 6]), expected * factor)
    assert not (tmp_path / "cache").exists()
    with pytest.raises(ShoalError, match="has no branch, tag or commit 'absent'"):
        LLM(NAME, revision="absent")


def test_the_doctor_and_refusals_download_no_weights(hub, tmp_path):
    folder = save("qwen3_5", build("qwen3_5"), tmp_path / "model")
    hub.push(folder)
    rows = {each.name: each for each in islice(run_checks(EngineConfig(model=NAME), True), 9)}
    assert rows["Family"].detail.startswith("qwen3_5, 3 layers, wrapped: only its text model runs")
    assert (rows["Model"].verdict, "MiB is state" in rows["Needs"].detail) == ("ok", True)
    with pytest.raises(ShoalError, match="only 6 query heads"):
        EngineSpec.resolve(EngineConfig(model=NAME, tp=7))

    edit_json(folder / "config.json", model_type="qwen9")
    hub.push(folder, "later")
    [*_, last] = run_checks(EngineConfig(model=NAME, revision="later"), True)
    assert (last.verdict, "'qwen9' is not supported" in last.detail) == ("FAILED", True)
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


@pytest.mark.parametrize("role", ["model", "speculate"])
def test_a_replica_that_starts_later_loads_the_same_commit(
    hub, tiny_folder, tiny_copy, tmp_path, role
):
    first = hub.push(tiny_copy)
    config = LLM(**{"model": tiny_folder, role: NAME}).config
    hub.push(double_the_head(tiny_copy))
    shutil.rmtree(tmp_path / "cache")  # it is on a new node
    LLM(**config.model_dump())
    assert [path.name for path in tmp_path.glob("cache/*/snapshots/*")] == [first]


def test_an_application_gives_its_replicas_a_commit(hub, tiny_copy, monkeypatch, caplog):
    from shoal.cluster import app

    commit = hub.push(tiny_copy)
    monkeypatch.setattr(app.placement, "warn_of_shortage", lambda *_: None)  # it asks the cluster
    monkeypatch.setattr(app, "assemble", lambda configs, *_, **__: configs[0].model_dump())
    assert app.build({"model": NAME, "device": "cpu"}).get("revision") == commit
    assert app.build({"model": "owner/private", "device": "cpu"})["revision"] is None
    assert "Set revision to a commit" in caplog.text


def test_two_fine_tunes_share_no_pages(tmp_path):
    first, second = write_fine_tunes(tmp_path)
    copy = shutil.copytree(first, tmp_path / "copy")
    first, second, copy = (
        EngineSpec.resolve(EngineConfig(model=str(folder))).fingerprint(64)
        for folder in (first, second, copy)
    )
    assert first == copy != second


def test_a_folder_can_be_pinned_to_its_digest(tiny_copy):
    digest = "sha256:" + EngineSpec.resolve(EngineConfig(model=str(tiny_copy))).weights.digest
    LLM(tiny_copy, revision=digest)
    with pytest.raises(ShoalError, match=f"have changed: they are sha256:.*, not {digest}"):
        LLM(double_the_head(tiny_copy), revision=digest)


def test_a_file_is_read_once_unless_it_changes(tmp_path, monkeypatch):
    from shoal.models.loading import digests

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(digests, "_LEAST_CACHED_BYTES", 0)
    monkeypatch.setattr(digests, "_CLOCK_TICK_SECONDS", 0.02)
    reads, read, path = [], digests._read_digest, tmp_path / "weights"
    monkeypatch.setattr(digests, "_read_digest", lambda path: reads.append(path) or read(path))
    for content in (b"one", b"two"):
        path.write_bytes(content)
        os.utime(path, (1, 1))  # as an archive or a copy may set it
        time.sleep(0.03)
        found = {digests.file_digest(path) for _ in range(3)}
        assert found == {hashlib.sha256(content).hexdigest()}
    assert len(reads) == 2


def test_a_downloaded_file_is_known_by_its_name_until_it_is_edited(hub, tiny_copy):
    from shoal.models.loading.digests import file_digest, hub_digest

    hub.push(tiny_copy)
    path = find_model(NAME) / "model.safetensors"
    assert hub_digest(path) == hashlib.sha256(path.read_bytes()).hexdigest()
    time.sleep(0.02)
    path.write_bytes(b"edited")
    assert file_digest(path) == hashlib.sha256(b"edited").hexdigest()
