"""A `quantization_config`: which layout each module has, if it is quantised at all."""

import re
from dataclasses import dataclass
from typing import Any

from pydantic import PositiveInt

from shoal.kernels import Packing
from shoal.kernels.weights import GROUP_MULTIPLE
from shoal.models.keys import Keys
from shoal.models.layouts import Awq, Gptq, Layout, Scaled

# Activations and the KV cache keep more precision here than these scales are for. The rest repeat
# what the config says.
UNUSED_TENSORS = ("input_scale", "input_zero_point", "k_scale", "v_scale", "weight_shape", "g_idx")


@dataclass(frozen=True)
class Scheme:
    """The config says which layout a module would have. Its tensors say whether it does."""

    general: Layout | None
    special: tuple[tuple[str, Layout], ...] = ()  # each for the modules that match a pattern

    def layout_of(self, module: str) -> Layout | None:
        matches = (layout for pattern, layout in self.special if re.match(pattern, module))
        return next(matches, self.general)


def read_scheme(config: Keys) -> Scheme | None:
    config.skip("quantization_config", "compression_config")
    older = config.raw.get("compression_config")
    keys = config.within("compression_config" if older else "quantization_config")
    if not keys.raw:
        return None
    readers = {"awq": _awq, "gptq": _gptq, "fp8": _fp8, "compressed-tensors": _compressed_tensors}
    return readers[keys.choose("quant_method", tuple(readers))](keys)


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
    keys.choose("fmt", ("e4m3",), "e4m3")
    block = keys.read("weight_block_size", tuple[PositiveInt, PositiveInt], None)
    if block is None:
        return Scheme(Scaled(Packing("fp8"), block_rows=None))
    packing = Packing("fp8", _checked_group(keys, "weight_block_size", block[1]))
    return Scheme(Scaled(packing, block[0], "weight_scale_inv"))


def _compressed_tensors(keys: Keys) -> Scheme:
    keys.within("sparsity_config").choose("format", ("dense",), "dense")
    if keys.raw.get("transform_config"):
        raise keys.error("transform_config", "is not supported")
    general, special, groups = None, [], keys.within("config_groups")
    for name in groups.raw:
        group = groups.within(name)
        layout = _compressed_layout(group, keys.read("format", str, None))
        for target in group.read("targets", list[str]):
            if target == "Linear":
                general = layout
            else:
                is_pattern = target.startswith("re:")
                special.append((target[3:] if is_pattern else f"{re.escape(target)}$", layout))
    return Scheme(general, tuple(special))


def _compressed_layout(group: Keys, usual_format: str | None) -> Layout:
    formats = ("int-quantized", "pack-quantized", "float-quantized", "naive-quantized")
    is_in_words = group.choose("format", formats, usual_format) == "pack-quantized"
    weights, activations = group.within("weights"), group.within("input_activations")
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
