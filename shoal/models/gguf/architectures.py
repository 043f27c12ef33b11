"""From a GGUF model's metadata to the `config.json` that it was converted from."""

from collections.abc import Callable
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from shoal.errors import ShoalError
from shoal.models.gguf.reader import GgufModel
from shoal.models.keys import Keys

Config = dict[str, Any]

_YARN_KEYS = {
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "attn_factor": "attn_factor",
}


def read_config(model: GgufModel) -> Config:
    name = model.metadata.choose("general.architecture", tuple(_ARCHITECTURES))
    own = {
        key.removeprefix(f"{name}."): value
        for key, value in model.metadata.raw.items()
        if key.startswith(f"{name}.")
    }
    keys = Keys(own, f"{model.path}: {name}")
    keys.choose("attention.causal", (True,), True)
    if keys.read("pooling_type", int, 0) > 0:
        raise keys.error("pooling_type", "embedders and rerankers are not supported as GGUF")
    return _ARCHITECTURES[name](model, keys, _common(model, keys))


def _common(model: GgufModel, keys: Keys) -> Config:
    if "token_embd.weight" not in model.tensors:
        raise ShoalError(f"{model.path} lacks the tensor token_embd.weight")
    hidden, heads = (
        keys.read(n, PositiveInt) for n in ("embedding_length", "attention.head_count")
    )
    layers = keys.read("block_count", PositiveInt)
    if layers > len(model.tensors):
        raise keys.error("block_count", f"is {layers}, but there are {len(model.tensors)} tensors")
    return {
        "vocab_size": model.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        # A model with experts may have no dense layer, and no width for one.
        "intermediate_size": _by_layer(keys, "feed_forward_length", 0)[0] or hidden,
        "num_hidden_layers": layers - keys.read("nextn_predict_layers", NonNegativeInt, 0),
        "num_attention_heads": heads,
        "num_key_value_heads": max(_by_layer(keys, "attention.head_count_kv", heads)),
        "head_dim": keys.read("attention.key_length", PositiveInt, hidden // heads),
        "max_position_embeddings": keys.read("context_length", PositiveInt),
        "rms_norm_eps": keys.read("attention.layer_norm_rms_epsilon", PositiveFloat),
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "rope_parameters": _rope(keys),
    }


def _by_layer(keys: Keys, name: str, default: int) -> list[int]:
    value = keys.read(name, NonNegativeInt | list[NonNegativeInt], default) or default
    return value if isinstance(value, list) else [value] * keys.read("block_count", int)


def _rope(keys: Keys, usual_base: float = 1e4) -> Config:
    rope = {"rope_theta": keys.read("rope.freq_base", PositiveFloat, usual_base)}
    factor = keys.read("rope.scaling.factor", float, keys.read("rope.scale_linear", float, 0))
    kind = keys.choose("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    if kind == "none" or not factor:
        return rope | {"rope_type": "default"}
    if kind == "yarn":
        given = {ours: keys.raw.get(f"rope.scaling.{its}") for ours, its in _YARN_KEYS.items()}
        rope |= {name: value for name, value in given.items() if value}
    return rope | {"rope_type": kind, "factor": factor}


def _experts(keys: Keys, count: str = "num_local_experts") -> Config:
    return {
        count: keys.read("expert_count", PositiveInt),
        "num_experts_per_tok": keys.read("expert_used_count", PositiveInt),
    }


def _llama(model: GgufModel, keys: Keys, config: Config) -> Config:
    keys.choose("rope.dimension_count", (config["head_dim"],), config["head_dim"])
    if "rope_freqs.weight" in model.tensors:  # Llama 3's divisors of each frequency
        keys.choose("rope.scaling.type", ("none",), "none")
        factors = model.floats("rope_freqs.weight")
        longrope = {"short_factor": factors, "long_factor": factors, "attention_factor": 1}
        config["rope_parameters"] |= {"rope_type": "longrope"} | longrope
    if keys.read("expert_count", NonNegativeInt, 0):
        return config | _experts(keys) | {"model_type": "mixtral", "sliding_window": None}
    biases = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
    return config | {"model_type": "llama"} | {k: n in model.tensors for k, n in biases.items()}


def _named(model_type: str) -> Callable[[GgufModel, Keys, Config], Config]:
    return lambda _, __, config: config | {"model_type": model_type}


def _qwen3_moe(_: GgufModel, keys: Keys, config: Config) -> Config:
    own = {"moe_intermediate_size": keys.read("expert_feed_forward_length", PositiveInt)}
    own |= _experts(keys, "num_experts")
    return config | own | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def _qwen3_5(_: GgufModel, keys: Keys, config: Config) -> Config:
    heads, rotary = (
        keys.read(n, PositiveInt) for n in ("ssm.time_step_rank", "rope.dimension_count")
    )
    config["rope_parameters"]["partial_rotary_factor"] = rotary / config["head_dim"]
    return config | {
        "model_type": "qwen3_5_text",
        "full_attention_interval": keys.read("full_attention_interval", PositiveInt, 4),
        "linear_num_value_heads": heads,
        "linear_num_key_heads": keys.read("ssm.group_count", PositiveInt),
        "linear_key_head_dim": keys.read("ssm.state_size", PositiveInt),
        "linear_value_head_dim": keys.read("ssm.inner_size", PositiveInt) // heads,
        "linear_conv_kernel_dim": keys.read("ssm.conv_kernel", PositiveInt),
        "mtp_num_hidden_layers": 0,
    }


def _qwen3_5_moe(model: GgufModel, keys: Keys, config: Config) -> Config:
    shared = keys.read("expert_shared_feed_forward_length", PositiveInt)
    own = {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": shared}
    return _qwen3_moe(model, keys, _qwen3_5(model, keys, config)) | own


def _gemma2(_: GgufModel, keys: Keys, config: Config, layers_of_27b: int = 46) -> Config:
    """No key has attention's scale. As in llama.cpp, the depth tells the one size that differs."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    even = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "model_type": "gemma2",
        "query_pre_attn_scalar": even if is_27b else config["head_dim"],
        "sliding_window": keys.read("attention.sliding_window", PositiveInt, 4096),
        "attn_logit_softcapping": keys.read("attn_logit_softcapping", float, 0) or None,
        "final_logit_softcapping": keys.read("final_logit_softcapping", float, 0) or None,
    }


def _gemma3(model: GgufModel, keys: Keys, config: Config) -> Config:
    period = keys.read("attention.sliding_window_pattern", PositiveInt, 6)
    return _gemma2(model, keys, config, layers_of_27b=62) | {
        "model_type": "gemma3_text",
        "sliding_window_pattern": period if keys.raw.get("attention.sliding_window") else 1,
        "rope_parameters": _two_ropes(keys, _rope(keys, 1e6)),
    }


def _gemma4(model: GgufModel, keys: Keys, config: Config) -> Config:
    slides = keys.read("attention.sliding_window_pattern", list[bool])
    kv_heads = _by_layer(keys, "attention.head_count_kv", config["num_attention_heads"])
    if not len(slides) == len(kv_heads) == config["num_hidden_layers"] or all(slides):
        raise keys.error("attention.sliding_window_pattern", "must list each layer, and a full one")
    full, rope = slides.index(False), _rope(keys, 1e6)
    if "rope_freqs.weight" in model.tensors:  # 1 for a pair that turns, and huge for the rest
        factors = model.floats("rope_freqs.weight")
        share = factors.count(1) / len(factors)
        rope |= {"rope_type": "proportional", "partial_rotary_factor": share}
    head_dim = keys.read("attention.key_length_swa", PositiveInt)
    config |= {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "sliding_window": keys.read("attention.sliding_window", PositiveInt),
        "head_dim": head_dim,
        "per_layer_config": {
            index: {
                "num_key_value_heads": heads,
                "head_dim": head_dim if slides[index] else config["head_dim"],
            }
            for index, heads in enumerate(kv_heads)
        },
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in model.tensors,
        "num_kv_shared_layers": keys.read("attention.shared_kv_layers", NonNegativeInt, 0),
        "use_double_wide_mlp": len(set(_by_layer(keys, "feed_forward_length", 0))) > 1,
        "hidden_size_per_layer_input": keys.read("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": keys.read("final_logit_softcapping", float, 0) or None,
        "rope_parameters": _two_ropes(keys, rope),
    }
    if not (count := keys.read("expert_count", NonNegativeInt, 0)):
        return config
    return config | {
        "enable_moe_block": True,
        "num_experts": count,
        "top_k_experts": keys.read("expert_used_count", PositiveInt),
        "moe_intermediate_size": keys.read("expert_feed_forward_length", PositiveInt),
    }


def _two_ropes(keys: Keys, full: Config) -> Config:
    base = keys.read("rope.freq_base_swa", PositiveFloat, 1e4)
    sliding = {"rope_type": "default", "rope_theta": base}
    return {"full_attention": full, "sliding_attention": sliding}


def _gpt_oss(_: GgufModel, keys: Keys, config: Config) -> Config:
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"]["truncate"] = False  # as published. GGUF has no key for it
    own = {
        "model_type": "gpt_oss",
        "intermediate_size": keys.read("expert_feed_forward_length", PositiveInt),
        "sliding_window": keys.read("attention.sliding_window", PositiveInt),
    }
    return config | _experts(keys) | own


_ARCHITECTURES: dict[str, Callable[[GgufModel, Keys, Config], Config]] = {
    "llama": _llama,
    "qwen2": _named("qwen2"),
    "qwen3": _named("qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
}
