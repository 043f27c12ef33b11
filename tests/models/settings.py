"""For each family, the settings of a small model that exercise all its differences."""

EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 37}
SCALES = {
    "embedding_multiplier": 12,
    "residual_multiplier": 1.4 / 2**0.5,
    "logits_scaling": 60 / 16,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 8.0,
    "original_max_position_embeddings": 32,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e3,
    "original_max_position_embeddings": 12,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4],
    "long_factor": [1.0, 2.0, 3.5, 5.0, 9.0],
}
LATENT = {
    "num_key_value_heads": 3,
    "num_attention_heads": 3,
    "kv_lora_rank": 26,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 6,
    "v_head_dim": 11,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 21,
    "first_k_dense_replace": 1,
}
GROUPS = {"n_group": 3, "topk_group": 2}
GEMMA = {"num_hidden_layers": 3, "head_dim": 14, "query_pre_attn_scalar": 9, "sliding_window": 6}
GEMMA["rope_parameters"] = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e3, "factor": 4.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 11,
    "linear_value_head_dim": 37,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.25},
}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 19}
QWEN_EXPERTS["shared_expert_intermediate_size"] = 23
QWEN4 = DELTA_NET | {"hc_count": 3, "hc_lowrank": 13, "indexer_n_heads": 19, "indexer_kv_heads": 1}
QWEN4 |= {"indexer_head_dim": 10, "indexer_budget": 9, "indexer_compress_ratio": 3}
NGRAMS = {"ple_layer_ids": [1, 3], "heads_per_ngram": 3, "ple_embed_dim": 42, "eos_token_id": 54}
NGRAMS |= {"ngram_vocab_size_base": 50, "split_ngram_parts": 5}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 10,
    "global_head_dim": 20,
    "sliding_window": 6,
    "vocab_size_per_layer_input": 211,
    "final_logit_softcapping": 2.0,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 30.0,
            "partial_rotary_factor": 0.3,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
    },
}
NEMOTRON = {"mamba_num_heads": 6, "mamba_head_dim": 9, "n_groups": 2, "ssm_state_size": 13}
NEMOTRON |= {"head_dim": 14, "chunk_size": 8, "n_routed_experts": 5, "moe_intermediate_size": 21}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 29, "routed_scaling_factor": 2.5}
GRANITE4 = SCALES | {"attention_multiplier": 0.2, "shared_intermediate_size": 43}
GRANITE4 |= {"mamba_n_heads": 3, "mamba_d_state": 13, "mamba_chunk_size": 8, "num_hidden_layers": 3}
GRANITE4["layer_types"] = DELTA_NET["layer_types"]
GLM_EXPERTS = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 21}
INDEXER = {"q_lora_rank": 18, "index_n_heads": 19, "index_head_dim": 10, "index_topk": 9}
SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
COMPRESSED = INDEXER | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", SPARSE, HEAVY],
    "compress_rates": {SPARSE: 3, HEAVY: 7},
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "num_key_value_heads": 1,
    "head_dim": 24,
    "partial_rotary_factor": 0.25,
    "rope_parameters": YARN,
    "rope_theta": 20.0,
    "compress_rope_theta": 100.0,
    "sliding_window": 6,
    "index_topk": 3,
    "o_groups": 3,
    "o_lora_rank": 13,
    "hc_mult": 3,
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "intermediate_size": 21,
    "swiglu_limit": 1.0,
}

FAMILIES = {
    "mistral": ("mistral", {"sliding_window": 7}),
    "qwen2, window on one layer": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "qwen3, yarn": (
        "qwen3",
        {"head_dim": 14, "tie_word_embeddings": True, "rope_parameters": YARN},
    ),
    "jiuge, longrope": ("fm9g", {"tie_word_embeddings": True, "rope_parameters": LONGROPE}),
    "jiuge 7b": ("fm9g7b", {}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "phi3": ("phi3", {"sliding_window": 9}),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 14,
            "rope_parameters": YARN
            | {"original_max_position_embeddings": 4, "factor": 64.0, "llama_4_scaling_beta": 0.3},
        },
    ),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    ),
    "mixtral": ("mixtral", EXPERTS),
    "granitemoe": (
        "granitemoe",
        EXPERTS | SCALES | {"attention_multiplier": 0.2, "attention_bias": True},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        {
            "num_experts": 7,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 19,
            "mlp_only_layers": [0],
        },
    ),
    "deepseek_v2 lite": (
        "deepseek_v2",
        LATENT
        | {"q_lora_rank": None, "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT
        | GROUPS
        | {"q_lora_rank": 18, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.8}},
    ),
}
FAMILIES_BY_FORMAT = list(FAMILIES)  # these are crossed with every quantised format
FAMILIES |= {
    "qwen3_5": ("qwen3_5_text", DELTA_NET | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_NET | QWEN_EXPERTS),
    "qwen3_next": ("qwen3_next", DELTA_NET | QWEN_EXPERTS | {"mlp_only_layers": [1]}),
    "qwen4": ("qwen4_text", QWEN4),
    "qwen4_moe": (
        "qwen4_moe_text",
        QWEN4 | QWEN_EXPERTS | NGRAMS | {"output_gate_type": "sigmoid"},
    ),
    "gemma2": (
        "gemma2",
        {
            "head_dim": 14,
            "sliding_window": 6,
            "query_pre_attn_scalar": 2,
            "attn_logit_softcapping": 1.5,
        },
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 7,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
    ),
    "gemma4, experts": (
        "gemma4_text",
        GEMMA4
        | {"num_key_value_heads": 6, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 19},
    ),
    "gpt_oss": (
        "gpt_oss",
        EXPERTS
        | {"head_dim": 14, "sliding_window": 6, "swiglu_limit": 1.0, "rope_parameters": YARN},
    ),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*EM"}),
    "granitemoehybrid": ("granitemoehybrid", GRANITE4 | EXPERTS),
    "kimi_linear": (
        "kimi_linear",
        LATENT
        | {"n_routed_experts": None, "num_local_experts": 12, "num_hidden_layers": 3}
        | {"layer_types": DELTA_NET["layer_types"], "linear_num_heads": 3, "linear_head_dim": 13},
    ),
    "kimi_k2": ("kimi_k2", LATENT | {"q_lora_rank": 18, "n_group": 1, "topk_group": 1}),
    "glm4_moe": (
        "glm4_moe",
        GLM_EXPERTS | GROUPS | {"head_dim": 12, "attention_bias": True, "use_qk_norm": True},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT | {"q_lora_rank": 18}),
    "deepseek_v32": (
        "deepseek_v32",
        LATENT | GROUPS | INDEXER | {"rope_parameters": YARN | {"mscale": 1, "mscale_all_dim": 1}},
    ),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        LATENT | INDEXER | {"num_hidden_layers": 4, "index_topk_pattern": "FSFS"},
    ),
    "deepseek_v4": ("deepseek_v4", COMPRESSED),
    "minimax_m2": ("minimax_m2", EXPERTS | {"head_dim": 14, "rotary_dim": 6}),
}
# Other settings, which take no other path through the kernels.
VARIANTS = {
    "qwen2, window off": ("qwen2", {"sliding_window": 5}),
    "granite": ("granite", SCALES | {"attention_multiplier": 0.2, "mlp_bias": True}),
    "deepseek_v4, usual ratios": (
        "deepseek_v4",
        COMPRESSED | {"compress_rates": {SPARSE: 4, HEAVY: 32}, "scoring_func": "sigmoid"},
    ),
    "deepseek_v4, only windows": (
        "deepseek_v4",
        COMPRESSED | {"layer_types": ["sliding_attention"] * 3, "hc_sinkhorn_iters": 1},
    ),
    "minicpm": ("minicpm", {}),
    "qwen4_exp": (
        "qwen4_exp_text",
        QWEN4 | QWEN_EXPERTS | NGRAMS | {"ngram_size": 4, "ple_embed_dim": 45},
    ),
    "phi3, partial rope": ("phi3", {"partial_rotary_factor": 0.6}),
    "nemotron_h, latent experts": (
        "nemotron_h",
        NEMOTRON
        | {
            "hybrid_override_pattern": "*ME",
            "moe_latent_size": 22,
            "use_bias": True,
            "mlp_bias": True,
        },
    ),
    "granitemoehybrid, dense": (
        "granitemoehybrid",
        GRANITE4
        | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_conv_bias": False},
    ),
    "smollm3, windows": (
        "smollm3",
        {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 5},
    ),
    "phi3, longrope": (
        "phi3",
        {"original_max_position_embeddings": 12, "rope_parameters": LONGROPE},
    ),
    "gemma3, five to one": ("gemma3_text", GEMMA | {"num_hidden_layers": 7}),
    "yarn, own gain": (
        "llama",
        {"rope_parameters": YARN | {"attention_factor": 1.3, "truncate": False, "beta_fast": 4}},
    ),
    "qwen3_moe, renormalised": (
        "qwen3_moe",
        FAMILIES["qwen3_moe"][1]
        | {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 2},
    ),
    "deepseek_v2, groups": (
        "deepseek_v2",
        LATENT
        | GROUPS
        | {"q_lora_rank": 18, "topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0},
    ),
    "deepseek_v3, halves": (
        "deepseek_v3",
        LATENT
        | GROUPS
        | {"rope_interleave": False, "attention_bias": True, "norm_topk_prob": False},
    ),
}
