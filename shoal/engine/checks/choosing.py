"""Finds, for each operation that a worker uses, the first choice that passes its checks."""

import logging
import queue
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace

from shoal.engine.checks.check_process import CannotCheck, CheckProcess
from shoal.engine.checks.device_cache import DeviceCache
from shoal.engine.checks.kernel_checks import Check
from shoal.engine.checks.model_checks import checks_for
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.messages import StartupCheck
from shoal.errors import ShoalError
from shoal.host import usable_cores
from shoal.kernels.fallbacks import GRAPHS, OPERATIONS, next_choices, stops_graphs

logger = logging.getLogger(__name__)

SWITCH = "SHOAL_STARTUP_CHECK"  # 0 skips the check
_MOST_PROCESSES, _CORES_EACH = 3, 4  # they compile side by side, but each takes device memory


def has_choices(spec: EngineSpec) -> bool:
    return spec.platform.is_accelerator and spec.kernels.name.startswith("triton")


def choose(spec: EngineSpec, given: Mapping[str, str], *, afresh: bool = False) -> StartupCheck:
    """Begins from the `given` fallbacks. Raises if an operation has no choice that is allowed."""
    plan = checks_for(spec)
    inputs = (plan, sorted(given.items()), spec.config.kernels)
    cache = DeviceCache(spec, "startup_checks", StartupCheck, inputs)
    if not afresh and (cached := cache.read()) and _is_sound(cached, spec):
        return replace(cached, is_cached=True)
    search = _Search(spec, plan, given)
    try:
        search.run()
    except CannotCheck as error:
        logger.warning("The start-up check of the kernels didn't finish: %s", error)
        return replace(search.result(), verdict="skipped")
    if search.is_repeatable:
        cache.write(search.result())
    return search.result()


def _is_sound(cached: StartupCheck, spec: EngineSpec) -> bool:
    return cached.verdict != "skipped" and all(
        name in (*OPERATIONS, GRAPHS) and choice in next_choices(spec.kernels, name)
        for name, choice in cached.fallbacks.items()
    )


class _Search:
    """Checks operations side by side, each in one of a few child processes."""

    def __init__(
        self, spec: EngineSpec, plan: dict[str, list[Check]], given: Mapping[str, str]
    ) -> None:
        self._spec, self._plan, self._fallbacks = spec, plan, dict(given)
        self._failures: dict[str, str] = {}
        self._passed: list[Check] = []
        self._idle = queue.LifoQueue[CheckProcess]()  # the last to be used is known to be running
        self.is_repeatable = True

    def result(self) -> StartupCheck:
        details = (self._fallbacks, self._failures, len(self._passed))
        return StartupCheck("fell back" if self._fallbacks else "passed", *details)

    def run(self) -> None:
        spec = self._spec
        cores = spec.config.threads or usable_cores()
        count = min(max(cores // _CORES_EACH, 1), _MOST_PROCESSES)
        processes = [CheckProcess(spec, cores // count) for _ in range(count)]
        for process in processes:
            self._idle.put(process)
        pool = ThreadPoolExecutor(count, "start-up check")
        try:
            jobs = [pool.submit(self._settle, name) for name in self._plan if name != GRAPHS]
            for job in as_completed(jobs):
                job.result()
            if GRAPHS in self._plan and not stops_graphs(self._fallbacks):
                self._settle(GRAPHS)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for process in processes:
                process.cancel()
            pool.shutdown()
            for process in processes:
                process.stop()

    def _settle(self, operation: str) -> None:
        choices = next_choices(self._spec.kernels, operation)
        if operation in self._fallbacks:
            choices = choices[choices.index(self._fallbacks[operation]) + 1 :]
        while failure := self._first_failure(operation):
            self._failures.setdefault(operation, failure)
            if not choices or (operation != GRAPHS and self._spec.config.kernels != "auto"):
                raise self._refusal(operation, failure)
            self._fallbacks[operation], choices = choices[0], choices[1:]
            if operation == GRAPHS:
                return

    def _first_failure(self, operation: str) -> str | None:
        process = self._idle.get()
        try:
            for check in self._plan[operation]:
                outcome = process.run(check, self._fallbacks.copy())
                if not outcome.is_repeatable:  # what it compiled is on disk, so a slow host gets on
                    outcome = process.run(check, self._fallbacks.copy())
                if not outcome.is_repeatable:
                    self.is_repeatable = False
                if outcome.finding.has_failed:
                    return f"{check.label}: {outcome.finding.detail}"
            self._passed += self._plan[operation]
            return None
        finally:
            self._idle.put(process)

    def _refusal(self, operation: str, failure: str) -> ShoalError:
        config = self._spec.config
        if config.exact:
            why = "exact has no other choice"
        elif config.kernels != "auto":
            why = "only kernels='auto' falls back"
        else:
            why = "even the reference fails"
        return ShoalError(
            f"the {operation} kernel failed its start-up check on this device ({failure}), and "
            f"{why}. {SWITCH}=0 skips the check"
        )
