"""Packages that extend the release, found through their entry points."""

import csv
import json
import shutil
import sys

import pytest
import torch

from shoal import LLM, SamplingParams, ShoalError
from tests.compat.harness import (
    CHECKPOINTS,
    RELEASED,
    TOLERANCE,
    assert_answers_as_released,
    shoal,
    worst_error,
)
from tests.tiny import edit_json, random_model, random_tokens, reference_logits

# Each is a model of transformers, and the keys that say the same to a plug-in.
SCALES_AND_BIASES = (
    "granite",
    {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.6,
        "logits_scaling": 4.0,
        "attention_bias": True,
        "mlp_bias": True,
    },
    {
        "scales": {"embedding": 3, "attention": 0.2, "residual": 0.6, "logits": 0.25},
        "biases": ["qkv", "output", "mlp"],
        "hatchery": "north",
    },
)
WINDOW_AND_NORM = (
    "qwen3",
    {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1, "head_dim": 16},
    {"reach": 7, "short_sighted_layers": [1], "head_norm": "rms"},
)
ALL_WINDOWS = ("mistral", {"sliding_window": 7}, {"reach": 7})
ALL_CHOSEN = {"num_local_experts": 3, "num_experts_per_tok": 3}  # so that no near tie can tip
FAMILIES = {
    "describe-scales": ("minnow", *SCALES_AND_BIASES),
    "describe-one-window": ("minnow", *WINDOW_AND_NORM),
    "describe-all-windows": ("minnow", *ALL_WINDOWS),
    "describe-experts": ("herring", "mixtral", ALL_CHOSEN, ALL_CHOSEN),
    "feed-forward-in-torch": ("perch", "arcee", {"mlp_bias": True}, {"mlp_bias": True}),
    "feed-forward-on-kernels": ("bream", "llama", {}, {}),
    "attention-in-torch": ("carp", "llama", {}, {}),
    "attention-on-kernels-scales": ("pike", *SCALES_AND_BIASES),
    "attention-on-kernels-one-window": ("pike", *WINDOW_AND_NORM),
    "attention-on-kernels-all-windows": ("pike", *ALL_WINDOWS),
}
SHARED_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "hidden_act"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"),
    *("rms_norm_eps", "rope_parameters", "tie_word_embeddings", "dtype"),
)


@pytest.fixture
def families(monkeypatch):
    monkeypatch.syspath_prepend(RELEASED / "plugins/families")


@pytest.fixture
def platforms(monkeypatch):
    monkeypatch.syspath_prepend(RELEASED / "plugins/platform")
    yield
    sys.modules.pop("torch_acme", None)
    vars(torch).pop("acme", None)


def write_family(folder, model_type, their_type, their_keys, own_keys):
    """Returns the model in transformers. Only the plug-in can read the folder's config."""
    reference = random_model(their_type, **their_keys)
    reference.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    shared = {key: config[key] for key in SHARED_KEYS if key in config}
    (folder / "config.json").write_text(json.dumps(shared | own_keys | {"model_type": model_type}))
    return reference


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_transformers(families, tmp_path, caplog, name, kernels):
    reference = write_family(tmp_path, *FAMILIES[name])
    long = random_tokens(37)
    params = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=20)
    with LLM(tmp_path, kernels=kernels, page_size=8, max_num_batched_tokens=24) as llm:
        assert worst_error(llm.logits(long), reference_logits(reference, long)) < TOLERANCE
        # A prompt in two steps beside a short one, and then one that finds pages in the cache.
        results = llm.generate([long, random_tokens(5, seed=1)], params)
        results += llm.generate([long[:20]], params)
    assert results[-1].cached_tokens == 16
    for result in results:
        prompt = result.prompt_token_ids
        rows = reference_logits(reference, prompt + result.token_ids)[len(prompt) - 1 : -1]
        ids, ours = torch.tensor([entry.top for entry in result.logprobs]).unbind(2)
        theirs = rows.gather(1, ids.long())
        ours += rows.logsumexp(1, keepdim=True)  # from logprobs to logits
        assert worst_error(ours, theirs) < TOLERANCE
    assert "ignoring" not in caplog.text


def test_a_family_refuses_a_key_in_its_own_words(families, tmp_path):
    write_family(tmp_path, "minnow", "llama", {}, {"reach": 0})
    with pytest.raises(ShoalError, match="reach: must be positive"):
        LLM(tmp_path)


@pytest.mark.parametrize("model_type", ["bream", "pike"])
def test_a_familys_own_layers_get_quantisation(families, tmp_path, model_type):
    tokens = list(range(10, 30))
    at_load = {"quantization": "int4", "int8_compute": False}
    for name, options in {"int4": {}, "plain": at_load}.items():
        folder = shutil.copytree(CHECKPOINTS / name, tmp_path / name)
        edit_json(folder / "config.json", model_type=model_type)
        with LLM(folder, **options) as own, LLM(CHECKPOINTS / name, **options) as built_in:
            assert worst_error(own.logits(tokens), built_in.logits(tokens)) < TOLERANCE


def test_a_familys_own_layers_get_hooks(families, tmp_path):
    write_family(tmp_path, "bream", "llama", {}, {})
    seen = {}
    with LLM(tmp_path) as llm:
        llm.hooks.register("model.layers.0.mlp.*", lambda name, x: seen.update({name: x.clone()}))
        llm.logits([5, 6, 7])
    gate, up, own = (seen[f"model.layers.0.mlp.{n}"] for n in ("gate_proj", "up_proj", "gills"))
    torch.testing.assert_close(own, torch.nn.functional.silu(gate) * up)


@pytest.mark.parametrize("device", ["auto", "acme"])
def test_a_platform_runs_a_model(platforms, monkeypatch, device):
    monkeypatch.setenv("ACME_VISIBLE_DEVICES", "3")
    options = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 4}
    with LLM(CHECKPOINTS / "plain", device=device, **options) as llm:
        assert (llm.members[0].device, llm.members[0].kernels) == ("acme:3", "reference")
        assert_answers_as_released(llm, "plain")


def test_a_platform_that_is_absent_says_what_to_install(platforms):
    with pytest.raises(ShoalError, match=r"torch_zenith is not installed.*Zenith's SDK"):
        LLM(CHECKPOINTS / "plain", device="zenith")


def test_a_benchmark_file_is_scored():
    folder, model = RELEASED / "benchmark", CHECKPOINTS / "plain"
    report = json.loads(
        shoal("eval", folder / "quiz.py", model, "--data", folder / "quiz", "--json")
    )

    rows = list(csv.DictReader((folder / "quiz/test/sea_life_test.csv").read_text().splitlines()))
    opening = "On sea life.\n\nA fish?\nA. cod\nB. cow\nC. cat\nLetter= A\n\n"
    prompts = [opening + "{question}\nA. {A}\nB. {B}\nC. {C}\nLetter= ".format(**r) for r in rows]
    with LLM(model) as llm:
        choices = ["ABC"[each[-1, llm.encode("ABC")].argmax()] for each in llm.logits(prompts)]
    correct = sum(choice == row["answer"] for choice, row in zip(choices, rows, strict=True))
    assert len(set(choices)) > 1, "the choices must depend on the prompts"
    assert report["subjects"]["sea_life"]["choices"] == "".join(choices)
    assert (report["correct"], report["total"], report["shots"]) == (correct, 6, 1)
    assert report["accuracy"] == correct / 6
