"""The table of rotary position angles."""

import math

import torch
from torch import Tensor

from shoal.models.config import RopeConfig


def rope_table(rope: RopeConfig, head_dim: int, positions: int) -> Tensor:
    """[positions, head_dim] in fp32: each position's cosines, then its sines."""
    # The angles are rounded to fp32, as they were in training. Taking their cosines in fp64
    # keeps an entry the same wherever it falls in torch's vectorised loops.
    angles = torch.outer(torch.arange(positions).float(), _frequencies(rope, head_dim)).double()
    return torch.cat([angles.cos().float(), angles.sin().float()], dim=1)


def _frequencies(rope: RopeConfig, head_dim: int) -> Tensor:
    """Radians for each step in position, for each of the head's pairs."""
    base: Tensor = 1 / rope.rope_theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if rope.rope_type == "linear":
        return base / rope.factor
    if rope.rope_type == "llama3":
        # Pairs that turn often within the trained length are kept, and the slow ones stretched.
        turns = rope.original_max_position_embeddings * base / (2 * math.pi)
        band = rope.high_freq_factor - rope.low_freq_factor
        kept = ((turns - rope.low_freq_factor) / band).clamp(0, 1)
        return torch.lerp(base / rope.factor, base, kept)
    return base
