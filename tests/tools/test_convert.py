"""`shoal convert`. Its results are read back by transformers and compressed-tensors too."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from shoal import LLM, ShoalError
from shoal.config import EngineConfig
from shoal.engine.engine_spec import EngineSpec
from shoal.models.quantization.quantise import PACKINGS, quantise
from shoal.tools import convert as converter
from shoal.tools import int4_calibration as calibration
from shoal.tools.int4_calibration import calibrate
from tests.cluster.helpers import error_line, shoal
from tests.models.zoo import build, save
from tests.tiny import (
    copy_tokenizer,
    load_reference,
    logit_error,
    random_tokens,
    reference_logits,
    write_llama,
    write_pickles,
)

PROMPT = random_tokens(40)
WHOLE_GROUPS = {"hidden_size": 96, "intermediate_size": 64}


def convert(source, target, calibration=None, **options):
    converter.convert(EngineConfig(model=str(source), **options), target, calibration)
    return target


def test_pickles_become_shards_of_another_type(tiny_folder, tiny_copy, tmp_path, monkeypatch):
    write_pickles(tiny_copy, "sharded")
    monkeypatch.setattr(converter, "SHARD_BYTES", 50_000)
    result = convert(tiny_copy, tmp_path / "new" / "model", dtype="bf16")
    assert len(list(result.glob("model-*-of-*.safetensors"))) == 4
    assert [path.name for path in result.glob("*.bin*")] == []
    assert json.loads((result / "config.json").read_text())["dtype"] == "bfloat16"
    written = {k: v for path in result.glob("*.safetensors") for k, v in load_file(path).items()}
    original = load_file(tiny_folder / "model.safetensors")
    torch.testing.assert_close(
        written, {k: v.bfloat16() for k, v in original.items()}, rtol=0, atol=0
    )
    assert logit_error(LLM(result).logits(PROMPT), reference_logits(result, PROMPT)) < 0.005


@pytest.mark.parametrize("kind", ["int8", "int4", "fp8", "w8a8"])
def test_quantised_layouts_are_the_standard_ones(tmp_path, kind):
    source = write_llama(tmp_path / "source", attention_bias=True, **WHOLE_GROUPS)
    result = convert(source, tmp_path / "result", quantization=kind)
    logits = LLM(result).logits(PROMPT)
    assert torch.equal(logits, LLM(source, quantization=kind).logits(PROMPT))
    # Their reader rounds W8A8's activations in steps of its own, so compare the weights there.
    same = {"model": source, "quantization": "int8"} if kind == "w8a8" else {"model": result}
    weights_only = LLM(**same, int8_compute=False).logits(PROMPT)
    theirs = load_reference(result)
    theirs(torch.tensor([PROMPT]))  # unpacks
    for module in theirs.modules():
        module.quantization_enabled = False
    assert logit_error(weights_only, reference_logits(theirs, PROMPT)) < 0.005


@pytest.mark.parametrize(
    ("name", "is_as_published", "width"),
    [("granitemoe", True, 64), ("granitemoe", False, 40), ("mixtral", False, 64)],
)
def test_stacked_experts_become_modules_of_their_own(tmp_path, name, is_as_published, width):
    model = build(name, hidden_size=96, intermediate_size=width)
    source = save(name, model, tmp_path / "source", save_original_format=is_as_published)
    result = convert(source, tmp_path / "result", quantization="int8")
    assert torch.equal(LLM(result).logits(PROMPT), LLM(source, quantization="int8").logits(PROMPT))
    if name == "granitemoe":
        scales = load_file(result / "model.safetensors")[
            "model.layers.1.block_sparse_moe.experts.4.up_proj.weight_scale"
        ]
        assert scales.shape == (width, 1)
    if width % 32:  # then only the down projections stay as they are
        result = convert(source, tmp_path / "mixed", quantization="int4")
        dtype = load_file(source / "model.safetensors")["model.embed_tokens.weight"].dtype
        for key, weight in model.model.layers.state_dict().items():
            if weight.ndim > 1 and weight.shape[-1] != width and "router" not in key:
                rows = quantise(weight.flatten(0, -2).to(dtype), PACKINGS["int4"])
                weight.copy_(rows.values().view_as(weight))
        ours = LLM(result, int8_compute=False).logits(PROMPT)
        assert logit_error(ours, reference_logits(model, PROMPT)) < 0.005


def test_matrices_without_whole_groups_stay_as_they_are(tmp_path):
    result = convert(
        write_llama(tmp_path / "source", hidden_size=96), tmp_path / "result", quantization="int4"
    )
    ignored = json.loads((result / "config.json").read_text())["quantization_config"]["ignore"]
    assert ignored == ["lm_head", *(f"model.layers.{index}.mlp.down_proj" for index in (0, 1))]
    logits = LLM(result, int8_compute=False).logits(PROMPT)
    assert logit_error(logits, reference_logits(result, PROMPT)) < 0.005


@pytest.mark.parametrize("name", ["qwen2, window off", "granitemoe", "mixtral", "deepseek_v3"])
def test_calibrations_scales_leave_the_unrounded_model_the_same(
    tmp_path, smollm_folder, pytestconfig, name
):
    folder = save(name, build(name, vocab_size=49_152), tmp_path)
    copy_tokenizer(smollm_folder, folder)
    before = LLM(folder).logits(PROMPT)
    rescaling = calibrate(
        EngineSpec.resolve(EngineConfig(model=str(folder))), pytestconfig.rootpath / "README.md"
    )
    assert max(float(scales.max() / scales.min()) for scales in rescaling.columns.values()) > 1.2
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {k: rescaling.apply(k, v).clone() for k, v in tensors.items()}, folder / "model.safetensors"
    )
    assert logit_error(LLM(folder).logits(PROMPT), before) < 0.005


@pytest.mark.exhaustive
def test_calibration_helps_a_real_model(smollm, smollm_folder, tmp_path, pytestconfig):
    docs = pytestconfig.rootpath / "docs"
    flags = ["--quantization", "int4", "--calibration", docs / "architecture.md"]
    assert shoal("convert", smollm_folder, tmp_path / "result", *flags).stdout.startswith(
        "Wrote 118 MB"
    )
    tokens = smollm.encode((docs / "install.md").read_text())[:400]
    truth = smollm.logits(tokens).log_softmax(dim=1)

    def divergence(llm):
        return float(
            (truth.exp() * (truth - llm.logits(tokens).log_softmax(dim=1))).sum(dim=1).mean()
        )

    assert divergence(LLM(tmp_path / "result")) < 0.9 * divergence(
        LLM(smollm_folder, quantization="int4")
    )


def test_it_never_writes_over_anything(tiny_copy, tmp_path):
    (tmp_path / "link").symlink_to(tiny_copy)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "notes.txt").write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    assert "the model's own folder" in error_line("convert", tiny_copy, tmp_path / "link")
    for target, words in [
        (tiny_copy / "inside", "own folder"),
        (tmp_path / "taken", "already exists"),
    ]:
        with pytest.raises(ShoalError, match=words):
            convert(tiny_copy, target)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_failure_leaves_nothing(tiny_copy, tmp_path, monkeypatch):
    tensors = {k: v.clone() for k, v in load_file(tiny_copy / "model.safetensors").items()}
    tensors["model.norm.weight"][0] = 1e6
    save_file(tensors, tiny_copy / "model.safetensors")
    monkeypatch.setattr(converter, "SHARD_BYTES", 10_000)
    with pytest.raises(ShoalError, match=r"model\.norm\.weight .* aren't finite in torch\.float16"):
        convert(tiny_copy, tmp_path / "result", dtype="fp16")
    assert list(tmp_path.iterdir()) == [tiny_copy]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "can't read"),
        (b"Too short.", "too short"),
        (b"caf\xe9 " * 99, "not UTF-8"),
        (b"a\0" * 999, "NUL"),
    ],
)
def test_bad_calibration_text(smollm_folder, tmp_path, content, words):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(ShoalError, match=words):
        convert(smollm_folder, tmp_path / "result", tmp_path / "text", quantization="int4")
    assert not (tmp_path / "result").exists()


def test_calibration_reads_the_named_encoding_and_obeys_tokenizer_json(smollm_folder, tmp_path):
    text = "Café steps:\n\n1. Mix\n" * 12
    (path := tmp_path / "text").write_text(text, encoding="cp1252")
    spec = EngineSpec.resolve(EngineConfig(model=str(smollm_folder)))
    with pytest.raises(ShoalError, match=r"not UTF-8 .* --encoding"):
        calibrate(spec, path)
    expected = Tokenizer.from_file(str(smollm_folder / "tokenizer.json")).encode(text).ids
    assert calibration._windows(spec, path, "cp1252") == [expected]


def test_what_cannot_be_converted(tiny_folder, tmp_path):
    with pytest.raises(ShoalError, match="only for --quantization int4"):
        convert(tiny_folder, tmp_path / "result", tmp_path / "text", quantization="int8")
