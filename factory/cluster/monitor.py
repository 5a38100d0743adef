"""Waiting for cluster capacity: demand for the autoscaler, status messages and timeouts."""

import contextlib
import math
import os
import subprocess
import sysconfig
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, Self

from fpfactory.cluster.resources import Cluster
from fpfactory.core.errors import FactoryError
from fpfactory.runtime.progress import format_count, log

CLUSTER_TIMEOUT_SECONDS = 30 * 60.0  # how long to wait for pending nodes
AUTOSCALER_GRACE_SECONDS = 30.0  # an autoscaler that can launch a node starts to within this time
_POLL_INTERVAL_SECONDS = 5.0
_LOG_INTERVAL_SECONDS = 60.0


def _is_autoscaler_idle() -> bool:
    """Return whether no node launch is pending or failing. Ray exposes this only through `ray status`."""
    import ray

    search_path = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ.get('PATH', '')}"
    command = ["ray", "status", "--address", ray.get_runtime_context().gcs_address]
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        status = subprocess.run(
            command, env=os.environ | {"PATH": search_path}, capture_output=True, timeout=AUTOSCALER_GRACE_SECONDS
        ).stdout
        return b"(no pending nodes)" in status and b"latest_attempt" not in status
    return False


@contextlib.contextmanager
def reserve_placement_group(cluster: Cluster, worker_count: int, cpus_per_worker: int = 1) -> Iterator[Any]:
    """Create a placement group, which an autoscaler sees as demand, and remove it on exit.

    Args:
        cluster: Determines the resources and the eligible nodes of a worker.
        worker_count: The number of bundles.
        cpus_per_worker: The CPUs in each bundle.

    Yields:
        The placement group, which becomes ready when all workers fit.
    """
    import ray

    group = ray.util.placement_group(
        [cluster.get_resource_bundle(cpus_per_worker)] * worker_count,
        bundle_label_selector=[cluster.get_label_selector()] * worker_count,
    )
    try:
        yield group
    finally:
        ray.util.remove_placement_group(group)


def select_worker_count(allowed_counts: Sequence[int], slot_count: int) -> int:
    """Return the largest of `allowed_counts` that fits in `slot_count`, or the smallest if none fits."""
    return max((count for count in allowed_counts if count <= slot_count), default=min(allowed_counts))


class _CapacityWaitState:
    """The timers of one `wait_for_capacity` call."""

    def __init__(self, cluster: Cluster, grace_seconds: float) -> None:
        self._cluster = cluster
        self._grace_seconds = grace_seconds
        self._slot_count = cluster.count_worker_slots()
        self._last_log_time = -math.inf
        self._last_change_time = time.monotonic()
        self._last_autoscaler_activity_time = self._last_change_time

    def check_progress(self, worker_count: int, slot_count: int) -> None:
        """Log why `worker_count` workers cannot start yet, or raise `FactoryError` if a timeout has expired."""
        now = time.monotonic()
        if slot_count != self._slot_count or slot_count >= worker_count:
            self._slot_count = slot_count
            self._last_change_time = now
            self._last_autoscaler_activity_time = now
        elif not _is_autoscaler_idle():
            self._last_autoscaler_activity_time = now
        demand = format_count(worker_count, self._cluster.resource_name)
        shortage = f"the job needs {demand}, but the cluster has {slot_count:,}"
        flag = "--gpus" if self._cluster.uses_gpu else "--workers"
        hint = f"add nodes, or lower {flag}" if slot_count or self._cluster.uses_gpu else "add a node that has CPUs"
        if now - self._last_autoscaler_activity_time > self._grace_seconds:
            raise FactoryError(f"{shortage} and is starting no node: {hint}")
        if now - self._last_change_time > CLUSTER_TIMEOUT_SECONDS:
            raise FactoryError(
                f"{shortage} after {CLUSTER_TIMEOUT_SECONDS / 60:.0f} minutes: see `ray status`, then {hint}"
            )
        if now - self._last_log_time > _LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            if slot_count >= worker_count:
                log.info(f"Waiting for {demand} to be free: other jobs are using the cluster.")
            else:
                log.info(f"Waiting for nodes to join: {shortage}.")


def wait_for_capacity(
    cluster: Cluster, allowed_counts: Sequence[int] = (1,), grace_seconds: float = AUTOSCALER_GRACE_SECONDS
) -> int:
    """Wait until a group of workers can start. There is no timeout while other jobs hold the resources.

    Args:
        cluster: The cluster to wait for.
        allowed_counts: The acceptable group sizes.
        grace_seconds: How long the autoscaler may be idle while the cluster is too small.

    Returns:
        The largest of `allowed_counts` that the cluster holds.

    Raises:
        FactoryError: The cluster is too small, and `grace_seconds` or `CLUSTER_TIMEOUT_SECONDS` has expired.
    """
    wait_state = _CapacityWaitState(cluster, grace_seconds)
    worker_count = select_worker_count(allowed_counts, cluster.count_worker_slots())
    while not cluster.is_private and any(cluster.get_resource_bundle().values()):
        with reserve_placement_group(cluster, worker_count) as group:
            while True:
                new_worker_count = select_worker_count(allowed_counts, cluster.count_worker_slots())
                if new_worker_count != worker_count:
                    break
                if group.wait(_POLL_INTERVAL_SECONDS):
                    return worker_count
                wait_state.check_progress(worker_count, cluster.count_worker_slots())
        worker_count = new_worker_count
    return worker_count


def find_available_cpus_per_worker(cluster: Cluster, worker_count: int) -> int:
    """Return each worker's share of the CPUs, halved until it is available. A Tune trial, for example, holds some."""
    cpu_count = cluster.compute_cpus_per_worker(worker_count)
    while cpu_count > 1 and not cluster.is_private:
        with reserve_placement_group(cluster, worker_count, cpu_count) as group:
            if group.wait(_POLL_INTERVAL_SECONDS):
                break
        cpu_count //= 2
    return cpu_count


class ClusterMonitor:
    """A context manager that updates `slot_count` in a thread, and logs each change or shortage.

    Args:
        cluster: The cluster to poll.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._poll_cluster, daemon=True)
        self.slot_count = cluster.count_worker_slots()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join()

    def _poll_cluster(self) -> None:
        requested_count = self._cluster.requested_workers or 1
        previous_count = max(requested_count, self.slot_count)
        while True:
            if self.slot_count != previous_count:
                message = f"The cluster has {format_count(self.slot_count, self._cluster.resource_name)}."
                if self.slot_count < requested_count:
                    message += f" Waiting for nodes with {requested_count - self.slot_count:,} more."
                log.info(message)
            if self._stop_event.wait(_POLL_INTERVAL_SECONDS):
                return
            previous_count = self.slot_count
            self.slot_count = self._cluster.count_worker_slots()
