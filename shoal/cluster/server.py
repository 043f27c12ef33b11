"""`shoal serve`, from the first check to the last process."""

import ipaddress
import logging
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from shoal.cluster import placement
from shoal.cluster.runtime import APP_NAME, embedded_cluster, joined_cluster
from shoal.config import ServeConfig
from shoal.errors import ShoalError
from shoal.host import listen_on
from shoal.models.hub import pin_if_reachable, pin_revisions
from shoal.terminal import pipe_to_standard_output, progress_bar

logger = logging.getLogger(__name__)

# Serve's status takes about 15 ms of CPU, which loading could use.
_POLL_SECONDS, _LOADED_POLL_SECONDS = 0.3, 0.1
_CLOSING_SECONDS = 5
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_server(configs: list[ServeConfig], on_ready: Callable[[], None]) -> None:
    """Serve these models until a signal says to stop."""
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
            signal.signal(number, _stop)
    endpoint = configs[0]
    if not endpoint.api_key and not _is_loopback(endpoint.host):
        danger = "anyone who can connect may use it"
        logger.warning("Listening on %s without --api-key: %s", endpoint.host, danger)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        pinned = map(pin_if_reachable if endpoint.address else pin_revisions, configs)
        named = (each.model_copy(update={"served_model_name": each.public_name}) for each in pinned)
        configs = list(map(placement.with_absolute_path, named))
        if endpoint.address:
            placement.refuse_devices(endpoint)
            stack.enter_context(joined_cluster(endpoint))
            _deploy(configs)
        else:
            _deploy_on_own_cluster(configs, stack)
        on_ready()
        _serve_until_stopped(endpoint)


def _deploy_on_own_cluster(configs: list[ServeConfig], stack: ExitStack) -> None:
    endpoint = configs[0]
    listen_on(endpoint.host, endpoint.port).close()
    shares = placement.share_among_models(configs)
    accelerators: placement.Bundle = {}
    for platform in {platform.name: platform for _, platform in shares}.values():
        accelerators |= placement.hide_unchosen_devices(endpoint.devices, platform)
    log = endpoint.request_log or stack.enter_context(pipe_to_standard_output())
    log = str(Path(log).expanduser().absolute())
    cold_bytes = sum(config.kv_store_memory for config in configs)
    slow_down = stack.enter_context(embedded_cluster(accelerators, cold_bytes))
    _deploy([each.model_copy(update={"devices": None, "request_log": log}) for each, _ in shares])
    slow_down()


class _Terminated(KeyboardInterrupt):
    """Tells SIGTERM, which lets open requests finish, from Ctrl-C."""


def _serve_until_stopped(config: ServeConfig) -> None:
    """After SIGTERM, open requests may finish. Ctrl-C ends them at once, with an error event."""
    with suppress(KeyboardInterrupt):
        try:
            while True:
                signal.pause()
        except _Terminated:
            signal.signal(signal.SIGINT, _stop)
            _close_gateways(config.drain_timeout)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            return
    _close_gateways(0)


def _close_gateways(seconds: float) -> None:
    from ray import serve

    def close() -> None:
        with suppress(Exception):  # the cluster may be failing, and must be cleaned up regardless
            serve.get_app_handle(APP_NAME).broadcast("close", seconds).results()

    closing = threading.Thread(target=close, daemon=True)
    closing.start()
    closing.join(seconds + _CLOSING_SECONDS)


def _stop(received: int, _: object) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # a second Ctrl-C mustn't cut the clean-up short
    raise _Terminated if received == signal.SIGTERM else KeyboardInterrupt


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _deploy(configs: list[ServeConfig]) -> None:
    from ray import serve

    from shoal.actors.startup import StartupStatus
    from shoal.cluster.app import assemble

    is_own = not configs[0].address
    bundles = [placement.replica_bundles(config, is_own_machine=is_own) for config in configs]
    placement.check_cluster(
        configs, placement.least_wanted(configs, bundles), is_own_machine=is_own
    )
    startup = StartupStatus(APP_NAME)
    startup.clear()
    application = assemble(configs, bundles, listen=is_own)
    serve.run_many(
        [serve.RunTarget(application, APP_NAME)],
        wait_for_ingress_deployment_creation=False,
        wait_for_applications_running=False,
    )
    with progress_bar("Loading weights") as progress:
        while True:
            status = serve.status().applications[APP_NAME]
            if error := startup.read("error"):
                raise ShoalError(error)
            if status.status == "DEPLOY_FAILED":
                messages = [each.message for each in status.deployments.values() if each.message]
                cause = (messages or [status.message])[0].strip().splitlines()[-1]
                raise ShoalError(f"the server failed to start: {cause}")
            if status.status == "RUNNING":
                if warning := startup.read("warning"):
                    logger.warning("%s", warning)
                return
            if loaded := startup.read("loaded"):
                progress(float(loaded))
            time.sleep(_LOADED_POLL_SECONDS if float(loaded or 0) == 1 else _POLL_SECONDS)
