"""Keeps an engine stepping, off the event loop."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from llguidance import LLMatcher

from shoal.engine.engine import Engine
from shoal.engine.messages import ExpertLoad, Request, Stats, Update
from shoal.errors import GroupError, ShoalError, first_line
from shoal.stall_detector import StallDetector

logger = logging.getLogger(__name__)

T = TypeVar("T")

_LOAD_SECONDS = 0.4  # between readings of the expert load, each of which waits for the device
_MOST_FAILED_STEPS = 3  # with no answer finished between them


@dataclass(frozen=True)
class EngineOutputs:
    """What the engine reports after a step or a command."""

    updates: list[Update]
    stats: Stats
    expert_load: ExpertLoad | None  # only when it has been read anew


class EngineThread(threading.Thread):
    """Runs the engine loop, with posted commands between its steps. Both callbacks run on it."""

    def __init__(
        self,
        engine: Engine,
        on_outputs: Callable[[EngineOutputs], None],
        on_failure: Callable[[GroupError], None],
    ) -> None:
        super().__init__(name="engine", daemon=True)
        self._engine, self._on_outputs, self._on_failure = engine, on_outputs, on_failure
        self._commands = queue.SimpleQueue[Callable[[], object]]()
        self._commands_done, self._is_busy = 0, False
        self._load_due, self._is_load_stale = 0.0, False
        self._stall = StallDetector()

    @property
    def progress(self) -> tuple[int, int, int] | None:
        """Stands still only if the engine has hung. None while there is nothing to do."""
        commands = 0 if self._engine.has_work else self._commands_done
        writes = self._engine.updater.progress
        return (self._engine.timer.steps, commands, writes) if self._is_busy else None

    def find_hang(self, timeout: float) -> GroupError | None:
        """For another thread to call, at least once a second."""
        timeout += self._engine.timer.allowance + self._engine.loras.allowance
        if not self._stall.is_stalled(self.progress, timeout):
            return None
        return self._engine.executor.hang(f"no step has ended for {self._stall.seconds:.0f} s")

    def post(self, command: Callable[[], object]) -> None:
        self._commands.put(command)

    async def do(self, command: Callable[[], T]) -> T:
        result = Future[T]()
        result.set_running_or_notify_cancel()  # a command is run even if its caller gives up
        self.post(lambda: result.set_result(command()))
        return await asyncio.wrap_future(result)

    async def attempt(self, command: Callable[[], T]) -> T:
        """As `do`, but a refusal is raised to the caller, and doesn't end the engine's thread."""
        if isinstance(outcome := await self.do(partial(_or_refusal, command)), ShoalError):
            raise outcome
        return outcome

    def add(self, requests: Sequence[Request], matcher: LLMatcher | None) -> None:
        def command() -> None:
            outcome, ended = None, []
            for request in requests:
                if request.weight_version not in (None, self._engine.weight_version):
                    ended.append(_outdated(request.id))
                    continue
                if not isinstance(outcome, ShoalError):  # their one adapter isn't read again
                    outcome = _or_refusal(partial(self._engine.add, request, matcher))
                if isinstance(outcome, ShoalError):
                    ended.append(Update(request.id, error=str(outcome)))
            self._report(ended)

        self.post(command)

    def abort(self, request_ids: Sequence[str], are_finished: bool) -> None:
        def command() -> None:
            for request_id in request_ids:
                self._engine.abort(request_id, is_finished=are_finished)
            self._report([])

        self.post(command)

    async def swap_weights(self, version: int, *, aborts: bool) -> bool:
        """Commit what is staged. Returns False if there is work, unless it `aborts` that."""

        def command() -> bool:
            if self._engine.has_work and not aborts:
                return False
            aborted = self._engine.abort_all()
            self._engine.updater.commit(version)
            self._report(list(map(_outdated, aborted)))
            return True

        return await self.do(command)

    def run(self) -> None:
        try:
            while True:
                self._run_command(self._next_command())
                for updates in self._engine.run():
                    self._after_step(updates)
                    for _ in range(self._commands.qsize()):
                        self._run_command(self._commands.get())
        except Exception as error:
            logger.exception("The engine failed")
            cause = f"rank 0 failed: {first_line(error)}"
            self._on_failure(error if isinstance(error, GroupError) else GroupError(cause))

    def _after_step(self, updates: list[Update]) -> None:
        self._is_load_stale = True
        self._report(updates)
        if self._engine.failed_steps >= _MOST_FAILED_STEPS:
            cause = next(each.error for each in updates if each.error and not each.is_refusal)
            raise ShoalError(f"{cause}, {_MOST_FAILED_STEPS} times in a row")

    def _next_command(self) -> Callable[[], object]:
        """While idle. The last steps' expert load is reported when its time comes."""
        self._is_busy = False
        wait = max(0, self._load_due - time.monotonic()) if self._is_load_stale else None
        try:
            return self._commands.get(timeout=wait)
        except queue.Empty:
            return lambda: self._report([])
        finally:
            self._is_busy = True

    def _run_command(self, command: Callable[[], object]) -> None:
        command()
        self._commands_done += 1

    def _report(self, updates: list[Update]) -> None:
        load = None
        if self._is_load_stale and time.monotonic() >= self._load_due:
            load, self._is_load_stale = self._engine.expert_load(), False
            self._load_due = time.monotonic() + _LOAD_SECONDS
        self._on_outputs(EngineOutputs(updates, self._engine.stats(), load))


def _or_refusal(command: Callable[[], T]) -> T | ShoalError:
    """Only an error that has ended the workers is raised."""
    try:
        return command()
    except GroupError:
        raise
    except ShoalError as error:
        return error


def _outdated(request_id: str) -> Update:
    return Update(request_id, error="the weights have been updated", is_outdated=True)
