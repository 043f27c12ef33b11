"""Writes transformers' models as GGUF, with the changes that llama.cpp's converter makes."""

import json
import re
import zlib

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

ARCHITECTURES = {
    "llama": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
}
# The package has no quantiser for these. For each: where its fp16 scales are, and their sizes.
K_QUANTS = {
    "Q4_K": (slice(0, 4), (2e-4, 1.5e-3)),
    "Q5_K": (slice(0, 4), (1e-4, 1.5e-3)),
    "Q6_K": (slice(208, 210), (4e-5,)),
}
_LEFT_AS_FLOATS = ("gate_inp", "conv1d", ".bias")


def quantised(values, kind, seed=0):
    """As it is stored. A K-quant's blocks are random, and have only the values' shape."""
    if kind not in K_QUANTS:
        return gguf.quantize(values, Type[kind])
    random, (place, sizes) = np.random.default_rng(seed), K_QUANTS[kind]
    shape = (*values.shape[:-1], values.shape[-1] // 256)
    blocks = random.integers(256, size=(*shape, gguf.GGML_QUANT_SIZES[Type[kind]][1]), dtype="u1")
    blocks[..., place] = (random.uniform(0.5, 1.5, (*shape, 1)) * sizes).astype("f2").view("u1")
    return blocks.reshape(*shape[:-1], -1)


def write_gguf(model, path, types="F32", edit=lambda writer: None, **options):
    """`types` is a type, or one for each pattern of names. The model gets the file's values."""
    config, arch = model.config, ARCHITECTURES[model.config.model_type]
    writer = gguf.GGUFWriter(path, arch, **options)
    _add_config(writer, config, arch)
    by_pattern = {"": types} if isinstance(types, str) else types
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        places = _rearranged(name, torch.arange(tensor.numel()).view_as(tensor), config, arch)
        for stored_name, own in places.items():
            values = _changed(name, tensor.flatten()[own].float(), arch).numpy()
            if values.ndim < 2 or any(part in stored_name for part in _LEFT_AS_FLOATS):
                writer.add_tensor(stored_name, values)
                continue
            kind = next(k for pattern, k in by_pattern.items() if re.search(pattern, stored_name))
            stored = quantised(values, kind, zlib.crc32(stored_name.encode()))
            writer.add_tensor(stored_name, stored, raw_dtype=Type[kind])
            meant = torch.tensor(gguf.dequantize(stored, Type[kind]))
            tensor.view(-1)[own] = meant.to(tensor.dtype)
    edit(writer)
    return finish(writer)


def finish(writer):
    """The first part."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(writer.path)[0]


def add_byte_level_tokenizer(writer, folder, pre, size=0):
    """From a folder's tokenizer.json, padded to `size` tokens."""
    content = json.loads((folder / "tokenizer.json").read_text())
    added = {each["id"]: each for each in content["added_tokens"]}
    texts = {at: text for text, at in content["model"]["vocab"].items()}
    texts |= {at: each["content"] for at, each in added.items()}
    kinds = dict.fromkeys(texts, TokenType.NORMAL)
    for at, each in added.items():
        kinds[at] = TokenType.CONTROL if each["special"] else TokenType.USER_DEFINED
    ids = range(max(size, len(texts)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([texts.get(at, f"[PAD{at}]") for at in ids])
    writer.add_token_types([kinds.get(at, TokenType.UNUSED) for at in ids])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _changed(name, values, arch):
    if name.endswith("A_log"):
        return -values.exp()
    is_norm = name.endswith("norm.weight") and "linear_attn" not in name
    return values + 1 if is_norm and arch in ("gemma2", "gemma3", "qwen35", "qwen35moe") else values


def _rearranged(name, x, config, arch):
    """The tensors that it becomes, by their names."""
    if arch == "llama" and re.search("[qk]_proj", name):
        x = x.unflatten(0, (-1, 2, _head_dim(config) // 2)).transpose(1, 2).flatten(0, 2)
    if "linear_attn" in name:
        x = _with_value_heads_tiled(name, x.squeeze(), config)
    if "shared_expert_gate" in name:
        x = x[0]
    parts = {name: x}
    if ".experts." in name:
        x = x.mT if arch == "gpt-oss" and x.ndim == 3 else x
        name = name.replace("_bias", ".bias") if "bias" in name else f"{name}.weight"
        parts = {name: x}
        if "gate_up" in name and arch != "gemma4":
            halves = (x[:, ::2], x[:, 1::2]) if arch == "gpt-oss" else x.chunk(2, dim=1)
            parts = {name.replace("gate_up", "gate"): halves[0]}
            parts[name.replace("gate_up", "up")] = halves[1]
    return {_stored_name(name, arch): x for name, x in parts.items()}


def _stored_name(name, arch):
    for ending, stored in {"router.scale": "gate_inp", "per_expert_scale": "down_exps"}.items():
        if name.endswith(ending):
            return f"blk.{name.split('.')[2]}.ffn_{stored}.scale"
    name = re.sub("(sinks|layer_scalar)$", r"\1.weight", name).replace("dt_bias", "dt_proj.bias")
    [key] = (key for key, own in gguf.MODEL_ARCH_NAMES.items() if own == arch)
    layer = int(name.split(".")[2]) if ".layers." in name else 0
    return gguf.get_tensor_name_map(key, layer + 1).get_name(name, (".weight", ".bias"))


def _with_value_heads_tiled(name, x, config):
    def tiled(rows):
        heads = rows.unflatten(0, (config.linear_num_value_heads, -1))
        return heads.unflatten(0, (config.linear_num_key_heads, -1)).transpose(0, 1).flatten(0, 2)

    if "qkv" in name or "conv1d" in name:
        keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        return torch.cat([x[:keys], tiled(x[keys:])])
    return x if "norm" in name else tiled(x.T).T if "out_proj" in name else tiled(x)


def _head_dim(config):
    return vars(config).get("head_dim") or config.hidden_size // config.num_attention_heads


def _add_config(writer, config, arch):
    given = config.to_dict()
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "vocab_size": config.vocab_size,
        "feed_forward_length": given.get("intermediate_size"),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": given["num_key_value_heads"],
        "attention.key_length": _head_dim(config),
        "attention.value_length": _head_dim(config),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": given.get("sliding_window"),
        "attn_logit_softcapping": given.get("attn_logit_softcapping"),
        "final_logit_softcapping": given.get("final_logit_softcapping"),
        "expert_count": given.get("num_local_experts") or given.get("num_experts"),
        "expert_used_count": given.get("num_experts_per_tok") or given.get("top_k_experts"),
        "expert_feed_forward_length": given.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": given.get("shared_expert_intermediate_size"),
    }
    if arch == "gpt-oss":
        keys["expert_feed_forward_length"] = config.intermediate_size
    if arch.startswith("qwen35"):
        keys |= _delta_net_keys(config)
    if arch == "gemma4":
        keys |= _gemma4_keys(config, given)
    for key, value in (keys | _rope_keys(writer, config)).items():
        kinds = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        if value is not None:
            kinds.get(type(value), writer.add_array)(f"{arch}.{key}", value)


def _rope_keys(writer, config):
    both = config.rope_parameters
    rope, pairs = both.get("full_attention", both), _head_dim(config) // 2
    keys = {"rope.freq_base": float(rope["rope_theta"])}
    if "sliding_attention" in both:
        keys["rope.freq_base_swa"] = float(both["sliding_attention"]["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = rope["rope_type"], rope["factor"]
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    elif rope["rope_type"] == "llama3":
        frequencies = rope["rope_theta"] ** -(np.arange(pairs) / pairs)
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        divisors = 1 / (kept + (1 - kept) / rope["factor"])
        writer.add_tensor("rope_freqs.weight", divisors.astype("f4"))
    elif rope["rope_type"] == "proportional":
        pairs = config.per_layer_config[config.num_hidden_layers - 1].head_dim // 2
        turns = np.arange(pairs) < int(pairs * rope["partial_rotary_factor"])
        writer.add_tensor("rope_freqs.weight", np.where(turns, 1, 1e30).astype("f4"))
    return keys


def _delta_net_keys(config):
    rotary = int(config.head_dim * config.rope_parameters["partial_rotary_factor"])
    return {
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "full_attention_interval": config.layer_types.index("full_attention") + 1,
        "rope.dimension_count": rotary,
        "rope.dimension_sections": [len(range(at, rotary // 2, 3)) for at in range(3)] + [0],
    }


def _gemma4_keys(config, given):
    count, shared = config.num_hidden_layers, config.num_kv_shared_layers
    layers = [config.per_layer_config[index] for index in range(count)]
    doubled = [config.use_double_wide_mlp and index >= count - shared for index in range(count)]
    return {
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "attention.sliding_window_pattern": ["sliding" in kind for kind in config.layer_types],
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "feed_forward_length": [given["intermediate_size"] * (1 + each) for each in doubled],
        **{
            f"{key}{suffix}": layer.head_dim
            for key in ("attention.key_length", "attention.value_length", "rope.dimension_count")
            for suffix, layer in (("", layers[-1]), ("_swa", layers[0]))
        },
    }
