"""From a folder's `config.json` to a model's layers."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from shoal.errors import ShoalError
from shoal.kvstore.cache_spec import Rows
from shoal.models.config import ModelConfig
from shoal.models.families import find_family, is_plugged_in
from shoal.models.family import Family
from shoal.models.files import read_json
from shoal.models.keys import Keys
from shoal.models.layers.decoder_layer import LayerSpec, is_built_in
from shoal.models.loading.spelling import HEADS_BY_ROOT, Spelling
from shoal.models.pooling import Pooling, Task
from shoal.models.pooling_files import read_pooling
from shoal.models.quantization.schemes import Scheme, read_scheme
from shoal.models.vision.config import VisionConfig
from shoal.models.vision.processor_settings import read_overrides
from shoal.models.vision.registry import read_vision
from shoal.models.wrappers import TOWER_PREFIXES, WRAPPERS, Wrapper, text_keys


@dataclass(frozen=True)
class Architecture:
    """All that a folder's `config.json` says, with any files of sentence-transformers."""

    family: Family
    config: ModelConfig
    layers: list[LayerSpec]
    scheme: Scheme | None  # how its weights are quantised
    model_type: str = ""
    wrapper: Wrapper | None = None
    mtp: LayerSpec | None = None  # the multi-token prediction layer, if that is to run
    pooling: Pooling | None = None
    vision: VisionConfig | None = None
    no_vision_reason: str = "it has no vision encoder"  # for when `vision` is None

    @property
    def has_own_layers(self) -> bool:
        """Whether any comes from a plug-in."""
        mixers = (mixer for each in self.layers for mixer in (each.token_mixer, each.channel_mixer))
        return not all(map(is_built_in, filter(None, mixers)))

    @classmethod
    def read(cls, folder: Path, mm_processor_kwargs: Mapping[str, Any] | None = None) -> Self:
        path = folder / "config.json"
        keys = outer = Keys(read_json(path), str(path))
        is_minicpm = keys.raw.get("architectures") == ["MiniCPMForCausalLM"]  # some have no type
        model_type = keys.read("model_type", str, "minicpm" if is_minicpm else None)
        if wrapper := None if is_plugged_in(model_type) else WRAPPERS.get(model_type):
            keys = text_keys(keys, wrapper)
        family = find_family(keys.read("model_type", str) if wrapper else model_type)
        keys.defaults = family.defaults
        keys.choose("hidden_act", family.activations, family.activations[0])
        config = family.describe(keys, ModelConfig.read(keys))
        if not isinstance(config, ModelConfig):
            raise ShoalError(f"{path}: its family's `describe` must return a ModelConfig")
        _check_rope(keys, config, family)
        layers, scheme = family.layer_specs(keys, config), read_scheme(keys, folder)
        pooling = read_pooling(folder, keys, config)
        keys.check_the_rest()
        text = cls(family, config, layers, scheme, model_type, wrapper, pooling=pooling)
        overrides = read_overrides(model_type, mm_processor_kwargs or {})
        if not wrapper:
            return text
        try:
            vision = read_vision(folder, model_type, outer, config, overrides)
        except ShoalError as error:
            return text.without_vision(str(error))
        return replace(text, vision=vision)

    def without_vision(self, reason: str) -> Self:
        return replace(self, vision=None, no_vision_reason=reason)

    def tasks(self, *, is_bare: bool) -> tuple[Task, ...]:
        """What it can do. A checkpoint that `is_bare` has no head to generate with."""
        if not self.pooling:
            return ("generate",)
        return (self.pooling.task,) if is_bare or self.config.encoder else ("generate", "embed")

    def with_mtp(self) -> Self:
        """Its MTP layer follows the others, and is like the last of them that has attention."""
        config, count = self.config, len(self.layers)
        if not config.has_mtp:
            raise ShoalError(
                f"speculate can't be 'mtp': this {self.model_type} model has no MTP layer "
                "that Shoal runs"
            )
        like = max(set(range(count)) - (config.recurrent.layers if config.recurrent else set()))
        if (experts := config.experts) and like in experts.layers:
            config = replace(config, experts=replace(experts, layers=experts.layers | {count}))
        return replace(self, config=config, mtp=self.layers[like])

    def spelling(self, names: Container[str] = ()) -> Spelling:
        """As in a checkpoint that has these tensors, or else as its type is published."""
        usual = self.wrapper.root if self.wrapper else self.family.root
        parts = {**self._tensors_among(names), **self.config.tensors}
        roots = (usual, *HEADS_BY_ROOT, *([""] if self.pooling else []))
        found = [Spelling(parts, root) for root in roots]
        marks = ("model.embed_tokens.weight", "model.norm.weight")
        spell = next((each for each in found if any(each(m) in names for m in marks)), None)
        if spell and self.pooling and not (self.config.encoder or self.config.tie_word_embeddings):
            heads = (f"lm_head.{name}" for name in ("weight", "qweight", "weight_packed"))
            return replace(spell, lacks_head=not any(spell(head) in names for head in heads))
        return spell or found[0]

    def unused_prefixes(self, spell: Spelling) -> tuple[str, ...]:
        """Of the tensors that a checkpoint may have, to no effect."""
        return (*map(spell, self.config.unused_prefixes), *(TOWER_PREFIXES if self.wrapper else ()))

    def check_cache(self, page_size: int, kv_cache_dtype: str) -> None:
        """Refuse the options that this model's cache can't have."""
        compressed = self.config.compressed
        if kv_cache_dtype not in ("auto", "float16") and (self.family.attention or compressed):
            cause = "compressed cache is in fp16" if compressed else "attention is its own"
            raise ShoalError(f"kv_cache_dtype can't be set for this family, whose {cause}")
        ratios = [each.ratio for each in compressed.layers.values()] if compressed else []
        if page_size % (multiple := math.lcm(*(Rows(1, ratio).spacing for ratio in ratios))):
            raise ShoalError(
                f"page_size must be a multiple of {multiple}, for this model's compressed cache"
            )

    def _tensors_among(self, names: Container[str]) -> Mapping[str, str]:
        mark, family = "model.layers.0.input_layernorm.weight", self.family
        found = (parts for parts in family.other_tensors if Spelling(parts)(mark) in names)
        return next(found, family.tensors)


def _check_rope(keys: Keys, config: ModelConfig, family: Family) -> None:
    if config.rope.share != 1 and not family.has_partial_rope:
        raise keys.error("partial_rotary_factor", f"{config.rope.share} is not supported; only 1")
    pairs, odd = divmod(config.rotary_dim, 2)
    if odd or not pairs:
        share = " times partial_rotary_factor" * (config.rope.share != 1)
        raise keys.error(f"head_dim{share}", "must be even")
    factors = (config.rope.short_factors, config.rope.long_factors)
    if config.rope.kind == "longrope" and any(len(each) != pairs for each in factors):
        raise keys.error("short_factor and long_factor", f"must have {pairs} entries")
