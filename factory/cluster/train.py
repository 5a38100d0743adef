"""Running one training function on every worker of a Ray Train group."""

import contextlib
import logging
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from fpfactory.cluster.monitor import (
    AUTOSCALER_GRACE_SECONDS,
    CLUSTER_TIMEOUT_SECONDS,
    find_available_cpus_per_worker,
    select_worker_count,
    wait_for_capacity,
)
from fpfactory.cluster.resources import Cluster
from fpfactory.core.errors import FactoryError
from fpfactory.runtime.process import check_gpu_support, prepare_process
from fpfactory.runtime.progress import configure_stderr_logging, log
from fpfactory.storage import Store

MAX_GROUP_RESTARTS = 3  # restarts of the group with no new checkpoint in between
# The other ranks wait in a collective while rank 0 validates or exports. NCCL's default is 10 minutes, and Ray's 30.
# A dead worker does not depend on this timeout: Ray Train's health check detects it.
COLLECTIVE_TIMEOUT = timedelta(hours=24)
# Ray Train passes a worker's exception to the driver as text, which is searched for these markers.
_USER_ERROR_MARKER = "fpfactory-user-error:"
_RESIZE_MARKER = "fpfactory-resize"

ReportCallback = Callable[[dict[str, float], Store | None], None]
"""Takes the metrics and the directory of a new checkpoint, if any. Every worker must call it equally often."""


def skip_report(metrics: dict[str, float], checkpoint_store: Store | None) -> None:
    """Discard the report. This is the `ReportCallback` of a run without Ray."""


@dataclass(frozen=True)
class WorkerGroupSpec:
    """A distributed training run.

    Args:
        train_function: Called in each worker with its device and a report callback, inside a torch process group.
        store: The run directory.
        allowed_worker_counts: The group sizes that `train_function` supports.
        get_checkpoint_step: Returns the step of the latest checkpoint.
    """

    train_function: Callable[[str, ReportCallback], None]
    store: Store
    allowed_worker_counts: Sequence[int]
    get_checkpoint_step: Callable[[], int]


@dataclass(frozen=True)
class _TrainWorker:
    """The callable that each Ray Train worker runs."""

    cluster: Cluster
    group: WorkerGroupSpec
    bundle: dict[str, float]  # the resources that one worker reserves
    rendezvous_uri: str | None  # on a private Ray, the file:// URI that initializes the process group

    def _can_grow_group(self, worker_count: int) -> bool:
        """Return whether the resources for a larger group than `worker_count` are available now."""
        import ray

        if max(self.group.allowed_worker_counts) == worker_count:
            return False
        resource_name = self.cluster.resource_name
        capacity = worker_count * self.bundle[resource_name] + ray.available_resources().get(resource_name, 0)
        target_count = select_worker_count(self.group.allowed_worker_counts, self.cluster.count_worker_slots())
        return worker_count < target_count <= capacity

    def _report_metrics(self, metrics: dict[str, float], checkpoint_store: Store | None) -> None:
        import ray.train

        from fpfactory.cluster.run_filesystem import get_filesystem_path

        context = ray.train.get_context()
        checkpoint = None
        if checkpoint_store and context.get_world_rank() == 0:
            checkpoint = ray.train.Checkpoint(
                get_filesystem_path(checkpoint_store), context.get_storage().storage_filesystem
            )
        ray.train.report(metrics, checkpoint, checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD)
        if checkpoint and self._can_grow_group(context.get_world_size()):
            raise RuntimeError(_RESIZE_MARKER)

    def __call__(self) -> None:
        import ray.train.torch
        import torch

        device = str(ray.train.torch.get_device())
        if self.cluster.uses_gpu:  # a worker also sees the GPUs of the other workers on its node
            check_gpu_support(device)
        if self.rendezvous_uri:
            context = ray.train.get_context()
            backend = "nccl" if self.cluster.uses_gpu else "gloo"
            rank = context.get_world_rank()
            world_size = context.get_world_size()
            torch.distributed.init_process_group(
                backend, self.rendezvous_uri, timeout=COLLECTIVE_TIMEOUT, rank=rank, world_size=world_size
            )
        self.group.train_function(device, self._report_metrics)
        if self.rendezvous_uri:
            torch.distributed.destroy_process_group()


def _run_worker(worker: _TrainWorker) -> None:
    configure_stderr_logging()
    for name in ("ray.train", None):  # Ray Train makes the root logger print every report and credential lookup
        logging.getLogger(name).setLevel(logging.WARNING)
    try:
        prepare_process(worker.cluster.device)
        worker()
    except (FactoryError, OSError) as error:
        raise RuntimeError(f"{_USER_ERROR_MARKER}{' '.join(str(error).split())}") from None


def _create_tune_callbacks() -> list[Any]:
    """Return the callback that forwards reports to Tune, if this is a Tune trial."""
    from ray.tune.integration.ray_train import TuneReportCallback

    try:
        return [TuneReportCallback()]
    except RuntimeError:
        return []


def _run_trainer(cluster: Cluster, group: WorkerGroupSpec, worker_count: int, scratch_directory: str) -> None:
    import ray.train
    import ray.train.torch

    from fpfactory.cluster.private_group import NoProcessGroupConfig
    from fpfactory.cluster.run_filesystem import create_run_filesystem, get_filesystem_path

    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.5"
    os.environ.setdefault("RAY_TRAIN_ENABLE_STATE_TRACKING", "0" if cluster.is_private else "1")  # for the dashboard
    os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")  # a process whose warnings nothing here reads
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    bundle = cluster.get_resource_bundle(find_available_cpus_per_worker(cluster, worker_count))
    worker = _TrainWorker(cluster, group, bundle, f"file://{scratch_directory}/group" if cluster.is_private else None)
    parent_path, _, run_name = get_filesystem_path(group.store).rpartition("/")
    config_class = NoProcessGroupConfig if cluster.is_private else ray.train.torch.TorchConfig
    trainer = ray.train.torch.TorchTrainer(
        lambda: _run_worker(worker),  # not a config, which Ray would show in its logs and its dashboard
        torch_config=config_class(timeout_s=int(COLLECTIVE_TIMEOUT.total_seconds())),
        scaling_config=ray.train.ScalingConfig(  # type: ignore[call-arg]
            num_workers=worker_count,
            use_gpu=cluster.uses_gpu,
            resources_per_worker=bundle,
            label_selector=cluster.get_label_selector() or None,
        ),
        run_config=ray.train.RunConfig(  # type: ignore[call-arg]
            name=run_name,
            storage_path=parent_path or ".",
            storage_filesystem=create_run_filesystem(group.store),
            callbacks=_create_tune_callbacks(),
            logging_config=ray.train.LoggingConfig(log_level="CRITICAL"),
        ),
    )
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Ray Train does not restore the handler
            stack.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        try:
            trainer.fit()
        except SystemExit:  # on Ctrl-C, Ray Train exits with status 0
            raise KeyboardInterrupt from None


def run_worker_group(cluster: Cluster, group: WorkerGroupSpec) -> None:
    """Run training on the largest allowed group, and restart it when a worker dies or a larger group fits.

    Restarts are counted here, because Ray's FailureConfig also retries user errors and never resets its count.

    Args:
        cluster: Where the workers run.
        group: The training run.

    Raises:
        FactoryError: A worker raised a `FactoryError` or an `OSError`, or the cluster lacks the resources.
        ray.train.WorkerGroupError: The group still fails after `MAX_GROUP_RESTARTS` restarts with no new checkpoint.
    """
    if not cluster.uses_ray:
        group.train_function(cluster.device, skip_report)
        return
    import ray.train

    failure_count = 0
    checkpoint_step = group.get_checkpoint_step()
    grace_seconds = AUTOSCALER_GRACE_SECONDS
    while True:
        worker_count = wait_for_capacity(cluster, group.allowed_worker_counts, grace_seconds)
        grace_seconds = CLUSTER_TIMEOUT_SECONDS  # an autoscaler is slow to replace a node that has died
        try:
            with tempfile.TemporaryDirectory(prefix="fpfactory-") as scratch_directory:
                _run_trainer(cluster, group, worker_count, scratch_directory)
            return
        except ray.train.WorkerGroupError as error:
            if _USER_ERROR_MARKER in str(error):
                raise FactoryError(str(error).rpartition(_USER_ERROR_MARKER)[2].splitlines()[0]) from None
            previous_step = checkpoint_step
            checkpoint_step = group.get_checkpoint_step()
            failure_count = 1 if checkpoint_step > previous_step else failure_count + 1
            if failure_count > MAX_GROUP_RESTARTS:
                raise
            cause = "More workers fit now" if _RESIZE_MARKER in str(error) else "A worker failed"
            log.info(f"{cause}. Restarting from the last checkpoint.")
