"""A worker's slots for LoRA adapters, in every projection of its model."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from safetensors.torch import load
from torch import Tensor

from shoal.errors import ShoalError
from shoal.kernels import Kernels, LoraStack
from shoal.models.lora.files import WEIGHTS_NAME, AdaptedModule, AdapterFiles
from shoal.models.lora.names import common_name, is_in_tower
from shoal.models.sharding import Shard

# From a module's whole A and B, to a worker's [parts, rank, inputs] and [rank, columns].
Cut = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class LoraSizes(NamedTuple):
    """How many adapters a bank holds at once, and their highest rank."""

    slots: int
    rank: int


class _Target(NamedTuple):
    """Some parts of a stack, which one module fills."""

    stack: int
    parts: slice
    cut: Cut


class _Piece(NamedTuple):
    target: _Target
    a: Tensor
    b: Tensor
    scale: float


@dataclass(frozen=True)
class LoraWeights:
    """One worker's shard of an adapter, in host memory, ready to be written to a slot."""

    pieces: list[_Piece]

    @property
    def nbytes(self) -> int:
        return sum(piece.a.nbytes + piece.b.nbytes for piece in self.pieces)


class Lora:
    """Adds, to one matmul's result, what each token's adapter changes in it."""

    def __init__(self, bank: "LoraBank", stack: LoraStack) -> None:
        self._bank, self.stack = bank, stack

    @property
    def is_active(self) -> bool:
        return self._bank.selected is not None

    def __call__(self, x: Tensor, out: Tensor) -> Tensor:
        """`x` is [tokens, inputs], or [tokens, parts, inputs] if each part has its own."""
        if (slots := self._bank.selected) is not None:
            assert len(slots) == len(x)
            if x.ndim == 2:
                x = x[:, None].expand(-1, len(self.stack.widths), -1)
            self._bank.kernels.add_lora(x, self.stack, slots, out.view(len(x), -1))
        return out


class LoraBank:
    """Holds the adapters that a step may use. `dtype` is that of the model's weights."""

    def __init__(
        self, kernels: Kernels, sizes: LoraSizes, dtype: torch.dtype, *, has_layers: bool = True
    ) -> None:
        self.kernels, self.sizes, self._dtype = kernels, sizes, kernels.lora_dtype(dtype)
        self.selected: Tensor | None = None
        self._has_layers = has_layers  # an expert actor has none
        self._stacks: list[LoraStack] = []
        # By each module's common name.
        self._shapes: dict[str, tuple[int, int]] = {}
        self._targets: defaultdict[str, list[_Target]] = defaultdict(list)

    @property
    def nbytes(self) -> int:
        return sum(stack.a.nbytes + stack.b.nbytes for stack in self._stacks)

    def add_linear(self, inputs: Shard, outputs: Sequence[tuple[str, Shard]]) -> Lora:
        """For a matmul whose result has these runs of modules' rows, as `Source.stored` gives.

        If the inputs are shared out, so is A, and the matmul's all-reduce adds up the change too.
        """
        widths = []
        for part, (name, own) in enumerate(groupby(outputs, key=lambda run: run[0])):
            runs = [run for _, run in own]
            widths.append(sum(run.size for run in runs))
            cut = partial(_cut_linear, inputs.own, [run.own for run in runs])
            self._add_target(name, (runs[0].whole, inputs.whole), slice(part, part + 1), cut)
        return self._add_stack(inputs.size, widths)

    def add_absorbed(
        self, name: str, heads: Shard, widths: tuple[int, int], latent: int
    ) -> tuple[Lora, Lora]:
        """For the two stacks of `Matrices.absorbed`. Each head is a part."""
        shape, (keys, values) = (heads.whole * sum(widths), latent), widths
        made = []
        for cut, inputs, outputs in ((_cut_keys, keys, latent), (_cut_values, latent, values)):
            self._add_target(name, shape, slice(0, heads.size), partial(cut, heads, keys))
            made.append(self._add_stack(inputs, [outputs] * heads.size))
        return made[0], made[1]

    def read(self, files: AdapterFiles) -> LoraWeights:
        """Raises if the adapter doesn't fit. Every rank checks all of it, and so they agree.

        An expert actor has no part in any adapter, and reads and refuses nothing.
        """
        if not self._has_layers:
            return LoraWeights([])
        if files.rank > self.sizes.rank:
            raise ShoalError(
                f"{files.folder} has rank {files.rank}, but max_lora_rank is {self.sizes.rank}"
            )
        tensors, pieces, seen = _read_tensors(files), list[_Piece](), dict[str, str]()
        for name, module in files.modules.items():
            where, common = f"{files.folder}: {name}", common_name(name)
            if seen.setdefault(common, name) != name:
                raise ShoalError(f"{where} and {seen[common]} are the same module")
            pieces += self._pieces(where, common, module, tensors[module.a], tensors[module.b])
        if not pieces:
            raise ShoalError(f"{files.folder}: the model has none of this adapter's modules")
        return LoraWeights(pieces)

    def write(self, slot: int, weights: LoraWeights) -> None:
        """In place, so that recorded steps stay valid."""
        for stack in self._stacks:
            stack.ranks[slot].zero_()
        for target, a, b, scale in weights.pieces:
            self._stacks[target.stack].write(slot, target.parts, a, b, scale)

    def select(self, slots: Tensor | None) -> None:
        """For the steps that are run or recorded next: each token's slot in int32, or -1 for none.

        Replays read `slots` anew. With None, a step has no LoRA kernels.
        """
        self.selected = slots

    def _add_target(self, name: str, shape: tuple[int, int], parts: slice, cut: Cut) -> None:
        """In the stack that is added next."""
        self._shapes[common_name(name)] = shape
        self._targets[common_name(name)].append(_Target(len(self._stacks), parts, cut))

    def _add_stack(self, inputs: int, widths: list[int]) -> Lora:
        self._stacks.append(self.kernels.new_lora(*self.sizes, inputs, widths, self._dtype))
        return Lora(self, self._stacks[-1])

    def _pieces(
        self, where: str, name: str, module: AdaptedModule, a: Tensor, b: Tensor
    ) -> list[_Piece]:
        if name not in self._shapes:
            if not b.any():  # as PEFT made it: it never ran in training, like a tower on text
                return []
            if is_in_tower(name):
                raise ShoalError(f"{where}: adapting a vision or audio tower is not supported")
            raise ShoalError(f"{where}: the model has no such projection that can be adapted")
        if module.shape != self._shapes[name]:
            theirs, ours = ("{} x {}".format(*each) for each in (module.shape, self._shapes[name]))
            raise ShoalError(f"{where} is for a weight of {theirs}, but the model's is {ours}")
        peaks = [float(each.abs().max()) for each in (a, b)]
        if not all(map(math.isfinite, peaks)):
            raise ShoalError(f"{where} has values that are not finite")
        # Powers of two move from A and B to the scale, so that fp16's range loses nothing.
        units = [2.0 ** math.frexp(peak)[1] for peak in peaks]
        scale = module.scale * math.prod(units)
        if abs(scale) > torch.finfo(self.kernels.dtype).max:
            raise ShoalError(f"{where} has values that overflow {self.kernels.dtype}")
        a, b = ((x.double() / unit).to(self._dtype) for x, unit in zip((a, b), units, strict=True))
        cuts = [(target, *target.cut(a, b)) for target in self._targets[name]]
        return [_Piece(target, _compact(a), _compact(b), scale) for target, a, b in cuts]


def _read_tensors(files: AdapterFiles) -> dict[str, Tensor]:
    path = files.folder / WEIGHTS_NAME
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ShoalError(f"can't read {path}: {error.strerror}") from None
    if hashlib.sha256(content).hexdigest() != files.weights_digest:
        raise ShoalError(f"{path} has changed since the adapter was loaded")
    return load(content)


def _compact(view: Tensor) -> Tensor:
    """A copy, so that the rest of the whole is freed."""
    return view.clone(memory_format=torch.contiguous_format)


def _cut_linear(inputs: range, runs: list[range], a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    rows = torch.cat([b[run.start : run.stop] for run in runs])
    return a[None, :, inputs.start : inputs.stop], rows.T


def _by_head(heads: Shard, b: Tensor) -> Tensor:
    return torch.unflatten(b, 0, (heads.whole, -1))[heads.own.start : heads.own.stop]


def _cut_keys(heads: Shard, key_dim: int, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Queries go through the keys' projection backwards, so A and B change places."""
    return _by_head(heads, b)[:, :key_dim].mT, a.repeat(1, heads.size)


def _cut_values(heads: Shard, key_dim: int, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a.expand(heads.size, -1, -1), _by_head(heads, b)[:, key_dim:].flatten(0, 1).T
