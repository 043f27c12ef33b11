"""A job, from its first check to its output."""

import logging
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress

import msgspec

from shoal.batch.committer import Committer
from shoal.batch.config import BatchConfig
from shoal.batch.fingerprints import (
    DIGEST_VERSION,
    LORAS,
    Stamper,
    model_digest,
    pin_model,
    settings_of,
    with_task,
)
from shoal.batch.kinds import check_task
from shoal.batch.messages import JobModel, Json, RowError
from shoal.batch.migration import Migration
from shoal.batch.output import Output
from shoal.batch.part_files import FORMAT, Entry
from shoal.batch.parts import Manifest, Parts
from shoal.batch.progress import Show, showing_progress
from shoal.batch.source import Source
from shoal.batch.summary import Summary
from shoal.errors import ShoalError
from shoal.frontend.sampling_params import SamplingParams
from shoal.models.architecture import Architecture
from shoal.models.hub import model_folder
from shoal.models.loading.checkpoint import Checkpoint
from shoal.models.pooling import Task

logger = logging.getLogger(__name__)


def run_job(config: BatchConfig) -> Summary:
    """Answer every row that earlier runs haven't. However it ends, what is finished is kept."""
    return _Job(config).run()


class _Job:
    """One run of a job: resumes from its parts, answers the rest, and writes the output."""

    def __init__(self, config: BatchConfig) -> None:
        SamplingParams(**config.sampling)
        self._began = time.monotonic()
        self._output = Output(config.output, config.input)
        _warn_if_temporary(self._output)
        config = pin_model(config)
        tasks = _tasks_of(config)
        if config.embed:
            check_task(config, tasks)
        self._config = config = with_task(config)
        model, settings = model_digest(config), settings_of(config)
        self._source = source = Source(config, Stamper.of(model, settings), tasks)
        rows = (str(source.path), source.digest, source.rows)
        self._manifest = Manifest(FORMAT, config.model, model, settings, *rows, DIGEST_VERSION)
        self._migration = Migration(config, self._manifest, source, self._output)
        self._parts = Parts(self._output.path)
        self._summary = Summary(str(self._output.path), source.rows)

    def run(self) -> Summary:
        config, parts, summary = self._config, self._parts, self._summary
        with ExitStack() as stack:
            stack.callback(parts.release)
            parts.migrate(self._manifest, self._migration.manifest, self._migration.entry)
            parts.open(self._manifest, config.overwrite, can_keep=self._only_failures_changed)
            stack.callback(parts.close)
            if self._is_finished():
                summary.resumed = summary.rows
                self._count_errors(self._migration.output_entries(keeps_failures=True))
            else:
                is_done, failed = self._resume()
                if summary.resumed < summary.rows:
                    with showing_progress(summary.rows, summary.resumed, config.replicas) as show:
                        self._answer(is_done, failed, show)
                self._output.write(self._source, self._results(), parts.folder)
                summary.seconds = time.monotonic() - self._began - summary.startup_seconds
            parts.discard()
        return summary

    def _only_failures_changed(self) -> bool:
        if not self._config.retry_errors:
            return False
        self._parts.drop_damaged()
        source, rows = self._source, enumerate(self._source.records())
        for entry in self._parts.entries():
            record = next(record for index, record in rows if index == entry.index)
            stamp = source.kind.stamp_in(msgspec.json.decode(entry.result))
            if not entry.has_failed and stamp != source.stamper.stamp(entry.index, record):
                return False
        return True

    def _is_finished(self) -> bool:
        """Whether there is an output that is to stay as it is, if it proves to be this job's."""
        config = self._config
        is_to_stay = self._output.exists and not (config.overwrite or config.retry_errors)
        return is_to_stay and not self._parts.paths()

    def _resume(self) -> tuple[bytearray, int]:
        """Which rows are done, and how many of those failed."""
        config, parts = self._config, self._parts
        parts.drop_damaged()
        if self._output.exists and not config.overwrite:
            parts.add(self._migration.output_entries(keeps_failures=not config.retry_errors))
        if config.retry_errors:
            parts.drop_failures()
        is_done, failed = bytearray(self._source.rows), 0
        for entry in parts.entries():
            is_done[entry.index], failed = True, failed + entry.has_failed
        self._summary.resumed = is_done.count(True)
        return is_done, failed

    def _answer(self, is_done: bytearray, failed: int, show: Show) -> None:
        from shoal.cluster.connect import connect_and_place

        config, summary, kind = self._config, self._summary, self._source.kind
        placement = connect_and_place(config, config.address, config.replicas, is_elastic=True)

        # Only now, since Ray reads its environment as it is imported.
        from shoal.batch.replica_pool import ReplicaPool
        from shoal.batch.task_reader import TaskReader

        done, model = (
            summary.resumed,
            JobModel(config.model, self._manifest.settings.get(LORAS, {})),
        )
        with (
            closing(TaskReader(self._source, bytes(is_done))) as reader,
            closing(ReplicaPool(placement, model, reader, summary.rows - done)) as pool,
            Committer(self._parts) as committer,
        ):
            while done < summary.rows:
                for row, outcome in pool.poll():
                    if has_failed := isinstance(outcome, RowError):
                        result = kind.failure(row, outcome)
                    else:
                        result = kind.success(row, outcome)
                    raw = msgspec.Raw(msgspec.json.encode(result))
                    committer.add(Entry(row.index, has_failed, raw))
                    done, failed = done + 1, failed + has_failed
                if pool.has_started and not summary.startup_seconds:
                    summary.startup_seconds = time.monotonic() - self._began
                committer.check()
                show(done, failed, pool.ready)
        summary.work, summary.replicas_lost = pool.work, pool.replicas_lost

    def _results(self) -> Iterator[Json]:
        entries = self._parts.entries()
        for index in range(self._source.rows):
            if (entry := next(entries, None)) is None or entry.index != index:
                raise ShoalError(f"{self._parts.folder} has lost a part; run the job again")
            self._count_errors([entry])
            yield msgspec.json.decode(entry.result)

    def _count_errors(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry.has_failed:
                error = self._source.kind.error_in(msgspec.json.decode(entry.result))
                self._summary.note_error(*error or ())


def _tasks_of(config: BatchConfig) -> tuple[Task, ...]:
    """Only its weights show that a decoder has no head, and they aren't downloaded for this."""
    folder, is_bare = model_folder(config, weights=False), False
    architecture = Architecture.read(folder)
    if architecture.pooling and config.has_weights:
        with suppress(ShoalError):
            is_bare = architecture.spelling(Checkpoint(folder).files).is_bare
    return architecture.tasks(is_bare=is_bare)


def _warn_if_temporary(output: Output) -> None:
    path = output.path.local_path
    if path and "working_dir_files" in path.parts and "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
        logger.warning("%s is in Ray's copy of the working directory, which Ray deletes", path)
