"""Data-parallel attention: each rank has a whole token mixer, for its own requests' tokens."""

from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from shoal.models.config import ModelConfig
from shoal.models.forward_context import ForwardContext
from shoal.models.layers.builder import LayerBuilder
from shoal.models.layers.decoder_layer import LayerSpec, TokenMixer


@dataclass(frozen=True, kw_only=True)
class DataParallelContext(ForwardContext):
    """All the ranks' tokens, with no caches, and the part of them that is this rank's own."""

    own: ForwardContext | None  # None if it has no token in the step
    # Their places among all the tokens, in int32. Those of padding are one past the last.
    own_rows: Tensor
    own_lora_slots: Tensor | None


class DataParallelMixer:
    """Runs a token mixer on a rank's own tokens. Every rank then gets all the tokens' results."""

    def __init__(self, mixer: TokenMixer, config: ModelConfig, build: LayerBuilder) -> None:
        self.mixer, self.cache, self._width = mixer, mixer.cache, config.hidden_size
        self._kernels, self._collectives = build.kernels, build.collectives
        self._adapters = build.adapters

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        assert isinstance(context, DataParallelContext)
        kernels, tokens = self._kernels, len(x)
        out = kernels.empty(kernels.dtype, tokens + 1, self._width)
        if context.own is None:
            kernels.on_host(Tensor.zero_, out)
        else:
            own = kernels.empty(x.dtype, len(context.own_rows), x.shape[1])
            kernels.on_host(_take_rows, x, context.own_rows, own)
            kernels.on_host(_place_rows, self._mix(own, context), context.own_rows, out)
        # The others add zeros to a row, so its bits don't depend on which rank computed it.
        self._collectives.all_reduce(out[:tokens])
        return out[:tokens]

    def _mix(self, x: Tensor, context: DataParallelContext) -> Tensor:
        assert context.own
        if not self._adapters:
            return self.mixer(x, context.own)
        everyones = self._adapters.selected
        self._adapters.select(context.own_lora_slots)
        mixed = self.mixer(x, context.own)
        self._adapters.select(everyones)
        return mixed


def with_whole_mixer(spec: LayerSpec) -> LayerSpec:
    """Its token mixer isn't divided among the ranks."""
    return replace(spec, token_mixer=partial(_build_whole, spec)) if spec.token_mixer else spec


def _build_whole(
    spec: LayerSpec, config: ModelConfig, build: LayerBuilder, index: int
) -> TokenMixer:
    assert spec.token_mixer
    return spec.token_mixer(config, build.undivided(), index)


def _take_rows(x: Tensor, rows: Tensor, out: Tensor) -> None:
    out.copy_(x.index_select(0, rows.clamp(max=len(x) - 1)))


def _place_rows(x: Tensor, rows: Tensor, out: Tensor) -> None:
    out.zero_().index_add_(0, rows, x)
