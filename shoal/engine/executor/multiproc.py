"""The executor of a model that runs in several processes. It doesn't know how they were started.

A call reaches the workers on one host through shared memory, and others by their connections. A
connection also carries replies and heartbeats, and its end says that its worker has gone.
"""

import pickle
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from torch import Tensor

from shoal.config import EngineConfig
from shoal.distributed import ParallelRank
from shoal.distributed.process_group import Rendezvous
from shoal.distributed.shm_segment import Segment, can_share_memory
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.executor.heartbeats import HEARTBEAT_SECONDS, Heartbeat, HeartbeatMonitor
from shoal.engine.executor.peer_devices import own_device, show_peers
from shoal.engine.executor.uniproc import Method, P, T, UniProcExecutor
from shoal.engine.executor.worker_proc import (
    START_SECONDS,
    Call,
    WorkerFailure,
    WorkerProc,
    open_calls,
)
from shoal.engine.step_plan import StepPlan
from shoal.engine.tcp_connections import Listener, hang_up
from shoal.engine.worker.worker import Worker
from shoal.errors import GroupError, ShoalError
from shoal.stall_detector import StallDetector

_TICK_SECONDS = 0.5
_SUSPECT_SECONDS = 2  # of silence, that put the blame for a timeout on a worker


@dataclass(frozen=True)
class Supervisor:
    """What whoever started the other workers can do for the executor."""

    find_dead: Callable[[], int | None]  # returns a worker that is known to be dead
    kill_all: Callable[[], None]  # even those that hang
    on_failure: Callable[[GroupError], None]  # is called on any thread


class MultiProcExecutor(UniProcExecutor):
    """Runs the engine's calls on rank 0 and on every other worker, and ends all if one fails."""

    def __init__(self, listener: Listener, nodes: Sequence[str], supervisor: Supervisor) -> None:
        """Waits for the others to connect. `nodes` names each worker's host."""
        super().__init__(nodes[0])
        self._own = WorkerProc(0, listener.address.host, nodes)
        self._supervisor = supervisor
        self._ranks = [ParallelRank(len(nodes), 0, index) for index in range(len(nodes))]
        self._failure: GroupError | None = None
        self._ended, self._ending = threading.Event(), threading.Lock()
        self._guarded: tuple[float | None, float] = (None, 0)  # when it began, and its deadline
        self._rendezvous: list[Rendezvous] = []
        self._connections, devices = self._accept_all(listener, len(nodes))
        show_peers(0, nodes, devices)
        self._replies = {index: queue.SimpleQueue[Any]() for index in self._connections}
        self._heartbeats = HeartbeatMonitor(self._connections)

        is_one_host = len(set(nodes)) == 1 and can_share_memory()
        self._segment = Segment(0, len(nodes)) if is_one_host else None
        self._calls = open_calls(self._segment, len(nodes)) if self._segment else None
        for connection in self._connections.values():
            connection.send((nodes, devices, self._segment.path if self._segment else None))
        threading.Thread(target=self._watch, name="executor", daemon=True).start()

    def resolve(self, config: EngineConfig) -> EngineSpec:
        self._ranks = [ParallelRank.of(config, index) for index in range(config.members)]
        self._config = config
        with self.guard():
            self.unload()
            self._call(WorkerProc.download, config)  # so that hosts download side by side
            return self._own.resolve(config, None)

    def init_workers(self, spec: EngineSpec) -> Worker:
        self._send(Call(WorkerProc.prepare, (self._config, spec.model.tie_word_embeddings), True))
        self._own.is_pipelined = spec.config.pp > 1
        kinds = {spec.arithmetic, *self._collect()}
        if len(kinds) > 1:  # each rank routes for itself, and all must agree to the bit
            named = " and ".join(sorted(kinds))
            raise ShoalError(f"a model's workers need the same kernels, not {named}")
        self._own.spec = spec
        self._rendezvous.append(Rendezvous(self._own.host, shares_memory=bool(self._segment)))
        with self.guard(START_SECONDS):
            self._call(WorkerProc.join, self._rendezvous[-1].info)
        assert self._own.worker
        return self._own.worker

    def unload(self) -> None:
        """Undo `init_workers`. Its engine must be gone."""
        self._call(WorkerProc.unload)

    def execute(self, plan: StepPlan, sampled: Tensor | None = None) -> Iterator[Tensor]:
        self._send(Call(WorkerProc.execute, (plan,), wants_reply=False))
        assert self._own.worker
        outputs = self._own.worker.execute(plan, sampled)
        return self._finish_step() if self._own.is_pipelined and plan.mode == "step" else outputs

    def broadcast(self, method: Method[P, T], *args: P.args, **named: P.kwargs) -> None:
        self._send(Call(WorkerProc.call, (method, args, named), wants_reply=False))
        self._own.call(method, args, named)

    def collective_rpc(self, method: Method[P, T], *args: P.args, **named: P.kwargs) -> list[T]:
        return self._call(WorkerProc.answer, method, args, named)

    def hang(self, evidence: str) -> GroupError:
        return self._blame(self._heartbeats.silent_for(_SUSPECT_SECONDS) or 0, f"hung: {evidence}")

    def find_frozen(self, seconds: float) -> GroupError | None:
        index = self._heartbeats.silent_for(seconds, excuses_calls=True)
        return self._blame(index, f"froze: no heartbeat for {seconds:g} s") if index else None

    @contextmanager
    def guard(self, deadline: float | None = None) -> Iterator[None]:
        outer = self._guarded
        if deadline:
            self._guarded = (time.monotonic(), deadline)
        try:
            yield
        except BaseException as error:
            is_own = isinstance(error, ShoalError | torch.OutOfMemoryError)
            # A collective fails as soon as a peer dies. Its connection says which, in a moment.
            self._ended.wait(0 if is_own else _TICK_SECONDS)
            reason = WorkerFailure.of(error).reason
            raise self.end(GroupError(reason) if is_own else self._failed(0, reason)) from error
        finally:
            self._guarded = outer

    def end(self, failure: GroupError) -> GroupError:
        """From any thread. Only the first failure counts, and a copy of that is returned."""
        with self._ending:
            if not self._failure:
                self._failure = failure
                for replies in self._replies.values():
                    replies.put(None)
                for each in (self._calls, self._own.worker and self._own.worker.collectives):
                    if each:
                        each.close()
                for connection in self._connections.values():
                    hang_up(connection)
                self._supervisor.kill_all()
                self._supervisor.on_failure(failure)
                self._ended.set()
            return GroupError(str(self._failure), self._failure.worker)

    def _accept_all(
        self, listener: Listener, workers: int
    ) -> tuple[dict[int, Connection], list[dict[str, str]]]:
        """The others' connections, and every worker's `own_device`."""
        connections: dict[int, Connection] = {}
        devices = [own_device()] * workers
        try:
            while len(connections) < workers - 1:
                if connection := listener.accept(_TICK_SECONDS):
                    index, device = connection.recv()
                    connections[index], devices[index] = connection, device
                elif (dead := self._supervisor.find_dead()) is not None:
                    self._supervisor.kill_all()
                    raise GroupError(f"worker {dead} died as it started", dead)
        finally:
            listener.close()
        return dict(sorted(connections.items())), devices

    def _call(self, function: Callable[..., T], *arguments: object) -> list[T]:
        self._send(Call(function, arguments, wants_reply=True))
        return [function(self._own, *arguments), *self._collect()]

    def _finish_step(self) -> Iterator[Tensor]:
        """Once it is read, the first stage waits for the oldest step to return from the last."""
        assert self._own.worker
        self._send(Call(WorkerProc.finish_step, (), wants_reply=False), range(1, self._config.tp))
        yield from self._own.worker.finish_step()

    def _send(self, call: Call, workers: range | None = None) -> None:
        """To all the others, unless a pipeline names some."""
        if self._failure:
            raise self.end(self._failure)
        message = pickle.dumps(call, pickle.HIGHEST_PROTOCOL)
        if self._calls and not self._own.is_pipelined:
            self._calls.send(message)
        else:
            for index in self._connections if workers is None else workers:
                self._connections[index].send_bytes(message)

    def _collect(self) -> list[Any]:
        replies = [replies.get() for replies in self._replies.values()]
        if self._failure:
            raise self.end(self._failure)
        return replies

    def _watch(self) -> None:
        stall = StallDetector()
        while not self._failure:
            ready = wait(list(self._connections.values()), HEARTBEAT_SECONDS)
            heard = [index for index, each in self._connections.items() if each in ready]
            self._heartbeats.tick(heard)
            failures = self._receive(heard)
            if stall.is_stalled(*self._guarded):
                failures.append(self.hang("a step timed out"))
            if (dead := self._supervisor.find_dead()) is not None:
                failures.append(self._blame(dead, "died"))
            if failures:
                self.end(failures[0])

    def _receive(self, workers: list[int]) -> list[GroupError]:
        """Take their replies. Returns any deaths first, since failures may follow from them."""
        failures: list[GroupError] = []
        for index in workers:
            try:
                reply = self._connections[index].recv()
            except (OSError, EOFError):
                failures.insert(0, self._blame(index, "died"))
                continue
            self._heartbeats.note(index, reply)
            if isinstance(reply, WorkerFailure):
                failures.append(self._failed(index, reply.reason))
            elif not isinstance(reply, Heartbeat):
                self._replies[index].put(reply)
        return failures

    def _failed(self, index: int, reason: str) -> GroupError:
        """A worker that is silent has most likely made this one's wait time out."""
        if silent := self._heartbeats.silent_for(_SUSPECT_SECONDS):
            return self._blame(silent, f"hung: {reason}")
        return self._blame(index, f"failed: {reason}")

    def _blame(self, index: int, what: str) -> GroupError:
        return GroupError(f"{self._ranks[index].name} {what}", index)
