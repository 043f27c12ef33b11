"""Has a model's workers check their accelerators at start, and agree on what to use."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shoal.engine.checks.choosing import SWITCH, choose, has_choices
from shoal.engine.checks.collective_checks import check_collectives
from shoal.engine.checks.kernel_checks import Check
from shoal.engine.checks.model_checks import checks_for
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.executor.uniproc import UniProcExecutor
from shoal.engine.executor.worker_proc import START_SECONDS
from shoal.engine.messages import StartupCheck
from shoal.engine.worker.worker import Worker
from shoal.kernels.fallbacks import GRAPHS, fall_back, next_choices, stops_graphs

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 300
# A library may add in another order within a graph, and a deep model magnifies that.
_GRAPH_TOLERANCE = 0.1


def is_wanted(spec: EngineSpec) -> bool:
    return spec.platform.is_accelerator and os.environ.get(SWITCH) != "0"


def check_before_loading(spec: EngineSpec, executor: UniProcExecutor) -> None:
    if spec.parallel.members > 1:
        with executor.guard(max(spec.config.collective_timeout, _CONNECT_SECONDS)):
            executor.collective_rpc(_check_collectives)
    if has_choices(spec):
        with executor.guard(START_SECONDS):
            fallbacks, failures = _agree(spec, executor)
            _adopt_everywhere(executor, fallbacks, failures)
        if spec.config.tuning_seconds:
            with executor.guard(spec.config.tuning_seconds + START_SECONDS):
                _tune(spec, executor, fallbacks)


def check_graphs(spec: EngineSpec, executor: UniProcExecutor, decode: Callable[[], Tensor]) -> None:
    """`decode` gives the logits of the same steps each time. A verdict holds for the next pool."""
    replayed = decode().nan_to_num()
    executor.collective_rpc(_set_eager, True)
    eager = decode().nan_to_num()
    executor.collective_rpc(_set_eager, False)
    if torch.equal(replayed, eager):
        return
    error = float(((replayed - eager).norm(dim=1) / eager.norm(dim=1)).max())
    tolerance = 0 if spec.kernels.is_exact else _GRAPH_TOLERANCE
    if not error <= tolerance:
        failure = f"a replayed step: error {error:.1e}, allowed {tolerance:g}"
        _adopt_everywhere(executor, {GRAPHS: "eager"}, {GRAPHS: failure})


def describe(fallbacks: Mapping[str, str], failures: Mapping[str, str]) -> str:
    phrases = [
        f"{name} falls back to {choice} ({failures.get(name)})"
        for name, choice in sorted(fallbacks.items())
        if name != GRAPHS
    ]
    if stops_graphs(fallbacks):
        phrases.append(f"graphs are off ({failures.get(GRAPHS, 'they cannot hold the reference')})")
    return "; ".join(phrases)


def _agree(spec: EngineSpec, executor: UniProcExecutor) -> tuple[dict[str, str], dict[str, str]]:
    """The last choice that any worker needs. The others then check that one at their own sizes."""
    fallbacks, failures = dict[str, str](), dict[str, str]()
    while True:
        found = executor.collective_rpc(_choose, fallbacks)
        for own in found:
            failures = own.failures | failures
            for name, choice in own.fallbacks.items():
                order = next_choices(spec.kernels, name).index
                fallbacks = fallbacks | {name: max(choice, fallbacks.get(name, choice), key=order)}
        if all(own.fallbacks == fallbacks for own in found):
            return fallbacks, failures


def _tune(spec: EngineSpec, executor: UniProcExecutor, fallbacks: dict[str, str]) -> None:
    """Rank 0 tunes at every worker's sizes, so that all have the same tiles."""
    from shoal.engine.tuning.tuner import tune

    checks = dict[str, list[Check]]()
    for plan in executor.collective_rpc(_passed_checks):
        for name, own in plan.items():
            checks[name] = checks.get(name, []) + [c for c in own if c not in checks.get(name, [])]
    executor.collective_rpc(_adopt_tiles, tune(spec, checks, fallbacks))


def _adopt_everywhere(
    executor: UniProcExecutor, fallbacks: dict[str, str], failures: dict[str, str]
) -> None:
    if fallbacks:
        executor.collective_rpc(_adopt, fallbacks, failures)
        logger.warning(
            "The start-up check failed on this device, so the model will be slower: %s",
            describe(fallbacks, failures),
        )


def _check_collectives(worker: Worker) -> None:
    check_collectives(worker.spec, worker.collectives)


def _choose(worker: Worker, given: dict[str, str]) -> StartupCheck:
    worker.startup_check = choose(worker.spec, given)
    return worker.startup_check


def _adopt(worker: Worker, fallbacks: dict[str, str], failures: dict[str, str]) -> None:
    own, kernels = worker.startup_check, worker.spec.kernels
    if kernels.captures_graphs and stops_graphs(fallbacks):
        fallbacks = fallbacks | {GRAPHS: "eager"}
    fall_back(kernels, fallbacks)
    worker.startup_check = replace(
        own,
        verdict="fell back",
        fallbacks=own.fallbacks | fallbacks,
        failures=own.failures | failures,
    )


def _passed_checks(worker: Worker) -> dict[str, list[Check]]:
    found = worker.startup_check
    plan = checks_for(worker.spec) if found.verdict != "skipped" else {}
    return {name: own for name, own in plan.items() if name not in found.fallbacks}


def _adopt_tiles(worker: Worker, tiles: dict[str, Any]) -> None:
    worker.spec.kernels.tuned_tiles.update(tiles)
    worker.startup_check = replace(worker.startup_check, tuned_tiles=len(tiles))


def _set_eager(worker: Worker, is_eager: bool) -> None:
    worker.model.is_eager = is_eager
