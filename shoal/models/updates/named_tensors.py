"""A trainer's (name, tensor) pairs: reading them, and matching them to a model's tensors."""

import hashlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from shoal.errors import ShoalError, first_line
from shoal.models.architecture import Architecture
from shoal.models.config import Experts
from shoal.models.loading.checkpoint import check_header, check_names
from shoal.models.loading.spelling import Spelling
from shoal.models.loading.tensor_files import Header
from shoal.models.weight_slots import Slot, Window, as_slices

NamedTensors = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]

_BATCH_BYTES = 32 << 20  # of tensors in one call to the workers
_ORIGIN = "the update"
_EXPERT_TENSOR = re.compile(r"(.*)\.(?:mlp|block_sparse_moe)\.(.*)")


@dataclass(frozen=True)
class HostTensor:
    """A tensor as bytes, which any process can unpickle, whatever its type."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    octets: np.ndarray

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> Self:
        """A copy, since a trainer may gather each tensor into the same buffer."""
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        return cls(name, tuple(copy.shape), copy.dtype, copy.flatten().view(torch.uint8).numpy())

    def read(self, window: Window | None = None) -> Tensor:
        whole = torch.from_numpy(self.octets).view(self.dtype).view(self.shape)
        if not window or math.prod(map(len, window)) == whole.numel():
            return whole  # a lone scale is stored in several shapes
        return whole[as_slices(window)]

    def writable(self) -> Self:
        """Ray's arrays are read-only, which torch doesn't support."""
        return replace(self, octets=np.require(self.octets, requirements="W"))


def batches(source: NamedTensors) -> Iterator[list[HostTensor]]:
    """It is read once, and no further ahead than one batch."""
    batch, size = list[HostTensor](), 0
    for tensor in _host_tensors(source):
        batch.append(tensor)
        size += tensor.octets.nbytes
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _host_tensors(source: NamedTensors) -> Iterator[HostTensor]:
    if not isinstance(source, Iterable):
        kind = type(source).__name__
        raise ShoalError(f"the source must be a folder or (name, tensor) pairs, not {kind}")
    count = 0
    try:
        for pair in source.items() if isinstance(source, Mapping) else source:
            match pair:
                case (str(name), Tensor() as tensor):
                    yield HostTensor.of(name, tensor)
                case _:
                    raise ShoalError(f"item {count} of the source is not a (name, tensor) pair")
            count += 1
    except ShoalError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise ShoalError(f"the source failed at item {count}, with {cause}") from error


class TensorMatcher:
    """Checks tensors as they arrive, and gives them the names that the loaded checkpoint had."""

    def __init__(
        self,
        architecture: Architecture,
        spell: Spelling,
        slots: list[Slot],
        vision_slots: Sequence[Slot] = (),
    ) -> None:
        """They are those of the whole model. An update has all of the vision encoder, or none."""
        self._architecture, self._spell = architecture, spell
        self._specs = {n: s for slot in (*slots, *vision_slots) for n, s in slot.tensors.items()}
        self._vision = {name for slot in vision_slots for name in slot.tensors}
        self._seen: dict[str, None] = {}
        self._pair = (spell("model.embed_tokens.weight"), spell("lm_head.weight"))
        self._is_tied = architecture.config.tie_word_embeddings and self._pair[1] not in self._specs
        self._tied_digests: set[bytes] = set()

    def match(self, given: HostTensor) -> Iterator[HostTensor]:
        """Those of the model's tensors that it holds."""
        for tensor in self._as_stored(given.writable()):
            if (name := tensor.name) in self._seen:
                raise ShoalError(f"{_ORIGIN} has {name} twice")
            self._seen[name] = None
            if self._is_tied and name in self._pair:
                self._tied_digests.add(hashlib.sha256(tensor.octets.data).digest())
            if spec := self._specs.get(name):
                check_header(name, Header(tensor.shape, tensor.dtype), spec)
                yield tensor

    def finish(self) -> None:
        unused = self._architecture.unused_prefixes(self._spell)
        left_out = self._vision if self._vision.isdisjoint(self._seen) else set()
        wanted = [name for name in self._specs if name not in left_out]
        check_names(_ORIGIN, self._seen, wanted, unused, bool(self._architecture.scheme))
        if len(self._tied_digests) > 1:
            raise untied_head(self._spell)

    def _as_stored(self, tensor: HostTensor) -> Iterator[HostTensor]:
        """In memory, transformers has Llama's names for most tensors, and stacks the experts."""
        experts, spell = self._architecture.config.experts, self._spell
        names = [tensor.name]
        names += _in_block(tensor.name, experts) if experts else []
        names += map(spell, names[:])
        for name in names:
            if name in self._specs:
                yield replace(tensor, name=name)
                return
        for name in names:
            parts = _unstacked(name, tensor, experts) if experts else []
            for rename in (str, spell) if parts else ():
                if rename(parts[0][0]) in self._specs:
                    yield from (HostTensor.of(rename(each), part) for each, part in parts)
                    return
        yield tensor if tensor.name != "lm_head.weight" else replace(tensor, name=self._pair[1])


def _in_block(name: str, experts: Experts) -> list[str]:
    """What a checkpoint may call a tensor of a mixture of experts: with stacks, and without."""
    if not (found := _EXPERT_TENSOR.fullmatch(name)):
        return []
    layer, rest = found.groups()
    rest = re.sub(r"^(gate|router)\.", f"{experts.router}.", rest)
    stacks = dict(zip(Experts.stacked, experts.stacked, strict=True))
    return [f"{layer}.{experts.block}.{each}" for each in (stacks.get(rest, rest), rest)]


def _unstacked(name: str, stack: HostTensor, experts: Experts) -> list[tuple[str, Tensor]]:
    """Each expert's matrices, if it is a stack of [experts, outputs, inputs]."""
    block, _, kind = name.rpartition(".experts.")
    *into, down = experts.projections
    projections = {"gate_up_proj": into, "up_proj": into, "down_proj": [down]}.get(kind)
    if not projections or len(stack.shape) != 3 or not stack.octets.size:
        return []
    return [
        (f"{block}.experts.{expert}.{projection}.weight", part)
        for expert, matrix in enumerate(stack.read())
        for projection, part in zip(projections, matrix.tensor_split(len(projections)), strict=True)
    ]


def untied_head(spell: Spelling) -> ShoalError:
    return ShoalError(
        f"{spell('lm_head.weight')} differs from the embedding, but the loaded model ties them"
    )
