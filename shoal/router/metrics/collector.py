"""`/metrics`. It is made from what the gateway already knows, and asks nobody."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from shoal.engine.messages import Stats
from shoal.router.metrics.traffic import GatewayMetrics
from shoal.router.routing.replica_client import ReplicaClient
from shoal.router.served_model import ServedModel

_Replicas = list[tuple[str, ReplicaClient]]  # each with its model's name

# Each is listed from zero, since Prometheus sees no increase in a series' first sample.
_NO_ERRORS = dict.fromkeys(("grammar", "not_finite", "out_of_memory"), 0)
_GAUGES: dict[str, tuple[str, Callable[[Stats], float]]] = {
    "running_sequences": ("Sequences in the batch.", lambda s: s.running),
    "waiting_sequences": ("Sequences in the queue.", lambda s: s.waiting),
    "kv_pages_used": ("KV pages that sequences hold.", lambda s: s.kv_pages_used),
    "kv_pages": ("The size of the KV pool.", lambda s: s.kv_pages_total),
    "kv_usage_ratio": (
        "The share of it in use.",
        lambda s: s.kv_pages_used / (s.kv_pages_total or 1),
    ),
    "weight_version": ("The version of the weights.", lambda s: s.weight_version),
    "loras_on_device": ("LoRA adapters that hold a slot.", lambda s: len(s.loras)),
}
_COUNTERS: dict[str, tuple[str, Callable[[Stats], float]]] = {
    "steps": ("Steps of the engine.", lambda s: s.steps),
    "preemptions": ("Sequences that gave up their pages.", lambda s: s.preemptions),
    "guessed_tokens": ("Draft tokens that were proposed.", lambda s: s.guessed_tokens),
    "accepted_tokens": ("Draft tokens that were accepted.", lambda s: s.accepted_tokens),
    "kv_pages_fetched": ("Pages from peers and the cold tier.", lambda s: s.kv_pages_fetched),
    "encoded_images": ("Images and tiles that were encoded.", lambda s: s.encoded_images),
}


@dataclass(frozen=True)
class ClusterMetrics:
    """A Prometheus collector. A large model has thousands of experts, so those come if asked."""

    models: Sequence[ServedModel]
    traffic: GatewayMetrics
    lists_experts: bool

    def collect(self) -> Iterator[Metric]:
        yield from self.traffic.collect()
        yield from self._of_models()
        ready = [(m.name, each) for m in self.models for each in m.replicas.connected.values()]
        departed = [(m.name, each) for m in self.models for each in m.replicas.departed.values()]
        yield from _of_replicas(ready, departed)
        yield from self._of_experts(ready, departed)

    def _of_models(self) -> list[Metric]:
        ready = GaugeMetricFamily("shoal_replicas_ready", "Replicas in use.", labels=["model"])
        least = GaugeMetricFamily("shoal_replicas_least", "The fewest wanted.", labels=["model"])
        meaning = "Prefill replicas in use."
        prefill = GaugeMetricFamily("shoal_prefill_replicas_ready", meaning, labels=["model"])
        for model in self.models:
            prefill.add_metric([model.name], len(model.replicas.prefill))
            ready.add_metric([model.name], len(model.replicas.usable))
            least.add_metric([model.name], model.config.min_replicas)
        return [ready, least, prefill]

    def _of_experts(self, ready: _Replicas, departed: _Replicas) -> list[Metric]:
        skew = _gauge("expert_balance_loss", "How unevenly tokens are routed. 1 is even.", "layer")
        ratio = _gauge("expert_imbalance_ratio", "The busiest actor's load over the mean.", "layer")
        moves = _counter("expert_moves", "Experts moved.")
        tokens = _counter("expert_tokens", "Tokens that an expert was given.", "layer", "expert")
        for model, replica in ready + departed:
            if not (load := replica.expert_load):
                continue
            moves.add_metric([model, replica.id], load.moves)
            for layer in load.layers:
                labels = [model, replica.id, str(layer.layer)]
                if (model, replica) in ready:
                    skew.add_metric(labels, layer.balance_loss)
                    ratio.add_metric(labels, layer.imbalance)
                for expert, count in enumerate(layer.tokens if self.lists_experts else ()):
                    tokens.add_metric([*labels, str(expert)], count)
        return [skew, ratio, moves, tokens]


def _of_replicas(ready: _Replicas, departed: _Replicas) -> Iterator[Metric]:
    """Counters outlast their replica for a while, or its last increase would never be scraped."""
    counted = ready + departed
    for make, table, listed in ((_gauge, _GAUGES, ready), (_counter, _COUNTERS, counted)):
        for name, (meaning, read) in table.items():
            family = make(name, meaning)
            for model, replica in listed:
                family.add_metric([model, replica.id], read(replica.stats))
            yield family
    errors = _counter("engine_errors", "Answers that failed.", "kind")
    start = _gauge("replica_start_time_seconds", "When its counters were zero.")
    role = _gauge("replica_info", "Always 1. Its role is decode or prefill.", "role")
    remote = _counter("remote_prefills", "Prompts whose pages came from a prefill replica.")
    fallbacks = _counter("prefill_fallbacks", "Prompts that a prefill replica didn't deliver.")
    for model, replica in ready:
        role.add_metric([model, replica.id, replica.info.role], 1)
    for model, replica in counted:
        remote.add_metric([model, replica.id], replica.remote_prefills)
        fallbacks.add_metric([model, replica.id], replica.prefill_fallbacks)
        start.add_metric([model, replica.id], replica.info.started)
        for error, count in (_NO_ERRORS | replica.stats.errors).items():
            errors.add_metric([model, replica.id, error], count)
    yield from (errors, start, role, remote, fallbacks)


def _family(kind: Any, name: str, meaning: str, *labels: str) -> Any:
    return kind(f"shoal_{name}", meaning, labels=("model", "replica", *labels))


_gauge, _counter = partial(_family, GaugeMetricFamily), partial(_family, CounterMetricFamily)
