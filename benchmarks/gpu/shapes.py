"""The sizes that the stages run at."""

from dataclasses import dataclass
from typing import Any

from shoal.config import EngineConfig
from shoal.engine.checks.kernel_cases import Sizes
from shoal.kernels.platforms import Platform, choose_platform


@dataclass(frozen=True)
class Shape:
    model: dict[str, Any]  # as in config.json
    shrunk: dict[str, int]  # changes that make it small enough to write to disk
    kernel_sizes: Sizes
    batches: tuple[int, ...]
    context_tokens: int  # before decoding starts
    decode_steps: int
    prefill_tokens: int
    long_tokens: int  # of a long context
    offline_tokens: range  # the lengths of an offline job's prompts, and of its answers
    others: dict[str, dict[str, Any]]  # the other models that are timed, by name
    sparse: dict[str, dict[str, Any]]  # those with sparse attention, which are only checked


_QWEN3_30B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "max_position_embeddings": 40_960,
}
_GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "max_position_embeddings": 131_072,
    "quantization_config": {"quant_method": "mxfp4"},
}
_QWEN3_5_08B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
    "max_position_embeddings": 262_144,
}
_OTHERS = {"Qwen3-30B-A3B": _QWEN3_30B, "gpt-oss-20b": _GPT_OSS_20B, "Qwen3.5-0.8B": _QWEN3_5_08B}
# These have their own attention, in a layer of each kind, but few experts and a small vocabulary.
_DEEPSEEK = {
    "dtype": "bfloat16",
    "vocab_size": 32_000,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "qk_rope_head_dim": 64,
    "max_position_embeddings": 163_840,
}
_DEEPSEEK_V32 = _DEEPSEEK | {
    "model_type": "deepseek_v32",
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "index_topk": 2048,
    "n_group": 1,
    "topk_group": 1,
}
_DEEPSEEK_V4_FLASH = _DEEPSEEK | {
    "model_type": "deepseek_v4",
    "hidden_size": 4096,
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "index_topk": 512,
}
_SPARSE = {"DeepSeek-V3.2": _DEEPSEEK_V32, "DeepSeek-V4-Flash": _DEEPSEEK_V4_FLASH}
_TOY_SIZES = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 32),
    **dict.fromkeys(["head_dim", "linear_key_head_dim", "linear_value_head_dim"], 16),
    **dict.fromkeys(["num_attention_heads", "num_experts", "num_local_experts"], 2),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok", "num_hidden_layers"], 1),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 1),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "o_lora_rank", "index_head_dim"], 16),
    **dict.fromkeys(["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "index_topk"], 8),
    **dict.fromkeys(["n_routed_experts", "index_n_heads", "o_groups"], 2),
    "vocab_size": 100,
}


def _toy(model: dict[str, Any]) -> dict[str, Any]:
    toy = {key: _TOY_SIZES.get(key, value) for key, value in model.items()}
    if "index_topk" in model:
        return toy | {"num_hidden_layers": model["num_hidden_layers"]}
    is_hybrid = "linear_num_key_heads" in model  # it needs a layer of each kind
    return toy | {"num_hidden_layers": 2, "full_attention_interval": 2} if is_hybrid else toy


LLAMA_8B = Shape(
    model={
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500_000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    shrunk={
        "num_hidden_layers": 2,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "vocab_size": 32_000,
    },
    kernel_sizes=Sizes(4096, 14_336, 32, 8, 128, 128_256, 150, 700, 512, has_far_pages=True),
    batches=(1, 32, 256),
    context_tokens=512,
    decode_steps=32,
    prefill_tokens=4096,
    long_tokens=32_768,
    offline_tokens=range(16, 400),
    others=_OTHERS,
    sparse=_SPARSE,
)
TOY = Shape(
    model=_toy(LLAMA_8B.model),
    shrunk={},
    kernel_sizes=Sizes(48, 40, 2, 1, 16, 100, rows=3, context=30),
    batches=(1, 2, 4),
    context_tokens=8,
    decode_steps=2,
    prefill_tokens=16,
    long_tokens=32,
    offline_tokens=range(1, 3),
    others={name: _toy(model) for name, model in _OTHERS.items()},
    sparse={name: _toy(model) for name, model in _SPARSE.items()},
)


@dataclass(frozen=True)
class Setup:
    device: str
    shape: Shape
    tuning_seconds: float = 0

    @property
    def platform(self) -> Platform:
        return choose_platform(self.device, "triton")

    def options(self, **changes: Any) -> dict[str, Any]:
        step = {"max_num_seqs": max(self.shape.batches)}
        step["max_num_batched_tokens"] = self.shape.prefill_tokens
        kernels = {"kernels": "triton", "tuning_seconds": self.tuning_seconds}
        return {"device": self.device} | kernels | step | changes

    def config(self, model: str = "none", **changes: Any) -> EngineConfig:
        return EngineConfig.parse(self.options(model=model, **changes))
