"""Activation-aware scaling, before weights are rounded to int4.

Rounding hurts most on the inputs whose activations are large. So those inputs' weights are scaled
up, and whatever produces the inputs is scaled down to match. Unrounded, the model is the same.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from shoal.engine.engine_spec import EngineSpec
from shoal.errors import ShoalError
from shoal.frontend.sampling_params import SamplingParams
from shoal.frontend.tokenizer import Tokenizer
from shoal.io.text_files import NAME_THE_ENCODING, read_text
from shoal.kernels import Packing
from shoal.llm import LLM
from shoal.models.loading.checkpoint import Checkpoint
from shoal.models.loading.spelling import Spelling
from shoal.models.quantization.input_scales import column_scales
from shoal.models.quantization.quantise import PACKINGS, quantise
from shoal.terminal import progress_bar

_WINDOWS, _WINDOW_TOKENS, _LEAST_TOKENS = 16, 256, 64
_KEPT_TOKENS = 512  # of the activations at each point
_TRIED_ROWS = 512  # of the weights that read them
_READERS_OF_THE_MLP_NORM = r"(gate|router|router\.layer|(gate|up|gate_up)_proj|w1|w3|input_linear)"
_STRENGTHS = [step / 10 for step in range(10)]  # 0 is no scaling


@dataclass
class Rescaling:
    """Calibration's result: factors for tensors' columns and rows, to apply before rounding."""

    columns: dict[str, Tensor] = field(default_factory=dict)
    rows: dict[str, Tensor] = field(default_factory=dict)

    def apply(self, name: str, tensor: Tensor) -> Tensor:
        if name in self.columns:
            tensor = tensor * self.columns[name]
        if name in self.rows:
            tensor = tensor * self.rows[name].view(-1, *[1] * (tensor.ndim - 1))
        return tensor


@dataclass(frozen=True)
class _ScaleGroup:
    """Modules that share one set of scales: a producer of activations, and their consumers."""

    point: str
    producer: str  # a module
    consumers: list[str]  # every matrix that takes them
    output_of: Tensor  # for each activation; several query heads read one value head


def calibrate(spec: EngineSpec, text_file: Path, encoding: str | None = None) -> Rescaling:
    checkpoint, packing = spec.weights, PACKINGS["int4"]
    assert isinstance(checkpoint, Checkpoint)
    model, is_renamed = spec.model, spec.source.spell != Spelling()
    is_unusual = (
        model.norm_offset or model.recurrent or (model.experts and model.experts.has_biases)
    )
    # An indexer reads the norms that would be scaled down, and would then select other positions.
    if spec.architecture.has_own_layers or is_renamed or is_unusual or model.indexer:
        raise ShoalError(
            "calibration doesn't know this family's own layers: leave out --calibration, and the "
            "weights are rounded to int4 as they are"
        )
    groups = list(_scale_groups(spec, checkpoint))
    activations = _observe(spec, _windows(spec, text_file, encoding), groups)
    rescaling = Rescaling()
    with checkpoint.reading(), progress_bar("Choosing scales") as progress:
        for done, group in enumerate(groups):
            progress(done / len(groups))
            consumers = group.consumers[:: len(group.consumers) // 8 + 1]
            weights = torch.cat([checkpoint.files[n].read(n).flatten(0, -2) for n in consumers])
            weights = weights[:: len(weights) // _TRIED_ROWS + 1].float()
            scales = _best_scales(activations[group.point], weights, group.output_of, packing)
            rescaling.columns |= dict.fromkeys(group.consumers, scales[group.output_of])
            for part in ("weight", "bias"):
                rescaling.rows[f"{group.producer}.{part}"] = 1 / scales
    return rescaling


def _scale_groups(spec: EngineSpec, checkpoint: Checkpoint) -> Iterator[_ScaleGroup]:
    model = spec.model
    every = torch.arange(model.hidden_size)
    heads = torch.arange(model.num_attention_heads * model.head_dim).view(-1, model.head_dim)
    heads_per_kv = model.num_attention_heads // model.num_key_value_heads
    values = heads[: model.num_key_value_heads].repeat_interleave(heads_per_kv, dim=0).flatten()
    for index in range(model.num_hidden_layers):
        layer = f"model.layers.{index}."
        names = [name for name in checkpoint.files if name.startswith(layer)]
        for norm, consumers in (
            ("input_layernorm", r"self_attn\.([qkv]_proj|q_a_proj|kv_a_proj_with_mqa)"),
            ("post_attention_layernorm", _READERS_OF_THE_MLP_NORM),
        ):
            matches = [name for name in names if re.search(rf"\.{consumers}(\.weight)?$", name)]
            yield _ScaleGroup(layer + norm, layer + norm, matches, every)
        if not model.latent:
            attention, o_proj = f"{layer}self_attn", f"{layer}self_attn.o_proj.weight"
            yield _ScaleGroup(f"{attention}.heads", f"{attention}.v_proj", [o_proj], values)
        if (down := f"{layer}mlp.down_proj.weight") in names:
            inner = torch.arange(model.intermediate_size)
            yield _ScaleGroup(f"{layer}mlp.activation", f"{layer}mlp.up_proj", [down], inner)


def _windows(spec: EngineSpec, text_file: Path, encoding: str | None) -> list[list[int]]:
    """Spread evenly over the text."""
    text = read_text(text_file, encoding, advice=NAME_THE_ENCODING)
    if "\0" in text:
        raise ShoalError(f"{text_file} is not text, since it has NUL characters")
    if not (tokenizer := Tokenizer.load(spec.folder, spec.config.trust_remote_code)):
        raise ShoalError("calibration needs the model's tokenizer")
    length = min(_WINDOW_TOKENS, spec.model.max_positions)
    stride = max(len(text) // _WINDOWS, 4 * length)
    passages = (text[start : start + 16 * length] for start in range(0, len(text), stride))
    windows = [tokenizer.encode(passage)[:length] for passage in passages][:_WINDOWS]
    if sum(map(len, windows)) < _LEAST_TOKENS:
        raise ShoalError(f"{text_file} is too short: calibration needs {_LEAST_TOKENS} tokens")
    return windows


def _observe(
    spec: EngineSpec, windows: list[list[int]], groups: list[_ScaleGroup]
) -> dict[str, Tensor]:
    seen, stride = defaultdict(list), sum(map(len, windows)) // _KEPT_TOKENS + 1

    def keep(name: str, x: Tensor) -> None:
        first = min(stride, len(x)) - 1  # not a window's first token, which is an outlier
        seen[name].append(x[first::stride].cpu().clone())

    options = spec.config.model_dump(exclude={"model", "revision", "quantization", "int8_compute"})
    with LLM(spec.folder, **options) as llm, progress_bar("Calibrating") as progress:
        for group in groups:
            llm.hooks.register(group.point, keep)
        for done, window in enumerate(windows):
            progress(done / len(windows))
            llm.generate(window, SamplingParams(max_tokens=0))
    return {name: torch.cat(pieces) for name, pieces in seen.items()}


def _best_scales(x: Tensor, weights: Tensor, output_of: Tensor, packing: Packing) -> Tensor:
    """Whichever leave the least error after rounding.

    Each candidate is a power of the outputs' mean sizes, alone or times the scales that the weights
    themselves suggest.
    """
    x, outputs = x.float(), int(output_of.max()) + 1
    sizes = torch.zeros(outputs).index_add(0, output_of, x.abs().mean(dim=0))
    sizes = sizes.clamp(min=float(sizes.max()) * 1e-4 + 1e-12)
    sizes /= (sizes.max() * sizes.min()).sqrt()

    def error(scales: Tensor) -> float:
        rounded = quantise(weights * scales[output_of], packing).values() / scales[output_of]
        return float((x @ (rounded - weights).T).square().sum())

    # [more rows, outputs]: the columns that share an output are stacked.
    by_output = weights[:, output_of.argsort()].unflatten(1, (outputs, -1)).mT.flatten(0, 1)
    bases = (1, column_scales([by_output]))
    return min((base * sizes**strength for base in bases for strength in _STRENGTHS), key=error)
