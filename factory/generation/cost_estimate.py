"""The `plan` command: a recipe's time and storage, extrapolated from a trial on every node."""

import datetime
import functools
import io
import os
import statistics
import time
import uuid
from typing import NamedTuple

from pydantic import BaseModel

from fpfactory.cluster.data import run_on_every_node
from fpfactory.cluster.session import connect_cluster, get_cluster_address
from fpfactory.config.recipes import ComputeConfig
from fpfactory.dataset.models import list_user_model_stores
from fpfactory.dataset.packing import encode_and_pack
from fpfactory.generation.job import create_sample_source, prepare_generation
from fpfactory.generation.plan import GenerationPlan
from fpfactory.generation.recipe import GenerateRecipe
from fpfactory.runtime.process import get_codec_thread_count, use_single_torch_thread
from fpfactory.runtime.progress import format_count, log
from fpfactory.storage import Store

_MIN_TRIAL_SECONDS = 1.0
_MAX_WARM_UP_SECONDS = 10.0  # a longer first round is used as the measurement
_MAX_PROBE_BYTES = 64 << 20  # enough to fill every stream of an upload
_EXTRA_REQUESTS_PER_SHARD = 2  # beside the tar's upload: an existence check, and the write of its index


class CostEstimate(BaseModel):
    """The cost of completing a dataset. `identities` to `requests` count only what is still missing."""

    identities: int
    images: int
    shards: int
    bytes: int
    requests: int
    workers: int
    device: str
    nodes_checked: int
    images_per_second: float  # of one worker: the slower of its rendering and its uploading, which overlap
    upload_bytes_per_second: float  # of one worker
    seconds: float

    def format_summary(self) -> str:
        workers = format_count(self.workers, f"{self.device} worker")
        return (
            f"To make: {format_count(self.identities, 'finger')}, {format_count(self.images, 'image')}, "
            f"{format_count(self.shards, 'shard')}\n"
            f"Storage: {self.bytes / 1e9:,.2f} GB in {self.requests:,} requests\n"
            f"Time: {datetime.timedelta(seconds=round(self.seconds))} on {workers} "
            f"at {self.images_per_second:,.1f} images/s each, start-up aside\n"
            f"Upload: {self.upload_bytes_per_second / 1e6:,.1f} MB/s for each worker, counted in that time\n"
            f"Checked on {format_count(self.nodes_checked, 'node')}: the models load, and the output can be written"
        )


class _NodeTrial(NamedTuple):
    device: str
    render_seconds_per_finger: float
    bytes_per_finger: float
    upload_seconds_per_byte: float


def _measure_upload_seconds_per_byte(output_store: Store, shard_bytes: float) -> float:
    """Time the upload of a probe file of up to `shard_bytes`, and delete it."""
    key = f".probe-{uuid.uuid4().hex}"
    probe = os.urandom(min(round(shard_bytes), _MAX_PROBE_BYTES))
    output_store.is_empty()  # the first request also creates the client and its connection
    start_time = time.perf_counter()
    output_store.write(key, probe)
    seconds = time.perf_counter() - start_time
    output_store.delete_file(key)
    return seconds / len(probe)


@use_single_torch_thread()
def _run_trial(plan: GenerationPlan, output_store: Store, shard_identities: int, device: str) -> _NodeTrial:
    """Double the finger count until rendering takes long enough to time. The first round is a warm-up."""
    render_fingers = create_sample_source(plan, device)
    finger_count = len(plan.generators)
    min_seconds = _MAX_WARM_UP_SECONDS
    while True:
        tar = io.BytesIO()
        start_time = time.perf_counter()
        encode_and_pack(render_fingers(range(finger_count)), plan.rendering.dpi, tar, get_codec_thread_count(device))
        seconds = time.perf_counter() - start_time
        if seconds > min_seconds:
            break
        min_seconds = _MIN_TRIAL_SECONDS
        finger_count *= 2
    bytes_per_finger = tar.tell() / finger_count
    upload_seconds_per_byte = _measure_upload_seconds_per_byte(output_store, bytes_per_finger * shard_identities)
    return _NodeTrial(device, seconds / finger_count, bytes_per_finger, upload_seconds_per_byte)


def estimate_generation_cost(recipe: GenerateRecipe) -> CostEstimate:
    """Estimate what `generate` would take to complete the dataset at `recipe.out`.

    Args:
        recipe: its `workers` or `gpus` may exceed what the cluster has now. Ray is used only to reach a cluster.

    Returns:
        The estimate.

    Raises:
        FactoryError: if the recipe is invalid, or a node cannot load the models or write the output.
    """
    plan, builder = prepare_generation(recipe)
    shard_sizes = [len(span.identities) for span in builder.missing_spans]
    identity_count = sum(shard_sizes)
    max_shard_size = max(shard_sizes, default=0)
    single_worker = ComputeConfig(gpus=recipe.gpus and 1, ray=recipe.ray and bool(get_cluster_address()))
    with connect_cluster(single_worker, [builder.store, *list_user_model_stores(plan.all_models)]) as cluster:
        trials = run_on_every_node(cluster, functools.partial(_run_trial, plan, builder.store, max(max_shard_size, 1)))
        worker_count = recipe.workers or recipe.gpus or cluster.count_worker_slots()
        device_trials = [trial for trial in trials if trial.device == cluster.device]
        if not device_trials:
            log.info("The cluster's GPUs are busy, so these times are for its CPUs.")
            device_trials = trials
            cluster = cluster.to_cpu_cluster()
            worker_count = cluster.count_worker_slots()
    render_seconds_per_finger = statistics.mean(trial.render_seconds_per_finger for trial in device_trials)
    bytes_per_finger = statistics.mean(trial.bytes_per_finger for trial in device_trials)
    upload_seconds_per_byte = statistics.mean(trial.upload_seconds_per_byte for trial in device_trials)
    # Rendering and uploading overlap, except for one shard. These are seconds per finger.
    faster_seconds, slower_seconds = sorted([render_seconds_per_finger, bytes_per_finger * upload_seconds_per_byte])
    request_count = sum(
        _EXTRA_REQUESTS_PER_SHARD + builder.store.count_write_requests(round(shard_size * bytes_per_finger))
        for shard_size in shard_sizes
    )
    return CostEstimate(
        identities=identity_count,
        images=identity_count * plan.impressions,
        shards=len(shard_sizes),
        bytes=round(identity_count * bytes_per_finger),
        requests=request_count,
        workers=worker_count,
        device=cluster.resource_name,
        nodes_checked=len(trials),
        images_per_second=plan.impressions / slower_seconds,
        upload_bytes_per_second=1 / upload_seconds_per_byte,
        seconds=max(identity_count / worker_count, max_shard_size) * slower_seconds + max_shard_size * faster_seconds,
    )
