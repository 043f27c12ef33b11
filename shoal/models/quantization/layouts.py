"""The tensors in which checkpoints store a quantised matrix of [outputs, inputs]."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.errors import ShoalError
from shoal.kernels import Packing, Quantised
from shoal.kernels.weights import join_nibbles, split_nibbles
from shoal.models.sharding import Shard
from shoal.models.weight_slots import FLOATS, Spec

_WORDS = (torch.int32,)
_POWER_OF_TWO = torch.float8_e8m0fnu
_AWQ_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]


@dataclass(frozen=True)
class Layout(ABC):
    """How a checkpoint format stores one quantised matrix."""

    packing: Packing

    @abstractmethod
    def tensors(self, outputs: int, inputs: int) -> dict[str, Spec]:
        """By their names within the module. Only a quantised module has the first."""

    @abstractmethod
    def decode(self, stored: Mapping[str, Tensor], outputs: int, inputs: int) -> Quantised: ...

    def widen(self, outputs: Shard, inputs: Shard) -> tuple[range, range]:
        """The least rows and columns around a rank's own that cut no word, group or block."""
        steps = (math.lcm(8, self._rows_to_a_scale), self.packing.group or 8)
        rows, columns = (
            range(
                share.own.start // step * step,
                min(math.ceil(share.own.stop / step) * step, share.whole),
            )
            for share, step in zip((outputs, inputs), steps, strict=True)
        )
        return rows, columns

    @lru_cache(maxsize=64)  # noqa: B019  # thousands of experts have one shape
    def parts(self, shape: tuple[int, int], rows: range, columns: range) -> Mapping[str, Spec]:
        """`tensors`, each with the part that decodes to these rows and columns, from `widen`."""
        # A part ends where a matrix that ended there would, and is as large as one of its size.
        ends, sizes = self.tensors(rows.stop, columns.stop), self.tensors(len(rows), len(columns))
        return {
            name: replace(
                spec,
                part=tuple(
                    range(end - size, end)
                    for end, size in zip(ends[name].shape, sizes[name].shape, strict=True)
                ),
            )
            for name, spec in self.tensors(*shape).items()
        }

    @property
    def _rows_to_a_scale(self) -> int:
        return 1


@dataclass(frozen=True)
class Awq(Layout):
    """AWQ's layout: eight outputs to a word, the even ones first."""

    def tensors(self, outputs: int, inputs: int) -> dict[str, Spec]:
        words, groups = math.ceil(outputs / 8), self.packing.groups(inputs)
        return {
            "qweight": Spec((inputs, words), _WORDS),
            "qzeros": Spec((groups, words), _WORDS),
            "scales": Spec((groups, outputs)),
        }

    def decode(self, stored: Mapping[str, Tensor], outputs: int, inputs: int) -> Quantised:
        codes, zeros = (
            unpack(stored[name], 4).unflatten(1, (-1, 8))[..., _AWQ_NIBBLE_OF_COLUMN].flatten(1)
            for name in ("qweight", "qzeros")
        )
        scales = stored["scales"].T.float()
        return Quantised(self.packing, codes.T[:outputs], scales, zeros.T[:outputs])


@dataclass(frozen=True)
class Gptq(Layout):
    """GPTQ's layout: eight inputs to a word. Its first version stores each zero point less one."""

    zero_offset: int = 1

    def tensors(self, outputs: int, inputs: int) -> dict[str, Spec]:
        groups = self.packing.groups(inputs)
        specs = {
            "qweight": Spec((math.ceil(inputs / 8), outputs), _WORDS),
            "qzeros": Spec((groups, math.ceil(outputs / 8)), _WORDS),
            "scales": Spec((groups, outputs)),
        }
        return specs | {"g_idx": Spec((inputs,), _WORDS)} if self.packing.is_reordered else specs

    def decode(self, stored: Mapping[str, Tensor], outputs: int, inputs: int) -> Quantised:
        codes = unpack(stored["qweight"].T, 4)[:, :inputs]
        zeros = unpack(stored["qzeros"], 4).T[:outputs] + self.zero_offset
        rows = Quantised(self.packing, codes, stored["scales"].T.float(), zeros)
        return _sorted_by_group(rows, stored.get("g_idx"))


@dataclass(frozen=True)
class Scaled(Layout):
    """compressed-tensors' layouts, and fp8's: rows of codes, and a grid of scales."""

    block_rows: int | None = 1  # that share a scale; None for all
    scale_name: str = "weight_scale"
    is_in_words: bool = False  # unsigned, offset by half their range, and packed along the inputs
    has_zeros: bool = False

    def tensors(self, outputs: int, inputs: int) -> dict[str, Spec]:
        groups, per_word = self.packing.groups(inputs), 32 // self.packing.bits
        grid = (math.ceil(outputs / (self.block_rows or outputs)), groups)
        specs = {self.scale_name: Spec(grid, (*FLOATS, _POWER_OF_TWO))}
        if self.is_in_words:
            specs["weight_packed"] = Spec((outputs, math.ceil(inputs / per_word)), _WORDS)
        else:
            specs["weight"] = Spec((outputs, inputs), (self._byte_type,))
        if self.has_zeros:
            specs["weight_zero_point"] = Spec((math.ceil(outputs / per_word), groups), _WORDS)
        if self.packing.is_reordered:
            specs["weight_g_idx"] = Spec((inputs,), _WORDS)
        return specs

    def decode(self, stored: Mapping[str, Tensor], outputs: int, inputs: int) -> Quantised:
        grid = stored[self.scale_name].float().reshape(-1, self.packing.groups(inputs))
        scales, zeros = grid.repeat_interleave(self.block_rows or outputs, dim=0)[:outputs], None
        if not self.is_in_words:
            codes = stored["weight"].view(torch.uint8)
        elif self.packing.bits == 8:
            codes = unpack(stored["weight_packed"], 8)[:, :inputs] ^ 128
        else:
            codes = unpack(stored["weight_packed"], 4)[:, :inputs]
            zeros = torch.full_like(scales, 8, dtype=torch.uint8)
            if self.has_zeros:
                zeros = unpack(stored["weight_zero_point"].T, 4).T[:outputs]
        rows = Quantised(self.packing, codes, scales, zeros)
        return _sorted_by_group(rows, stored.get("weight_g_idx"))

    def encode(self, rows: Quantised) -> dict[str, Tensor]:
        """The inverse of `decode`, for one row to a block, and inputs in their own order."""
        stored = {self.scale_name: rows.scales}
        if not self.is_in_words:
            return stored | {"weight": rows.codes.view(self._byte_type)}
        codes = rows.codes if self.packing.bits == 4 else rows.codes ^ 128
        stored["weight_packed"] = _pack(codes, self.packing.bits)
        stored["weight_shape"] = torch.tensor(codes.shape)
        if rows.zeros is not None:
            stored["weight_zero_point"] = _pack(rows.zeros.T, 4).T.contiguous()
        return stored

    @property
    def _rows_to_a_scale(self) -> int:
        return self.block_rows or 1

    @property
    def _byte_type(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.packing.kind == "fp8" else torch.int8


@dataclass(frozen=True)
class Fp4(Layout):
    """MXFP4 and NVFP4: two codes to a byte. NVFP4 also has one scale for the whole matrix."""

    codes_name: str = "weight_packed"
    whole_scale_name: str | None = None
    scale_name: str = "weight_scale"

    def tensors(self, outputs: int, inputs: int) -> dict[str, Spec]:
        types = (torch.float8_e4m3fn,) if self.whole_scale_name else (torch.uint8, _POWER_OF_TWO)
        return ({self.whole_scale_name: Spec((1, 1))} if self.whole_scale_name else {}) | {
            self.codes_name: Spec((outputs, math.ceil(inputs / 2)), (torch.uint8, torch.int8)),
            self.scale_name: Spec((outputs, self.packing.groups(inputs)), types),
        }

    def decode(self, stored: Mapping[str, Tensor], outputs: int, inputs: int) -> Quantised:
        codes = split_nibbles(stored[self.codes_name].view(torch.uint8))[:, :inputs]
        rows = Quantised(self.packing, codes, stored[self.scale_name].view(torch.uint8))
        if not self.whole_scale_name:
            return rows
        scales = stored[self.whole_scale_name].float().reshape(1).expand(outputs)
        # compressed-tensors stores what to divide by, and ModelOpt what to multiply by.
        divides = self.whole_scale_name == "weight_global_scale"
        return replace(rows, row_scales=1 / scales if divides else scales)


def unpack(words: Tensor, bits: int) -> Tensor:
    """Each row's int32 words as uint8 fields, the least significant first."""
    octets = words.flatten().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else split_nibbles(octets)


def _pack(fields: Tensor, bits: int) -> Tensor:
    fields = F.pad(fields, (0, -fields.shape[1] % (32 // bits)))
    octets = fields if bits == 8 else join_nibbles(fields)
    return octets.flatten().view(torch.int32).view(len(fields), -1)


def _sorted_by_group(rows: Quantised, group_of: Tensor | None) -> Quantised:
    if group_of is None:
        return rows
    groups, order = group_of.sort(stable=True)
    even = torch.arange(len(order), device=order.device) // rows.packing.group_size(len(order))
    if (groups != even).any():
        raise ShoalError("g_idx doesn't put group_size inputs in each group")
    return replace(rows, codes=rows.codes[:, order], order=order.int())
