"""Makes a vision encoder's layers."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from shoal.kernels import Weight
from shoal.models.layers.builder import LayerBuilder
from shoal.models.layers.linear import Linear
from shoal.models.loading.spelling import Spelling
from shoal.models.sharding import Shard
from shoal.models.weight_slots import Slot, Spec


class VisionBuilder(LayerBuilder):
    """Keeps the encoder's weights apart from the decoder's, with no hooks and no quantisation."""

    def __init__(self, decoder: LayerBuilder, tensors: Mapping[str, str]) -> None:
        """`tensors` are as in `Family`."""
        source = replace(decoder._source, packing=None, int8_compute=False, input_scales=False)
        source = replace(source, spell=Spelling(tensors))
        if source.names is None:  # published checkpoints leave their encoders unquantised
            source = replace(source, scheme=None)
        super().__init__(decoder.kernels, source, decoder.collectives)

    def heads(self, count: int) -> Shard:
        return super().heads(count) if count >= self.parallel.tp else Shard.of(count)

    def convolution(self, name: str, outputs: int, kernel: tuple[int, ...]) -> Linear:
        """One whose stride is its size, as a matmul. `kernel` begins with the channels."""
        inputs = torch.Size(kernel).numel()
        weight = self.flattened(f"{name}.weight", (outputs, *kernel), inputs)
        bias = self._vector([(f"{name}.bias", Shard.of(outputs))], self.kernels.dtype)
        return Linear(self.kernels, weight, bias, None, [])

    def flattened(self, name: str, shape: tuple[int, ...], inputs: int) -> Weight:
        """A tensor of any shape, as a matrix."""
        kernels, dtype = self.kernels, self._source.dtype
        weight = kernels.new_weight(torch.Size(shape).numel() // inputs, inputs, dtype)

        def write(_: int, values: Tensor) -> None:
            kernels.write_weight(weight, 0, values.reshape(-1, inputs).to(dtype))

        self.matrices.weights.append(weight)
        self.slots.append(Slot({name: Spec(shape)}, write, is_divisible=False))
        return weight

    def scalar(self, name: str) -> Tensor:
        """A tensor with no axes."""
        value = torch.zeros((), device=self.kernels.device)

        def write(_: int, stored: Tensor) -> None:
            value.copy_(stored)

        self.slots.append(Slot({name: Spec(())}, write, is_divisible=False))
        return value

    def layer_norm(self, name: str, width: int, epsilon: float) -> Callable[..., Tensor]:
        """It adds an update to the residual stream, in place, and returns the stream's norm."""
        kernels = self.kernels
        weights = self.vector([f"{name}.weight", f"{name}.bias"], width).view(2, width)

        def add_norm(residual: Tensor, update: Tensor) -> Tensor:
            normed = kernels.add_layer_norm(residual.clone(), update, weights, epsilon)
            kernels.activate(update, plus=residual, out=residual)
            return normed

        return add_norm
