"""A worker's embeddings of images, and the positions that multimodal RoPE gives a step's tokens."""

from functools import lru_cache, partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from shoal.engine.engine_spec import EngineSpec
from shoal.engine.step_plan import EncoderPlan, ImageLayout, ImageRun, StepPlan
from shoal.kernels.transfers import InputBuffer
from shoal.models.vision.config import VisionConfig
from shoal.models.vision.encoder import VisionEncoder
from shoal.models.vision.positions import mrope_positions


class ImageEmbeddings:
    """Runs the vision encoder, and keeps those of its results that the `EncoderCache` names."""

    def __init__(self, encoder: VisionEncoder | None) -> None:
        """A later pipeline stage has no encoder, and its layers only need to know the rows."""
        self._encoder = encoder
        self._kept: dict[bytes, Tensor] = {}

    def encode(self, plan: EncoderPlan) -> None:
        if not self._encoder:
            return
        self._kept = {key: rows for key, rows in self._kept.items() if key in plan.kept}
        for key, image in plan.new.items():
            pixels = torch.frombuffer(bytearray(image.pixels), dtype=torch.uint8)
            self._kept[key] = self._encoder(pixels.view(image.height, image.width, 3))

    def of(self, plan: StepPlan) -> list[tuple[int, Tensor]]:
        """As `ForwardContext.images`."""
        firsts = [0, *accumulate(plan.counts)]
        return [
            (firsts[index] + run.place, self._rows(run))
            for index, images in plan.images.items()
            for run in images.runs
        ]

    def _rows(self, run: ImageRun) -> Tensor:
        if not self._encoder:
            return torch.empty(run.count, 0)
        return self._kept[run.key][run.first : run.first + run.count]


class RopePositions:
    """Fills the buffer that is `ForwardContext.rope_positions`."""

    def __init__(self, spec: EngineSpec, vision: VisionConfig, most_tokens: int) -> None:
        self._buffer = InputBuffer(spec.platform, 3, most_tokens)
        self._shifts = np.zeros(spec.max_sequences + 1, np.int32)  # by row, for draft passes too
        self._table = lru_cache(spec.max_sequences)(partial(_position_table, vision))

    def write(self, plan: StepPlan) -> None:
        rows, starts, counts = np.array([plan.rows, plan.starts, plan.counts], np.int32)
        tables = {index: self._table(images.layout) for index, images in plan.images.items()}
        if plan.mode == "step":
            self._shifts[rows] = 0
            for index, table in tables.items():
                self._shifts[rows[index]] = table[0, -1] + 1 - table.shape[1]
        firsts, tokens = counts.cumsum() - counts, len(plan.token_ids)
        shifted = np.arange(tokens) + (starts + self._shifts[rows] - firsts).repeat(counts)
        positions = np.tile(shifted.clip(0), (3, 1))
        for index, table in tables.items():
            own = table[:, starts[index] : starts[index] + counts[index]]
            positions[:, firsts[index] : firsts[index] + own.shape[1]] = own
        self._buffer.write(np.s_[:, :tokens], positions)

    def of(self, plan: StepPlan) -> Tensor:
        positions = self._buffer.tensor[:, : len(plan.token_ids)]
        return positions.contiguous() if plan.has_image_tokens else positions[0]


def _position_table(vision: VisionConfig, layout: ImageLayout) -> np.ndarray:
    """As far as the token after the last image, from which all later ones count on."""
    grids = [(start, *vision.grid(height, width)) for start, height, width in layout]
    start, rows, columns = grids[-1]
    return mrope_positions(start + rows * columns + 1, grids)
