"""A Ray cluster to run in: our own, or one that we join."""

import atexit
import contextlib
import functools
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from shoal.cluster.orphan_killer import start_orphan_killer
from shoal.cluster.ray_environment import CONTROL_LOOP_INTERVAL, local_cluster_environment
from shoal.config import ServeConfig
from shoal.errors import ShoalError, first_line
from shoal.host import listen_on

APP_NAME = "shoal"
_CONNECT_SECONDS = 10
_STARTING_LOOP_SECONDS = "0.05"
_OBJECT_STORE_BYTES = 256 << 20  # beside the cold tier; tokens don't pass through it

_private_nodes: set[str] = set()
_orphan_killers: list[subprocess.Popen[bytes]] = []  # one that is dropped warns that it still runs


@contextlib.contextmanager
def embedded_cluster(
    accelerators: Mapping[str, float], cold_bytes: int
) -> Iterator[Callable[[], None]]:
    """A private cluster without Serve's proxy. Afterwards none of its processes is left.

    Serve's control loop runs fast, as each stage of an actor's start waits for a round of it. Call
    what this yields once all have started, to slow it down.
    """
    assert "ray" not in sys.modules, "Ray reads its environment as it is imported"
    with tempfile.TemporaryDirectory(prefix="shoal-", ignore_cleanup_errors=True) as home:
        environment = _private_environment(home)
        os.environ.update(environment | {CONTROL_LOOP_INTERVAL: _STARTING_LOOP_SECONDS})
        os.environ.setdefault("RAY_preload_python_modules", "shoal.cluster.worker_preload")
        import ray

        from shoal.ray_compat import set_control_loop_interval

        try:
            _init_private(accelerators, cold_bytes, meanwhile=_import_serve)
            from ray import serve

            serve.start(proxy_location="Disabled")
            yield lambda: set_control_loop_interval(float(environment[CONTROL_LOOP_INTERVAL]))
        finally:
            # Listed first: Ray's shutdown doesn't wait for workers, and leaves them as orphans.
            descendants = psutil.Process().children(recursive=True)
            ray.shutdown()
            _kill(descendants)


def start_private_cluster(accelerators: Mapping[str, float]) -> None:
    """A private cluster until this process exits. The process's own environment is restored."""
    before = dict(os.environ)
    os.environ.update(_environment_until_exit())
    try:
        import ray

        from shoal.ray_compat import use_loopback

        use_loopback()
        _init_private(accelerators)
        _private_nodes.add(ray.get_runtime_context().get_node_id())
    finally:
        os.environ.clear()
        os.environ.update(before)


def has_private_cluster() -> bool:
    """Whether the cluster that this process is connected to is that one."""
    import ray

    return ray.get_runtime_context().get_node_id() in _private_nodes


def join_cluster(address: str) -> None:
    try:
        _check_reachable(address)
        _init(address=address)
    except Exception as error:  # OSError, ValueError, or one of Ray's own
        raise ShoalError(f"can't join Ray at {address}: {first_line(error)}") from None


@contextlib.contextmanager
def joined_cluster(config: ServeConfig) -> Iterator[None]:
    """The cluster at `config.address`. Afterwards our application is gone, and all else stays."""
    import ray
    from ray import serve

    join_cluster(str(config.address))
    try:
        _start_or_check_serve(config)
        try:
            yield
        finally:
            serve.delete(APP_NAME)
    finally:
        ray.shutdown()


@functools.cache
def _environment_until_exit() -> dict[str, str]:
    home = tempfile.mkdtemp(prefix="shoal-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    return _private_environment(home)


def _private_environment(home: str) -> dict[str, str]:
    """Whatever is started in it ends with this process, even if that is killed."""
    killer, mark = start_orphan_killer(home)
    _orphan_killers.append(killer)
    return local_cluster_environment(Path(home)) | mark


def _init_private(
    accelerators: Mapping[str, float],
    cold_bytes: int = 0,
    meanwhile: Callable[[], object] = lambda: None,
) -> None:
    from shoal.actors.ray_workers import actor_options
    from shoal.ray_compat import lean_head

    store = {"object_store_memory": _OBJECT_STORE_BYTES + cold_bytes}
    with lean_head(meanwhile):
        _init(address="local", include_dashboard=False, **store, **actor_options(accelerators))


def _import_serve() -> None:
    import_module("shoal.cluster.app")  # and with it Serve
    logging.getLogger("ray.serve").setLevel(logging.ERROR)  # the import has reset it


def _check_reachable(address: str) -> None:
    """Raise if nothing listens there. Ray itself would go on trying for many minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.port:  # "auto" has none
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()


def _init(**options: Any) -> None:
    import ray

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    handler = signal.getsignal(signal.SIGTERM)
    ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray's own would skip our clean-up


def _start_or_check_serve(config: ServeConfig) -> None:
    from ray import serve

    from shoal.ray_compat import running_serve

    if not (running := running_serve()):
        listen_on(config.host, config.port).close()
        serve.start(http_options={"host": config.host, "port": config.port})
        return
    # A running Serve keeps its first host and port, and would only log that it ignored ours.
    host, port, routes = running
    if (host, port) != (config.host, config.port):
        raise ShoalError(
            f"Serve already runs on this cluster at {host}:{port}, and can't "
            f"move to {config.host}:{config.port}; pass its --host and --port"
        )
    for name, route in routes.items():
        if name == APP_NAME or route == "/":
            raise ShoalError(f"the Serve application {name!r} already holds {config.url}")


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=2)
