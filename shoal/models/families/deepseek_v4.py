"""DeepSeek-V4: compressed attention, a residual of several streams, and experts by token id."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from shoal.models.config import Compressed, Compression, Experts, Limit, Manifold, ModelConfig
from shoal.models.families.common import read_experts
from shoal.models.families.deepseek_v32 import read_indexer
from shoal.models.family import Family
from shoal.models.keys import Keys
from shoal.models.layers.compressed_attention import CompressedAttention
from shoal.models.layers.decoder_layer import LayerSpec
from shoal.models.layers.feed_forward import MixtureOfExperts
from shoal.models.layers.manifold_connections import ManifoldLayer
from shoal.models.rope import Rope

_SLIDING, _SPARSE = "sliding_attention", "compressed_sparse_attention"
_HEAVY = "heavily_compressed_attention"
_KIND_BY_RATIO = {0: _SLIDING, 4: _SPARSE, 128: _HEAVY}


def deepseek_v4(keys: Keys, base: ModelConfig) -> ModelConfig:
    keys.choose("num_key_value_heads", (1,), 1)
    # Its MTP and DSpark layers have forms of their own.
    keys.skip("num_nextn_predict_layers", *(key for key in keys.raw if key.startswith("dspark_")))
    groups = keys.read("o_groups", PositiveInt, 8)
    if base.num_attention_heads % groups:
        raise keys.error("o_groups", "must divide num_attention_heads")
    plain_rope, compressed_rope = _read_ropes(keys, base)
    compressed = Compressed(
        window=keys.read("sliding_window", PositiveInt, 128),
        query_rank=keys.read("q_lora_rank", PositiveInt, 1024),
        output_groups=groups,
        output_rank=keys.read("o_lora_rank", PositiveInt, 1024),
        layers=_read_compressions(keys, base.num_hidden_layers),
        rope=compressed_rope,
    )
    manifold = Manifold(
        streams=keys.read("hc_mult", PositiveInt, 4),
        iterations=keys.read("hc_sinkhorn_iters", PositiveInt, 20),
        epsilon=keys.read("hc_eps", NonNegativeFloat, 1e-6),
    )
    config = replace(base, rope=plain_rope)
    return replace(
        config,
        compressed=compressed,
        indexer=read_indexer(keys, config),
        manifold=manifold,
        experts=_read_experts(keys, base),
        activation=Limit(keys.read("swiglu_limit", PositiveFloat, 10)),
        unused_prefixes=("mtp.",),
    )


def layers(keys: Keys, config: ModelConfig) -> list[LayerSpec]:
    layer = LayerSpec(CompressedAttention, MixtureOfExperts, form=ManifoldLayer)
    return [layer] * config.num_hidden_layers


def _read_ropes(keys: Keys, base: ModelConfig) -> tuple[Rope, Rope]:
    """Of the layers that have only a window, and of the others. Only the second is stretched."""
    rotary = keys.read("qk_rope_head_dim", Annotated[int, Field(gt=0, le=base.head_dim)], None)
    share = keys.read("partial_rotary_factor", float, rotary / base.head_dim if rotary else 1 / 8)
    theta = keys.read("compress_rope_theta", PositiveFloat, 160_000)
    given, positions = keys.within("rope_parameters", "rope_scaling"), base.max_position_embeddings
    if "compress" in given.raw:
        plain, other = (Rope.read(keys, positions, label=each) for each in ("main", "compress"))
    else:
        plain = Rope("default", keys.read("rope_theta", PositiveFloat, 1e4), positions)
        other = replace(base.rope, theta=theta, gain=given.read("attention_factor", float, 1))
    if "longrope" in (plain.kind, other.kind):
        raise keys.error("rope_type", "longrope is not supported for this model type")
    return replace(plain, share=share), replace(other, share=share)


def _read_compressions(keys: Keys, count: int) -> dict[int, Compression]:
    kind = Literal["compressed_sparse_attention", "heavily_compressed_attention"]
    ratios = {_SPARSE: 4, _HEAVY: 128} | keys.read("compress_rates", dict[kind, PositiveInt], {})
    for each, name in ((_SPARSE, "compress_rate_csa"), (_HEAVY, "compress_rate_hca")):
        ratios[each] = keys.read(name, PositiveInt, ratios[each])
    listed = keys.read("compress_ratios", list[Literal[0, 4, 128]], None)
    kinds = [_SPARSE if index > 2 and index % 2 else _HEAVY for index in range(count)]
    kinds = kinds if listed is None else [_KIND_BY_RATIO[ratio] for ratio in listed]
    kinds = keys.read("layer_types", list[Literal["sliding_attention", kind]], kinds)
    if len(kinds) < count:
        name = "layer_types" if keys.raw.get("layer_types") is not None else "compress_ratios"
        raise keys.error(name, f"must have {count} entries")
    return {
        index: Compression(ratios[each], is_sparse=each == _SPARSE)
        for index, each in enumerate(kinds[:count])
        if each != _SLIDING
    }


def _read_experts(keys: Keys, base: ModelConfig) -> Experts:
    for name, only in (("topk_method", "noaux_tc"), ("norm_topk_prob", True)):
        keys.choose(name, (only,), only)
    keys.choose("n_shared_experts", (1,), 1)
    scoring = keys.choose("scoring_func", ("sqrtsoftplus", "sigmoid"), "sqrtsoftplus")
    experts, width = read_experts(keys, base), keys.read("moe_intermediate_size", PositiveInt)
    routing = replace(
        experts.routing,
        is_sigmoid=scoring == "sigmoid",
        is_root_softplus=scoring == "sqrtsoftplus",
        scale=keys.read("routed_scaling_factor", PositiveFloat, 1.5),
    )
    usual = ["hash_moe"] * keys.read("num_hash_layers", NonNegativeInt, 3)
    kinds = keys.read("mlp_layer_types", list[Literal["hash_moe", "moe"]], usual)
    hashed = experts.layers & {index for index, kind in enumerate(kinds) if kind == "hash_moe"}
    own = {"width": width, "shared_width": width}
    return replace(experts, routing=routing, has_routing_bias=True, hash_layers=hashed, **own)


_IN_LAYERS = {
    "self_attn": "attn",
    "input_layernorm": "attn_norm",
    "sinks": "attn_sink",
    "mlp": "ffn",
    "post_attention_layernorm": "ffn_norm",
    "e_score_correction_bias": "bias",
    "q_a_proj": "wq_a",
    "q_a_norm": "q_norm",
    "q_b_proj": "wq_b",
    "kv_proj": "wkv",
    "o_a_proj": "wo_a",
    "o_b_proj": "wo_b",
    "position_bias": "ape",
    "kv_norm": "norm",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "lm_head": "head",
    "compressor.gate_proj": "compressor.wgate",
    "compressor.indexer": "indexer.compressor",
    "compressor.indexer.gate_proj": "indexer.compressor.wgate",
    "compressor.indexer.q_b_proj": "indexer.wq_b",
    "compressor.indexer.scorer": "indexer",
    **{f"{b}_hc.{n}": f"hc_{b}_{n}" for b in ("attn", "ffn") for n in ("fn", "base", "scale")},
}
_PUBLISHED = _IN_LAYERS | {
    "model.layers": "layers",
    "model.embed_tokens": "embed",
    "model.norm": "norm",
    **{f"model.hc_head.hc_{name}": f"hc_head_{name}" for name in ("fn", "base", "scale")},
    "self_attn.kv_norm": "attn.kv_norm",
}
_DEFAULTS = {"head_dim": 512, "num_key_value_heads": 1, "max_position_embeddings": 1_048_576}
_DEFAULTS |= {"num_local_experts": 256, "num_experts_per_tok": 6, "index_topk": 512}
_DEFAULTS["intermediate_size"] = 1  # no layer has a dense MLP
FAMILIES = {
    "deepseek_v4": Family(
        deepseek_v4,
        layers=layers,
        tensors=_PUBLISHED,
        other_tensors=(_IN_LAYERS, {}),  # as transformers saves them, and has them in memory
        defaults=_DEFAULTS,
        has_partial_rope=True,
    )
}
