"""A model's `config.json`, checked and with its older spellings resolved."""

from pathlib import Path
from typing import Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from shoal.errors import ShoalError
from shoal.models.files import read_json

MODEL_TYPES = ("llama",)
ROPE_TYPES = ("default", "linear", "llama3")


class RopeConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    rope_type: str = "default"
    rope_theta: PositiveFloat = 10_000
    factor: PositiveFloat = 1
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    original_max_position_embeddings: PositiveInt = 8192
    partial_rotary_factor: float = 1

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        if self.rope_type not in ROPE_TYPES:
            supported = ", ".join(ROPE_TYPES)
            raise ValueError(f"RoPE type {self.rope_type!r} is not supported; only {supported}")
        if self.partial_rotary_factor != 1:
            raise ValueError("partial_rotary_factor is not supported")
        return self


class ModelConfig(BaseModel):
    """Fields keep the names and defaults that transformers gives them."""

    model_config = ConfigDict(frozen=True)

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    rope_parameters: RopeConfig
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "config.json"
        raw = {key: value for key, value in read_json(path).items() if value is not None}
        if raw.get("model_type") not in MODEL_TYPES:
            raise ShoalError(
                f"the architecture {raw.get('model_type')!r} is not supported; "
                f"Shoal runs these model types: {', '.join(MODEL_TYPES)}"
            )
        if "quantization_config" in raw:
            raise ShoalError(f"{path}: quantised checkpoints are not supported in this version")
        try:
            return cls.model_validate(_with_implied_keys(raw))
        except ValidationError as error:
            problem = error.errors()[0]
            where = "".join(f"{part}: " for part in problem["loc"])
            reason = problem["msg"].removeprefix("Value error, ")
            raise ShoalError(f"{path}: {where}{reason}") from None

    @field_validator("hidden_act")
    @classmethod
    def _refuse_other_activations(cls, name: str) -> str:
        if name not in ("silu", "swish"):
            raise ValueError(f"{name!r} is not supported; only silu")
        return name

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        if self.head_dim % 2:
            raise ValueError("head_dim must be even")
        return self


def _with_implied_keys(raw: dict[str, Any]) -> dict[str, Any]:
    implied: dict[str, Any] = {}
    match raw:
        case {"hidden_size": int(hidden), "num_attention_heads": int(heads)} if heads:
            implied = {"num_key_value_heads": heads, "head_dim": hidden // heads}

    # Before transformers 5, RoPE's settings were split between rope_scaling and the top level.
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if isinstance(rope, dict):
        outer = {key: raw[key] for key in ("rope_theta", "partial_rotary_factor") if key in raw}
        rope = outer | {"rope_type": rope.get("type", "default")} | rope
    return implied | raw | {"rope_parameters": rope}
