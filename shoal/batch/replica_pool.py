"""Keeps a job's replicas alive, and their batches full."""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import ray

from shoal.batch.config import BatchConfig
from shoal.batch.messages import FinishedRows, JobModel, Json, RowError, RowInfo, Task, Work
from shoal.batch.replica import POLL_SECONDS, BatchReplica
from shoal.batch.task_reader import TaskReader
from shoal.cluster.connect import Placement
from shoal.cluster.engine_handle import EngineHandle
from shoal.errors import GroupError, ShoalError
from shoal.stall_detector import StallDetector

logger = logging.getLogger(__name__)

# A row that has lost two replicas may be the cause, so no replica gets two such rows.
_SUSPECT_LOSSES, _MOST_LOSSES = 2, 4
# In batches. A replica gets a long run of rows at a time, since neighbours share prefixes.
_LOW_WATER, _HIGH_WATER = 2, 4
_MOST_HELD_BYTES = 256 << 20  # of one replica's rows, which images may make megabytes each
_IDLE_SECONDS = 0.02

Outcome = tuple[RowInfo, Json | RowError]


@dataclass(eq=False)
class _Replica:
    """The driver's record of one replica, and of the rows that it holds."""

    number: int
    handle: EngineHandle
    call: Any  # the one that is under way, if any
    stall: StallDetector = field(default_factory=StallDetector)
    max_num_seqs: int = 0  # once it has loaded
    tasks: dict[int, Task] = field(default_factory=dict)  # by index


class ReplicaPool:
    """Spreads rows over replicas. A lost one's rows go to the others, while a new one starts."""

    def __init__(
        self, placement: Placement[BatchConfig], model: JobModel, reader: TaskReader, rows: int
    ) -> None:
        """The reader will bring so many `rows`."""
        self._placement, self._model = placement, model
        self._reader, self._unread = reader, rows
        self._retries, self._suspects = deque[Task](), deque[Task]()
        self._losses, self._losses_in_a_row = Counter[int](), 0
        self._outcomes: list[Outcome] = []
        self.work, self.replicas_lost, self.has_started = Work(), 0, False
        self._replicas = [self._launch(number) for number in range(placement.config.replicas)]

    @property
    def ready(self) -> int:
        return sum(bool(replica.max_num_seqs) for replica in self._replicas)

    def poll(self) -> list[Outcome]:
        """Wait a moment for the replicas. Returns the rows that have ended."""
        for replica in self._replicas:
            if replica.call is None:
                self._supply(replica)
        calls = [replica.call for replica in self._replicas if replica.call]
        is_starved = len(calls) < len(self._replicas)
        if calls:
            ray.wait(calls, timeout=_IDLE_SECONDS if is_starved else POLL_SECONDS)
        elif not self._outcomes:
            time.sleep(_IDLE_SECONDS)
        answered = set(ray.wait(calls, num_returns=len(calls), timeout=0)[0] if calls else ())
        for replica in list(self._replicas):
            try:
                if replica.call in answered:
                    self._collect(replica)
                elif replica.call and replica.max_num_seqs:
                    self._check_silence(replica)
            except ShoalError as error:
                if not (self.has_started or isinstance(error, GroupError)):
                    raise  # another try would meet the same
                self._replace(replica, str(error))
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def close(self) -> None:
        for replica in self._replicas:
            replica.handle.close()

    def _launch(self, number: int) -> _Replica:
        handle = EngineHandle(BatchReplica, self._placement, number)
        loading = handle.actor.open.remote(self._placement.config, self._model)
        return _Replica(number, handle, loading)

    def _supply(self, replica: _Replica) -> None:
        tasks = list(self._next_tasks(replica))
        replica.tasks |= {task.row.index: task for task in tasks}
        if replica.tasks:
            replica.call = replica.handle.actor.process.remote(tasks)

    def _next_tasks(self, replica: _Replica) -> Iterator[Task]:
        if self._suspects and not any(map(self._is_suspect, replica.tasks)):
            yield self._suspects.popleft()
        held, max_num_seqs = len(replica.tasks), replica.max_num_seqs
        if held > _LOW_WATER * max_num_seqs:
            return
        # Near the end, none may hold so many that it finishes long after the others.
        left = self._unread + len(self._retries) + sum(len(each.tasks) for each in self._replicas)
        wanted = min(_HIGH_WATER * max_num_seqs, math.ceil(left / len(self._replicas)))
        wanted = max(wanted, max_num_seqs if self.ready < len(self._replicas) else 0) - held
        tasks = [self._retries.popleft() for _ in range(min(wanted, len(self._retries)))]
        room = _MOST_HELD_BYTES - sum(len(each.body) for each in (*replica.tasks.values(), *tasks))
        fresh: list[Task] = []
        while room > 0 and len(tasks) + len(fresh) < wanted and (taken := self._reader.take(1)):
            fresh += taken
            room -= len(taken[0].body)
        self._unread -= len(fresh)
        for task in tasks + fresh:
            if task.error:
                self._outcomes.append((task.row, task.error))
            else:
                yield task

    def _collect(self, replica: _Replica) -> None:
        reply: FinishedRows | int = replica.handle.get(replica.call)
        replica.call = None
        if isinstance(reply, int):
            replica.max_num_seqs, self.has_started = reply, True
            return
        self.work.add(reply.work)
        if reply.work.prompt_tokens:
            self._losses_in_a_row = 0
        for index, outcome in reply.outcomes.items():
            self._outcomes.append((replica.tasks.pop(index).row, outcome))
            self._losses.pop(index, None)

    def _check_silence(self, replica: _Replica) -> None:
        if replica.stall.is_stalled(replica.call, self._placement.config.stall_timeout):
            raise GroupError(f"rank 0 hasn't answered for {replica.stall.seconds:.0f} s")

    def _replace(self, replica: _Replica, cause: str) -> None:
        replica.handle.close()
        self.replicas_lost += 1
        self._losses_in_a_row += 1
        # Enough for all to be lost at once, and then for two rows in turn to use up their retries.
        if self._losses_in_a_row > len(self._replicas) + 2 * _MOST_LOSSES:
            count = self._losses_in_a_row
            raise ShoalError(f"{count} replicas were lost with no answer between; last, {cause}")
        logger.warning("Lost a replica, with %d rows: %s", len(replica.tasks), cause)
        for index, task in replica.tasks.items():
            self._losses[index] += 1
            if self._losses[index] == _MOST_LOSSES:
                message = f"the row has lost {_MOST_LOSSES} replicas; the last time, {cause}"
                self._outcomes.append((task.row, RowError("retries_exhausted", message)))
            else:
                (self._suspects if self._is_suspect(index) else self._retries).append(task)
        self._replicas[replica.number] = self._launch(replica.number)

    def _is_suspect(self, index: int) -> bool:
        return self._losses[index] >= _SUSPECT_LOSSES
