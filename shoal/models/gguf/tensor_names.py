"""Which of Hugging Face's tensors each of a GGUF model's is, and how the converter changed it."""

import math
import re
from dataclasses import replace

from shoal.errors import ShoalError
from shoal.models.gguf.architectures import Config
from shoal.models.gguf.reader import GgufModel
from shoal.models.gguf_index import View

# A name is looked up whole, and then without its last part, such as .weight, which it keeps.
_OF_THE_MODEL = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_OF_A_LAYER = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_sinks.weight": "self_attn.sinks",
    **dict.fromkeys(("ffn_norm", "post_attention_norm"), "post_attention_layernorm"),
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{p}_exps.weight": f"mlp.experts.{p}_proj" for p in ("gate_up", "down")},
    **{f"ffn_{p}_exps.bias": f"mlp.experts.{p}_proj_bias" for p in ("gate_up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4 = _GEMMA | {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm_{n}": f"post_feedforward_layernorm_{n}" for n in (1, 2)},
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{part}_exps.weight": f"experts.{part}_proj" for part in ("gate_up", "down")},
}
_BY_FAMILY = {
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma4_text": _GEMMA4,
    "gpt_oss": {"ffn_gate_inp": "mlp.router"},
}
_ADJACENT_ROPE = ("llama", "mixtral")  # llama.cpp turns adjacent pairs, so Q and K are permuted
_NORMS_PLUS_ONE = ("gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")
_IN_A_LAYER = re.compile(r"blk\.(\d+)\.(.+)")


def read_views(model: GgufModel, config: Config) -> dict[str, View]:
    """By Hugging Face's names, in the order of the files."""
    views, names = {}, _OF_A_LAYER | _BY_FAMILY.get(config["model_type"], {})
    count = model.metadata.raw[f"{model.metadata.raw['general.architecture']}.block_count"]
    mtp_layers = range(config["num_hidden_layers"], int(count))
    for name, view in _with_experts_joined(model, config).items():
        if layer := _IN_A_LAYER.fullmatch(name):
            if int(layer[1]) in mtp_layers:
                continue
            own = _renamed(layer[2], names) if int(layer[1]) < mtp_layers.start else None
            renamed = own and f"model.layers.{layer[1]}.{own}"
        elif name == "rope_freqs.weight":  # which the config has
            continue
        else:
            renamed = _renamed(name, _OF_THE_MODEL)
        if not renamed or renamed in views:
            raise ShoalError(f"{model.path}: the tensor {name} is not supported")
        views[renamed] = view = _with_changes(renamed, view, config)
        if view.tiled_rows and view.shape[0] != _tiled_size(*view.tiled_rows):
            raise ShoalError(f"{model.path}: the shape of {name} doesn't fit its count of heads")
    return views


def _renamed(name: str, names: dict[str, str]) -> str | None:
    module, _, last = name.rpartition(".")
    return names.get(name) or (f"{names[module]}.{last}" if module in names else None)


def _with_experts_joined(model: GgufModel, config: Config) -> dict[str, View]:
    """A layer's experts multiply by their gates and their ups at once."""
    views, is_interleaved = {}, config["model_type"] == "gpt_oss"
    for name, stored in model.tensors.items():
        gate, up = (re.sub("ffn_(gate|up)_exps", f"ffn_{p}_exps", name) for p in ("gate", "up"))
        if "gate_up_exps" in name and is_interleaved:
            raise ShoalError(f"{model.path}: {name} is not supported; convert without fusing it")
        if gate == up or not {gate, up} <= model.tensors.keys() or len(stored.shape) < 2:
            views[name] = View((stored,), stored.shape)
            continue
        first, second = model.tensors[gate], model.tensors[up]
        if (first.type, first.shape) != (second.type, second.shape):
            raise ShoalError(
                f"{model.path}: {gate} ({first.type}) and {up} ({second.type}) run as one, "
                "so must have one type and shape"
            )
        experts, rows, *rest = stored.shape
        joined = View((first, second), (experts, 2 * rows, *rest), is_interleaved)
        views[gate.replace("ffn_gate", "ffn_gate_up")] = joined
    return views


def _with_changes(name: str, view: View, config: Config) -> View:
    family, head_dim = config["model_type"], config["head_dim"]
    if family in _ADJACENT_ROPE and re.search(r"\.[qk]_proj\.", name):
        return replace(view, tiled_rows=(0, view.shape[0] // head_dim, (2, head_dim // 2, 1)))
    if ".linear_attn." in name:
        return _in_a_delta_net(name.split(".")[4], view, config)
    if family in _NORMS_PLUS_ONE and name.endswith("norm.weight"):
        return replace(view, change="plus one")
    if name.endswith("shared_expert_gate.weight") and len(view.shape) == 1:
        return _reshaped(view, (1, *view.shape))
    return view


def _in_a_delta_net(module: str, view: View, config: Config) -> View:
    """llama.cpp puts each key head's first value head first, then each one's second, and so on."""
    key_heads, width = config.get("linear_num_key_heads", 1), config.get("linear_value_head_dim", 1)
    group = config.get("linear_num_value_heads", 1) // key_heads
    if module == "conv1d":
        view = _reshaped(view, (view.shape[0], 1, view.shape[-1]))
    if module == "A_log":
        view = replace(view, change="minus exp")
    if group == 1 or module == "norm":
        return view
    if module == "out_proj":
        return replace(view, tiled_inputs=(key_heads, group, width))
    if module in ("in_proj_qkv", "conv1d"):
        start = 2 * key_heads * config["linear_key_head_dim"]
        return replace(view, tiled_rows=(start, 1, (key_heads, group, width)))
    return replace(
        view, tiled_rows=(0, 1, (key_heads, group, width if module == "in_proj_z" else 1))
    )


def _reshaped(view: View, shape: tuple[int, ...]) -> View:
    return replace(view, sources=(replace(view.sources[0], shape=shape),), shape=shape)


def _tiled_size(start: int, repeats: int, tiling: tuple[int, int, int]) -> int:
    return start + repeats * math.prod(tiling)
