"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3, whose tokens attend only to what an indexer selects."""

from dataclasses import replace
from typing import Literal

from pydantic import PositiveInt

from shoal.models.config import LightningIndexer, ModelConfig
from shoal.models.families.deepseek import V3_DEFAULTS, deepseek
from shoal.models.family import Family, usual_layers
from shoal.models.keys import Keys
from shoal.models.layers.decoder_layer import LayerSpec
from shoal.models.layers.indexed_attention import IndexedLatentAttention


def deepseek_v32(keys: Keys, base: ModelConfig) -> ModelConfig:
    keys.choose("rope_interleave", (True,), True)
    keys.read("layer_types", list[Literal["indexed_attention", "deepseek_sparse_attention"]], [])
    keys.read("q_lora_rank", PositiveInt)  # the indexer's queries come from that projection too
    config = deepseek(keys, base)
    return replace(config, indexer=read_indexer(keys, config))


def glm_moe_dsa(keys: Keys, base: ModelConfig) -> ModelConfig:
    keys.choose("indexer_rope_interleave", (True,), True)
    keys.skip("index_share_for_mtp_iteration")  # a shortcut for drafts, which Shoal doesn't take
    config, shared = deepseek_v32(keys, base), _read_shared_layers(keys, base.num_hidden_layers)
    assert config.indexer
    indexer = replace(config.indexer, is_interleaved=True, shared_layers=shared)
    return replace(config, indexer=indexer)


def layers(keys: Keys, config: ModelConfig) -> list[LayerSpec]:
    return [
        replace(each, token_mixer=IndexedLatentAttention) for each in usual_layers(keys, config)
    ]


def read_indexer(keys: Keys, config: ModelConfig) -> LightningIndexer:
    width = keys.read("index_head_dim", PositiveInt, 128)
    if width < config.rotary_dim:
        raise keys.error("index_head_dim", f"must be at least RoPE's {config.rotary_dim}")
    heads = keys.read("index_n_heads", PositiveInt, 64)
    return LightningIndexer(heads, width, keys.read("index_topk", PositiveInt, 2048))


def _read_shared_layers(keys: Keys, count: int) -> frozenset[int]:
    """From a list, or else a pattern, or else a period."""
    period = max(keys.read("index_topk_freq", int, 1), 1)
    offset = keys.read("index_skip_topk_offset", int, 2)
    kinds = ["S" if max(index + 1 - offset, 0) % period else "F" for index in range(count)]
    source = "index_skip_topk_offset"
    for name in ("index_topk_pattern", "indexer_types"):
        if (listed := keys.read(name, list[str] | str, None)) is not None:
            kinds, source = list(listed), name
    if len(kinds) < count or set(kinds) - {"F", "S", "full", "shared"}:
        raise keys.error(source, f"must say full or shared for each of the {count} layers")
    shared = frozenset(index for index in range(count) if kinds[index] in ("S", "shared"))
    if 0 in shared:
        raise keys.error(source, "the first layer has no earlier selection to share")
    return shared


_V32 = V3_DEFAULTS | {"max_position_embeddings": 163_840, "q_lora_rank": 1536, "num_mtp_layers": 0}
_GLM = _V32 | {"max_position_embeddings": 202_752, "q_lora_rank": 2048, "index_n_heads": 32}
_GLM |= {"n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5}
FAMILIES = {
    "deepseek_v32": Family(deepseek_v32, layers=layers, defaults=_V32),
    "glm_moe_dsa": Family(glm_moe_dsa, layers=layers, defaults=_GLM),
}
