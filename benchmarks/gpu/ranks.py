"""The stage on collectives. It needs no Ray, and with too few devices its workers share them."""

import faulthandler
import logging
import multiprocessing
import os
import queue
import signal
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from gpu.interpreter import allow_new_numpy
from gpu.rank_checks import Case, findings_of, write_checkpoint
from gpu.shapes import TOY, Setup
from shoal.distributed import symmetric_memory
from shoal.engine.checks.findings import Finding
from shoal.engine.executor.multiproc import MultiProcExecutor, Supervisor
from shoal.engine.executor.worker_proc import run_worker
from shoal.engine.tcp_connections import Listener
from shoal.host import usable_cores

HOST = "127.0.0.1"
# A group's cases run in turn on one set of processes. Groups begin with different kernels, which
# the others then find compiled.
GROUPS = [
    [Case(2, 0, is_symmetric=False), Case(2, 0), Case(2, 0, is_exact=True)],
    [Case(1, 1), Case(1, 1, is_exact=True)],
    [
        Case(2, 2, is_exact=True, is_symmetric=False),
        Case(2, 2),
        Case(2, 2, is_exact=True, redundant_experts=2),
    ],
]
TOY_GROUPS = [  # the interpreter is slow
    [Case(2, 0), Case(1, 1, is_exact=True), Case(2, 0, is_exact=True, redundant_experts=2)]
]
_ROW_SECONDS, _TOY_ROW_SECONDS = 90, 600
_STACK_SECONDS = 1  # in which a worker prints its stack


def measure(setup: Setup) -> Iterator[Finding]:
    groups = TOY_GROUPS if setup.shape == TOY else GROUPS
    has_cores = usable_cores() >= sum(cases[0].workers for cases in groups)
    rows = queue.SimpleQueue[Finding | None]()
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(len(groups) if has_cores else 1) as threads,
    ):
        write_checkpoint(setup, folder)
        jobs = [threads.submit(_run_group, setup, folder, cases, rows) for cases in groups]
        for job in jobs:
            job.add_done_callback(lambda _: rows.put(None))
        for _ in jobs:
            yield from iter(rows.get, None)
        for job in jobs:
            job.result()


def _run_group(
    setup: Setup, folder: str, cases: Sequence[Case], rows: queue.SimpleQueue[Finding | None]
) -> None:
    """A case that fails may have ended its workers, so the next gets new ones."""
    waiting, workers = deque(cases), cases[0].workers
    count, name = setup.platform.module.device_count(), setup.platform.collectives
    devices = "one device" if count == 1 else f"{count} devices"
    note = f" ({workers} workers shared {devices})" * (count < workers)
    seconds = _TOY_ROW_SECONDS if setup.shape == TOY else _ROW_SECONDS
    while waiting:
        with _workers(setup, folder, workers) as (rank_0, processes):
            has_failed = False
            while waiting and not has_failed:
                case = waiting.popleft()
                for row in _run_case(case, rank_0, processes, seconds):
                    title = ", ".join(filter(None, [name, case.name, row.name]))
                    rows.put(replace(row, name=title, detail=row.detail + note))
                    has_failed |= row.has_failed


def _run_case(
    case: Case, rank_0: Connection, processes: Sequence[Any], seconds: float
) -> Iterator[Finding]:
    try:
        rank_0.send(case)
        while rank_0.poll(seconds):
            if (row := rank_0.recv()) is None:
                return
            yield row
    except (EOFError, OSError):
        processes[0].join(_STACK_SECONDS)
        statuses = [process.exitcode for process in processes]
        yield Finding("", "FAILED", f"rank 0 ended; the workers' statuses are {statuses}")
        return
    for process in processes:
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGUSR1)
        time.sleep(_STACK_SECONDS)
    yield Finding("", "FAILED", f"no row came in {seconds} s; the workers' stacks are above")


@contextmanager
def _workers(setup: Setup, folder: str, count: int) -> Iterator[tuple[Connection, list[Any]]]:
    """Their processes, and a connection to rank 0's, which takes cases and returns their rows."""
    spawn = multiprocessing.get_context("spawn")
    (ours, theirs), addresses = spawn.Pipe(), spawn.SimpleQueue()
    roles = [(_lead, setup, folder, count, theirs, addresses)]
    roles += [(_follow, index, addresses) for index in range(1, count)]
    processes = [
        spawn.Process(target=_work, args=(_environment(setup, index, count), *role))
        for index, role in enumerate(roles)
    ]
    with theirs:
        for process in processes:
            process.start()
    try:
        yield ours, processes
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def _environment(setup: Setup, index: int, workers: int) -> dict[str, str]:
    """A worker starts with one device in sight, as it does under Ray."""
    devices = setup.platform.module.device_count()
    variables = setup.platform.showing([index % devices])
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo"}  # that of HOST
    variables |= {"SHOAL_STARTUP_CHECK": "0", "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN")}
    if devices < workers:
        # NCCL refuses two ranks on one device of a host. As hosts of their own, they use sockets.
        variables |= {"NCCL_HOSTID": f"worker-{index}", "NCCL_NET": "Socket"}
        variables |= {"NCCL_MNNVL_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}
    return variables


def _work(environment: dict[str, str], role: Any, *arguments: object) -> None:
    os.environ.update(environment)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    for name in (Finding.__module__, symmetric_memory.__name__):  # for their tracebacks
        logging.getLogger(name).addHandler(logging.StreamHandler())
        logging.getLogger(name).setLevel(logging.DEBUG)
    allow_new_numpy()
    role(*arguments)


def _lead(setup: Setup, folder: str, workers: int, parent: Connection, addresses: Any) -> None:
    listener = Listener(HOST)
    for _ in range(1, workers):
        addresses.put(listener.address)
    # The parent ends the processes, and a worker's connection tells of its death.
    supervisor = Supervisor(lambda: None, lambda: None, logging.error)
    executor = MultiProcExecutor(listener, [HOST] * workers, supervisor)
    while True:
        for row in findings_of(parent.recv(), setup, folder, executor):
            parent.send(row)
        parent.send(None)


def _follow(index: int, addresses: Any) -> None:
    run_worker(addresses.get(), index, HOST)
