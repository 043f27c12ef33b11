"""Rank 0's side of a weight update: every worker stages and checks, and only then do all write."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from shoal.engine.engine_spec import EngineSpec
from shoal.engine.executor.uniproc import UniProcExecutor
from shoal.engine.messages import WorkerInfo
from shoal.engine.worker.weight_writer import Refusal, WeightWriter
from shoal.engine.worker.worker import Worker
from shoal.errors import GroupError, ShoalError
from shoal.kvstore.kv_cache_manager import KVCacheManager
from shoal.models.updates.named_tensors import HostTensor, NamedTensors, TensorMatcher, batches

T = TypeVar("T")
WeightSource = str | os.PathLike[str] | NamedTensors

POLL_SECONDS = 0.02


class WeightUpdater:
    """Stages one update at a time. Every method is for between two steps.

    A `ShoalError` that isn't a `GroupError` refuses the update, and leaves the model as it was.
    """

    def __init__(
        self,
        spec: EngineSpec,
        executor: UniProcExecutor,
        caches: list[KVCacheManager],
        workers: list[WorkerInfo],
    ) -> None:
        self._spec, self._executor, self._caches, self._workers = spec, executor, caches, workers
        self._matcher: TensorMatcher | None = None
        self.is_torn = False  # whether a swap has begun and not ended
        self.progress = 0  # grows while a swap goes on

    @property
    def version(self) -> int:
        return self._caches[0].weight_version

    def read_folder(self, folder: Path) -> None:
        """Begin to stage it. `poll` says when that is done."""
        self._begin()
        one_on_each_host = {worker.node: index for index, worker in enumerate(self._workers)}
        self._on_workers(WeightWriter.read_folder, folder, list(one_on_each_host.values()))

    def begin_tensors(self) -> None:
        """Follow it with `add`, `end_tensors` and `poll`."""
        self._begin()
        spec = self._spec
        slots = (spec.meta_model.slots, spec.meta_model.model.vision_slots)
        self._matcher = TensorMatcher(spec.architecture, spec.source.spell, *slots)

    def add(self, tensors: list[HostTensor]) -> None:
        assert self._matcher
        matched = [each for tensor in tensors for each in self._matcher.match(tensor)]
        _raise_any(self._on_workers(WeightWriter.add, matched))

    def end_tensors(self) -> None:
        assert self._matcher
        self._matcher.finish()
        self._on_workers(WeightWriter.check_added)

    def poll(self) -> str | None:
        """None while a worker is staging. Then a folder's digest, or for tensors an empty one."""
        _raise_any(outcomes := self._on_workers(WeightWriter.outcome))
        if None in outcomes:
            return None
        if len(digests := {str(digest) for digest in outcomes if digest}) > 1:
            raise ShoalError("the folder's files differ between the model's hosts")
        return next(iter(digests), "")

    def commit(self, version: int | None = None) -> int:
        """Swap in what is staged, by default as the next version. The engine must have no work."""
        self.is_torn = True
        while any(self._on_workers(WeightWriter.write)):
            self.progress += 1
        self._on_workers(WeightWriter.restore_placement)
        version = self.version + 1 if version is None else version
        for cache in self._caches:
            cache.change_weights(version)
        self.is_torn = False
        self.discard()
        return self.version

    def discard(self) -> None:
        self._matcher = None
        with self._executor.guard():
            self._executor.collective_rpc(Worker.end_update)

    def _begin(self) -> None:
        with self._executor.guard():
            self._executor.collective_rpc(Worker.begin_update)

    def _on_workers(self, method: Callable[..., T], *args: object) -> list[T]:
        """Call a method of each one's `WeightWriter`."""
        with self._executor.guard():
            return self._executor.collective_rpc(Worker.update_weights, method, *args)


def _raise_any(outcomes: Iterable[object]) -> None:
    for outcome in outcomes:
        if isinstance(outcome, Refusal):
            raise outcome


def update_weights(
    source: WeightSource, call: Callable[[Callable[[WeightUpdater], Any]], Any]
) -> int:
    """The whole update, for an idle engine. `call` applies a function to its updater, wherever."""
    try:
        if isinstance(source, str | os.PathLike):
            folder = Path(os.path.expanduser(source)).absolute()  # Path's raises for a wrong user
            call(partial(WeightUpdater.read_folder, folder=folder))
        else:
            call(WeightUpdater.begin_tensors)
            for batch in batches(source):
                call(partial(WeightUpdater.add, tensors=batch))
            call(WeightUpdater.end_tensors)
        while call(WeightUpdater.poll) is None:
            time.sleep(POLL_SECONDS)
        return int(call(WeightUpdater.commit))
    except BaseException:
        with suppress(GroupError):
            call(WeightUpdater.discard)
        raise
