"""A prompt's positions for multimodal RoPE."""

from collections.abc import Iterable

import numpy as np


def mrope_positions(length: int, images: Iterable[tuple[int, int, int]]) -> np.ndarray:
    """[3, length] in int32: each token's time, row and column, which for text are the same.

    `images` are each one's first token, rows and columns, in the prompt's order. Whatever follows
    an image, or the prompt, goes on from the highest position so far.
    """
    positions = np.tile(np.arange(length, dtype=np.int32), (3, 1))
    for start, rows, columns in images:
        end, corner = start + rows * columns, positions[0, start]
        positions[:, start:end] = corner + np.indices((1, rows, columns)).reshape(3, -1)
        positions[:, end:] -= rows * columns - max(rows, columns)
    return positions
