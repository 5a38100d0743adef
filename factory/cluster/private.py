"""The single-node Ray instance that a job starts for itself when it is given no cluster."""

import contextlib
import logging
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path

_PRIVATE_RAY_VARIABLE = "FPFACTORY_PRIVATE_RAY"  # set in the runtime environment, which later pipeline stages share
# Ray Train queries the dashboard. Port 0 refuses immediately, whereas Ray's discovery takes 40 seconds.
_DISABLED_DASHBOARD_URL = "http://127.0.0.1:0"
_DEFAULT_ENVIRONMENT = {
    "RAY_worker_niceness": "0",  # otherwise any other load starves the workers
    "RAY_BACKEND_LOG_LEVEL": "fatal",  # Ray logs an error for every Ray Data pool, even on success
    # With one node and no dashboard nothing reads these reports, which take 2% of a machine with two cores.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
}


@contextlib.contextmanager
def suppress_stderr() -> Iterator[None]:
    """Discard output to file descriptor 2, where Ray's native code prints its log level and token warnings."""
    stderr_fd = os.dup(2)
    with Path(os.devnull).open("w") as null_file:
        os.dup2(null_file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(stderr_fd, 2)
        os.close(stderr_fd)


def start_private_ray(scratch_directory: Path) -> None:
    """Start and connect to a Ray instance that listens only on loopback and contacts no other host.

    Args:
        scratch_directory: An empty directory that serves as HOME while Ray starts.
    """
    if "ray" not in sys.modules:  # Ray reads these as it is imported
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    for name, value in _DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # A head queries the cloud metadata addresses, unless its home directory has this file.
    (scratch_directory / "ray_bootstrap_config.yaml").write_text("{}")
    home = str(Path.home())
    loopback_interface = "lo" if sys.platform == "linux" else "lo0"
    os.environ["HOME"] = str(scratch_directory)
    try:
        import ray

        env_vars = {
            "HOME": home,
            "GLOO_SOCKET_IFNAME": loopback_interface,
            "NCCL_SOCKET_IFNAME": loopback_interface,
            _PRIVATE_RAY_VARIABLE: "1",
            "RAY_API_SERVER_ADDRESS": _DISABLED_DASHBOARD_URL,
        }
        with suppress_stderr():
            ray.init(
                "local",
                include_dashboard=False,
                object_store_memory=256 << 20,  # only small task results pass through it
                runtime_env={"env_vars": env_vars},
                logging_level=logging.ERROR,
            )
    finally:
        os.environ["HOME"] = home


def is_private_ray() -> bool:
    """Return whether the connected Ray instance was started by `start_private_ray`."""
    import ray

    return _PRIVATE_RAY_VARIABLE in ray.get_runtime_context().runtime_env.get("env_vars", {})
