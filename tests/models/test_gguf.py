"""GGUF files: each family and type against transformers, and how a model is split among ranks."""

import pytest
import torch

from shoal import LLM
from shoal.config import EngineConfig
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.parallel_plan import ParallelPlan
from tests.models.gguf_files import write_gguf
from tests.models.settings import DELTA_NET, GEMMA, GEMMA4, YARN
from tests.models.zoo import KERNELS, errors
from tests.tiny import logit_error, random_model, random_tokens, reference_logits

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
WIDE = SIZES | {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
WIDE["initializer_range"] = 0.06
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRID = DELTA_NET | {"linear_num_key_heads": 2, "linear_key_head_dim": 16, "head_dim": 32}
HYBRID["linear_value_head_dim"] = 16
GEMMAS = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 6}
GEMMA4S = GEMMA4 | {"head_dim": 16, "global_head_dim": 32}
FAMILIES = {
    "llama": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True}),
    "mixtral": ("mixtral", {"num_local_experts": 5}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": YARN}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 32}),
    "gemma2": ("gemma2", GEMMAS | {"attn_logit_softcapping": 1.5}),
    "gemma3": ("gemma3_text", GEMMA | GEMMAS | {"num_hidden_layers": 6}),
    "gemma4": (
        "gemma4_text",
        GEMMA4S
        | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True},
    ),
    "gemma4, experts": (
        "gemma4_text",
        GEMMA4S
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 6}
        | {"rope_parameters": YARN | {"truncate": False}},
    ),
}
# As llama.cpp's quantiser mixes them, but more so: Q, K and V differ, and so do gate and up.
NARROW_MIX = {"attn_v|embd": "Q8_0", "attn_k": "Q5_1", "ffn_up.w": "Q4_1", "_exps": "MXFP4"}
NARROW_MIX |= {"attn_output|ssm_out": "Q5_0", "ssm_alpha": "F16", "": "Q4_0"}
K_MIX = {"attn_v|embd|0.ffn_down": "Q6_K", "attn_output": "Q5_K", "^output": "BF16", "": "Q4_K"}


def build(name, **changes):
    model_type, settings = FAMILIES[name]
    return random_model(model_type, **SIZES | settings | changes)


@pytest.fixture(scope="module", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def k_quants(tmp_path_factory):
    model = build("llama", **WIDE)
    return write_gguf(model, tmp_path_factory.mktemp("gguf") / "k.gguf", K_MIX), model


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_its_dequantised_weights(tmp_path, name):
    path = write_gguf(model := build(name), tmp_path / "model.gguf", NARROW_MIX)
    assert max(errors(path, model, "cpu")) < 0.005


@pytest.mark.parametrize(
    ("name", "kind"), [("llama", "F32"), ("qwen3_5_moe", "F16"), ("gpt_oss", "BF16")]
)
def test_files_of_floats(tmp_path, name, kind):
    path = write_gguf(model := build(name), tmp_path / "model.gguf", kind)
    assert max(errors(path, model, "cpu")) < 0.005


@pytest.mark.parametrize("kernels", KERNELS)
def test_k_quants(k_quants, kernels):
    assert max(errors(*k_quants, kernels)) < 0.005


@pytest.mark.parametrize("kernels", KERNELS[1:])
def test_the_other_types_on_the_other_kernels(tmp_path, kernels):
    model = build("qwen3_5_moe", num_hidden_layers=2, layer_types=HYBRID["layer_types"][:2])
    path = write_gguf(model, tmp_path / "model.gguf", NARROW_MIX)
    assert (
        max(errors(path, model, kernels, dtype="float32")) < 0.005
    )  # as in the other formats' tests


def test_prefill_and_decode_give_the_same_bits(k_quants):
    logits = []
    for step_tokens in (1, 3, 40):
        with LLM(k_quants[0], kernels="cpu", max_num_batched_tokens=step_tokens) as llm:
            logits.append(llm.logits(random_tokens(40)))
    assert all(torch.equal(logits[0], other) for other in logits[1:])


def test_experts_in_k_quants_and_in_parts(tmp_path):
    model = build("qwen3_moe", **WIDE, moe_intermediate_size=256, num_hidden_layers=1)
    options = {"split_max_tensors": 1, "small_first_shard": True}
    first = write_gguf(model, tmp_path / "model.gguf", K_MIX, **options)
    assert first.name == "model-00001-of-00016.gguf"
    assert max(errors(first.with_name("model-00007-of-00016.gguf"), model, "cpu")) < 0.005


def test_weights_take_about_the_room_of_the_file(tmp_path):
    path = write_gguf(build("llama", **WIDE, vocab_size=256), tmp_path / "model.gguf", "Q4_K")
    config = EngineConfig(model=str(path))
    spec = EngineSpec.resolve(config)
    made = (
        spec.kernels.new_weight(w.outputs, w.inputs, w.packing) for w in spec.meta_model.weights
    )
    held = sum(part.nbytes for each in made for part in spec.kernels.matrix_memory(each, 0))
    assert (
        held == spec.weight_bytes == ParallelPlan.from_config(config).footprints()[0].weight_bytes
    )
    assert held == pytest.approx(path.stat().st_size, rel=0.03)


@pytest.mark.parametrize("embedding", ["Q8_0", "Q4_0"])
def test_int8_compute_rounds_activations_and_no_weight(tmp_path, embedding):
    model, tokens = build("qwen2"), random_tokens(30)
    path = write_gguf(model, tmp_path / "m.gguf", {"embd": embedding, "ffn": "Q8_0", "": "Q4_0"})
    with LLM(path, kernels="cpu", int8_compute=True) as llm:
        seen = []
        llm.hooks.register("model.embed_tokens", lambda _, x: seen.append(x.clone()))
        error = logit_error(llm.logits(tokens), reference_logits(model, tokens))
    assert torch.equal(seen[0], model.model.embed_tokens.weight[tokens])
    assert 0.005 < error < 0.1


def test_a_file_of_floats_can_be_quantised_at_load(tmp_path):
    model, tokens = build("llama").bfloat16(), random_tokens(20)
    model.save_pretrained(tmp_path)
    logits = []
    for source in (tmp_path, write_gguf(model, tmp_path / "model.gguf", "BF16")):
        with LLM(source, quantization="fp8") as llm:
            logits.append(llm.logits(tokens))
    assert logit_error(*logits) < 0.005
