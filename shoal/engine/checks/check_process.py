"""Runs checks in a child process, since a fault on a device spoils the process that caused it."""

import os
import resource
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import torch

from shoal.config import EngineConfig
from shoal.engine.checks.findings import Finding, Verdict
from shoal.engine.checks.kernel_checks import Check
from shoal.host import usable_cores
from shoal.kernels import choose_kernels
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


class Outcome(NamedTuple):
    """A check's result."""

    finding: Finding
    is_repeatable: bool = True  # a timeout, a kill or a full disk is no fault of the kernel


class _Ended(Exception):
    """The child is gone, and gave no reply."""

    def __init__(self, reason: str, *, is_repeatable: bool) -> None:
        super().__init__(reason)
        self.is_repeatable = is_repeatable


class CheckProcess:
    """A child that runs one check at a time. It is started when needed, and again after a crash."""

    def __init__(self, config: EngineConfig, dtype: torch.dtype) -> None:
        self._setup = config, dtype
        self._child: subprocess.Popen[bytes] | None = None
        self._is_cancelled = False

    def run(self, check: Check, fallbacks: Mapping[str, str]) -> Outcome:
        if not self._child:
            self._start()
        self._check_not_cancelled()  # `cancel` may have come too early to find the child
        try:
            finding, is_usable = self._ask((check, fallbacks), CHECK_SECONDS)
        except _Ended as ending:
            self._check_not_cancelled()
            return Outcome(Finding(check.name, "FAILED", str(ending)), ending.is_repeatable)
        if not is_usable:
            self.stop()
        if finding.has_failed and any(mark in finding.detail for mark in _SHORTAGES):
            raise CannotCheck(finding.detail)
        # Such as a full disk, or a compiler that was killed.
        return Outcome(finding, not any(mark in finding.detail for mark in _HOST_TROUBLES))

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
    torch.set_num_threads(config.threads or usable_cores())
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
        (check, fallbacks), seconds = connection.recv()
        signal.alarm(int(seconds) + _EXIT_SECONDS)  # ends a hang even if the parent has gone
        fall_back(kernels := choose_kernels(config, platform, dtype), fallbacks)
        finding = check.run(kernels, dtype)
        fault = Finding.of(check.name, probe)
        signal.alarm(0)
        is_new = fault.has_failed and not finding.has_failed
        connection.send((fault if is_new else finding, not fault.has_failed))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
