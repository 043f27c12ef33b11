"""Runs checks in a child process, since a fault on a device spoils the process that caused it."""

import math
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, Protocol

import torch

from shoal.engine.checks.findings import Finding, Verdict
from shoal.engine.engine_spec import EngineSpec
from shoal.kernels import Kernels, choose_kernels
from shoal.kernels.fallbacks import fall_back
from shoal.kernels.platforms import choose_platform

CHECK_SECONDS = 120  # for one check, with its compiling
_START_SECONDS = 120
_EXIT_SECONDS = 10
# How torch, a driver and cuBLAS say that memory has run out, which is no fault of a kernel's.
_SHORTAGES = ("OutOfMemoryError", "out of memory", "can't allocate memory", "ALLOC_FAILED")
_HOST_TROUBLES = ("[Errno ", "PTXASError", "CalledProcessError")


class CannotCheck(Exception):
    """No check could be made, so nothing is known of the kernels."""


class Job(Protocol):
    """A check, or a search for a tile."""

    @property
    def name(self) -> str: ...

    def run(self, kernels: Kernels, dtype: torch.dtype, /) -> Finding: ...


class Outcome(NamedTuple):
    """A job's result."""

    finding: Finding
    is_repeatable: bool  # a timeout, a kill or a full disk is no fault of the kernel
    tiles: dict[str, Any]  # the kernels' tuned ones, after it


class _Ended(Exception):
    """The child is gone, and gave no reply."""

    def __init__(self, reason: str, *, is_repeatable: bool) -> None:
        super().__init__(reason)
        self.is_repeatable = is_repeatable


class CheckProcess:
    """A child that runs one job at a time. It is started when needed, and again after a crash."""

    def __init__(self, spec: EngineSpec, threads: int) -> None:
        own = {"device": spec.platform.name, "kernels": "triton", "threads": threads}
        self._setup = spec.config.model_copy(update=own), spec.source.dtype
        self._child: subprocess.Popen[bytes] | None = None
        self._is_cancelled = False

    def run(
        self,
        job: Job,
        fallbacks: Mapping[str, str],
        tiles: Mapping[str, Any] | None = None,
        deadline: float = math.inf,
    ) -> Outcome:
        """With those fallbacks and tuned tiles. `deadline` is by the monotonic clock."""
        if not self._child:
            self._start()
        self._check_not_cancelled()  # `cancel` may have come too early to find the child
        seconds = min(CHECK_SECONDS, max(deadline - time.monotonic(), 0))
        try:
            finding, is_usable, tuned = self._ask((job, fallbacks, tiles or {}), seconds)
        except _Ended as ending:
            self._check_not_cancelled()
            return Outcome(Finding(job.name, "FAILED", str(ending)), ending.is_repeatable, {})
        if not is_usable:
            self.stop()
        if finding.has_failed and any(mark in finding.detail for mark in _SHORTAGES):
            raise CannotCheck(finding.detail)
        # Such as a full disk, or a compiler that was killed.
        return Outcome(finding, not any(mark in finding.detail for mark in _HOST_TROUBLES), tuned)

    def stop(self) -> None:
        """Waits, so that the child's memory is free."""
        if child := self._child:
            self._child = None
            child.kill()
            with suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
                child.wait(_EXIT_SECONDS)
            self._connection.close()
            self._log.close()

    def cancel(self) -> None:
        """From any thread: end the current check, and allow no more."""
        self._is_cancelled = True
        if child := self._child:
            child.kill()

    def _check_not_cancelled(self) -> None:
        if self._is_cancelled:
            raise CannotCheck("it was cancelled")

    def _start(self) -> None:
        self._check_not_cancelled()
        try:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._connection, theirs = Pipe()
            with theirs:
                # Not multiprocessing's spawn, which would run the user's script again.
                self._child = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    pass_fds=[theirs.fileno()],
                    env=os.environ
                    | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                )
            self._ask(self._setup, _START_SECONDS)
        except (OSError, _Ended) as error:
            raise CannotCheck(f"a process couldn't start on the device: {error}") from None

    def _ask(self, message: object, seconds: float) -> Any:
        assert self._child
        try:
            self._connection.send((message, seconds))
            if self._connection.poll(seconds):
                return self._connection.recv()
            ending = _Ended(f"no result in {seconds:g} s", is_repeatable=False)
        except (OSError, EOFError):
            ending = self._cause_of_death(self._child)
        self.stop()
        raise ending

    def _cause_of_death(self, child: subprocess.Popen[bytes]) -> _Ended:
        with suppress(subprocess.TimeoutExpired):
            child.wait(_EXIT_SECONDS)
        status = child.returncode or 0
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        self._log.seek(0)
        last_line = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        is_killed = -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
        reason = ": ".join([f"the process crashed ({how})", *last_line])
        return _Ended(reason, is_repeatable=not is_killed)


def _serve(connection: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    (config, dtype), _ = connection.recv()
    torch.set_num_threads(config.threads)
    platform = choose_platform(config.device, config.kernels)

    def probe() -> tuple[Verdict, str]:
        """Raises after a sticky fault, such as an illegal address."""
        torch.ones(1, device=platform.device).cpu()
        platform.module.synchronize()
        platform.module.empty_cache()
        return "ok", ""

    probe()
    choose_kernels(config, platform, dtype)
    connection.send(None)
    while True:
        (job, fallbacks, tiles), seconds = connection.recv()
        signal.alarm(int(seconds) + _EXIT_SECONDS)  # ends a hang even if the parent has gone
        fall_back(kernels := choose_kernels(config, platform, dtype), fallbacks)
        kernels.tuned_tiles.update(tiles)
        finding = job.run(kernels, dtype)
        fault = Finding.of(job.name, probe)
        signal.alarm(0)
        is_new = fault.has_failed and not finding.has_failed
        connection.send((fault if is_new else finding, not fault.has_failed, kernels.tuned_tiles))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
