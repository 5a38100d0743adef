"""Execution of independent tasks on a pool of Ray Data actors."""

import contextlib
import functools
import logging
import pickle
import threading
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from fpfactory.cluster.monitor import (
    CLUSTER_TIMEOUT_SECONDS,
    ClusterMonitor,
    reserve_placement_group,
    wait_for_capacity,
)
from fpfactory.cluster.resources import Cluster
from fpfactory.core.errors import FactoryError
from fpfactory.runtime.process import prepare_process
from fpfactory.runtime.progress import ProgressLogger, log

MAX_CONSECUTIVE_WORKER_FAILURES = 4  # per worker, with no task finished in between
_CONCURRENT_TASKS_PER_WORKER = 2  # one task uploads while the other computes
_GPU_RESERVATION_TIMEOUT_SECONDS = 2  # a GPU that is not granted within this time is considered busy

# Limits on the default number of workers that a job requests from the autoscaler.
_MAX_POOL_GROWTH_FACTOR = 4  # relative to the current worker slots
_MAX_PENDING_WORKERS = 256
_MIN_TASKS_PER_REQUESTED_WORKER = 8


class _InterruptedTask:
    """The result of a task whose worker died."""


def _call_and_catch[Result](function: Callable[[], Result]) -> Result | Exception:
    """Call `function`, and return its exception instead of raising it, so that users see no Ray traceback."""
    try:
        return function()
    except (FactoryError, OSError) as error:
        return error
    except Exception:
        return RuntimeError(f"a worker failed:\n{traceback.format_exc()}")


class _TaskActor:
    """Creates a worker on first use, and runs pickled tasks on it.

    Ray restarts a dead actor and resends its tasks without limit, so a task that kills the actor would loop forever.
    A restarted actor therefore returns `_InterruptedTask` for those tasks, and the driver decides whether to retry.
    """

    def __init__(self, pickled_worker_factory: bytes, device: str) -> None:
        import ray

        self._pickled_worker_factory = pickled_worker_factory
        self._device = device
        self._worker: Callable[[Any], Any] | None = None
        self._creation_lock = threading.Lock()
        with warnings.catch_warnings(action="ignore"):  # Ray's own implementation of this property emits a warning
            is_restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self._resent_task_counter = threading.Semaphore(_CONCURRENT_TASKS_PER_WORKER if is_restarted else 0)

    def _run_task(self, pickled_task: bytes) -> Any:
        if self._resent_task_counter.acquire(blocking=False):
            return _InterruptedTask()
        with self._creation_lock:
            if self._worker is None:
                prepare_process(self._device)
                self._worker = pickle.loads(self._pickled_worker_factory)()
        return self._worker(pickle.loads(pickled_task))

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        return {"index": row["index"], "result": pickle.dumps(_call_and_catch(lambda: self._run_task(row["task"])))}


def _compute_pool_size(cluster: Cluster, slot_count: int, task_count: int) -> int:
    """Return the number of actors. Those beyond `slot_count` are the autoscaler's demand, and start as nodes join.

    Ray Data's own autoscaling pool is not used: it requests all nodes at once, and gets none if one is unavailable.
    """
    if cluster.requested_workers or cluster.pinned_node:
        return min(cluster.requested_workers or slot_count, task_count)
    scaled_size = min(
        _MAX_POOL_GROWTH_FACTOR * max(slot_count, 1),
        slot_count + _MAX_PENDING_WORKERS,
        task_count // _MIN_TASKS_PER_REQUESTED_WORKER,
    )
    return max(1, min(slot_count, task_count), scaled_size)


def _run_pool(
    cluster: Cluster, pool_size: int, pickled_worker_factory: bytes, pickled_tasks: dict[int, bytes]
) -> Generator[tuple[int, Any]]:
    """Yield the index and the result of each task. Stop early if Ray reports an actor or an object as lost."""
    import ray.data
    from ray.data.exceptions import ExecutionTimeoutError

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = CLUSTER_TIMEOUT_SECONDS
    # The constructor of `_TaskActor` builds no worker, so a death during it means that the node was lost.
    context.max_consecutive_actor_init_deaths = -1
    # A GPU worker encodes and uploads on several cores.
    cpu_count = cluster.compute_cpus_per_worker(max(1, cluster.count_worker_slots())) if cluster.uses_gpu else 1
    bundle = cluster.get_resource_bundle(cpu_count)
    pool = ray.data.ActorPoolStrategy(
        size=pool_size,
        max_tasks_in_flight_per_actor=_CONCURRENT_TASKS_PER_WORKER,
        max_concurrent_calls_per_actor=_CONCURRENT_TASKS_PER_WORKER,
        enable_true_multi_threading=True,
    )
    items = [{"index": index, "task": task} for index, task in pickled_tasks.items()]
    rows = ray.data.from_items(items, override_num_blocks=len(items)).map(
        _TaskActor,  # type: ignore[arg-type]
        fn_constructor_args=(pickled_worker_factory, cluster.device),
        compute=pool,
        num_cpus=bundle["CPU"],
        num_gpus=bundle["GPU"],
        label_selector=cluster.get_label_selector() or None,
    )
    errors = ray.exceptions
    try:
        with contextlib.suppress(errors.RayActorError, errors.OutOfMemoryError, errors.ObjectLostError):
            for batch in rows.iter_batches(batch_size=None, prefetch_batches=0):
                yield from zip(batch["index"].tolist(), map(pickle.loads, batch["result"].tolist()), strict=True)
    except ExecutionTimeoutError:
        raise FactoryError(
            f"no task finished for {CLUSTER_TIMEOUT_SECONDS / 60:.0f} minutes, and the cluster has "
            f"{cluster.count_worker_slots():,} {cluster.resource_name}s: see `ray status`, "
            "then run the same command again"
        ) from None


class _LostTaskCounter:
    """Counts the tasks lost since the last finished one, so that scattered worker deaths never end a long job."""

    def __init__(self) -> None:
        self._lost_count = 0

    def reset(self) -> None:
        self._lost_count = 0

    def record_losses(self, lost_count: int, in_flight_count: int) -> None:
        """Add `lost_count` tasks. Raise once the pool has lost its `in_flight_count` tasks too many times."""
        if not self._lost_count:
            log.info("A worker died. Its tasks will be run again.")
        self._lost_count += lost_count
        if self._lost_count >= MAX_CONSECUTIVE_WORKER_FAILURES * in_flight_count:
            raise FactoryError(
                f"workers died {MAX_CONSECUTIVE_WORKER_FAILURES} times in a row, most likely out of memory: "
                "lower --workers and run the same command again"
            )


def _should_grow_pool(
    cluster: Cluster, pool_size: int, initial_slot_count: int, slot_count: int, pending_count: int
) -> bool:
    """Return whether the cluster has grown to hold the entire pool, and a new pool would be at least twice as large."""
    if slot_count < pool_size or slot_count <= initial_slot_count:
        return False
    return _compute_pool_size(cluster, slot_count, pending_count // _CONCURRENT_TASKS_PER_WORKER) >= 2 * pool_size


def run_tasks(cluster: Cluster, worker_factory: Callable[[], Any], tasks: Sequence[Any]) -> Iterator[Any]:
    """Run every task at least once. On Ray, a worker runs two tasks concurrently.

    A new pool takes over the pending tasks when the cluster has outgrown the current one, or when tasks were lost.

    Args:
        cluster: Where the workers run.
        worker_factory: A picklable function that creates a worker, which is a thread-safe function of one task.
        tasks: Picklable tasks that are safe to repeat.

    Yields:
        The result of each task exactly once, in any order.

    Raises:
        FactoryError: A task raised it, workers die repeatedly, or the cluster lacks the resources.
    """
    if not cluster.uses_ray:
        yield from map(worker_factory(), tasks)
        return
    pending_tasks = dict(enumerate(map(pickle.dumps, tasks)))
    pickled_worker_factory = pickle.dumps(worker_factory)
    lost_tasks = _LostTaskCounter()
    if pending_tasks:
        wait_for_capacity(cluster)
    with ClusterMonitor(cluster) as monitor:
        while pending_tasks:
            initial_slot_count = cluster.count_worker_slots()
            pool_size = _compute_pool_size(cluster, initial_slot_count, len(pending_tasks))
            in_flight_count = min(len(pending_tasks), _CONCURRENT_TASKS_PER_WORKER * pool_size)
            has_results = False
            results = _run_pool(cluster, pool_size, pickled_worker_factory, dict(pending_tasks))
            with contextlib.closing(results):
                for index, result in results:
                    has_results = True
                    if isinstance(result, Exception):
                        raise result
                    if isinstance(result, _InterruptedTask):
                        lost_tasks.record_losses(1, in_flight_count)
                        continue
                    del pending_tasks[index]
                    lost_tasks.reset()
                    yield result
                    if _should_grow_pool(
                        cluster, pool_size, initial_slot_count, monitor.slot_count, len(pending_tasks)
                    ):
                        break
            if not has_results:
                lost_tasks.record_losses(in_flight_count, in_flight_count)


class _SerializedWorker:
    """Wraps a worker so that it runs one (index, task) pair at a time, and returns (index, result)."""

    def __init__(self, worker_factory: Callable[[], Any]) -> None:
        self._worker = worker_factory()
        self._lock = threading.Lock()

    def __call__(self, indexed_task: tuple[int, Any]) -> tuple[int, Any]:
        index, task = indexed_task
        with self._lock:
            return index, self._worker(task)


def map_tasks(cluster: Cluster, worker_factory: Callable[[], Any], tasks: Sequence[Any], unit: str) -> list[Any]:
    """Run tasks as `run_tasks` does, on workers that need not be thread-safe, and log the progress.

    Args:
        cluster: Where the workers run.
        worker_factory: A picklable function that creates a worker, which is a function of one task.
        tasks: Picklable tasks that are safe to repeat.
        unit: The plural noun for the tasks in progress lines.

    Returns:
        The results, in the order of `tasks`.

    Raises:
        FactoryError: As for `run_tasks`.
    """
    progress = ProgressLogger(len(tasks), unit)
    if cluster.thread_count > 1:
        get_thread_worker = functools.cache(lambda thread_id: worker_factory())
        with ThreadPoolExecutor(cluster.thread_count) as pool:
            ordered_results = pool.map(lambda task: get_thread_worker(threading.get_ident())(task), tasks)
            return list(progress.track_items(ordered_results))
    results = {}
    serialized_factory = functools.partial(_SerializedWorker, worker_factory)
    for index, result in run_tasks(cluster, serialized_factory, list(enumerate(tasks))):
        results[index] = result
        progress.advance(1)
    return [results[index] for index in range(len(tasks))]


def _call_on_device(device: str, pickled_function: bytes) -> Any:
    def call_function() -> Any:
        prepare_process(device)
        return pickle.loads(pickled_function)(device)

    return _call_and_catch(call_function)


def run_on_every_node[Result](cluster: Cluster, function: Callable[[str], Result]) -> list[Result]:
    """Call a function once on each node that could hold a worker, without waiting for other jobs.

    Args:
        cluster: The nodes.
        function: A picklable function of the device, which is "cpu" on a node whose GPUs are all busy.

    Returns:
        One result per node.

    Raises:
        FactoryError: `function` failed on a node, or the cluster has no eligible node.
    """
    if not cluster.uses_ray:
        return [function(cluster.device)]
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    if not cluster.count_worker_slots():
        wait_for_capacity(cluster)
    nodes = cluster.list_eligible_nodes()
    remote_function = ray.remote(num_cpus=0)(_call_on_device)
    pickled_function = pickle.dumps(function)
    with contextlib.ExitStack() as stack:
        pinned_clusters = [replace(cluster, pinned_node=node) for node in nodes]
        groups = [
            stack.enter_context(reserve_placement_group(pinned_cluster, 1)) if cluster.uses_gpu else None
            for pinned_cluster in pinned_clusters
        ]
        result_refs = []
        for pinned_cluster, group in zip(pinned_clusters, groups, strict=True):
            if group and group.wait(_GPU_RESERVATION_TIMEOUT_SECONDS):
                task = remote_function.options(num_gpus=1, scheduling_strategy=PlacementGroupSchedulingStrategy(group))
                result_refs.append(task.remote("cuda", pickled_function))
            else:
                task = remote_function.options(label_selector=pinned_cluster.get_label_selector())
                result_refs.append(task.remote("cpu", pickled_function))
        results: list[Any] = ray.get(result_refs)
    for node, result in zip(nodes, results, strict=True):
        if isinstance(result, Exception):
            raise FactoryError(f"on the node {node.name}: {result}")
    return results
