"""What the vision encoders share. They run eagerly, on one image at a time, and aren't recorded."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.kernels import Kernels
from shoal.models.rope import Rope
from shoal.models.vision.builder import VisionBuilder
from shoal.models.vision.config import VisionConfig


class Patches(NamedTuple):
    """An image's patches. Those of each token lie together, and tokens go row by row."""

    pixels: Tensor  # [patches, size, size, 3] in fp32, normalised, on the device
    rows: Tensor  # [patches] in int64, on the host: where each lies
    columns: Tensor
    grid: tuple[int, int]  # how many rows and columns there are


class VisionEncoder(ABC):
    """One rank's part of the encoder. Its heads and MLPs are split as the decoder's are."""

    def __init__(self, config: VisionConfig, build: VisionBuilder) -> None:
        self.config, self.kernels, self.matrices = config, build.kernels, build.matrices
        self.is_updated = False  # whether its weights are no longer the checkpoint's

    def __call__(self, image: Tensor) -> Tensor:
        """[tokens, hidden] in fp32, from [height, width, 3] in uint8. Every rank must call it."""
        return self._encode(self._cut(image)).float()

    @abstractmethod
    def _encode(self, patches: Patches) -> Tensor: ...

    def _cut(self, image: Tensor) -> Patches:
        config, device = self.config, self.kernels.device
        size, merge, norm = config.patch_size, config.merge_size, config.normalisation
        down, across = config.grid(*image.shape[:2])
        whole = image[: down * config.token_size, : across * config.token_size].to(device)
        squares = whole.reshape(down, merge, size, across, merge, size, 3)
        pixels = squares.permute(0, 3, 1, 4, 2, 5, 6).reshape(-1, size, size, 3).float()
        mean, std = torch.tensor([norm.mean, norm.std], device=device)
        places = (
            torch.arange(len(pixels)).view(down, merge, across, merge).transpose(1, 2).flatten()
        )
        return Patches(
            pixels.mul_(norm.scale).sub_(mean).div_(std),
            places // (across * merge),
            places % (across * merge),
            (down * merge, across * merge),
        )

    def _indices(self, values: Tensor) -> Tensor:
        return values.to(self.kernels.device, torch.int32)

    def _angles(self, theta: float, *places: Tensor) -> list[Tensor]:
        """For each axis, which turns half of a head: [patches, (cosines, sines), pairs]."""
        length = max(int(each.max()) for each in places) + 1
        table = Rope("default", theta, length).table(self.config.head_dim // 2, length)
        return [table[each].unflatten(1, (2, -1)).to(self.kernels.device) for each in places]


def rotate(kernels: Kernels, heads: Tensor, angles: Tensor) -> None:
    """RoPE, in place, of a view of [patches, heads, 2 * pairs]."""
    (first, second), (cosines, sines) = heads.chunk(2, dim=2), angles.chunk(2, dim=1)
    to_first, to_second = kernels.empty(torch.float32, 2, *first.shape)
    kernels.activate(second, times=sines, outer=-1, out=to_first)
    kernels.activate(first, times=sines, out=to_second)
    kernels.activate(first, times=cosines, plus=to_first, out=first)
    kernels.activate(second, times=cosines, plus=to_second, out=second)


def one_sequence(x: Tensor) -> Tensor:
    """The `starts` of `Kernels.encoder_attention`, for all of these rows."""
    return torch.tensor([0, len(x)], dtype=torch.int32, device=x.device)
