"""Runs a model's tile searches within a time limit, checks the winners, and caches them."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from shoal.engine.checks.check_process import CannotCheck, CheckProcess, Job, Outcome
from shoal.engine.checks.device_cache import DeviceCache
from shoal.engine.checks.findings import Finding
from shoal.engine.checks.kernel_checks import Check
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.tuning.search import TileSearch
from shoal.engine.tuning.workloads import ATTENTIONS, MATMULS
from shoal.host import usable_cores
from shoal.kernels.triton.tile_table import TileTable, rounded_rows

logger = logging.getLogger(__name__)

Checks = Mapping[str, Sequence[Check]]  # by operation


@dataclass
class Tuning:
    """What the searches have found so far."""

    tiles: TileTable = field(default_factory=dict)  # those that beat the usual ones
    searches: int = 0  # that are over
    seconds: float = 0  # that they were allowed


def tune(spec: EngineSpec, checks: Checks, fallbacks: Mapping[str, str]) -> TileTable:
    """For the kernels that have those checks. Given longer than before, it goes on."""
    searches, seconds = plan_searches(spec, checks), spec.config.tuning_seconds
    cache = DeviceCache(spec, "tuned_tiles", Tuning, (checks, searches, sorted(fallbacks.items())))
    tuning = cache.read() or Tuning()
    if tuning.searches < len(searches) and tuning.seconds < seconds:
        with closing(_Tuner(spec, fallbacks)) as tuner:
            found = tuner.search(searches, tuning, seconds - tuning.seconds)
            for operation, tiles in found.items():
                # A step that expands latents gives attention its other sequences.
                also = checks.get("latent_prefill", []) if operation == "attention" else []
                if tuner.passes([*checks[operation], *also], tuning.tiles | tiles):
                    tuning.tiles |= tiles
        if tuner.is_repeatable:
            cache.write(replace(tuning, seconds=seconds))
    done = (tuning.searches, len(searches), len(tuning.tiles))
    logger.info("Tuning has tried %d of %d kernel sizes, and found faster tiles for %d", *done)
    return tuning.tiles


def plan_searches(spec: EngineSpec, checks: Checks) -> list[tuple[str, TileSearch]]:
    """Each with its operation. One stream, a full batch and a full step come before the rest.

    A matmul is tuned at the sizes that it is checked at, so that every winner is checked.
    """
    ranked = dict[str, tuple[tuple[int, int], str, TileSearch]]()
    for operation, check in ((name, check) for name, own in checks.items() for check in own):
        sizes, options, batches = check.sizes, check.options, check.sizes.batches
        if check.name not in (MATMULS if batches else ATTENTIONS):
            continue
        routed = spec.model.experts.count if spec.model.experts else 1
        counts = [1, spec.step_tokens]
        if batches:
            counts = [1, max(n for n in batches if n <= spec.max_sequences), batches[-1], *batches]
        for rank, tokens in enumerate(counts):
            # Those that would share a tile are searched once.
            rows = rounded_rows(tokens * options.get("chosen", 1), options.get("count", 1))
            alike = replace(sizes, window=None), options, rows if batches else tokens > 1
            order = rank, -sizes.hidden * sizes.intermediate
            ranked.setdefault(repr(alike), (order, operation, TileSearch(check, tokens, routed)))
    return [(name, search) for _, name, search in sorted(ranked.values(), key=lambda r: r[0])]


class _Tuner:
    """Runs searches and checks in a child process."""

    def __init__(self, spec: EngineSpec, fallbacks: Mapping[str, str]) -> None:
        self._process = CheckProcess(spec, spec.config.threads or usable_cores())
        self._fallbacks, self.is_repeatable = fallbacks, True

    def close(self) -> None:
        self._process.stop()

    def search(
        self, searches: list[tuple[str, TileSearch]], tuning: Tuning, seconds: float
    ) -> dict[str, TileTable]:
        """The winners, by operation. A search that fails has none."""
        deadline, found = time.monotonic() + seconds, dict[str, TileTable]()
        for operation, search in searches[tuning.searches :]:
            finding, is_repeatable, tiles = self._run(search, {}, deadline)
            if time.monotonic() >= deadline:
                break
            if tiles and not finding.has_failed:
                found.setdefault(operation, {}).update(tiles)
            self.is_repeatable &= is_repeatable
            tuning.searches += 1
        return found

    def passes(self, checks: Sequence[Check], tiles: TileTable) -> bool:
        for check in checks:
            finding, is_repeatable, _ = self._run(check, tiles)
            self.is_repeatable &= is_repeatable
            if finding.has_failed:
                cause = f"{check.label}: {finding.detail}"
                logger.warning("A tuned tile failed its check, so the usual ones stay (%s)", cause)
                return False
        return True

    def _run(self, job: Job, tiles: TileTable, deadline: float = math.inf) -> Outcome:
        try:
            outcome = self._process.run(job, self._fallbacks, tiles, deadline)
        except CannotCheck as error:  # a search may be too large for the device
            outcome = Outcome(
                Finding(job.name, "FAILED", str(error)), isinstance(job, TileSearch), {}
            )
        logger.debug("%s: %s", job.name, outcome.finding.detail)
        return outcome
