"""Drives the engine for the `LLM` class, on whichever threads call it."""

import threading
import uuid
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from shoal.engine.messages import Request, Update
from shoal.errors import GenerationError, ShoalError
from shoal.frontend.grammar.compiler import GrammarCompiler
from shoal.frontend.output_state import OutputState


class EngineClient(Protocol):
    """What `LLMEngine` needs of an `Engine`, whether that is in this process or in actors."""

    @property
    def weight_version(self) -> int: ...
    def add(self, request: Request, matcher: Any = None) -> None: ...
    def abort(self, request_id: str) -> None: ...
    def run(self) -> Iterator[list[Update]]: ...


@dataclass(eq=False)
class _Job:
    """Tracks one answer, and the engine request that is now generating it."""

    answer: OutputState
    request_id: str = ""
    error: ShoalError | None = None


class LLMEngine:
    """Runs an `LLM`'s requests on its engine, on the calling threads.

    It holds no lock between a stream's pieces, so a stream that nobody reads blocks nothing.
    Open streams run as one batch. Any other call takes them out of the engine, and each goes on
    from its own tokens when it is next read.
    """

    def __init__(self, engine: EngineClient, compiler: GrammarCompiler) -> None:
        self._engine, self._compiler = engine, compiler
        self._lock = threading.Lock()
        self._holder: int | None = None  # the thread that has the lock
        self._running: dict[str, _Job] = {}  # by request id
        self._closed = deque[str]()  # the requests of streams that were closed early

    @property
    def is_locked_here(self) -> bool:
        """Whether this thread holds the lock, as it does within a hook."""
        return self._holder == threading.get_ident()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the engine's lock, between steps."""
        if self.is_locked_here:
            raise ShoalError("a hook can't run the LLM that is running it")
        with self._lock:
            self._holder = threading.get_ident()
            try:
                self._abort_closed()
                yield
            except BaseException:  # a step that is cut short drops its requests
                self._abort_all()
                raise
            finally:
                self._holder = None

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Holds the engine's lock, with no request in the engine."""
        with self.locked():
            self._abort_all()
            yield

    def finish(self, answers: list[OutputState]) -> None:
        """Generates the answers to their ends, as one batch and in their order."""
        with self.idle():
            group = uuid.uuid4().hex
            for answer in answers:
                self._start(_Job(answer), group)
            for updates in self._engine.run():
                if error := self._process(updates):
                    raise error

    def stream(self, answer: OutputState) -> Generator[str, None, None]:
        job, sent, is_finished = _Job(answer), 0, False
        try:
            while not is_finished:
                with self.locked():
                    while len(answer.whole.text) == sent and not (answer.is_finished or job.error):
                        if job.request_id not in self._running:
                            self._start(job)
                        self._process(next(self._engine.run()))
                    text, is_finished = answer.whole.text[sent:], answer.is_finished
                if text:
                    sent += len(text)
                    yield text
                elif job.error:
                    raise job.error
        finally:
            # The garbage collector may run this on any thread, even in the middle of a step.
            self._closed.append(job.request_id)
            if self._lock.acquire(blocking=False):
                try:
                    self._abort_closed()
                finally:
                    self._lock.release()

    def _start(self, job: _Job, group: str = "") -> None:
        answer, version = job.answer, self._engine.weight_version
        if answer.has_begun and answer.weight_version != version:
            raise GenerationError(
                f"this stream began on version {answer.weight_version} of the weights, "
                f"which version {version} has replaced"
            )
        answer.weight_version, job.request_id = version, uuid.uuid4().hex
        self._running[job.request_id] = job
        request = replace(answer.remainder(), id=job.request_id, group=group)
        self._engine.add(request, self._compiler.matcher_for(request))

    def _process(self, updates: list[Update]) -> ShoalError | None:
        """Returns the first error that an answer met. Each is also kept with its job."""
        first_error = None
        for update in updates:
            if not (job := self._running.get(update.request_id)):
                continue  # it ran on past a stop string
            try:
                job.answer.advance(update)
            except ShoalError as error:
                job.error, first_error = error, first_error or error
            if job.error or job.answer.is_finished:
                self._abort(job.request_id)
        return first_error

    def _abort(self, request_id: str) -> None:
        if self._running.pop(request_id, None):
            self._engine.abort(request_id)

    def _abort_closed(self) -> None:
        while self._closed:
            self._abort(self._closed.popleft())

    def _abort_all(self) -> None:
        for request_id in list(self._running):
            self._abort(request_id)
