"""What can be wrong with a model, and the one line that says so."""

import socket
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal import LLM, ShoalError
from shoal.config import EngineConfig
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.kv_cache_size import MemoryProfiler, size_pool
from tests.tiny import edit_json, write_llama, write_pickles

UP = "model.layers.1.mlp.up_proj.weight"


def refusal(model, **options):
    with pytest.raises(ShoalError) as caught:
        LLM(model, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def edit_weights(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        (UP, None, "lacks"),
        ("lm_head.weight", None, "lacks"),
        ("model.layers.0.self_attn.q_proj.bias", torch.zeros(60), "no place"),
        (UP, torch.zeros(60, 107), "[60, 107], but config.json implies [107, 60]"),
        (UP, torch.zeros(107, 60, dtype=torch.int8), "int8"),
    ],
)
def test_a_wrong_tensor_is_named(tiny_copy, name, tensor, words):
    edit_weights(tiny_copy, {name: tensor})
    message = refusal(tiny_copy)
    assert name in message
    assert words in message


def test_redundant_tensors_are_passed_over(tmp_path):
    folder = write_llama(tmp_path, tie_word_embeddings=True)
    expected = LLM(folder).logits([5, 6])
    head = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    frequencies = "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_weights(folder, {"lm_head.weight": head, frequencies: torch.ones(5)})
    assert torch.equal(LLM(folder).logits([5, 6]), expected)


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, -1])
def test_truncated_weights(tiny_copy, kept_bytes):
    file = tiny_copy / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept_bytes])
    assert f"{file} is truncated" in refusal(tiny_copy)


def test_a_missing_shard(tmp_path):
    shard = sorted(write_llama(tmp_path, shard_size="100KB").glob("*.safetensors"))[1]
    shard.unlink()
    assert f"{shard} is missing" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"model_type": "gpt2"},
            "'gpt2' is not supported; Shoal runs these model types: bert, deepseek_v2, ",
        ),
        ({"hidden_act": "gelu"}, "gelu"),
        (
            {"rope_parameters": {"rope_type": "dynamic"}},
            "'dynamic' is not supported; only default, linear",
        ),
        (
            {"rope_parameters": {"rope_type": "longrope", "short_factor": [1], "long_factor": [1]}},
            "must have 5 entries",
        ),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping: 30.0 is not supported"),
        ({"sliding_window": 16}, "sliding_window: 16 is not supported"),
        ({"scale_emb": 12}, "scale_emb"),
        ({"model_type": "minicpm", "num_experts": 8}, "num_experts"),
        (
            {"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 3},
            "num_experts_per_tok",
        ),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
    ],
)
def test_unsupported_configs(tiny_copy, changes, words):
    edit_json(tiny_copy / "config.json", **changes)
    (tiny_copy / "model.safetensors").unlink()  # so it is refused before weights are read
    assert words in refusal(tiny_copy)


def test_an_unknown_key_is_not_ignored_in_silence(tiny_copy, caplog):
    edit_json(tiny_copy / "config.json", novel_gate=3, hidden_size=60.0, rope_interleaved=False)
    LLM(tiny_copy)
    assert caplog.text.endswith("ignoring unknown keys: novel_gate\n")


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json"])
def test_broken_json(tiny_copy, name):
    (tiny_copy / name).write_text('{"cut off')
    assert name.removesuffix(".json") in refusal(tiny_copy)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tiny, tiny_copy, encoding):
    path = tiny_copy / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert torch.equal(LLM(tiny_copy).logits([7]), tiny.logits([7]))


def test_paths_that_hold_no_model(tiny_folder, tmp_path):
    assert f"is missing on {socket.gethostname()}" in refusal(tmp_path / "absent")
    assert "neither a folder nor" in refusal("./an/absent/folder")
    assert "config.json" in refusal(tmp_path)
    assert "is a file" in refusal(tiny_folder / "model.safetensors")


def test_memory_limits(tiny_folder, smollm_folder):
    assert "not enough memory" in refusal(tiny_folder, kv_cache_tokens=10**12)
    spec = EngineSpec.resolve(EngineConfig(model=str(smollm_folder)))

    def pool(limit_bytes):
        return size_pool(spec, [replace(MemoryProfiler(spec).budget, limit_bytes=limit_bytes)])

    with pytest.raises(ShoalError, match=r"needs 0\.2 GiB for weights.* 0\.4 GiB is available"):
        pool(400 << 20)
    assert 256 < pool(700 << 20).max_model_len < 8192
    assert pool(16 << 30).max_model_len == 8192


def test_dummy_weights_need_only_a_config(tiny_copy):
    (tiny_copy / "model.safetensors").unlink()
    first, second = (LLM(tiny_copy, load_format="dummy").logits([5, 6, 7]) for _ in range(2))
    assert torch.equal(first, second)
    assert 0.5 < first.std() < 2


@pytest.mark.parametrize("layout", ["one", "sharded", "old"])
def test_pickled_weights(tiny, tiny_copy, layout):
    write_pickles(tiny_copy, layout)
    assert torch.equal(LLM(tiny_copy).logits([5, 6, 7]), tiny.logits([5, 6, 7]))


def test_a_tied_head_under_either_name_or_both(tmp_path):
    folder = write_llama(tmp_path, tie_word_embeddings=True)
    expected = LLM(folder).logits([5, 6])
    table = load_file(folder / "model.safetensors")["model.embed_tokens.weight"].clone()
    edit_weights(folder, {"lm_head.weight": table})
    model = LLM(folder)._engine._model
    assert model.head is model.embedding
    edit_weights(folder, {"lm_head.weight": table * 2})  # untied by fine-tuning
    assert torch.equal(LLM(folder).logits([5, 6]), expected * 2)
    edit_weights(folder, {"lm_head.weight": table, "model.embed_tokens.weight": None})
    assert torch.equal(LLM(folder).logits([5, 6]), expected)


def test_a_pickle_runs_no_code(tiny_copy, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    (tiny_copy / "model.safetensors").unlink()
    torch.save({"model.norm.weight": Trap()}, tiny_copy / "pytorch_model.bin")
    assert "holds more than tensors" in refusal(tiny_copy)
    assert not (tmp_path / "sprung").exists()


def test_context_limits(tiny_folder):
    assert "only 256 positions" in refusal(tiny_folder, max_model_len=257)
    assert "kv_cache_tokens" in refusal(tiny_folder, max_model_len=100, kv_cache_tokens=64)
    assert LLM(tiny_folder, kv_cache_tokens=64).max_model_len == 64
