"""Each family against transformers, on small random checkpoints."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from shoal import LLM, SamplingParams, ShoalError
from shoal.config import EngineConfig
from shoal.engine.step_timer import StepTimer
from shoal.models.architecture import Architecture
from shoal.tools.compare import compare
from shoal.tools.convert import convert
from tests.engine.test_model_runner import bits, varied_requests
from tests.models.settings import FAMILIES, LONGROPE, VARIANTS, YARN
from tests.models.zoo import KERNELS, build, errors, save, state_tokens, wrap
from tests.tiny import edit_json, logit_error, random_tokens, reference_logits

# Triton's interpreter is slow, and other families make these ones' calls to its kernels.
REPEATS_ON_TRITON = {"qwen2, window on one layer", "jiuge, longrope", "jiuge 7b", "smollm3", "phi3"}
REPEATS_ON_TRITON |= {"mixtral", "qwen3_moe", "deepseek_v2 lite", "kimi_k2", "glm4_moe_lite"}
REPEATS_ON_TRITON |= {"qwen3_5_moe", "qwen3_next", "qwen4", "glm4_moe", "glm_moe_dsa"}


def case(name, kernels):
    is_repeat = kernels == "triton" and name in REPEATS_ON_TRITON
    return pytest.param(name, kernels, marks=[pytest.mark.exhaustive] * is_repeat)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        *(case(name, kernels) for name in FAMILIES for kernels in KERNELS),
        *((name, "cpu") for name in VARIANTS),
    ],
)
def test_prefill_and_decode_match_transformers(tmp_path, caplog, name, kernels):
    model = build(name)
    assert max(errors(save(name, model, tmp_path), model, kernels)) < 0.005
    assert "unknown keys" not in caplog.text


@pytest.mark.parametrize("name", FAMILIES)
def test_in_16_bits_too(tmp_path, name):
    """There the matmuls are in integers, and on x86 so is attention."""
    model = build(name)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    assert max(errors(save(name, model, tmp_path), model, "cpu", dtype="bfloat16")) < 0.005


@pytest.mark.parametrize(
    "name", ["mixtral", "granitemoe", "qwen3_moe", "deepseek_v3", "deepseek_v4"]
)
def test_experts_under_the_names_that_transformers_uses_in_memory(tmp_path, name):
    model = build(name)
    assert (
        max(errors(save(name, model, tmp_path, save_original_format=False), model, "cpu")) < 0.005
    )


def test_the_hubs_spellings_and_deepseeks_extra_layer(tmp_path):
    model = build("deepseek_v3")
    folder = save("deepseek_v3", model, tmp_path)
    rope = dict(model.config.rope_parameters)
    rope["type"] = rope.pop("rope_type")
    hub = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "rope_parameters": None}
    hub |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    hub |= {"head_dim": None, "rope_interleave": None, "num_nextn_predict_layers": 1}
    edit_json(folder / "config.json", **hub)
    extra = {"model.layers.2.eh_proj.weight": torch.ones(3)}
    save_file(
        {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()} | extra,
        folder / "model.safetensors",
    )
    assert max(errors(folder, model, "cpu")) < 0.005


def test_yarn_added_by_hand_to_a_config_from_transformers(tmp_path):
    name, stretch = (
        "qwen3, yarn",
        {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32},
    )
    model = build(name, rope_parameters=YARN | {"attention_factor": 1.0})
    plain = {"rope_type": "default", "rope_theta": YARN["rope_theta"]}
    stretch["attn_factor"] = 1 / (1 + 0.1 * math.log(8))
    edit_json(
        save(name, model, tmp_path) / "config.json",
        rope_parameters=plain,
        rope_scaling=stretch,
        use_qk_norm=True,
        qkv_bias=False,
    )
    assert max(errors(tmp_path, model, "cpu")) < 0.005


def test_gemmas_keys_as_the_hub_spells_them(tmp_path, caplog):
    model = build("gemma3, five to one")
    hub = {"rope_theta": 1e3, "rope_local_base_freq": 20, "sliding_window_pattern": 6}
    hub |= {"rope_scaling": {"rope_type": "linear", "factor": 4}, "cache_implementation": "hybrid"}
    folder = save("gemma3", model, tmp_path)
    edit_json(folder / "config.json", rope_parameters=None, layer_types=None, **hub)
    assert max(errors(folder, model, "cpu")) < 0.005
    assert "unknown keys" not in caplog.text


@pytest.mark.parametrize("kind", ["su", "yarn"])
def test_early_phi3s_names_for_longrope(tmp_path, kind):
    model = build("phi3, longrope")
    scaling = {name: LONGROPE[name] for name in ("short_factor", "long_factor")} | {"type": kind}
    folder = save("phi3", model, tmp_path)
    edit_json(folder / "config.json", rope_parameters=None, rope_scaling=scaling, rope_theta=1e3)
    assert max(errors(folder, model, "cpu")) < 0.005


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "attn_logit_softcapping", 30),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "per_layer_config", {"1": {"sliding_window": 3}}),
        ("gemma4", "num_kv_shared_layers", 3),
        ("qwen3_5", "layer_types", ["linear_attention"] * 3),
        ("qwen3_5", "layer_types", ["sliding_attention"] * 3),
        ("qwen3_5", "attn_output_gate", False),
        ("qwen4", "indexer_kv_heads", 2),
        ("nemotron_h", "time_step_limit", [0.1, 2]),
        ("nemotron_h", "mlp_hidden_act", "silu"),
        ("nemotron_h", "layers_block_type", ["mamba", "attention", "conv"]),
        ("granitemoehybrid", "position_embedding_type", "alibi"),
        ("kimi_linear", "mla_use_nope", False),
        ("minimax_m2", "attn_type_list", [1, 0]),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "hidden_activation", "relu"),
        ("mistral", "partial_rotary_factor", 0.8),
        ("smollm3", "no_rope_layers", [1]),
        ("deepseek_v32", "index_head_dim", 4),
        ("deepseek_v32", "q_lora_rank", None),
        ("glm_moe_dsa", "indexer_types", ["shared"] * 4),
        ("glm_moe_dsa", "indexer_types", ["full"]),
        ("glm_moe_dsa", "indexer_rope_interleave", False),
        ("deepseek_v4", "layer_types", ["sliding_attention"]),
        ("deepseek_v4", "compress_ratios", [0, 2, 4]),
        ("deepseek_v4", "o_groups", 4),
        ("deepseek_v4", "scoring_func", "softmax"),
    ],
)
def test_a_setting_that_isnt_computed_is_refused_by_name(tmp_path, name, key, value):
    build(name).config.save_pretrained(tmp_path)  # and no weights
    edit_json(tmp_path / "config.json", **{key: value})
    with pytest.raises(ShoalError, match=key):
        LLM(tmp_path)


@pytest.mark.parametrize("name", [name for name in FAMILIES if not name.startswith("jiuge")])
def test_compare_finds_no_divergence(tmp_path, name):
    model = build(name)
    is_wrapped = name.startswith("gemma4")  # transformers would build a tower, at its full size
    comparison = compare(
        LLM(save(name, model, tmp_path)), random_tokens(20), model if is_wrapped else None
    )
    assert (comparison.first_divergence(), len(comparison.errors) > 15) == (None, True)


@pytest.mark.parametrize(
    ("name", "outer", "root"),
    [
        ("mistral", "mistral3", "language_model.model"),
        ("ministral3", "mistral3", "model.language_model"),
        ("gemma3", "gemma3", "language_model.model"),
        ("kimi_k2", "kimi_k25", "language_model.model"),
    ],
)
def test_a_wrapped_checkpoint_loads_as_its_text_model(tmp_path, name, outer, root):
    model = build(name)
    wrap(save(name, model, tmp_path), outer, root)
    assert max(errors(tmp_path, model, "cpu")) < 0.005


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_5",
        "qwen4_moe",
        "gemma4, experts",
        "gpt_oss",
        "nemotron_h",
        "granitemoehybrid",
        "deepseek_v4",
    ],
)
def test_quantising_at_load_equals_converting(tmp_path, name):
    folder, prompt = save(name, build(name), tmp_path / "plain"), random_tokens(20)
    convert(EngineConfig(model=str(folder), quantization="int8"), tmp_path / "converted")
    plain, at_load = LLM(folder).logits(prompt), LLM(folder, quantization="int8").logits(prompt)
    converted = LLM(tmp_path / "converted").logits(prompt)
    assert not torch.equal(at_load, plain)
    if name == "gpt_oss":  # its experts aren't converted, since no format has their layout
        assert ((at_load - converted).norm(dim=1) / plain.norm(dim=1)).median() < 0.05
    else:
        assert torch.equal(at_load, converted)


def test_minicpm_without_a_model_type(tmp_path):
    model = build("minicpm")
    edit_json(
        save("minicpm", model, tmp_path) / "config.json",
        model_type=None,
        architectures=["MiniCPMForCausalLM"],
    )
    assert max(errors(tmp_path, model, "cpu")) < 0.005


def test_longrope_takes_its_short_factors_when_the_context_is_short(tmp_path):
    model, prompt = build("jiuge, longrope"), random_tokens(12)
    folder, expected = save("jiuge, longrope", model, tmp_path), reference_logits(model, prompt)
    assert logit_error(LLM(folder, max_model_len=12).logits(prompt), expected) < 0.005
    assert logit_error(LLM(folder, max_model_len=13).logits(prompt), expected) > 0.005


def test_longropes_answer_does_not_depend_on_the_pools_size(tmp_path):
    model, prompt = build("jiuge, longrope"), random_tokens(10)
    folder = save("jiuge, longrope", model, tmp_path)
    cramped = LLM(folder, kv_cache_tokens=12, page_size=4)
    assert cramped.max_model_len == 12
    assert torch.equal(cramped.logits(prompt), LLM(folder, page_size=4).logits(prompt))


@pytest.mark.parametrize(
    "model_type",
    [
        *("llama", "mistral", "qwen2", "qwen3", "granite", "mixtral", "granitemoe", "qwen3_moe"),
        *("deepseek_v2", "deepseek_v3", "smollm3", "phi3", "ministral3", "gemma3_text"),
        *("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "qwen4_text", "qwen4_moe_text"),
        *("gemma2", "gemma4_text", "gpt_oss", "kimi_linear", "glm4_moe", "glm4_moe_lite"),
        *("minimax_m2", "nemotron_h", "granitemoehybrid", "deepseek_v32", "glm_moe_dsa"),
        "deepseek_v4",
    ],
)
def test_absent_keys_mean_what_they_do_in_transformers(tmp_path, model_type):
    def read(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return Architecture.read(tmp_path).config

    sizes = ("vocab_size", "num_hidden_layers", "num_attention_heads", "hidden_size")
    sizes += ("intermediate_size", "moe_intermediate_size", "kv_lora_rank", "v_head_dim")
    sizes += ("qk_nope_head_dim", "qk_rope_head_dim")
    no_default = {
        "deepseek_v2": {"num_experts_per_tok": 6},
        "glm4_moe": {"head_dim": 128},
        "nemotron_h": {"layers_block_type": ["linear_attention", "full_attention", "moe"]},
        "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    }.get(model_type, {})
    whole = json.loads(AutoConfig.for_model(model_type, **no_default).to_json_string())
    least = {name: whole[name] for name in ("model_type", *sizes, *no_default) if name in whole}
    if "kv_lora_rank" in whole:
        whole.pop("head_dim", None)  # latent attention has no use for it
    assert read(least) == read(whole)


def test_yarn_lengthens_the_context(tmp_path):
    folder = save("qwen3, yarn", build("qwen3, yarn"), tmp_path)
    edit_json(folder / "config.json", max_position_embeddings=32)
    assert LLM(folder).max_model_len == 256


def test_a_latent_page_holds_only_the_latent_and_the_rotary_key(tmp_path):
    engine = LLM(save("deepseek_v3", build("deepseek_v3"), tmp_path))._engine
    assert engine.pool.page_bytes == 16 * 2 * (26 + 6) * 2
    [pages, _] = engine._worker.runner.cache
    assert (pages.keys.shape[1:], pages.values.data_ptr()) == ((1, 16, 32), pages.keys.data_ptr())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mistral", {"quantization": "int8"}),
        ("gemma3", {}),
        ("phi3", {"quantization": "int4"}),
        ("granitemoe", {}),
        ("qwen3_moe", {"quantization": "int4"}),
        ("deepseek_v3", {}),
        ("deepseek_v3", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        ("mixtral", {"quantization": "w8a8"}),
        ("gemma4", {}),
        ("gemma4, experts", {"kv_cache_dtype": "int8"}),
        ("gpt_oss", {"kv_cache_dtype": "fp8"}),
        ("qwen3_5", {}),
        ("qwen3_next", {"quantization": "int8", "kv_cache_dtype": "int8"}),
        ("qwen4_moe", {}),
        ("nemotron_h", {}),
        ("granitemoehybrid", {"kv_cache_dtype": "fp8"}),
        ("kimi_linear", {}),
        ("deepseek_v32", {"kv_cache_dtype": "fp8"}),
        ("glm_moe_dsa", {}),
        ("deepseek_v4", {"dtype": "bfloat16"}),
        # These have an int16 cache.
        ("gemma4", {"dtype": "bfloat16"}),
        ("gpt_oss", {"dtype": "bfloat16"}),
        ("qwen4_moe", {"dtype": "bfloat16", "quantization": "int4"}),
    ],
)
def test_answers_are_exact(tmp_path, name, options):
    """Alone, in a crowd, from the cache, in small chunks, and after preemption."""
    folder, (prompts, params) = save(name, build(name), tmp_path), varied_requests(24)
    llm = LLM(folder, page_size=4, **options)
    alone = [
        llm.reset_cache() or llm.generate(*pair)[0] for pair in zip(prompts, params, strict=True)
    ]
    for _ in range(2):
        assert bits(again := llm.generate(prompts, params)) == bits(alone)
    assert sum(result.cached_tokens for result in again) > 50
    room = 24 if name in ("mistral", "phi3") else 45 + 3 * state_tokens(folder, 3, **options)
    room = 36 if name == "deepseek_v4" else room  # its three groups share the pool
    cramped = LLM(
        folder, kv_cache_tokens=room, page_size=3, max_num_batched_tokens=5, threads=3, **options
    )
    assert bits(cramped.generate(prompts, params)) == bits(alone)
    assert cramped.stats().preemptions > 0


def test_8_bit_caches_are_smaller_and_int8_is_the_closer(tmp_path):
    folder, prompt = save("qwen3, yarn", build("qwen3, yarn"), tmp_path), random_tokens(50)
    plain, *narrow = (LLM(folder, kv_cache_dtype=dtype) for dtype in ("auto", "int8", "fp8"))
    for llm in narrow:
        held = sum(part[0].nbytes for own in llm._engine._worker.runner.cache for part in own.parts)
        assert llm._engine.pool.page_bytes == held == 2 * 16 * 4 * (14 + 4)  # layers, tokens, heads
    int8, fp8 = (logit_error(llm.logits(prompt), plain.logits(prompt)) for llm in narrow)
    assert 0 < int8 < fp8
    assert len({llm._engine.fingerprint for llm in (plain, *narrow)}) == 3


@pytest.mark.parametrize("name", ["qwen4_moe", "granitemoehybrid", "gemma4", "glm_moe_dsa"])
def test_a_step_ahead_and_in_padded_graphs(padded_cpp, tmp_path, name):
    folder, (prompts, params) = save(name, build(name), tmp_path), varied_requests(12)
    llm = padded_cpp(folder, page_size=4, max_num_seqs=8, max_num_batched_tokens=16)
    expected = bits(LLM(folder, device="cpu").generate(prompts, params))
    assert [bits(llm.generate(prompts, params)) for _ in range(2)] == [expected] * 2


def test_a_hybrid_is_profiled_on_its_largest_step(padded_cpp, tmp_path, monkeypatch):
    steps, begin = [], StepTimer.begin
    monkeypatch.setattr(
        StepTimer, "begin", lambda self, plan: steps.append(plan) or begin(self, plan)
    )
    folder = save("qwen3_5", build("qwen3_5"), tmp_path)
    padded_cpp(folder, max_num_seqs=32, max_num_batched_tokens=512, kv_cache_tokens=2048)
    assert len(steps[0].token_ids) > 512 - len(steps[0].rows)


@pytest.mark.parametrize("name", ["kimi_linear", "gpt_oss", "gemma4", "nemotron_h", "deepseek_v32"])
def test_calibration_refuses_layers_that_it_would_spoil(tmp_path, name):
    folder = save(name, build(name, hidden_size=96), tmp_path / "model")
    with pytest.raises(ShoalError, match="calibration doesn't know"):
        convert(
            EngineConfig(model=str(folder), quantization="int4"), tmp_path / "out", Path(__file__)
        )


def test_answers_are_exact_on_triton_with_graphs(imitation, tmp_path):
    pytest.importorskip("triton")
    model = build(
        "deepseek_v3",
        num_hidden_layers=1,
        first_k_dense_replace=0,
        num_attention_heads=1,
        num_key_value_heads=1,
    )
    folder, prompt = save("deepseek_v3", model, tmp_path), random_tokens(3)
    llm = LLM(folder, exact=True, quantization="int4", max_num_seqs=2, max_num_batched_tokens=6)
    params = SamplingParams(max_tokens=3, seed=1, logprobs=0)
    result = llm.generate([[9], prompt], params)[1]
    assert ("replay", "main") in imitation.log
    [again] = llm.generate(
        prompt + result.token_ids, SamplingParams(max_tokens=0, prompt_logprobs=0)
    )
    assert again.prompt_logprobs[-3:] == result.logprobs
