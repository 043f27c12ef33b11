"""Rotary position embeddings, and the ways of stretching them."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from shoal.models.keys import Keys

KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
LAYER_TYPES = ("full_attention", "sliding_attention")
_LABELS = ("main", "compress")  # DeepSeek-V4's
_SECTIONS = (11, 11, 10)
_Share = Annotated[float, Field(gt=0, le=1)]


def yarn_gain(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


@dataclass(frozen=True)
class Rope:
    """A layer's rotary embedding, as its config gives it."""

    kind: str
    theta: float
    trained_length: int
    factor: float = 1
    gain: float = 1  # multiplies cosines and sines
    # A pair that turns fewer times than the first within the trained length is stretched, and one
    # that turns more than the second is kept. For llama3 and YaRN.
    turns: tuple[float, float] = (1, 32)
    rounds_band: bool = True
    score_gain: float = 1  # what latent attention multiplies its scores by
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    beta: float = 0  # queries grow by this times the log of the trained lengths that have passed
    share: float = 1  # of a head's dimensions that turn
    sections: tuple[int, ...] = _SECTIONS  # of multimodal RoPE: the pairs for time, row and column

    @classmethod
    def read(
        cls, outer: Keys, positions: int, *, is_sliding: bool = False, label: str = ""
    ) -> Self:
        """A few families give their sliding layers another embedding, or `label` several."""
        # Before transformers 5, these were split between rope_scaling and the top level.
        keys = outer.within("rope_parameters", *() if is_sliding else ("rope_scaling",))
        keys = keys.taking(label or LAYER_TYPES[is_sliding], among=(*LAYER_TYPES, *_LABELS))
        share = outer.read("partial_rotary_factor", _Share, 1)
        share = keys.read("partial_rotary_factor", _Share, share)
        sections = keys.read("mrope_section", tuple[int, ...], _SECTIONS)
        keys.skip("mrope_interleaved")  # as they are in every model whose images Shoal takes
        keys.skip("type", "rope_type", "max_position_embeddings", "llama_4_scaling_beta")
        is_older = keys.raw.get("type") and keys.raw.get("rope_type", "default") == "default"
        name = "type" if is_older else "rope_type"
        is_su = keys.raw.get(name) in ("su", "yarn") and "long_factor" in keys.raw  # early Phi-3
        kind = "longrope" if is_su else keys.choose(name, KINDS, "default")
        base = "rope_local_base_freq" if is_sliding else "rope_theta"
        theta = keys.read("rope_theta", PositiveFloat, outer.read(base, PositiveFloat, 1e4))
        length = "original_max_position_embeddings"
        trained = outer.read(length, PositiveInt, keys.read(length, PositiveInt, positions))
        rope = cls(kind, theta, trained, share=share, sections=sections)
        if kind in ("linear", "llama3"):
            rope = replace(rope, factor=keys.read("factor", PositiveFloat))
        elif kind == "proportional":
            rope = replace(rope, factor=keys.read("factor", PositiveFloat, 1))
        elif kind != "default":
            rope = replace(rope, factor=keys.read("factor", PositiveFloat, positions / trained))
        if kind == "llama3":
            low, high = (keys.read(f"{end}_freq_factor", PositiveFloat) for end in ("low", "high"))
            rope = replace(rope, turns=(low, high))
        rope = rope._with_yarn(keys) if kind == "yarn" else rope
        rope = rope._with_longrope(keys) if kind == "longrope" else rope
        keys.check_the_rest()
        return rope

    @property
    def reach(self) -> int:
        """Qwen's instructions for YaRN leave max_position_embeddings at the unstretched length."""
        return int(self.trained_length * self.factor) if self.kind == "yarn" else 0

    def width(self, head_dim: int) -> int:
        """Of its table. Proportional RoPE spans the head, though its later pairs don't turn."""
        return head_dim if self.kind == "proportional" else int(head_dim * self.share)

    def for_length(self, length: int) -> Self:
        """With longrope's factors chosen for this longest sequence, whatever the table's size."""
        factors = self.long_factors if length > self.trained_length else self.short_factors
        return replace(self, short_factors=factors, long_factors=factors)

    def table(self, dim: int, positions: int) -> Tensor:
        """[positions, dim] in fp32: each position's cosines, then its sines."""
        # The angles are rounded to fp32, as they were in training. Taking their cosines in fp64
        # keeps an entry the same wherever it falls in torch's vectorised loops.
        frequencies = self.frequencies(dim, positions)
        angles = torch.outer(torch.arange(positions).float(), frequencies).double()
        return torch.cat([(part * self.gain).float() for part in (angles.cos(), angles.sin())], 1)

    def axes(self, dim: int) -> Tensor:
        """[dim]: whether multimodal RoPE takes each column of `table` at time, row or column."""
        pairs = torch.zeros(dim // 2, dtype=torch.int64)
        for axis, count in enumerate(self.sections[1:3], 1):
            pairs[axis : 3 * count : 3] = axis
        return pairs.repeat(2)

    def query_gains(self, positions: int) -> Tensor:
        """[positions] in fp32, to multiply queries by."""
        lengths = (torch.arange(positions) // self.trained_length).double()
        return (1 + self.beta * lengths.log1p()).float()

    def _with_yarn(self, keys: Keys) -> Self:
        own, shared = (keys.read(n, NonNegativeFloat, 0) for n in ("mscale", "mscale_all_dim"))
        gain = yarn_gain(self.factor)
        if own and shared:
            gain = yarn_gain(self.factor, own) / yarn_gain(self.factor, shared)
        gain *= keys.read("attn_factor", PositiveFloat, 1)  # from YaRN's own code
        return replace(
            self,
            gain=keys.read("attention_factor", PositiveFloat, gain),
            turns=(
                keys.read("beta_slow", PositiveFloat, 1),
                keys.read("beta_fast", PositiveFloat, 32),
            ),
            rounds_band=keys.read("truncate", bool, True),
            score_gain=yarn_gain(self.factor, shared) ** 2,
        )

    def _with_longrope(self, keys: Keys) -> Self:
        gain = math.sqrt(1 + math.log(max(self.factor, 1)) / math.log(self.trained_length))
        return replace(
            self,
            gain=keys.read("attention_factor", PositiveFloat, gain),
            short_factors=keys.read("short_factor", tuple[PositiveFloat, ...]),
            long_factors=keys.read("long_factor", tuple[PositiveFloat, ...]),
        )

    def frequencies(self, dim: int, positions: int) -> Tensor:
        """Radians for each step in position, for each pair."""
        base: Tensor = 1 / self.theta ** (torch.arange(0, dim, 2).float() / dim)
        if self.kind == "longrope":
            # Chosen once, for the longest sequence: a switch midway would spoil the cached keys.
            is_long = positions > self.trained_length
            return base / torch.tensor(self.long_factors if is_long else self.short_factors)
        if self.kind == "proportional":
            base[int(self.share * dim // 2) :] = 0
        kept = torch.zeros(())
        if self.kind == "llama3":
            turns, (few, many) = self.trained_length * base / (2 * math.pi), self.turns
            kept = (turns - few) / (many - few)
        elif self.kind == "yarn":
            last, first = (self._pair_that_turns(count, dim) for count in self.turns)
            if self.rounds_band:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, dim - 1)
            kept = 1 - (torch.arange(dim // 2) - first) / (last - first or 0.001)
        return torch.lerp(base / self.factor, base, kept.clamp(0, 1))

    def _pair_that_turns(self, count: float, dim: int) -> float:
        return dim / 2 * math.log(self.trained_length / (2 * math.pi * count), self.theta)


NO_ROPE = Rope("linear", theta=1, trained_length=1, factor=math.inf)  # no pair ever turns
