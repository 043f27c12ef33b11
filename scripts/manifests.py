"""Writes the parts of k8s/ that come from configs/. `make manifests` runs it."""

import shlex
from pathlib import Path
from typing import Any

import yaml

from shoal.batch.config import BatchConfig
from shoal.config import ServeConfig
from shoal.config_file import read_config_file
from shoal.errors import ShoalError

ROOT = Path(__file__).parents[1]


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def generated_files(root: Path = ROOT) -> dict[Path, str]:
    """An overlay's model.yaml comes from the config of the same name."""
    alerts = root / "configs/monitoring/prometheus-alerts.yaml"
    groups = yaml.safe_load(alerts.read_text())
    rule = _resource("monitoring.coreos.com/v1", "PrometheusRule", "shoal", groups)
    files = {root / "k8s/components/monitoring/alerts.yaml": (alerts, rule)}
    for overlay in sorted(root.glob("k8s/overlays/*/kustomization.yaml")):
        config = root / "configs" / f"{overlay.parent.name}.yaml"
        options = read_config_file(config)
        patch = _job(options) if "input" in options else _service(options)
        files[overlay.with_name("model.yaml")] = (config, patch)
    return {
        path: f"# Written by `make manifests` from {source.relative_to(root)}.\n{_dump(content)}"
        for path, (source, content) in files.items()
    }


def _service(options: dict[str, Any]) -> dict[str, Any]:
    if ServeConfig.parse_all(options)[0].api_key:
        raise ShoalError("api_key would be readable in the manifest; put it in the Secret")
    application = {"name": "shoal", "import_path": "shoal.cluster.app:build", "args": options}
    spec = {"serveConfigV2": _dump({"applications": [application]})}
    return _resource("ray.io/v1", "RayService", "shoal", spec)


def _job(options: dict[str, Any]) -> dict[str, Any]:
    config = BatchConfig.parse(options)
    words = ["shoal", "batch", options.pop("model")]
    for name, given in options.items():
        flag = name.replace("_", "-")
        if isinstance(value := getattr(config, name), bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}={each}" for each in ([given] if isinstance(given, str) else given)]
    return _resource("ray.io/v1", "RayJob", "shoal-batch", {"entrypoint": shlex.join(words)})


def _resource(version: str, kind: str, name: str, spec: dict[str, Any]) -> dict[str, Any]:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}


def _dump(content: dict[str, Any]) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, width=100, allow_unicode=True)


if __name__ == "__main__":
    try:
        for path, text in generated_files().items():
            path.write_text(text)
    except ShoalError as error:
        raise SystemExit(f"error: {error}") from None
