"""Keeps count of where tokens are routed, and moves experts to even out their holders' load."""

import time
from collections import ChainMap

import numpy as np
import torch

from shoal.engine.engine_spec import EngineSpec
from shoal.engine.executor.uniproc import UniProcExecutor
from shoal.engine.messages import ExpertLoad, LayerLoad
from shoal.engine.worker.worker import Worker
from shoal.kernels.transfers import Download, download
from shoal.models.decoder import Model
from shoal.models.layers.expert_map import ExpertMap

# A round of moves follows once the average expert has had this many tokens. Each wait is then
# twice the last, up to a limit: a new server adapts soon, and a busy one seldom plans.
_FIRST_WAIT, _LONGEST_WAIT = 256, 16_384
_CHANGES_IN_A_STEP = 4
_STAGES_SECONDS = 10  # between askings of a busy pipeline, each of which empties it


class ExpertBalancer:
    """The expert-parallel load balancer. It runs on rank 0, between steps."""

    def __init__(self, spec: EngineSpec, model: Model, executor: UniProcExecutor) -> None:
        """Without redundant experts, it only counts."""
        assert model.config.experts
        self._model, self._executor, self._experts = model, executor, model.config.experts
        self._moves_experts, self._has_stages = spec.config.redundant_experts, spec.config.pp > 1
        self._layers, self._stages_due = sorted(spec.meta_model.model.tallies), 0.0
        self._total = np.zeros((len(self._layers), self._experts.count), np.int64)
        # As the tallies are, but halved at each round, so that old traffic fades.
        self._recent = np.zeros((len(self._layers), 2, self._experts.count))
        self._wait, self._waited = _FIRST_WAIT if self._moves_experts else _LONGEST_WAIT, 0.0
        self._unplanned: list[int] = []  # rows of the above, in this round
        self._arrival: Download | None = None  # of tallies on their way
        self._moves = 0
        self._first_map = ExpertMap.in_order(self._experts.count, len(spec.parallel.holders), 0)
        executor.collective_rpc(Worker.take_tallies)  # of warming up

    def before_step(self, tokens: int) -> None:
        """A round takes a layer a step, so that no stream notices."""
        self._collect_tallies()
        if self._unplanned:
            self._even_out(self._unplanned.pop())
        elif self._waited >= self._wait:
            self._recent /= 2
            self._send_for_tallies()
            self._wait, self._waited = min(2 * self._wait, _LONGEST_WAIT), 0
            self._unplanned = list(range(len(self._layers))) if self._moves_experts else []
        self._waited += tokens * self._experts.routing.chosen / self._experts.count

    def load(self, *, is_busy: bool) -> ExpertLoad:
        """It waits for the device. If a pipeline `is_busy`, the figures may be some seconds old."""
        self._collect_tallies()
        if not (self._has_stages and is_busy and time.monotonic() < self._stages_due):
            self._send_for_tallies()
            self._collect_tallies()
        layers = []
        for layer, total, (tokens, mass) in zip(
            self._layers, self._total, self._recent, strict=True
        ):
            # In a pipeline no expert moves, so the other stages' are where a new layer's would be.
            placed = spread.map if (spread := self._model.spread.get(layer)) else self._first_map
            scale = tokens.sum() * mass.sum()
            loss = float(len(tokens) * (tokens @ mass) / scale) if scale else 1.0
            imbalance = placed.imbalance(tokens.tolist())
            layers.append(LayerLoad(layer, total.tolist(), loss, float(imbalance)))
        return ExpertLoad(layers, self._moves)

    def _send_for_tallies(self) -> None:
        """They have arrived by the next step, so no step waits for them, but in a pipeline."""
        if self._has_stages:
            found = ChainMap(*self._executor.collective_rpc(Worker.take_tallies))
            self._arrival = lambda: {"news": [found[layer] for layer in self._layers]}
            self._stages_due = time.monotonic() + _STAGES_SECONDS
            return
        tallies = [self._model.tallies[layer] for layer in self._layers]
        news = torch.stack(tallies).nan_to_num()  # a failed request leaves NaNs
        self._arrival = download(self._model.kernels.platform, {"news": news})
        for tally in tallies:
            tally.zero_()

    def _collect_tallies(self) -> None:
        if self._arrival:
            news, self._arrival = np.array(self._arrival()["news"]), None
            self._total += news[:, 0].astype(np.int64)
            self._recent += news

    def _even_out(self, row: int) -> None:
        old = self._model.spread[self._layers[row]].map
        new = old.improved(self._recent[row, 0].tolist(), _CHANGES_IN_A_STEP)
        if new != old:
            self._executor.broadcast(Worker.move_experts, self._layers[row], new)
            self._moves += len(old.moves_to(new))
            self._unplanned.append(row)  # there may be more to gain
