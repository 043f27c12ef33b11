"""Whole jobs in this process: the real pool and real engines, with threads in place of Ray."""

import json
import time
from concurrent import futures
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from types import SimpleNamespace
from unittest import mock

from shoal.batch.config import BatchConfig
from shoal.batch.job import run_job
from shoal.batch.replica import RowProcessor
from shoal.cluster.connect import Placement
from shoal.engine.engine import Engine
from shoal.engine.engine_spec import EngineSpec
from shoal.frontend.tokenizer import Tokenizer


class Bench:
    """`before_process` is given each call's tasks, and `before_step` each engine."""

    def __init__(self, model, folder):
        self.model, self.folder, self.sent = model, folder, []
        self.before_process, self.before_step = lambda tasks: None, lambda engine: None

    def write(self, rows, name="in.jsonl"):
        """A row that is text is written as it is."""
        lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
        (self.folder / name).write_text("\n".join(lines) + "\n")

    def run(self, input="in.jsonl", output="out.jsonl", **options):
        files = {"input": input, "output": output}
        files = {k: name if "://" in name else str(self.folder / name) for k, name in files.items()}
        engine = {"model": str(self.model), "threads": 1, "kv_cache_tokens": 4096}
        self.sent = []
        with self._without_ray():
            return run_job(BatchConfig.parse(engine | files | options))

    def interrupted(self, after, **options):
        """Stop a job, as Ctrl-C does, once it has handed out so many rows and wants more."""

        def stop(tasks):
            if len(self.sent) > after:
                raise KeyboardInterrupt

        self.before_process = stop
        try:
            self.run(**{"max_num_seqs": 2} | options)
        except KeyboardInterrupt:
            return
        finally:
            self.before_process = lambda tasks: None
        raise AssertionError("the job finished")

    def read(self, name="out.jsonl"):
        return read_jsonl(self.folder / name)

    @contextmanager
    def _without_ray(self):
        replacements = {
            "shoal.cluster.connect.connect_and_place": lambda config, *_, **__: Placement(
                config, []
            ),
            "shoal.batch.task_reader.TaskReader": _TaskReader,
            "shoal.batch.replica_pool.EngineHandle": lambda *_: _Handle(self),
            "shoal.batch.replica_pool.ray": SimpleNamespace(wait=_wait),
            "shoal.batch.replica.Tokenizer": _Tokenizers,
        }
        with ExitStack() as stack:
            for name, replacement in replacements.items():
                stack.enter_context(mock.patch(name, replacement))
            yield


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def request(name, route="completions", **body):
    return {"custom_id": name, "method": "POST", "url": f"/v1/{route}", "body": body}


def choices(rows):
    return [(row["custom_id"], row["response"]["body"]["choices"]) for row in rows]


class _Tokenizers:
    """Each is loaded once, since that takes longer than a job."""

    loaded = {}  # noqa: RUF012

    @classmethod
    def load(cls, folder, _):
        if folder not in cls.loaded:
            cls.loaded[folder] = Tokenizer.load(folder)
        return cls.loaded[folder]


class _TaskReader:
    def __init__(self, source, is_done):
        self._tasks = chain.from_iterable(source.windows(is_done))

    def take(self, most):
        return list(islice(self._tasks, max(most, 0)))

    def close(self):
        self._tasks = None


class _Handle:
    def __init__(self, bench):
        self._bench, self._thread, self._is_closed = bench, futures.ThreadPoolExecutor(1), False
        self.actor = SimpleNamespace(
            open=self._remote(self._open), process=self._remote(self._process)
        )

    def get(self, call):
        return call.result()

    def close(self):
        self._is_closed = True
        self._thread.shutdown(wait=False)

    def _remote(self, method):
        return SimpleNamespace(remote=lambda *arguments: self._thread.submit(method, *arguments))

    def _open(self, config, model):
        engine = Engine(EngineSpec.resolve(config))

        def step(step=engine.step):
            if self._is_closed:
                time.sleep(3600)  # as good as killed
            self._bench.before_step(engine)
            return step()

        engine.step = step
        self._processor = RowProcessor(config, engine, model)
        return self._processor.max_num_seqs

    def _process(self, tasks):
        self._bench.sent += [task.row.index for task in tasks]
        self._bench.before_process(tasks)
        return self._processor.process(tasks)


def _wait(calls, num_returns=1, timeout=None):
    when = futures.FIRST_COMPLETED if num_returns == 1 else futures.ALL_COMPLETED
    return futures.wait(calls, timeout, when)
