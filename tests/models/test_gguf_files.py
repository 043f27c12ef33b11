"""Finding GGUF models, refusing bad ones, and telling one from another."""

import json
import struct

import gguf
import numpy as np
import pytest
import transformers

from shoal import LLM, ShoalError
from shoal.batch.config import BatchConfig
from shoal.batch.fingerprints import model_digest
from shoal.config import EngineConfig
from shoal.engine.engine_spec import EngineSpec
from shoal.models.files import weight_files
from shoal.models.hub import find_model, pin_revisions
from tests.models.gguf_files import finish, write_gguf
from tests.models.hub_server import NAME, running_hub
from tests.models.test_gguf import build


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def model():
    return build("qwen2", num_hidden_layers=1)


@pytest.fixture
def path(tmp_path, model):
    return write_gguf(model, tmp_path / "model.gguf", "Q8_0")


@pytest.fixture
def parts(tmp_path, model):
    write_gguf(model, tmp_path / "m.gguf", "Q8_0", split_max_tensors=7, small_first_shard=True)
    return sorted(tmp_path.glob("m-*.gguf"))


def resolve(model, **options):
    return EngineSpec.resolve(EngineConfig(model=str(model), **options))


def identities(model, **options):
    batch = BatchConfig.parse({"model": str(model), "input": "in", "output": "o.jsonl"} | options)
    return resolve(model, **options).fingerprint(64), model_digest(batch)


def flip_a_weight(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("size", [6, 30, 700, 5000, -1])
def test_a_truncated_file(path, size):
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ShoalError, match=r"model\.gguf is truncated"):
        LLM(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"GGUF", b"<htm", "is not a GGUF file: it begins with b'<htm"),
        (b"GGUF\3\0\0\0", b"GGUF\x09\0\0\0", "corrupt, or of a newer format: .* version 9"),
        (b"GGUF\3\0\0\0", b"GGUF\0\0\0\3", "is big-endian"),
        (b"block_count\4", b"block_count\x63", "is corrupt"),
        (b"count\4\0\0\0", b"count\x09\0\0\0\4\0\0\0huge", "corrupt.* an array .* claims"),
        (b"block_count", b"block_xxxxx", "qwen2: block_count: is missing"),
        (b"blk.0.ffn_up", b"blk.0.ffn_xx", r"the tensor blk\.0\.ffn_xx\.weight is not supported"),
        (b"blk.0.ffn_up", b"blk.1.ffn_up", r"blk\.1\.ffn_up\.weight is not supported"),
        (b"length\4\0\0\0" + struct.pack("<I", 96), b"length\4\0\0\0\x80\0\0\0", "has shape"),
    ],
)
def test_a_corrupt_file(path, old, new, message):
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(ShoalError, match=message):
        LLM(path)


@pytest.mark.parametrize(
    ("arch", "kind", "message"),
    [
        ("phi2", "model", "general.architecture: 'phi2' is not supported; only llama, qwen2, "),
        ("clip", "mmproj", "is a multimodal projector"),
        ("clip", None, "is a multimodal projector"),
        ("llama", "adapter", "is a LoRA adapter"),
        ("llama", "imatrix", "general.type: 'imatrix' is not supported"),
    ],
)
def test_other_kinds_of_file(tmp_path, arch, kind, message):
    writer = gguf.GGUFWriter(tmp_path / "other.gguf", arch)
    if kind:
        writer.add_type(kind)
    with pytest.raises(ShoalError, match=message):
        LLM(finish(writer))


def test_other_types_are_named(tmp_path, model):
    def add(writer):
        kind = gguf.GGMLQuantizationType.Q3_K
        writer.add_tensor("output.weight", np.zeros((2, 110), "u1"), raw_dtype=kind)

    with pytest.raises(
        ShoalError, match=r"Q3_K \(as in output.weight\) is not supported; only F32"
    ):
        LLM(write_gguf(model, tmp_path / "model.gguf", edit=add))


def test_experts_whose_gates_and_ups_differ(tmp_path):
    path = write_gguf(build("mixtral"), tmp_path / "m.gguf", {"up_exps": "Q8_0", "": "Q4_0"})
    with pytest.raises(ShoalError, match=r"gate_exps.weight \(Q4_0\) and .* \(Q8_0\) run as one"):
        LLM(path)


def test_what_is_missing_is_named(tmp_path, parts):
    with pytest.raises(ShoalError, match=r"file .*/absent\.gguf is missing"):
        LLM("absent.gguf")
    with pytest.raises(ShoalError, match=r"name a GGUF file, such as .*m-00001-of-00003\.gguf"):
        LLM(tmp_path)
    renamed = parts[1].rename(tmp_path / "renamed.gguf")
    with pytest.raises(
        ShoalError, match=r"part 2 of 3 of the model, .*00002-of-00003.gguf, is mis"
    ):
        LLM(parts[0])
    with pytest.raises(ShoalError, match="is part 2 of 3, but isn't named so"):
        LLM(renamed)


def test_a_folder_of_files_suggests_a_model(tmp_path):
    for name in ("mmproj-F16.gguf", "qwen.GGUF"):
        (tmp_path / name).touch()
    with pytest.raises(ShoalError, match=r"name a GGUF file, such as .*qwen\.GGUF"):
        find_model(str(tmp_path))


def test_a_file_of_floats_is_updated_from_a_checkpoint(tmp_path, model):
    model.save_pretrained(tmp_path / "step")
    with LLM(write_gguf(model, tmp_path / "model.gguf")) as llm:
        assert llm.update_weights(tmp_path / "step") == 1


def test_transformers_reads_the_count_of_experts(tmp_path):
    folder = find_model(str(write_gguf(build("qwen3_5_moe"), tmp_path / "model.gguf")))
    assert transformers.AutoConfig.from_pretrained(folder).num_experts == 5


def test_a_file_is_known_by_its_bytes_and_not_its_place(tmp_path, path):
    before = identities(path)
    moved = path.rename(tmp_path / "sha256-of-a-blob")
    assert identities(moved) == before
    flip_a_weight(moved)
    assert not set(identities(moved)) & set(before)


def test_a_pinned_digest_covers_every_part(parts):
    pinned = f"sha256:{resolve(parts[0]).weights.digest}"
    parts[0].write_bytes(parts[0].read_bytes() + b"\0")  # it has only metadata
    with pytest.raises(ShoalError, match="have changed"):
        resolve(parts[0], revision=pinned)


def test_a_cache_that_cannot_be_written(tmp_path, path):
    (tmp_path / "cache").write_text("")
    assert weight_files(find_model(str(path))) == [path]


def test_sampling_defaults_and_end_tokens(tmp_path, model):
    def add(writer):
        writer.add_sampling_temp(0.7)
        writer.add_sampling_top_k(20)
        writer.add_eos_token_id(5)
        writer.add_eot_token_id(9)

    folder = find_model(str(write_gguf(model, tmp_path / "model.gguf", edit=add)))
    generation = json.loads((folder / "generation_config.json").read_text())
    assert generation == {"temperature": 0.7, "top_k": 20, "eos_token_id": [5, 9]}


@pytest.fixture
def hub(tmp_path, model):
    (repository := tmp_path / "repository").mkdir()
    (repository / "Q8_0").mkdir()
    write_gguf(model, repository / "Q8_0/Model-Q8_0.gguf", "Q8_0", split_max_tensors=7)
    for name in ("Model-Q4_0", "Model.BF16", "Model-UD-Q4_0", "A-Q5_0", "B-Q5_0"):
        write_gguf(model, repository / f"{name}.gguf", "Q4_1" if "UD" in name else name[-4:])
    (repository / "mmproj-F16.gguf").write_bytes(b"GGUF")
    with running_hub(tmp_path / "hub") as server:
        server.push(repository)
        yield server


def test_a_quant_on_the_hub_is_downloaded_once(hub):
    config = pin_revisions(EngineConfig(model=f"{NAME}:q8_0"))
    assert config.revision == hub.branches["main"]
    with LLM(config.model) as llm:
        names = [path.name for path in weight_files(llm.folder)]
    assert names == [f"Model-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    assert {path.split("/")[-1] for path in hub.requests if "resolve" in path} == set(names)
    hub.requests.clear()
    LLM(config.model).close()
    assert not hub.requests


def test_quants_of_one_commit_are_told_apart(hub):
    quants = ("UD-Q4_0", "Q4_0", "BF16", "A-Q5_0.gguf")
    found = [identities(f"{NAME}:{quant}") for quant in quants]
    assert len({each for pair in found for each in pair}) == 2 * len(quants)


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        (":F16", "has no F16 at commit .*; it has BF16, Q4_0, Q5_0, Q8_0, UD-Q4_0$"),
        (":Q5_0", "several models in Q5_0: A-Q5_0.gguf, B-Q5_0.gguf"),
        ("", f"For GGUF, add the type, as in {NAME}:Q4_K_M"),
        ("x:Q4_0", "nor on Hugging Face"),
    ],
)
def test_what_a_repository_lacks(hub, suffix, message):
    with pytest.raises(ShoalError, match=message):
        find_model(NAME + suffix)


def test_a_quant_in_a_folder_of_its_name_is_found_in_the_cache(hub):
    folder = find_model(f"{NAME}:Q8_0")
    hub.requests.clear()
    assert find_model(f"{NAME}:Q8_0") == folder
    assert not hub.requests
