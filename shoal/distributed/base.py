"""A worker's place in its group, and what workers can do together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from shoal.config import EngineConfig


@dataclass(frozen=True)
class ParallelRank:
    """A worker's place among its stage's `tp` ranks and, after those, `ep` expert actors."""

    tp: int = 1
    ep: int = 0
    index: int = 0
    pp: int = 1
    stage: int = 0
    layers: range | None = None  # its stage's, in a pipeline
    dp_attention: bool = False

    @classmethod
    def of(cls, config: EngineConfig, worker: int) -> Self:
        """Without its `layers`, which depend on the model."""
        tp, ep, ranks = config.tp, math.ceil(config.ep / config.pp), config.tp * config.pp
        stage, place = divmod(worker, tp) if worker < ranks else divmod(worker - ranks, ep)
        index = place if worker < ranks else tp + place
        return cls(tp, ep, index, config.pp, stage, dp_attention=config.dp_attention and tp > 1)

    @property
    def world_size(self) -> int:
        """Of its stage."""
        return self.tp + self.ep

    @property
    def members(self) -> int:
        """The workers of all stages."""
        return self.pp * self.world_size

    @property
    def worker(self) -> int:
        """Its place among those: all the stages' ranks come first, and then the expert actors."""
        return self.stages[self.stage][self.index]

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.pp - 1

    @property
    def stages(self) -> list[list[int]]:
        """Each one's workers."""
        tp, ep = self.tp, self.ep
        ranks, actors = range(self.pp * tp), range(self.pp * tp, self.members)
        return [[*ranks[s * tp :][:tp], *actors[s * ep :][:ep]] for s in range(self.pp)]

    @property
    def links(self) -> list[tuple[int, int]]:
        """Each rank in a pipeline, with the one in the next stage that it sends to."""
        ranks = self.tp * self.pp if self.pp > 1 else 0
        return [(worker, (worker + self.tp) % ranks) for worker in range(ranks)]

    @property
    def dp(self) -> int:
        """The KV pools that the ranks have among them."""
        return self.tp if self.dp_attention else 1

    @property
    def is_rank(self) -> bool:
        return self.index < self.tp

    @property
    def holders(self) -> range:
        """The workers that hold experts. Their places in this range number them too."""
        return range(self.tp, self.world_size) if self.ep else range(self.tp)

    @property
    def holder(self) -> int | None:
        return self.holders.index(self.index) if self.index in self.holders else None

    @property
    def name(self) -> str:
        own = f"rank {self.index}" if self.is_rank else f"expert actor {self.holder}"
        if self.pp == 1:
            return own
        return f"{own} of " * (self.world_size > 1) + f"stage {self.stage}"

    def blocks(self, tokens: int) -> list[slice]:
        """The tokens that each rank owns: it sends them to their experts, and adds the results."""
        size = math.ceil(tokens / self.tp)
        ends = [min(rank * size, tokens) for rank in range(self.tp + 1)]
        return list(map(slice, ends, ends[1:]))

    def block_sizes(self, tokens: int) -> list[int]:
        return [block.stop - block.start for block in self.blocks(tokens)]


class Collectives:
    """All-reduce and the other exchanges, each part of a recorded step. These are a lone rank's.

    `holders` is [tokens, chosen] in int32: who holds each choice's expert, for the whole step.
    """

    def __init__(self, parallel: ParallelRank) -> None:
        self.parallel = parallel

    @property
    def name(self) -> str:
        return "none"

    def all_reduce(self, x: Tensor) -> None:
        """Add up the ranks' `x`, in place. With exact kernels, in order of rank."""

    def join_columns(self, x: Tensor, widths: Sequence[int], *, everywhere: bool = True) -> Tensor:
        """The ranks' `x` side by side. Unless `everywhere`, the other ranks get their own back."""
        return x

    def join_rows(self, own: Tensor, tokens: int) -> Tensor:
        """All the tokens' rows, from those that each rank owns."""
        return own

    def broadcast(self, x: Tensor) -> None:
        """Overwrite every worker's `x` with rank 0's, within a stage."""

    def send_to_next_stage(self, x: Tensor) -> None:
        """Between steps, without waiting. All of a stage's ranks have the same `x`.

        The first stage follows the last.
        """
        raise NotImplementedError

    def receive_from_stage_before(self, out: Tensor) -> None:
        raise NotImplementedError

    def send_routed(self, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        """A rank sends its own tokens, with their choices, once to each expert actor."""
        raise NotImplementedError

    def receive_routed(self, tokens: int, width: int, chosen: int) -> tuple[Tensor, Tensor, Tensor]:
        """An expert actor's copy of those three, for the whole step."""
        raise NotImplementedError

    def send_sums(self, sums: Tensor) -> None:
        """An expert actor returns a row for each token."""
        raise NotImplementedError

    def receive_sums(self, tokens: int, width: int, shared: Tensor | None) -> Tensor:
        """On every rank: `shared`, plus the expert actors' rows, in order of actor."""
        raise NotImplementedError

    def send_tokens(self, x: Tensor, holders: Tensor) -> None:
        """A rank starts its own tokens on their way, once to each expert actor that they need."""
        raise NotImplementedError

    def receive_tokens(self, holders: Tensor, width: int) -> Tensor:
        """An expert actor's copy of `x`. The rows of tokens that don't need it hold anything."""
        raise NotImplementedError

    def send_results(self, rows: Tensor, places: Tensor, holders: Tensor) -> None:
        """A holder starts `rows[places]` on their way to their owners, for its own experts."""
        raise NotImplementedError

    def receive_results(self, holders: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """The results for a rank's own tokens, as rows and places for `Kernels.combine`."""
        raise NotImplementedError

    def close(self) -> None:
        """From any thread: end any wait of this process's, as far as that can be done."""
