"""Every use of a private Ray API. tests/test_ray_compat.py fails when Ray changes one.

Importing this imports Ray, which reads its environment at that moment. Serve, Data and the
autoscaler are slow to import, so only the functions that need them do it.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ray import get
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private import node, ray_constants
from ray._private.state import state
from ray.experimental import internal_kv

HEAD_NODE_RESOURCE = HEAD_NODE_RESOURCE_NAME
SERVE_NAMESPACE = "serve"  # of the actors that Serve starts
_RAYLET_SECONDS = 5

_ByNode = Callable[[], Mapping[str, Mapping[str, float]]]
total_resources_per_node: _ByNode = state.total_resources_per_node
available_resources_per_node: _ByNode = state.available_resources_per_node


@dataclass(frozen=True)
class InternalKV:
    """One namespace of the key-value store on Ray's head. Every call blocks."""

    namespace: str

    def get(self, key: str) -> bytes:
        """Empty if there is no such key."""
        return internal_kv._internal_kv_get(key, namespace=self.namespace) or b""

    def put(self, key: str, value: str | bytes) -> None:
        internal_kv._internal_kv_put(key, value, namespace=self.namespace)

    def put_if_absent(self, key: str, value: bytes) -> bool:
        """Returns whether it was absent. The test and the write are one atomic step."""
        return not internal_kv._internal_kv_put(
            key, value, overwrite=False, namespace=self.namespace
        )

    def keys(self, prefix: str) -> list[str]:
        return [k.decode() for k in internal_kv._internal_kv_list(prefix, namespace=self.namespace)]

    def delete(self, key: str, *, is_prefix: bool = False) -> None:
        internal_kv._internal_kv_del(key, del_by_prefix=is_prefix, namespace=self.namespace)


def use_loopback() -> None:
    """For the next cluster that this process starts, whatever Ray read as it was imported."""
    ray_constants.ENABLE_RAY_CLUSTER = False


@contextmanager
def lean_head(meanwhile: Callable[[], object]) -> Iterator[None]:
    """Around a `ray.init` that starts a cluster, which has no options for any of this.

    It leaves out the autoscaler's monitor, the forwarding of logs, and the dashboard, which starts
    even when it is off, for usage statistics. `meanwhile` is called as the raylet starts.
    """
    full = node.Node

    class LeanNode(node.Node):
        """Starts only the GCS and the raylet."""

        def start_monitor(self) -> None:
            pass

        def start_log_monitor(self) -> None:
            pass

        def start_api_server(self, **_: object) -> None:
            # Without an address, the raylet's agent logs an error every second. None has port 0.
            key, namespace = ray_constants.DASHBOARD_ADDRESS, ray_constants.KV_NAMESPACE_DASHBOARD
            internal_kv._internal_kv_put(key, "127.0.0.1:0", namespace=namespace)

        def start_ray_processes(self) -> None:
            super().start_ray_processes()  # type: ignore[no-untyped-call]
            meanwhile()
            due = time.monotonic() + _RAYLET_SECONDS  # Ray's own wait looks only once a second
            gcs = internal_kv.internal_kv_get_gcs_client()
            while not gcs.get_all_node_info() and time.monotonic() < due:
                time.sleep(0.02)

    vars(node)["Node"] = LeanNode
    try:
        yield
    finally:
        vars(node)["Node"] = full


def set_control_loop_interval(seconds: float) -> None:
    """Of Serve's controller, which reads it from the environment only as it starts."""
    from ray.serve.context import _get_global_client

    def set_interval(_: object) -> None:
        from ray.serve._private import controller

        vars(controller)["CONTROL_LOOP_INTERVAL_S"] = seconds

    client: Any = _get_global_client()
    get(client._controller.__ray_call__.remote(set_interval))


def is_autoscaler_v2() -> bool:
    from ray.autoscaler.v2 import utils

    return utils.is_autoscaler_v2(fetch_from_server=True)


def autoscaler_v1_node_types() -> dict[str, str]:
    """By node. Empty until the autoscaler has reported."""
    status = internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}"
    return json.loads(status).get("autoscaler_report", {}).get("node_type_mapping") or {}


def autoscaler_v2_status(seconds: float) -> Any:
    """A `GetClusterStatusReply`. The test lists the fields that callers may read."""
    from ray.core.generated import autoscaler_pb2

    reply = internal_kv.internal_kv_get_gcs_client().get_cluster_status(timeout_s=seconds)
    return autoscaler_pb2.GetClusterStatusReply.FromString(reply)  # type: ignore[attr-defined]


def running_serve() -> tuple[str, int, dict[str, str | None]] | None:
    """Its host, its port and each application's route prefix. None if Serve isn't running."""
    from ray.serve.context import _get_global_client

    if not (client := _get_global_client(raise_if_no_controller_running=False)):
        return None
    http, applications = client.http_config, client.get_serve_details()["applications"]
    return str(http.host), http.port, {k: app["route_prefix"] for k, app in applications.items()}


def deployment_actor_name(context: Any, name: str) -> str:
    """The full name of an actor that Serve runs beside the replica that has this context."""
    from ray.serve._private.utils import get_deployment_actor_name

    deployment = context.replica_id.deployment_id
    return get_deployment_actor_name(deployment, name, context.code_version or "")


def throttle_data_executor(context: Any, seconds: float) -> None:
    """Have Ray Data's executor sleep at each step, under this `DataContext`."""
    from ray.data._internal.execution.execution_callback import ExecutionCallback

    class Throttle(ExecutionCallback):
        """Sleeps on the executor's thread."""

        def on_execution_step(self, executor: Any) -> None:
            time.sleep(seconds)

    context.custom_execution_callback_classes = [Throttle]
