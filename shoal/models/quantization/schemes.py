"""A `quantization_config`: which layout each module has, if it is quantised at all."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import translate as pattern_of_glob
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt

from shoal.errors import ShoalError
from shoal.kernels import Format, Packing
from shoal.kernels.weights import GROUP_MULTIPLE, MXFP4, NVFP4
from shoal.models.files import read_json
from shoal.models.keys import REQUIRED, Keys
from shoal.models.quantization.gguf_blocks import GGUF_PACKINGS
from shoal.models.quantization.layouts import Awq, Fp4, Gptq, Layout, Scaled

logger = logging.getLogger(__name__)

# Activations and the KV cache keep more precision here than these scales are for. The rest repeat
# what the config says.
UNUSED_TENSORS = (
    *(
        f"{of}_{part}"
        for of in ("input", "output", "q", "k", "v")
        for part in ("scale", "zero_point")
    ),
    *("activation_scale", "prob_scale", "input_global_scale", "weight_shape", "g_idx"),
)

# Beside config.json: ModelOpt's, and those of AutoGPTQ's and AutoAWQ's early versions.
QUANTISERS_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
INT8_COMPUTE_KEY = "shoal_int8_compute"  # `shoal convert` writes it, as that option's default
GGUF_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# NVFP4 first, since its modules have FP8's tensors too.
_MODELOPT_LAYOUTS = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), Fp4(NVFP4, "weight", "weight_scale_2")),
    "FP8": Scaled(Packing("fp8"), block_rows=None),
}
_FP4_LAYOUTS = {
    "nvfp4-pack-quantized": Fp4(NVFP4, whole_scale_name="weight_global_scale"),
    "mxfp4-pack-quantized": Fp4(MXFP4),
}
_FP4_EXPERTS = (r".*\.experts\.\d", Fp4(MXFP4, "weight", scale_name="scale"))  # DeepSeek-V4's


@dataclass(frozen=True)
class Scheme:
    """Gives the layout that each module would have. Its tensors say whether it is quantised."""

    general: Layout | None
    special: tuple[tuple[str, Layout], ...] = ()  # each for the modules that match a pattern
    variants: tuple[Layout, ...] = ()  # for modules that have their tensors, and not the general's
    has_mxfp4_stacks: bool = False  # of experts, as gpt-oss has
    skipped: tuple[str, ...] = ()  # the modules that the config says are not quantised
    int8_compute: bool = False

    @property
    def is_fp4(self) -> bool:
        is_general = bool(self.general and self.general.packing.is_fp4)
        return self.has_mxfp4_stacks or is_general or _FP4_EXPERTS in self.special

    def skips(self, module: str) -> bool:
        """For when there are no tensors to go by."""
        return bool(self.skipped and self._skipped.match(module))

    @cached_property
    def _skipped(self) -> re.Pattern[str]:
        globs = (pattern_of_glob(name) for name in self.skipped if not name.startswith("re:"))
        patterns = [*globs, *(name[3:] for name in self.skipped if name.startswith("re:"))]
        try:
            return re.compile("|".join(f"(?:{each})" for each in patterns))
        except re.error as error:
            raise ShoalError(
                f"quantization_config: a pattern to ignore is wrong: {error}"
            ) from None

    def layout_of(self, module: str) -> Layout | None:
        matches = (layout for pattern, layout in self.special if re.match(pattern, module))
        return next(matches, self.general)


@dataclass(frozen=True)
class GgufScheme(Scheme):
    """A GGUF model's, in which each tensor has its own type."""

    types: Mapping[str, str] = field(default_factory=dict)  # of every tensor, by its name
    tiled_inputs: Mapping[str, tuple[int, int, int]] = field(default_factory=dict)  # as in `View`

    def format_of(self, tensor: str) -> Format:
        """One that is missing is reported later, with any others."""
        kind = self.types.get(tensor, "F32")
        if not (packing := GGUF_PACKINGS.get(kind)):
            return GGUF_FLOATS[kind]
        return replace(packing, is_reordered=True) if tensor in self.tiled_inputs else packing


def read_scheme(config: Keys, folder: Path | None = None) -> Scheme | None:
    """From config.json, or else from a quantiser's own file in `folder`."""
    config.skip("quantization_config", "compression_config")
    older = config.raw.get("compression_config")
    keys = config.within("compression_config" if older else "quantization_config")
    keys.defaults = {"expert_dtype": config.read("expert_dtype", str, "fp8")}
    if not keys.raw:
        return _read_quantisers_file(folder) if folder else None
    if "quant_algo" in keys.raw or str(keys.raw.get("quant_method")).startswith("modelopt"):
        return _modelopt(keys)
    if keys.raw.get("quant_method") == "gguf":
        return _gguf(keys)
    readers = {"awq": _awq, "gptq": _gptq, "fp8": _fp8, "compressed-tensors": _compressed_tensors}
    readers["mxfp4"] = lambda keys: Scheme(None, has_mxfp4_stacks=True)
    return _with_skipped(readers[keys.choose("quant_method", (*readers, "modelopt"))](keys), keys)


def _with_skipped(scheme: Scheme, keys: Keys) -> Scheme:
    lists = (keys.raw.get(name) for name in ("ignore", "exclude_modules", "modules_to_not_convert"))
    return replace(
        scheme, skipped=tuple(str(n) for each in lists if isinstance(each, list) for n in each)
    )


def _read_quantisers_file(folder: Path) -> Scheme | None:
    paths = (folder / name for name in QUANTISERS_FILES)
    modelopt, gptq, awq = (Keys(read_json(path, optional=True), str(path)) for path in paths)
    if modelopt.raw:
        return _modelopt(modelopt)
    try:
        if gptq.raw:
            is_awq = gptq.choose("quant_method", ("gptq", "awq"), "gptq") == "awq"
            return _awq(gptq) if is_awq else _gptq(gptq)
        if "w_bit" in awq.raw:
            size = awq.read("q_group_size", int, 128)
            awq.defaults = {"bits": awq.raw["w_bit"], "group_size": size}
            return _awq(awq)
    except ShoalError as error:  # their tensors have names of their own, so none can be misread
        logger.warning("Taking the weights as unquantised, since %s", error)
    return None


def _modelopt(keys: Keys) -> Scheme:
    keys = keys.within("quantization") if "quantization" in keys.raw else keys
    algorithm = keys.read_nullable("quant_algo", str, REQUIRED)
    if algorithm is None:
        return Scheme(None)  # only the KV cache has scales
    used = {algorithm.upper()}
    if used == {"MIXED_PRECISION"}:
        layers = keys.read("quantized_layers", dict[str, dict[str, Any]], {})
        used = {str(layer.get("quant_algo")).upper() for layer in layers.values()}
        used = used or set(_MODELOPT_LAYOUTS)
    if unknown := used - _MODELOPT_LAYOUTS.keys():
        listed = ", ".join(_MODELOPT_LAYOUTS)
        raise keys.error("quant_algo", f"ModelOpt's {min(unknown)} is not supported; only {listed}")
    layouts = tuple(layout for name, layout in _MODELOPT_LAYOUTS.items() if name in used)
    return _with_skipped(Scheme(next(iter(layouts), None), variants=layouts[1:]), keys)


def _gguf(keys: Keys) -> Scheme:
    types = keys.read("types", dict[str, str])
    if unknown := set(types.values()) - GGUF_PACKINGS.keys() - GGUF_FLOATS.keys():
        raise keys.error("types", f"{min(unknown)} is not supported")
    tilings = keys.read("tiled_inputs", dict[str, tuple[int, int, int]], {})
    return GgufScheme(None, types=types, tiled_inputs=tilings)


def _awq(keys: Keys) -> Scheme:
    keys.choose("bits", (4,), 4)
    keys.choose("zero_point", (True,), True)
    name = "version" if "version" in keys.raw else "format"
    if keys.read(name, str, "gemm").lower() != "gemm":
        keys.choose(name, ("gemm",))
    return Scheme(Awq(Packing("int4", _group(keys, "group_size", 128))))


def _gptq(keys: Keys) -> Scheme:
    keys.choose("bits", (4,))
    keys.choose("pack_dtype", ("int32",), "int32")
    keys.choose("is_marlin_format", (False,), False)
    for rule, changes in keys.read("dynamic", dict[str, Any], {}).items():
        if changes and not rule.startswith("-:"):
            raise keys.error("dynamic", "may only leave modules unquantised")
    name = "checkpoint_format" if "checkpoint_format" in keys.raw else "format"
    is_first_version = keys.choose(name, ("gptq", "gptq_v2"), "gptq") == "gptq"
    group = _group(keys, "group_size", 128)
    packing = Packing("int4", group, bool(group) and keys.read("desc_act", bool, False))
    return Scheme(Gptq(packing, zero_offset=int(is_first_version)))


def _fp8(keys: Keys) -> Scheme:
    keys.choose("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    block = keys.read("weight_block_size", tuple[PositiveInt, PositiveInt], None)
    packing = Packing("fp8", block and _checked_group(keys, "weight_block_size", block[1]))
    # Writers differ in the name. Under either, it multiplies the weights.
    names = ("weight_scale_inv", "weight_scale") if block else ("weight_scale", "weight_scale_inv")
    usual, *others = (Scaled(packing, block and block[0], name) for name in (*names, "scale"))
    has_fp4_experts = keys.choose("expert_dtype", ("fp8", "fp4"), "fp8") == "fp4"
    return Scheme(usual, (_FP4_EXPERTS,) * has_fp4_experts, tuple(others))


def _compressed_tensors(keys: Keys) -> Scheme:
    keys.within("sparsity_config").choose("format", ("dense",), "dense")
    if keys.raw.get("transform_config"):
        raise keys.error("transform_config", "is not supported")
    layouts: dict[str, Layout] = {}  # by target
    groups = keys.within("config_groups")
    for group in map(groups.within, groups.raw):
        if group.raw.get("weights"):  # a group for attention has only activations
            layout = _compressed_layout(group, keys.read("format", str, None))
            layouts |= dict.fromkeys(group.read("targets", list[str]), layout)
    general = layouts.pop("Linear", None)
    # As the library ranks them: exact names, then patterns in alphabetical order, then the class.
    targets = sorted(layouts, key=lambda target: (target.startswith("re:"), target))
    special = tuple((_pattern(groups, each), layouts[each]) for each in targets)
    return Scheme(general, special, int8_compute=keys.read(INT8_COMPUTE_KEY, bool, False))


def _pattern(groups: Keys, target: str) -> str:
    if not target.startswith("re:"):
        return f"{re.escape(target)}$"
    try:
        return re.compile(target[3:]).pattern
    except re.error as error:
        raise groups.error("targets", f"{target!r} is not a regular expression: {error}") from None


def _compressed_layout(group: Keys, usual_format: str | None) -> Layout:
    formats = ("int-quantized", "pack-quantized", "float-quantized", "naive-quantized")
    form = group.choose("format", (*formats, *_FP4_LAYOUTS), usual_format)
    weights, activations = group.within("weights"), group.within("input_activations")
    if fp4 := _FP4_LAYOUTS.get(form):
        weights.choose("group_size", (fp4.packing.group,), fp4.packing.group)
        return fp4
    is_in_words = form == "pack-quantized"
    is_float = weights.choose("type", ("int",) if is_in_words else ("int", "float"), "int") != "int"
    bits = weights.choose("num_bits", (4, 8) if is_in_words else (8,))
    is_symmetric = weights.choose("symmetric", (True, False) if bits == 4 else (True,), True)

    strategy = weights.choose("strategy", ("tensor", "channel", "group", "block"))
    rows, columns = (None if strategy == "tensor" else 1), None
    if strategy == "group":
        columns = _group(weights, "group_size", -1)
    elif strategy == "block":
        rows, columns = weights.read("block_structure", tuple[PositiveInt, PositiveInt])
        _checked_group(weights, "block_structure", columns)

    is_reordered = bool(columns) and weights.raw.get("actorder") in (True, "group", "dynamic")
    packing = Packing("fp8" if is_float else "int4" if bits == 4 else "int8", columns, is_reordered)
    takes_int8 = (activations.raw.get("type"), activations.raw.get("num_bits")) == ("int", 8)
    if takes_int8 and packing == Packing("int8"):
        packing = Packing("w8a8")
    return Scaled(packing, rows, is_in_words=is_in_words, has_zeros=not is_symmetric)


def _group(keys: Keys, name: str, default: int) -> int | None:
    size = keys.read(name, int, default)
    return None if size == -1 else _checked_group(keys, name, size)


def _checked_group(keys: Keys, name: str, size: int) -> int:
    if size <= 0 or size % GROUP_MULTIPLE:
        raise keys.error(name, f"{size} is not supported; only multiples of {GROUP_MULTIPLE}")
    return size
