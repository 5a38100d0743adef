"""Connecting to a Ray cluster or starting a private one, and checking that it has the job's resources."""

import contextlib
import logging
import os
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from fpfactory.cluster.monitor import wait_for_capacity
from fpfactory.cluster.private import is_private_ray, start_private_ray, suppress_stderr
from fpfactory.cluster.resources import Cluster, ClusterNode, list_live_nodes
from fpfactory.config.recipes import ComputeConfig
from fpfactory.core.errors import FactoryError
from fpfactory.runtime.process import check_gpu_support, count_gpus, prepare_process, use_single_torch_thread
from fpfactory.runtime.progress import log
from fpfactory.storage import Store

_JOBS_API_SCHEMES = ("http://", "https://")
_CONNECT_TIMEOUT_SECONDS = 30
_LOG_SUPPRESSION_ENVIRONMENT = {
    "RAY_SCHEDULER_EVENTS": "0",  # the autoscaler warns about pending workers every few seconds
    "RAY_DEDUP_LOGS_SKIP_REGEX": (
        "infinite retries remaining|Failed to query Ray Train Controller|exclude_resources|Set ray log level"
    ),
}


def _get_requested_workers(compute: ComputeConfig) -> int | None:
    return compute.workers or compute.gpus or None


def _resolve_pinned_cluster(
    compute: ComputeConfig, node: ClusterNode, node_description: str, is_private: bool = False
) -> Cluster:
    """Pin the job to `node`. A single node cannot grow, so an excessive request raises `FactoryError` immediately."""
    uses_gpu = node.gpu_count > 0 if compute.gpus is None else compute.gpus > 0
    if compute.gpus and compute.gpus > node.gpu_count:
        raise FactoryError(
            f"{compute.gpus} GPUs were asked for, but {node_description} has {node.gpu_count}: lower --gpus"
        )
    cluster = Cluster(compute.ray, uses_gpu, _get_requested_workers(compute), node, is_private)
    slot_count = cluster.count_worker_slots()
    if (cluster.requested_workers or 1) > slot_count:
        raise FactoryError(
            f"{cluster.requested_workers} workers were asked for, but {node_description} holds {slot_count}: "
            "lower --workers"
        )
    return cluster


def _resolve_local_cluster(compute: ComputeConfig) -> Cluster:
    node = ClusterNode(os.cpu_count() or 1, 0 if compute.gpus == 0 else count_gpus())
    return _resolve_pinned_cluster(compute, node, "this machine")


def _resolve_ray_cluster(compute: ComputeConfig, stores: Sequence[Store], pin_to_driver: bool) -> Cluster:
    import ray

    nodes = list_live_nodes()
    driver_node = next(node for node in nodes if node.id == ray.get_runtime_context().get_node_id())
    if is_private_ray():
        return _resolve_pinned_cluster(compute, driver_node, "this machine", is_private=True)
    unshared_store = next((store for store in stores if not store.is_shared), None)
    if unshared_store and (len(nodes) > 1 or not driver_node.cpu_count):
        raise FactoryError(
            f"{unshared_store} is a local path, which the cluster's other nodes do not share: "
            "give an s3:// URI, or file:// for a directory that every node mounts"
        )
    if pin_to_driver or unshared_store:
        return _resolve_pinned_cluster(compute, driver_node, "the node with the job's local files")
    cluster = Cluster(uses_ray=True, uses_gpu=bool(compute.gpus), requested_workers=_get_requested_workers(compute))
    if compute.gpus is None and not cluster.count_worker_slots():
        wait_for_capacity(cluster)  # only the first worker node shows whether the cluster has GPUs
        nodes = list_live_nodes()
    if compute.gpus is None and any(node.gpu_count and node.cpu_count for node in nodes):
        return Cluster(uses_ray=True, uses_gpu=True, requested_workers=cluster.requested_workers)
    return cluster


def _is_ray_initialized() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def get_cluster_address() -> str | None:
    """Return RAY_ADDRESS, or None if it is unset, "local" or the URL of a Jobs API."""
    address = os.environ.get("RAY_ADDRESS", "")
    return None if address in ("", "local") or address.startswith(_JOBS_API_SCHEMES) else address


def is_private_ray_implicit(compute: ComputeConfig) -> bool:
    """Return whether the job would start a private Ray by default, with no cluster, --workers or --gpus given."""
    return compute.ray and not (_is_ray_initialized() or get_cluster_address() or compute.workers or compute.gpus)


def _join_cluster(address: str) -> None:
    hint = "set RAY_ADDRESS to the head's HOST:PORT, or use `ray job submit`"
    if "://" in address:
        raise FactoryError(f"Ray Data and Ray Train do not run through {address}: {hint}")
    import ray

    try:
        if address != "auto":  # Ray itself would retry a wrong address for many minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
        with suppress_stderr():
            ray.init(address, logging_level=logging.ERROR)
    except ray.exceptions.AuthenticationError:  # a subclass of OSError
        raise FactoryError(
            f"the token for the Ray cluster at {address} is missing or wrong: set RAY_AUTH_TOKEN to the output of "
            "`ray get-auth-token` on the head, and RAY_AUTH_MODE as it is set there"
        ) from None
    except OSError, ValueError:
        raise FactoryError(f"no Ray cluster answers at {address}: {hint}") from None


@contextlib.contextmanager
def connect_cluster(
    compute: ComputeConfig, stores: Sequence[Store] = (), is_small_job: bool = False, pin_to_driver: bool = False
) -> Iterator[Cluster]:
    """Connect to the cluster at RAY_ADDRESS, start a private Ray, or prepare this process to run without Ray.

    Args:
        compute: The requested resources.
        stores: The locations that every worker must be able to access.
        is_small_job: Whether the job takes less time than starting a private Ray. If so, it runs in this process by
            default.
        pin_to_driver: Whether to restrict the workers to the driver's node and its resources, because they read its
            files.

    Yields:
        Where the workers run. A Ray connection that this call opened is closed on exit.

    Raises:
        FactoryError: `compute` is inconsistent or exceeds the resources, the cluster is unreachable, or one of `stores`
            is not shared by its nodes.
    """
    if compute.gpus and compute.workers not in (None, compute.gpus):
        raise FactoryError("each worker takes one GPU: give --gpus or --workers, or the same number for both")
    if not compute.ray:
        if (_get_requested_workers(compute) or 1) > 1:
            raise FactoryError("--no-ray runs one worker: drop it, or drop --workers and --gpus")
        cluster = _resolve_local_cluster(compute)
        prepare_process(cluster.device)
        yield cluster
        return
    if _is_ray_initialized():
        yield _resolve_ray_cluster(compute, stores, pin_to_driver)
        return
    if os.environ.get("RAY_ADDRESS", "").startswith(_JOBS_API_SCHEMES):
        log.info("Running on this machine: RAY_ADDRESS is a Jobs API, which accepts jobs only from `ray job submit`.")
    if is_small_job and is_private_ray_implicit(compute):
        with connect_cluster(ComputeConfig(gpus=compute.gpus, ray=False)) as cluster, use_single_torch_thread():
            yield cluster
        return
    for name, value in _LOG_SUPPRESSION_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # Ray logs to standard output, which is reserved for results.
    with tempfile.TemporaryDirectory(prefix="fpfactory-") as scratch_directory, contextlib.redirect_stdout(sys.stderr):
        if address := get_cluster_address():
            _join_cluster(address)
        else:
            (local_node,) = _resolve_local_cluster(compute).list_eligible_nodes()
            for gpu_index in range(local_node.gpu_count):  # Ray may assign any of them
                check_gpu_support(f"cuda:{gpu_index}")
            start_private_ray(Path(scratch_directory))
        import ray

        try:
            yield _resolve_ray_cluster(compute, stores, pin_to_driver)
        finally:
            ray.shutdown()
