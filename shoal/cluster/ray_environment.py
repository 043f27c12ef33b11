"""The environment that keeps a Ray cluster on this machine, and quiet. It doesn't import Ray."""

import os
import secrets
import site
from pathlib import Path

CONTROL_LOOP_INTERVAL = "RAY_SERVE_CONTROL_LOOP_INTERVAL_S"

_PRIVATE = {
    # Despite its name, this makes Ray choose loopback over the routable address on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # `ray start` posts one report even when they are disabled.
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# An idle cluster's polling takes CPU from the kernels. A user's own values win.
_QUIET = {
    CONTROL_LOOP_INTERVAL: "0.5",
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_event_stats": "0",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_local_fs_monitor_interval_ms": "2000",
    "RAY_memory_monitor_refresh_ms": "1000",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_worker_niceness": "0",  # at Ray's own 15, any busy program would starve the actors
}


def local_cluster_environment(home: Path) -> dict[str, str]:
    """Variables for a one-machine cluster, to be set before Ray is imported.

    `home`, an empty folder, becomes the cluster's HOME. It holds a fresh token, and the
    file whose absence would make it query cloud metadata addresses.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    token = home / ".ray" / "auth_token"
    token.parent.mkdir(mode=0o700)
    token.touch(mode=0o600)
    token.write_text(secrets.token_hex(32))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    kept = {
        "XDG_CACHE_HOME": str(cache),
        "HF_HOME": str(cache / "huggingface"),
        "TRITON_HOME": str(Path.home()),  # for its cache of compiled kernels
        "PYTHONUSERBASE": site.getuserbase(),
    }
    defaults = {name: os.environ.get(name, value) for name, value in (kept | _QUIET).items()}
    return defaults | _PRIVATE | {"HOME": str(home)}
