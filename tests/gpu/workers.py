"""A model's workers as plain processes, with this one as their rank 0."""

import os
import pickle
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

from shoal.distributed.process_group import disconnect
from shoal.engine.executor.multiproc import MultiProcExecutor, Supervisor
from shoal.engine.tcp_connections import Listener
from shoal.errors import GroupError

WORKER = """
import pickle, sys
from shoal.engine.executor.worker_proc import run_worker
run_worker(*pickle.load(sys.stdin.buffer), "127.0.0.1")
"""


@contextmanager
def running_workers(count, environment_of=lambda index: {}):
    """Yields their executor."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo"}
    with mock.patch.dict(os.environ, loopback | environment_of(0)):
        listener, children = Listener("127.0.0.1"), []
        for index in range(1, count):
            own = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment_of(index)
            command = [sys.executable, "-c", WORKER]
            children.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=own))
            with children[-1].stdin as pipe:
                pickle.dump((listener.address, index), pipe)
        supervisor = Supervisor(lambda: None, lambda: [c.kill() for c in children], lambda _: None)
        executor = MultiProcExecutor(listener, ["here"] * count, supervisor)
        try:
            yield executor
        finally:
            executor.end(GroupError("the test is over"))
            for child in children:
                child.wait()
            disconnect()
