"""What no schema checks: that each overlay's cluster fits its model's settings."""

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.serve.schema import ServeDeploySchema

from shoal.cluster import placement
from shoal.cluster.app import build
from shoal.config import ServeConfig
from tests.k8s.pods import size
from tests.k8s.rendered import (
    OVERLAYS,
    ROOT,
    SERVICES,
    cluster_of,
    container_of,
    groups_of,
    render,
    spec_of,
    templates_of,
)


def arguments_of(spec):
    [application] = ServeDeploySchema(**yaml.safe_load(spec["serveConfigV2"])).applications
    return application.args


def variable(group, name):
    return next(each["value"] for each in container_of(group)["env"] if each["name"] == name)


@pytest.mark.parametrize("name", SERVICES)
def test_the_autoscaler_has_room_for_every_replica_and_the_head_for_none(name):
    spec = spec_of(name)
    config = ServeConfig.parse(arguments_of(spec))
    resource = {"metadata": {"name": "shoal", "namespace": "default"}, "spec": cluster_of(spec)}
    kinds = _derive_autoscaling_config_from_ray_cr(resource)["available_node_types"]
    head, workers = kinds["headgroup"], kinds["model"]
    assert head["resources"]["CPU"] == 0

    bundles = placement.replica_bundles(config, is_own_machine=False)
    assert all(bundle["CPU"] > 0 for bundle in bundles)
    scarce = "GPU" if config.device == "nvidia" else "CPU"
    pods = sum(bundle[scarce] for bundle in bundles) / workers["resources"][scarce]
    sizes = (workers["min_workers"], workers["max_workers"])
    pools = zip(config.replicas, config.prefill_replicas or (0, 0), strict=True)
    assert sizes == tuple(pods * sum(counts) for counts in pools)


@pytest.mark.parametrize("name", SERVICES)
def test_nothing_gives_up_before_the_longest_request_ends(name):
    spec = spec_of(name)
    longest = ServeConfig.parse(arguments_of(spec)).drain_timeout
    gateway = build(arguments_of(spec))._bound_deployment._deployment_config
    assert gateway.max_surge_percent == 100
    assert longest <= gateway.graceful_shutdown_timeout_s < spec["rayClusterDeletionDelaySeconds"]
    for group in groups_of(spec):
        hard_stop = int(variable(group, "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S"))
        assert gateway.graceful_shutdown_timeout_s < hard_stop
        drain = int(variable(group, "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"))
        assert drain < group["template"]["spec"]["terminationGracePeriodSeconds"]


@pytest.mark.parametrize("name", SERVICES)
def test_shared_memory_holds_the_object_store_and_that_the_cold_tier(name):
    spec = spec_of(name)
    for group in groups_of(spec):
        store = int(group["rayStartParams"]["object-store-memory"])
        volumes = {each["name"]: each for each in group["template"]["spec"]["volumes"]}
        shared = size(volumes["shared-memory"]["emptyDir"]["sizeLimit"])
        assert store < shared < size(container_of(group)["resources"]["limits"]["memory"])
        assert ServeConfig.parse(arguments_of(spec)).kv_store_memory < store


@pytest.mark.parametrize("name", OVERLAYS)
def test_the_policies_select_every_pod(name):
    selectors = [
        (each["spec"].get("podSelector") or each["spec"]["selector"])["matchLabels"]
        for each in render(name, *["monitoring"] * (name in SERVICES))
        if each["kind"] in ("NetworkPolicy", "PodDisruptionBudget", "PodMonitor")
    ]
    assert len(selectors) == (4 if name in SERVICES else 1)
    for template in templates_of(spec_of(name)):
        for selector in selectors:
            ours = {key: value for key, value in selector.items() if key != "ray.io/node-type"}
            assert ours == template["metadata"]["labels"]


@pytest.mark.parametrize("name", OVERLAYS)
def test_the_ray_version_is_the_locked_one(name):
    locked = (ROOT / "requirements.lock").read_text().splitlines()
    assert f"ray=={cluster_of(spec_of(name))['rayVersion']}" in locked
