"""Finds a model type's vision encoder."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from shoal.errors import ShoalError
from shoal.models.config import ModelConfig
from shoal.models.keys import Keys
from shoal.models.layers.builder import LayerBuilder
from shoal.models.vision.config import VisionConfig
from shoal.models.vision.encoder import VisionEncoder
from shoal.models.vision.gemma import GemmaConfig, GemmaEncoder, read_gemma
from shoal.models.vision.processor_settings import processor_keys
from shoal.models.vision.qwen import QwenConfig, QwenEncoder, read_qwen
from shoal.models.vision.smolvlm import SmolVlmConfig, SmolVlmEncoder, read_smolvlm

_READERS: dict[str, Callable[[Keys, Keys, ModelConfig], VisionConfig]] = {
    "gemma4": read_gemma,
    "idefics3": read_smolvlm,
    "qwen3_5": read_qwen,
    "qwen3_5_moe": read_qwen,
    "smolvlm": read_smolvlm,
}
_ENCODERS: dict[type, Callable[[Any, LayerBuilder], VisionEncoder]] = {
    GemmaConfig: GemmaEncoder,
    QwenConfig: QwenEncoder,
    SmolVlmConfig: SmolVlmEncoder,
}


def read_vision(
    folder: Path, model_type: str, outer: Keys, text: ModelConfig, overrides: Mapping[str, Any]
) -> VisionConfig:
    """From a wrapped checkpoint's config. The error says why it can't take images."""
    if model_type not in _READERS:
        known = ", ".join(_READERS)
        raise ShoalError(f"Shoal runs the vision encoders of {known}, but not of {model_type}")
    if outer.raw.get("vision_config") is None:
        raise outer.error("vision_config", "is missing")
    return _READERS[model_type](outer, processor_keys(folder, overrides), text)


def build_encoder(config: VisionConfig, build: LayerBuilder) -> VisionEncoder:
    return _ENCODERS[type(config)](config, build)
