"""Penalties, from tallies that are kept on the device: the host may not know the latest token."""

from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor

from shoal.engine.sequence import Sequence
from shoal.kernels import Kernels
from shoal.kernels.transfers import upload


class Penalties:
    """Applies repetition, frequency and presence penalties to a step's logits.

    A penalised sequence has a slot, a row of tallies, which it may lose only in a step that it
    misses. The host then knows all its tokens, and can tally them afresh.
    """

    def __init__(self, kernels: Kernels, max_sequences: int, vocab_size: int) -> None:
        self._kernels = kernels
        shape = (max_sequences, vocab_size)
        self._tallies = torch.empty(shape, dtype=torch.int32, device=kernels.device)
        self._penalised = WeakSet[Sequence]()
        self._slots = WeakKeyDictionary[Sequence, int]()
        self._places: Tensor | None = None  # this step's pairs of (row, slot)

    def add(self, sequence: Sequence) -> None:
        if sequence.request.sampling.is_penalised:
            self._penalised.add(sequence)

    def apply(self, logits: Tensor, sequences: list[Sequence]) -> None:
        """Call `count` next, with the tokens that are then sampled."""
        penalised = set(self._penalised)
        rows = {s: row for row, s in enumerate(sequences) if s in penalised}
        self._places = None
        if not rows:
            return
        vacant = set(range(len(self._tallies))) - set(self._slots.values())
        absent = [sequence for sequence in self._slots if sequence not in rows]
        for sequence in [each for each in rows if each not in self._slots]:
            self._slot(sequence, vacant.pop() if vacant else self._slots.pop(absent.pop(0)))
        platform = self._kernels.platform
        self._places = upload(platform, [(row, self._slots[s]) for s, row in rows.items()])
        penalties = upload(platform, [s.request.sampling.penalties for s in rows], np.float32)
        self._kernels.penalise(logits, self._tallies, self._places, penalties)

    def count(self, tokens: Tensor) -> None:
        if self._places is not None:
            rows, slots = self._places.T
            cells = slots.long() * self._tallies.shape[1] + tokens[rows].clamp(min=0)
            self._tallies.view(-1).index_add_(0, cells, torch.full_like(rows, 2))

    def forget(self) -> None:
        """Have every sequence tallied afresh."""
        self._slots.clear()

    def _slot(self, sequence: Sequence, slot: int) -> None:
        prompt, answer = sequence.request.prompt, sequence.tokens[len(sequence.request.prompt) :]
        tally = np.zeros(self._tallies.shape[1], np.int32)
        tally[prompt] = 1  # the repetition penalty counts the prompt too, as in transformers
        np.add.at(tally, answer, 2)
        self._tallies[slot] = upload(self._kernels.platform, tally)
        self._slots[sequence] = slot
