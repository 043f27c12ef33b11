"""DeepSeek-V2 and V3, and Kimi K2: latent attention, and experts that are routed by group."""

from dataclasses import replace
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from shoal.models.config import Experts, Latent, ModelConfig
from shoal.models.families.common import read_experts
from shoal.models.families.llama import llama
from shoal.models.family import Family
from shoal.models.keys import Keys


def deepseek(keys: Keys, base: ModelConfig) -> ModelConfig:
    latent = Latent(
        rank=keys.read("kv_lora_rank", PositiveInt),
        query_rank=keys.read_nullable("q_lora_rank", PositiveInt, 1536),
        plain_dim=keys.read("qk_nope_head_dim", PositiveInt),
        rotary_dim=keys.read("qk_rope_head_dim", PositiveInt),
        value_dim=keys.read("v_head_dim", PositiveInt),
        is_interleaved=keys.read("rope_interleave", bool, True),
    )
    keys.skip("qk_head_dim")
    # A plug-in's own model type routes as V2 does, unless its config says otherwise.
    is_v3 = keys.raw["model_type"] in _ROUTED_AS_V3
    config = with_mtp_layers(keys, llama(keys, base))
    return replace(config, latent=latent, experts=read_grouped_experts(keys, base, is_v3))


def read_grouped_experts(keys: Keys, base: ModelConfig, is_v3: bool = True) -> Experts:
    methods = ("greedy", "group_limited_greedy", "noaux_tc")
    method = keys.choose("topk_method", methods, "noaux_tc" if is_v3 else "greedy")
    scoring = keys.choose("scoring_func", ("softmax", "sigmoid"), "sigmoid" if is_v3 else "softmax")
    groups, kept = (keys.read(name, PositiveInt, 1) for name in ("n_group", "topk_group"))
    experts, width = read_experts(keys, base), keys.read("moe_intermediate_size", PositiveInt)
    if "n_group" not in keys.raw and (experts.count % groups or experts.count < 2 * groups):
        groups = kept = 1  # too few experts for the default
    routing = replace(
        experts.routing,
        is_sigmoid=scoring == "sigmoid",
        groups=1 if method == "greedy" else groups,
        kept_groups=1 if method == "greedy" else kept,
        judges=2 if method == "noaux_tc" else 1,
        normalises=keys.read("norm_topk_prob", bool, is_v3),
        scale=keys.read("routed_scaling_factor", PositiveFloat, 1),
    )
    size, spare = divmod(experts.count, routing.groups)
    if (
        spare
        or size < routing.judges
        or not routing.chosen / size <= routing.kept_groups <= routing.groups
    ):
        raise keys.error("n_group", "with topk_group, doesn't fit the numbers of experts")
    later = range(keys.read("first_k_dense_replace", NonNegativeInt, 0), base.num_hidden_layers)
    kinds = keys.read("mlp_layer_types", list[Literal["dense", "sparse"]], [])
    return replace(
        experts,
        width=width,
        routing=routing,
        layers=frozenset(
            (i for i, kind in enumerate(kinds) if kind == "sparse") if kinds else later
        ),
        shared_width=width * keys.read("n_shared_experts", NonNegativeInt, 0),
        has_routing_bias=method == "noaux_tc",
    )


def with_mtp_layers(keys: Keys, base: ModelConfig) -> ModelConfig:
    count = keys.read("num_nextn_predict_layers", int, keys.read("num_mtp_layers", int, 0))
    unused = tuple(f"model.layers.{base.num_hidden_layers + extra}." for extra in range(count))
    return replace(base, has_mtp=count > 0, unused_prefixes=unused)


_ROUTED_AS_V3 = {"deepseek_v3", "kimi_k2", "kimi_linear", "glm4_moe_lite"}
_ROUTED_AS_V3 |= {"deepseek_v32", "glm_moe_dsa"}
_V2 = {"num_local_experts": 64, "n_shared_experts": 2}
V3_DEFAULTS = {"num_local_experts": 256, "num_experts_per_tok": 8, "routed_scaling_factor": 2.5}
V3_DEFAULTS |= {"n_shared_experts": 1, "n_group": 8, "topk_group": 4, "first_k_dense_replace": 3}
V3_DEFAULTS |= {"num_mtp_layers": 1, "max_position_embeddings": 4096}
FAMILIES = {
    "deepseek_v2": Family(deepseek, defaults=_V2),
    **dict.fromkeys(("deepseek_v3", "kimi_k2"), Family(deepseek, defaults=V3_DEFAULTS)),
}
