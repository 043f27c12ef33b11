"""The feed-forward layers: one MLP, or a mixture of them."""

from dataclasses import replace
from typing import Protocol

from torch import Tensor

from shoal.models.builder import LayerBuilder
from shoal.models.config import Experts, ModelConfig


class MLP:
    def __init__(
        self, config: ModelConfig, build: LayerBuilder, name: str, width: int | None = None
    ) -> None:
        hidden, width, bias = config.hidden_size, width or config.intermediate_size, config.mlp_bias
        self.kernels = build.kernels
        widths = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self.gate_up = build.linear(hidden, widths, bias=bias)
        self.activation = build.hooks.point(f"{name}.activation")
        self.down = build.linear(width, {f"{name}.down_proj": hidden}, bias=bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.kernels.swiglu(self.gate_up(x))))


class ExpertHost(Protocol):
    """Where a layer's experts are. Between the two calls, tokens may be away on other devices."""

    def dispatch(self, x: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
        """Send each token to its experts, and return what `combine` needs."""

    def combine(self, sent: tuple[Tensor, ...], weights: Tensor, shared: Tensor | None) -> Tensor:
        """`shared`, plus each token's results by their weights, in order of expert."""


class LocalExperts:
    def __init__(self, experts: Experts, build: LayerBuilder, name: str, hidden: int) -> None:
        self.kernels, self.count, width = build.kernels, experts.count, experts.width
        gate_up, down = (f"{name}.{part}" for part in experts.stacked)
        if build.has(gate_up, usually=experts.is_stacked):
            self.gate_up = build.stored_stack(gate_up, self.count, 2 * width, hidden)
            self.down = build.stored_stack(down, self.count, hidden, width)
            return
        names = [
            [f"{name}.experts.{e}.{p}" for p in experts.projections] for e in range(self.count)
        ]
        self.gate_up = build.stack(hidden, [{gate: width, up: width} for gate, up, _ in names])
        self.down = build.stack(width, [{down: hidden} for _, _, down in names])

    def dispatch(self, x: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
        return self.kernels.dispatch(x, ids, self.count)

    def combine(self, sent: tuple[Tensor, ...], weights: Tensor, shared: Tensor | None) -> Tensor:
        kernels, (rows, starts, places) = self.kernels, sent
        active = kernels.swiglu(kernels.grouped_linear(rows, self.gate_up, starts))
        return kernels.combine(
            kernels.grouped_linear(active, self.down, starts), places, weights, shared
        )


class MixtureOfExperts:
    def __init__(self, config: ModelConfig, build: LayerBuilder, layer: str) -> None:
        assert config.experts
        self.kernels, hidden = build.kernels, config.hidden_size
        experts = _as_stored(config.experts, build, layer)
        name = f"{layer}.{experts.block}"
        router = f"{name}.{experts.router}"
        self.router = build.matrix(router, experts.count, hidden)
        self.routing = experts.routing
        if experts.has_routing_bias:
            bias = build.vector([f"{router}.e_score_correction_bias"], experts.count)
            self.routing = replace(self.routing, bias=bias)
        self.logits, self.ids = (
            build.hooks.point(f"{layer}.mlp.{part}") for part in ("router_logits", "expert_ids")
        )
        self.host: ExpertHost = LocalExperts(experts, build, name, hidden)
        self.shared = None
        if experts.shared_width:
            self.shared = MLP(config, build, f"{name}.shared_experts", experts.shared_width)

    def __call__(self, x: Tensor) -> Tensor:
        logits = self.logits(self.kernels.logits(x, self.router))
        ids, weights = self.kernels.route(logits, self.routing)
        if self.ids:
            self.ids(ids.clone())  # a copy, since the kernels trust these to be in range
        sent = self.host.dispatch(x, ids)
        return self.host.combine(sent, weights, self.shared(x) if self.shared else None)


def _as_stored(experts: Experts, build: LayerBuilder, layer: str) -> Experts:
    """transformers can also save the names that it uses in memory."""
    for block, router in (("mlp", "gate"), ("block_sparse_moe", "router")):
        if build.has(f"{layer}.{block}.{router}.weight", usually=False):
            return replace(experts, block=block, router=router, stacked=Experts.stacked)
    return experts
