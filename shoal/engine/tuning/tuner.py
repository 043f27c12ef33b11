"""Runs a model's tile searches within a time limit, checks the winners, and caches them."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from shoal.engine.checks.check_process import CannotCheck, CheckProcess
from shoal.engine.checks.device_cache import DeviceCache
from shoal.engine.checks.kernel_checks import Check
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.tuning.search import TileSearch
from shoal.engine.tuning.workloads import WORKLOADS
from shoal.host import usable_cores
from shoal.kernels.triton.tile_table import TileTable

logger = logging.getLogger(__name__)

Checks = Mapping[str, Sequence[Check]]  # by operation


@dataclass
class Tuning:
    """What the searches have found so far."""

    tiles: TileTable = field(default_factory=dict)  # those that beat the usual ones
    searches: int = 0  # that are over
    seconds: float = 0  # that they were allowed


def tune(spec: EngineSpec, checks: Checks, seconds: float) -> TileTable:
    """For the kernels that have those checks. With more `seconds` than before, it goes on."""
    searches = plan_searches(spec, checks)
    cache = DeviceCache(spec, "tuned_tiles", Tuning, (checks, searches))
    tuning = cache.read() or Tuning()
    if tuning.searches < len(searches) and tuning.seconds < seconds:
        process = CheckProcess(spec, spec.config.threads or usable_cores())
        try:
            found = _search(process, searches, tuning, seconds - tuning.seconds)
            for operation, tiles in found.items():
                if _passes(process, checks[operation], tuning.tiles | tiles):
                    tuning.tiles |= tiles
            cache.write(replace(tuning, seconds=seconds))
        except CannotCheck as error:
            logger.warning("Tuning the kernels didn't finish: %s", error)
        finally:
            process.stop()
    done = (tuning.searches, len(searches), len(tuning.tiles))
    logger.info("Tuning has tried %d of %d kernel sizes, and found faster tiles for %d", *done)
    return tuning.tiles


def plan_searches(spec: EngineSpec, checks: Checks) -> list[tuple[str, TileSearch]]:
    """Each with its operation. One stream, a full batch and a full step come before the rest."""
    ranked = dict[str, tuple[tuple[int, int], str, TileSearch]]()
    for operation, check in ((name, check) for name, own in checks.items() for check in own):
        sizes, is_matmul = check.sizes, bool(check.sizes.batches)
        if check.name not in WORKLOADS or not (is_matmul or operation == "attention"):
            continue
        most = sizes.batches[-1] if is_matmul else spec.step_tokens
        counts = [1, min(spec.max_sequences, most), most] if is_matmul else [1, most]
        counts += [1 << power for power in range(most.bit_length()) if is_matmul]
        for rank, tokens in enumerate(counts):
            # Those that would share a tile are searched once.
            rows = tokens if "count" in check.options or not is_matmul else max(tokens, 16)
            alike = replace(sizes, window=None), check.options, (rows - 1).bit_length()
            order = rank, -sizes.hidden * sizes.intermediate
            ranked.setdefault(repr(alike), (order, operation, TileSearch(check, tokens)))
    return [(name, search) for _, name, search in sorted(ranked.values(), key=lambda r: r[0])]


def _search(
    process: CheckProcess, searches: list[tuple[str, TileSearch]], tuning: Tuning, seconds: float
) -> dict[str, TileTable]:
    """The winners, by operation. A search that crashes or hangs has none."""
    deadline, found = time.monotonic() + seconds, dict[str, TileTable]()
    for operation, search in searches[tuning.searches :]:
        finding, _, tiles = process.run(search, {}, deadline=deadline)
        logger.debug("%s: %s", search.name, finding.detail)
        if time.monotonic() >= deadline:
            break
        if tiles and not finding.has_failed:
            found.setdefault(operation, {}).update(tiles)
        tuning.searches += 1
    return found


def _passes(process: CheckProcess, checks: Sequence[Check], tiles: TileTable) -> bool:
    for check in checks:
        if (finding := process.run(check, {}, tiles).finding).has_failed:
            cause = f"{check.label}: {finding.detail}"
            logger.warning("A tuned tile failed its check, so the usual ones stay (%s)", cause)
            return False
    return True
