"""The executor of a model that runs in one process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Concatenate, ParamSpec, TypeVar

from torch import Tensor

from shoal.config import EngineConfig
from shoal.distributed import Collectives
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.step_plan import StepPlan
from shoal.engine.worker.worker import Worker
from shoal.errors import GroupError

P = ParamSpec("P")
T = TypeVar("T")
Method = Callable[Concatenate[Worker, P], T]


class UniProcExecutor:
    """Runs the engine's calls on one worker, in this process. Other executors extend it."""

    def __init__(self, node: str = "") -> None:
        self.node = node

    def resolve(self, config: EngineConfig) -> EngineSpec:
        return EngineSpec.resolve(config)

    def init_workers(self, spec: EngineSpec) -> Worker:
        """Make each process a worker for this model, and return our own."""
        assert spec.parallel.members == 1
        self.worker = Worker(spec, Collectives(spec.parallel), self.node)
        return self.worker

    def execute(self, plan: StepPlan, sampled: Tensor | None = None) -> Iterator[Tensor]:
        """Run a step on every worker. The result is that of rank 0's `Worker.execute`.

        In a pipeline, later steps may be started before a result is read. Each must be read to its
        end, in order.
        """
        return self.worker.execute(plan, sampled)

    def broadcast(self, method: Method[P, T], *args: P.args, **named: P.kwargs) -> None:
        """Have every worker call it, and wait for no other."""
        method(self.worker, *args, **named)

    def collective_rpc(self, method: Method[P, T], *args: P.args, **named: P.kwargs) -> list[T]:
        """Have every worker call it, and return all their results."""
        return [method(self.worker, *args, **named)]

    def hang(self, evidence: str) -> GroupError:
        """The error for a hang. It blames a worker that has stopped altogether, or else rank 0."""
        return GroupError(f"rank 0 hung: {evidence}")

    def find_frozen(self, seconds: float) -> GroupError | None:
        """From any thread: the error for another worker that has sent no heartbeat for so long."""
        return None

    @contextmanager
    def guard(self, deadline: float | None = None) -> Iterator[None]:
        """Around joint work. If that fails, or outlasts `deadline` seconds, all workers end."""
        yield
