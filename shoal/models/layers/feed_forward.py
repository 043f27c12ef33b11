"""The feed-forward layers: one MLP, or a mixture of them."""

from dataclasses import replace

import torch
from torch import Tensor

from shoal.kernels import Activation
from shoal.models.config import ModelConfig
from shoal.models.layers.builder import UNGATED, LayerBuilder
from shoal.models.layers.experts import ExpertHost, LocalExperts, ParallelExperts, as_stored
from shoal.models.layers.linear import RowParallelLinear
from shoal.models.sharding import Shard


class MLP:
    """An MLP with the model's activation. Most have a gate."""

    def __init__(
        self,
        config: ModelConfig,
        build: LayerBuilder,
        index: int,
        name: str | None = None,
        width: int | None = None,
    ) -> None:
        name = name or f"model.layers.{index}.mlp"
        hidden, bias = config.hidden_size, config.mlp_bias
        inner = build.share(width or config.intermediate_size)
        self._is_first_rank = not build.parallel.index
        self.gate = build.activation(config.activation)
        parts = ["up_proj"] if config.activation in UNGATED else ["gate_proj", "up_proj"]
        self.gate_up = build.linear(hidden, {f"{name}.{part}": inner for part in parts}, bias=bias)
        self.activation = build.hooks.point(f"{name}.activation")
        self.down = build.linear(inner, {f"{name}.down_proj": hidden}, bias=bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self._inner(x))

    def partial_sum(self, x: Tensor) -> Tensor | None:
        """This rank's part of the result, if it has one, for the caller to add up over ranks."""
        if isinstance(self.down, RowParallelLinear) and not self.down.is_hooked:
            return self.down.partial_sum(self._inner(x))
        whole = self(x)
        return whole if self._is_first_rank else None

    def _inner(self, x: Tensor) -> Tensor:
        return self.activation(self.gate(self.gate_up(x)))


class Router:
    """Chooses each token's experts, and on rank 0 counts the choices."""

    def __init__(self, config: ModelConfig, build: LayerBuilder, index: int) -> None:
        experts, block = as_stored(config, build, index)
        self.kernels, name = build.kernels, f"{block}.{experts.router}"
        routing_bias = build.spell(f"{name}.e_score_correction_bias")  # DeepSeek-V4's is its "bias"
        has_bias = experts.has_biases or routing_bias.endswith(".bias")
        self.weight = build.matrix(name, experts.count, config.hidden_size, has_bias=has_bias)
        self.table = None  # of each token's experts
        if index in experts.hash_layers:
            shape = (config.vocab_size, experts.routing.chosen)
            self.table = build.matrices.sorted_ids(f"{name}.tid2eid", shape, below=experts.count)
        self.lora = build.lora(Shard.of(config.hidden_size), {name: Shard.of(experts.count)})

        def vector(part: str, is_there: bool) -> Tensor | None:
            return build.vector([f"{name}.{part}"], experts.count) if is_there else None

        self.bias = vector("bias", experts.has_biases)
        self.routing = replace(
            experts.routing,
            bias=vector("e_score_correction_bias", experts.has_routing_bias and self.table is None),
            gains=vector("per_expert_scale", experts.has_gains),
        )
        self.logits, self.ids = (
            build.hooks.point(f"model.layers.{index}.mlp.{part}")
            for part in ("router_logits", "expert_ids")
        )
        self.real_tokens, self.totals = build.real_tokens, None
        if not build.parallel.index:
            self.totals = build.tallies[index] = torch.zeros(
                2, experts.count, device=self.kernels.device
            )

    def __call__(self, x: Tensor, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, and the chosen experts' ids and weights."""
        logits = self.kernels.logits(x, self.weight)
        if self.lora:
            self.lora(x, logits)
        if self.bias is not None:
            self.kernels.activate(logits, plus=self.bias, out=logits)
        rule = (self.logits(logits), self.routing)
        if self.table is None:
            ids, weights = self.kernels.route(*rule)
        else:
            assert token_ids is not None
            ids, weights = self.kernels.route_by_token(*rule, token_ids, self.table)
        if self.ids:
            self.ids(ids.clone())  # a copy, since the kernels trust these to be in range
        return logits, ids, weights

    def tally(self, logits: Tensor, ids: Tensor) -> None:
        if self.totals is not None:
            self.kernels.tally(logits, ids, self.routing, self.real_tokens, self.totals)


class MixtureOfExperts:
    """A router, the experts that it chooses among, and any that every token shares."""

    def __init__(self, config: ModelConfig, build: LayerBuilder, index: int) -> None:
        (experts, name), hidden = as_stored(config, build, index), config.hidden_size
        self.kernels, self.router = build.kernels, Router(config, build, index)
        kind = ParallelExperts if build.parallel.world_size > 1 else LocalExperts
        self.host: ExpertHost = kind(config, build, index)
        self.shared = self.shared_gate = self.narrow = self.widen = None
        if experts.shared_width:
            self.shared = MLP(config, build, index, f"{name}.shared_experts", experts.shared_width)
        if experts.has_shared_gate:
            self.shared_gate = build.linear(hidden, {f"{name}.shared_expert_gate": 1}, precise=True)
        if latent := experts.latent_width:
            bias = config.mlp_bias
            self.narrow = build.linear(hidden, {f"{name}.fc1_latent_proj": latent}, bias=bias)
            self.widen = build.linear(latent, {f"{name}.fc2_latent_proj": hidden}, bias=bias)

    def __call__(
        self, x: Tensor, for_router: Tensor | None = None, token_ids: Tensor | None = None
    ) -> Tensor:
        logits, ids, weights = self.router(x if for_router is None else for_router, token_ids)
        sent = self.host.dispatch(self.narrow(x) if self.narrow else x, ids, weights)
        self.router.tally(logits, ids)
        shared = None
        if self.shared:
            is_partial = self.host.adds_partial_sums and not self.widen
            shared = self.shared.partial_sum(x) if is_partial else self.shared(x)
        if self.shared_gate:
            gate = self.shared_gate(x)  # on every rank, for its hooks
            if shared is not None:
                shared = self.kernels.activate(gate, Activation.SIGMOID, times=shared)
        if not self.widen:
            return self.host.combine(sent, weights, shared)
        return self.kernels.activate(
            self.widen(self.host.combine(sent, weights, None)), plus=shared
        )
