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
)
TOY = Shape(
    model=LLAMA_8B.model
    | {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
    shrunk={},
    kernel_sizes=Sizes(48, 40, 2, 1, 16, 100, rows=3, context=30),
    batches=(1, 2, 4),
    context_tokens=6,
    decode_steps=2,
    prefill_tokens=16,
)


@dataclass(frozen=True)
class Setup:
    device: str
    shape: Shape

    @property
    def platform(self) -> Platform:
        return choose_platform(self.device, "triton")

    def options(self, **changes: Any) -> dict[str, Any]:
        step = {"max_num_seqs": max(self.shape.batches)}
        step["max_num_batched_tokens"] = self.shape.prefill_tokens
        return {"device": self.device, "kernels": "triton"} | step | changes

    def config(self, model: str = "none", **changes: Any) -> EngineConfig:
        return EngineConfig.parse(self.options(model=model, **changes))
