"""A worker's slots for LoRA adapters, in every projection of its model."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, product
from typing import NamedTuple

import torch
from safetensors.torch import load
from torch import Tensor

from shoal.errors import ShoalError
from shoal.kernels import Kernels, LoraStack
from shoal.models.config import Experts
from shoal.models.lora.files import WEIGHTS_NAME, AdaptedModule, AdapterFiles
from shoal.models.lora.names import common_name, is_in_experts, is_in_tower
from shoal.models.sharding import Shard

# From a module's whole A and B, to a worker's [parts, rank, inputs] and [rank, columns]. For a
# stack of experts, all four have one more axis in front.
Cut = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class LoraSizes(NamedTuple):
    """How many adapters a bank holds at once, and their highest rank."""

    slots: int
    rank: int
    has_experts: bool = False  # room in every routed expert, which takes far more than the rest


class _Target(NamedTuple):
    """Some parts of a stack, which one module fills."""

    stack: int
    parts: slice
    cut: Cut
    experts: range = range(1)  # each has its own place in the stack, within an adapter's slot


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
            inputs = _by_part(x, self.stack)
            self._bank.kernels.add_lora(inputs, self.stack, slots, out.view(len(x), -1))
        return out


class ExpertsLora:
    """The same, for the two matmuls of the `capacity` routed experts that a worker holds."""

    def __init__(self, bank: "LoraBank", stacks: list[LoraStack], capacity: int) -> None:
        self._bank, self.stacks, self._capacity = bank, stacks, capacity

    def row_slots(self, experts: Tensor, places: Tensor) -> Tensor | None:
        """For the rows of a dispatch to these experts. None if the step has no adapters."""
        if (slots := self._bank.selected) is None:
            return None
        by_row = self._bank.kernels.empty(torch.int32, places.numel())
        self._bank.kernels.on_host(self._scatter, slots, experts, places, by_row)
        return by_row

    def add(self, matmul: int, x: Tensor, row_slots: Tensor, out: Tensor) -> None:
        stack = self.stacks[matmul]
        self._bank.kernels.add_lora(_by_part(x, stack), stack, row_slots, out)

    def _scatter(self, slots: Tensor, experts: Tensor, places: Tensor, by_row: Tensor) -> None:
        is_adapted = (slots[:, None] >= 0) & (experts < self._capacity)
        own = torch.where(is_adapted, slots[:, None] * self._capacity + experts, -1)
        by_row.fill_(-1).scatter_(0, places.flatten().long(), own.flatten())


class LoraBank:
    """Holds the adapters that a step may use. `dtype` is that of the model's weights."""

    def __init__(
        self, kernels: Kernels, sizes: LoraSizes, dtype: torch.dtype, *, has_layers: bool = True
    ) -> None:
        self.kernels, self.sizes, self._dtype = kernels, sizes, kernels.lora_dtype(dtype)
        self.selected: Tensor | None = None
        self._has_layers = has_layers  # an expert actor has only experts
        self.elsewhere: set[str] = set()  # the `modules` that other pipeline stages have
        self._stacks: list[LoraStack] = []
        # By each module's common name.
        self._shapes: dict[str, tuple[int, int, int]] = {}
        self._targets: defaultdict[str, list[_Target]] = defaultdict(list)

    @property
    def nbytes(self) -> int:
        return sum(stack.a.nbytes + stack.b.nbytes for stack in self._stacks)

    @property
    def modules(self) -> set[str]:
        return set(self._shapes)

    def add_linear(self, inputs: Shard, outputs: Sequence[tuple[str, Shard]]) -> Lora:
        """For a matmul whose result has these runs of modules' rows, as `Source.stored` gives.

        If the inputs are shared out, so is A, and the matmul's all-reduce adds up the change too.
        """
        widths = []
        for part, (name, own) in enumerate(groupby(outputs, key=lambda run: run[0])):
            runs = [run for _, run in own]
            widths.append(sum(run.size for run in runs))
            cut = partial(_cut_linear, inputs.own, [run.own for run in runs])
            self._add_target(name, (1, runs[0].whole, inputs.whole), slice(part, part + 1), cut)
        return Lora(self, self._add_stack(inputs.size, widths))

    def add_absorbed(
        self, name: str, heads: Shard, widths: tuple[int, int], latent: int
    ) -> tuple[Lora, Lora]:
        """For the two stacks of `Matrices.absorbed`. Each head is a part."""
        shape, (keys, values) = (1, heads.whole * sum(widths), latent), widths
        made = []
        for cut, inputs, outputs in ((_cut_keys, keys, latent), (_cut_values, latent, values)):
            self._add_target(name, shape, slice(0, heads.size), partial(cut, heads, keys))
            made.append(Lora(self, self._add_stack(inputs, [outputs] * heads.size)))
        return made[0], made[1]

    def add_experts(
        self, module: str, experts: Experts, hidden: int, held: range, capacity: int
    ) -> ExpertsLora:
        """Adapters may have a module for each expert's projection, or one for each stack."""
        *into, down = experts.projections
        matmuls = [
            ("gate_up_proj" if len(into) > 1 else "up_proj", into, experts.width, hidden),
            ("down_proj", [down], hidden, experts.width),
        ]
        stacks = []
        for stacked, projections, outputs, inputs in matmuls:
            parts = len(projections)
            whole = (f"{module}.{stacked}", (experts.count, parts * outputs, inputs))
            self._add_target(*whole, slice(0, parts), partial(_cut_stack, held, parts), len(held))
            cut = partial(_cut_linear, range(inputs), [range(outputs)])
            for expert, (part, name) in product(range(experts.count), enumerate(projections)):
                own = (f"{module}.{expert}.{name}", (1, outputs, inputs))
                place = (int(expert in held), expert - held.start)
                self._add_target(*own, slice(part, part + 1), cut, *place)
            if capacity:
                stacks.append(self._add_stack(inputs, [outputs] * parts, capacity))
        return ExpertsLora(self, stacks, capacity)

    def read(self, files: AdapterFiles) -> LoraWeights:
        """Raises if the adapter doesn't fit. Every rank checks all of it, and so they agree.

        An expert actor knows only the routed experts, so it may accept what the ranks refuse.
        """
        if not (self._has_layers or files.has_experts):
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
            if common not in self.elsewhere and (self._has_layers or is_in_experts(name)):
                pieces += self._pieces(where, common, module, tensors[module.a], tensors[module.b])
        if self._has_layers and not seen.keys() & (self.modules | self.elsewhere):
            raise ShoalError(f"{files.folder}: the model has none of this adapter's modules")
        return LoraWeights(pieces)

    def write(self, slot: int, weights: LoraWeights) -> None:
        """In place, so that recorded steps stay valid."""
        for stack in self._stacks:
            stack.ranks.view(self.sizes.slots, -1)[slot].zero_()
        for target, a, b, scale in weights.pieces:
            stack = self._stacks[target.stack]
            first = slot * len(stack.a) // self.sizes.slots + target.experts.start
            stack.write(slice(first, first + len(target.experts)), target.parts, a, b, scale)

    def select(self, slots: Tensor | None) -> None:
        """For the steps that are run or recorded next: each token's slot in int32, or -1 for none.

        Replays read `slots` anew. With None, a step has no LoRA kernels.
        """
        self.selected = slots

    def _add_target(
        self,
        name: str,
        shape: tuple[int, int, int],
        parts: slice,
        cut: Cut,
        count: int = 1,  # of its matrices that this worker holds
        first: int = 0,
    ) -> None:
        """In the stack that is added next."""
        self._shapes[name := common_name(name)] = shape
        if count:
            experts = range(first, first + count)
            self._targets[name].append(_Target(len(self._stacks), parts, cut, experts))

    def _add_stack(self, inputs: int, widths: list[int], experts: int = 1) -> LoraStack:
        sizes = (self.sizes.slots * experts, self.sizes.rank, inputs, widths)
        self._stacks.append(self.kernels.new_lora(*sizes, self._dtype))
        return self._stacks[-1]

    def _pieces(
        self, where: str, name: str, module: AdaptedModule, a: Tensor, b: Tensor
    ) -> list[_Piece]:
        if name not in self._shapes:
            if is_in_experts(name) and not self.sizes.has_experts:
                raise ShoalError(
                    f"{where}: there is room for adapting routed experts only if an adapter in "
                    "lora_modules does so"
                )
            if not b.any():  # as PEFT made it: it never ran in training, like a tower on text
                return []
            if is_in_tower(name):
                raise ShoalError(f"{where}: adapting a vision or audio tower is not supported")
            raise ShoalError(f"{where}: the model has no such projection that can be adapted")
        if module.shape != self._shapes[name]:
            theirs, ours = map(_spell_shape, (module.shape, self._shapes[name]))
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
        if (count := module.shape[0]) > 1:  # A is in order of expert, and B in order of rank
            a, b = a.view(count, module.rank, -1), b.view(-1, module.rank, count).permute(2, 0, 1)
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


def _by_part(x: Tensor, stack: LoraStack) -> Tensor:
    return x if x.ndim == 3 else x[:, None].expand(-1, len(stack.widths), -1)


def _spell_shape(shape: tuple[int, int, int]) -> str:
    return " x ".join(map(str, shape[shape[0] == 1 :]))


def _compact(view: Tensor) -> Tensor:
    """A copy, so that the rest of the whole is freed."""
    return view.clone(memory_format=torch.contiguous_format)


def _cut_linear(inputs: range, runs: list[range], a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    rows = torch.cat([b[run.start : run.stop] for run in runs])
    return a[None, :, inputs.start : inputs.stop], rows.T


def _cut_stack(held: range, parts: int, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    a, b = (each.view(-1, *each.shape[-2:])[held.start : held.stop] for each in (a, b))
    return a[:, None].expand(-1, parts, -1, -1), b.mT


def _by_head(heads: Shard, b: Tensor) -> Tensor:
    return torch.unflatten(b, 0, (heads.whole, -1))[heads.own.start : heads.own.stop]


def _cut_keys(heads: Shard, key_dim: int, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Queries go through the keys' projection backwards, so A and B change places."""
    return _by_head(heads, b)[:, :key_dim].mT, a.repeat(1, heads.size)


def _cut_values(heads: Shard, key_dim: int, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a.expand(heads.size, -1, -1), _by_head(heads, b)[:, key_dim:].flatten(0, 1).T
