"""What the gateways have measured. Each keeps its own counts, and a recent copy of the others'."""

import asyncio
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric

from shoal.actors.registry import MetricSample, SharedMetrics
from shoal.protocols import PROTOCOLS
from shoal.router.routing.replica_set import ask_ray

_FIRST_TOKEN = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)
_INTER_TOKEN = (0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 5, 15)
_WHOLE = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)
STATUSES = (200, 400, 401, 403, 404, 409, 413, 429, 499, 500, 503)
_GATEWAYS_A_SECOND = 8  # each reads all the others, so with many they do it less often


@dataclass(frozen=True)
class ModelMetrics:
    """One model's latency histograms and token counters, on this gateway."""

    first_token: Histogram
    inter_token: Histogram
    whole: Histogram
    prompt_tokens: Counter
    cached_tokens: Counter
    completion_tokens: Counter
    failovers: Counter


class GatewayMetrics:
    """Counts requests. Each series names its gateway, so that none falls when one is replaced."""

    def __init__(self, models: Sequence[str]) -> None:
        self.gateway, self._registry = uuid.uuid4().hex[:8], CollectorRegistry()
        self._others: list[MetricSample] = []
        labels = ("gateway", "model")
        shared: dict[str, Any] = {"namespace": "shoal", "registry": self._registry}

        def seconds(name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(f"{name}_seconds", meaning, labels, buckets=buckets, **shared)

        families: list[Any] = [
            seconds("first_token", "From a request's arrival to its first token.", _FIRST_TOKEN),
            seconds("inter_token", "Between an answer's tokens.", _INTER_TOKEN),
            seconds("request", "From arrival to the end, of those that succeed.", _WHOLE),
            Counter("prompt_tokens", "Tokens in prompts.", labels, **shared),
            Counter("cached_tokens", "Those that the prefix cache had.", labels, **shared),
            Counter("completion_tokens", "Tokens generated.", labels, **shared),
            Counter("failovers", "Answers that went on after losing a replica.", labels, **shared),
        ]
        self.meters = {
            model: ModelMetrics(*(family.labels(self.gateway, model) for family in families))
            for model in models
        }
        meaning = "Generation requests, by how they ended."
        self._requests = Counter("requests", meaning, (*labels, "route", "status"), **shared)
        # Prometheus sees no increase in a series' first sample, so each is listed from zero.
        for values in product((*models, ""), PROTOCOLS, STATUSES):
            self._requests.labels(self.gateway, *values)
        # Requests may come even before the first scrape. With this, a query can count those.
        meaning = "When its counters were zero."
        start = Gauge("gateway_start_time_seconds", meaning, labels, **shared)
        for model in (*models, ""):
            start.labels(self.gateway, model).set_to_current_time()

    def count(self, model: str, route: str, status: int, seconds: float, failovers: int) -> None:
        """`model` is empty for a request that was refused before one was chosen."""
        self._requests.labels(self.gateway, model, route, status).inc()
        if meters := self.meters.get(model):
            meters.failovers.inc(failovers)
            if status == 200:
                meters.whole.observe(seconds)

    async def share(self, shared: SharedMetrics, gateways: int) -> None:
        while True:
            samples = ((family.name, each) for family in self._own() for each in family.samples)
            own = [MetricSample(family, s.name, s.labels, s.value) for family, s in samples]
            others = await ask_ray(shared.exchange, self.gateway, own)
            self._others = self._others if others is None else others
            await asyncio.sleep(max(1, gateways / _GATEWAYS_A_SECOND))

    def collect(self) -> list[Metric]:
        families = {family.name: family for family in self._own()}
        for sample in self._others:
            if family := families.get(sample.family):  # another version may have more
                family.add_sample(sample.name, sample.labels, sample.value)
        return list(families.values())

    def totals(self, model: str) -> dict[str, float]:
        """Over all gateways, by the sample's short name."""
        totals = defaultdict[str, float](float)
        counts = (family for family in self.collect() if family.type != "gauge")
        for sample in (sample for family in counts for sample in family.samples):
            if sample.labels["model"] == model and "le" not in sample.labels:
                totals[sample.name.removeprefix("shoal_").removesuffix("_total")] += sample.value
        return dict(totals)

    def _own(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            family.samples = [s for s in family.samples if not s.name.endswith("_created")]
            yield family
