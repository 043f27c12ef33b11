"""What `shoal.ray_compat` relies on in Ray, and that no other module does. No cluster starts."""

import ast
import inspect
import re
from dataclasses import fields
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

import shoal
from shoal import ray_compat

KV = "ray.experimental.internal_kv"
# Each with the number of positional arguments, and the keywords, that it is called with.
CALLS = {
    f"{KV}:_internal_kv_get": (1, "namespace"),
    f"{KV}:_internal_kv_put": (2, "overwrite", "namespace"),
    f"{KV}:_internal_kv_list": (1, "namespace"),
    f"{KV}:_internal_kv_del": (1, "del_by_prefix", "namespace"),
    f"{KV}:internal_kv_get_gcs_client": (0,),
    "ray._private.state:state.total_resources_per_node": (0,),
    "ray._private.state:state.available_resources_per_node": (0,),
    "ray._private.node:Node.start_ray_processes": (1,),
    "ray.autoscaler.v2.utils:is_autoscaler_v2": (0, "fetch_from_server"),
    "ray.serve.context:_get_global_client": (0, "raise_if_no_controller_running"),
    "ray.serve._private.client:ServeControllerClient.get_serve_details": (1,),
    "ray.data._internal.execution.execution_callback:ExecutionCallback.on_execution_step": (2,),
}
# Where no signature shows it: Ray's own code must still use the name.
USES = {
    "ray._private.worker": "_global_node = ray._private.node.Node(",
    "ray._private.services": "ray_constants.ENABLE_RAY_CLUSTER",
    "ray._private.utils": ".get_all_node_info(",
    "ray.autoscaler._private.monitor": '"autoscaler_report"',
    "ray.autoscaler.v2.sdk": "get_cluster_status(timeout_s=",
    "ray.serve._private.client": "def http_config(",
    "ray.serve._private.client:ServeControllerClient": "self._controller.get_",
    "ray.serve._private.controller": "await asyncio.sleep(CONTROL_LOOP_INTERVAL_S)",
    "ray.dashboard.modules.event.event_agent": "ray_constants.DASHBOARD_ADDRESS",
    "ray.serve._private.replica": "__serve_build_asgi_app__",
}
STATUS_FIELDS = [
    "cluster_resource_state.cluster_resource_state_version",
    "cluster_resource_state.node_states.instance_id",
    "cluster_resource_state.pending_gang_resource_requests.details",
    "autoscaling_state.last_seen_cluster_resource_state_version",
    "autoscaling_state.infeasible_gang_resource_requests.details",
]
PRIVATE = re.compile(r"\._(?!_)|^ray\.(experimental|core|autoscaler\.v2|serve\.context)\b")


@pytest.mark.parametrize("name", CALLS)
def test_a_function_takes_the_arguments_that_it_is_given(name):
    count, *keywords = CALLS[name]
    inspect.signature(resolve_name(name)).bind(*range(count), **dict.fromkeys(keywords))


@pytest.mark.parametrize("module", USES)
def test_ray_still_uses_a_name(module):
    assert USES[module] in inspect.getsource(resolve_name(module))


@pytest.mark.parametrize("path", STATUS_FIELDS)
def test_the_autoscalers_status_has_a_field(path):
    message = resolve_name("ray.core.generated.autoscaler_pb2:GetClusterStatusReply").DESCRIPTOR
    for name in path.split("."):
        message = message.fields_by_name[name].message_type


def test_a_lean_head_starts_only_the_gcs_and_the_raylet():
    full = resolve_name("ray._private.node:Node")
    with ray_compat.lean_head(lambda: None):
        lean = resolve_name("ray._private.node:Node")
    assert resolve_name("ray._private.node:Node") is full
    source = "".join(map(inspect.getsource, (full.start_head_processes, full.start_ray_processes)))
    started = set(re.findall(r"self\.start_(\w+)\(", source))
    assert {name for name in started if f"start_{name}" not in vars(lean)} == {
        "gcs_server",
        "raylet",
        "ray_client_server",  # only if it is given a port
    }
    assert started >= {"monitor", "log_monitor", "api_server"}


def test_the_first_autoscaler_reports_node_types():
    assert resolve_name("ray._private.ray_constants:DEBUG_AUTOSCALING_STATUS")
    summary = resolve_name("ray.autoscaler._private.autoscaler:AutoscalerSummary")
    assert "node_type_mapping" in {field.name for field in fields(summary)}


def test_serve_names_things_as_expected():
    assert (
        resolve_name("ray.serve._private.constants:SERVE_NAMESPACE") == ray_compat.SERVE_NAMESPACE
    )
    assert "route_prefix" in resolve_name("ray.serve.schema:ApplicationDetails").model_fields
    deployment = resolve_name("ray.serve._private.common:DeploymentID")("Replica", "app")
    replica = resolve_name("ray.serve._private.common:ReplicaID")("r0", deployment)
    context = SimpleNamespace(replica_id=replica, code_version="v7")
    name = ray_compat.deployment_actor_name(context, "store")
    assert all(part in name for part in ("Replica", "app", "v7", "store"))


def test_ray_data_takes_the_throttle():
    context = resolve_name("ray.data:DataContext").get_current().copy()
    ray_compat.throttle_data_executor(context, 0)
    [throttle] = context.custom_execution_callback_classes
    assert throttle in context.execution_callback_classes


def names_from_ray(source):
    """In full, each that it imports or reaches by attributes."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {each.asname or each.name: package + each.name for each in node.names}
    names = list(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            names.append(f"{imported.get(first)}.{rest}")
    return [name for name in names if name.startswith("ray.")]


@pytest.mark.parametrize(
    "source",
    [
        "import ray._private.state",
        "from ray.experimental import internal_kv",
        "from ray import serve; serve.context._get_global_client()",
        "import ray; ray.get_runtime_context()._worker",
    ],
)
def test_a_private_use_is_recognised(source):
    assert any(map(PRIVATE.search, names_from_ray(source)))


def test_no_other_module_uses_a_private_name():
    root = Path(shoal.__file__).parent
    users = {
        str(path.relative_to(root))
        for path in root.rglob("*.py")
        if any(map(PRIVATE.search, names_from_ray(path.read_text())))
    }
    assert users == {"ray_compat.py"}
