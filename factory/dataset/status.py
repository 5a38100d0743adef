"""The `status` command: a dataset's progress, computed from its stored files alone."""

import datetime
import time
from typing import Literal

from pydantic import BaseModel

from fpfactory.config.recipes import ConfigModel
from fpfactory.core.errors import FactoryError
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.integrity import find_integrity_faults
from fpfactory.dataset.layout import load_shard_spans
from fpfactory.dataset.manifest import get_damage_marker_key, get_index_key, get_shard_key, load_latest_manifest
from fpfactory.storage import open_store

_RATE_WINDOW_SHARDS = 200  # the rate is measured over this many of the latest shards

# A job is stalled when its idle time exceeds both of these.
_MIN_STALL_SECONDS = 300
_STALL_INTERVAL_COUNT = 5  # in mean intervals between shards

_DatasetState = Literal["finished", "running", "stalled", "damaged"]


class StatusRecipe(ConfigModel):
    dataset: str
    """The dataset's path or URI."""


def _format_duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


class DatasetStatus(BaseModel):
    state: _DatasetState
    shards: int
    shards_done: int
    missing_shards: list[int]
    identities: int
    identities_done: int
    identities_per_second: float | None
    seconds_left: float | None
    seconds_idle: float

    def format_summary(self) -> str:
        """Return the text that `status` prints."""
        lines = [
            f"{self.state}: {self.shards_done:,} of {self.shards:,} shards done, {len(self.missing_shards):,} missing; "
            f"{self.identities_done:,} of {self.identities:,} fingers"
        ]
        if self.state == "damaged":
            lines.append("Some files are missing or altered: run `verify --repair`.")
        if self.state == "stalled":
            idle_time = _format_duration(self.seconds_idle)
            lines.append(f"Nothing was written for {idle_time}: run the same command again to resume.")
        if self.state in ("running", "stalled") and self.identities_per_second and self.seconds_left is not None:
            remaining_time = _format_duration(self.seconds_left)
            lines.append(f"{self.identities_per_second:,.1f} fingers/s, {remaining_time} left at that rate")
        return "\n".join(lines)


def get_dataset_status(recipe: StatusRecipe) -> DatasetStatus:
    """Compute a dataset's progress from file sizes and modification times, without reading a shard.

    Args:
        recipe: names the dataset, which may be unfinished.

    Returns:
        Its state, counts and rate.

    Raises:
        FactoryError: if the location has neither a manifest nor a layout.
    """
    store = open_store(recipe.dataset)
    manifest = load_latest_manifest(store)
    spans = load_shard_spans(store, manifest)
    if not spans:
        if store.list_file_sizes("shards"):
            raise FactoryError(f"{store} has shards, but no manifest or layout: run its job again")
        raise FactoryError(f"no dataset has been started at {store}")
    damage_markers = store.list_file_sizes("damaged")
    files = store.list_files("layout") | store.list_files("shards") | store.list_files("index")
    published_sizes = {shard.url: shard.filesize for shard in manifest.shardlist} if manifest else {}

    completions = []  # (time, identity count) of each finished shard
    missing_shards = []
    for span in spans:
        index_file = files.get(get_index_key(span.number))
        tar_file = files.get(get_shard_key(span.number))
        has_valid_tar = tar_file and published_sizes.get(get_shard_key(span.number), tar_file.size) == tar_file.size
        if index_file and has_valid_tar and get_damage_marker_key(span.number) not in damage_markers:
            completions.append((index_file.modified_time, len(span.identities)))
        else:
            missing_shards.append(span.number)
    identity_count = spans[-1].identities.stop
    finished_identity_count = sum(count for _, count in completions)

    recent_completions = sorted(completions)[-_RATE_WINDOW_SHARDS:]
    elapsed_seconds = recent_completions[-1][0] - recent_completions[0][0] if recent_completions else 0
    rate = sum(count for _, count in recent_completions[1:]) / elapsed_seconds if elapsed_seconds else None
    idle_seconds = max(0, time.time() - max((file.modified_time for file in files.values()), default=0))
    stall_seconds = max(
        _MIN_STALL_SECONDS, _STALL_INTERVAL_COUNT * elapsed_seconds / max(1, len(recent_completions) - 1)
    )
    is_published_shard_missing = bool(missing_shards) and missing_shards[0] < len(published_sizes)
    state: _DatasetState
    if manifest and (is_published_shard_missing or find_integrity_faults(Dataset(store, manifest))):
        state = "damaged"
    elif len(published_sizes) == len(spans):
        state = "finished"
    else:
        state = "stalled" if idle_seconds > stall_seconds else "running"
    return DatasetStatus(
        state=state,
        shards=len(spans),
        shards_done=len(completions),
        missing_shards=missing_shards,
        identities=identity_count,
        identities_done=finished_identity_count,
        identities_per_second=rate,
        seconds_left=(identity_count - finished_identity_count) / rate if rate else None,
        seconds_idle=idle_seconds,
    )
