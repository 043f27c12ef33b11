"""The manifests, as `kubectl apply -k` would send them from a fresh clone."""

import atexit
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
OVERLAYS = sorted(path.name for path in (ROOT / "k8s/overlays").iterdir())
SERVICES = [name for name in OVERLAYS if name != "batch"]


@functools.cache
def clone():
    """Of the files that git tracks, as they are now."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    for name in subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


def overlay(name, *components):
    """Its folder. With `components`, that of a user's overlay on top of it."""
    if not components:
        return clone() / "k8s/overlays" / name
    own = {
        "resources": [f"../k8s/overlays/{name}"],
        "components": [f"../k8s/components/{each}" for each in components],
    }
    folder = Path(tempfile.mkdtemp(dir=clone()))
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(own))
    return folder


def render(name, *components):
    output = subprocess.check_output(["kubectl", "kustomize", overlay(name, *components)])
    return list(yaml.safe_load_all(output))


def spec_of(name):
    """Of its RayService or RayJob."""
    return next(each["spec"] for each in render(name) if each["apiVersion"] == "ray.io/v1")


def cluster_of(spec):
    return spec.get("rayClusterConfig") or spec["rayClusterSpec"]


def groups_of(spec):
    """The head's, and the workers'."""
    cluster = cluster_of(spec)
    return [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]


def container_of(group):
    return group["template"]["spec"]["containers"][0]


def templates_of(spec):
    submitter = [spec["submitterPodTemplate"]] if "entrypoint" in spec else []
    return [group["template"] for group in groups_of(spec)] + submitter
