"""`ShardStream`: shuffled, verified samples from one or more datasets. Importing it loads neither Ray nor `models`."""

import dataclasses
import functools
import hashlib
import itertools
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import webdataset as wds
from webdataset.compat import FluidInterface

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.cache import ShardCache
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.labels import count_class_labels
from fpfactory.dataset.partition import Partition, find_accelerate_callers, find_callers, get_worker_position
from fpfactory.dataset.progress import IterationPosition, IterationTracker
from fpfactory.dataset.shuffle_order import ShuffleOrder
from fpfactory.dataset.stages import count_batches, count_stage_outputs, is_buffering_stage
from fpfactory.dataset.window_reader import WindowReader
from fpfactory.storage import Store, StoreLocation

_REPETITION_EPOCH_STRIDE = 1 << 32  # the epoch offset between repetitions within one pass, as under `with_epoch`


def _check_datasets(datasets: list[Dataset], requires_truth: bool) -> None:
    if len({(dataset.manifest.frame, dataset.manifest.dpi) for dataset in datasets}) != 1:
        frames = ", ".join(
            f"{dataset.store} is {dataset.manifest.frame} at {dataset.manifest.dpi} dpi" for dataset in datasets
        )
        raise FactoryError(f"a stream needs datasets of one size and dpi: {frames or 'none was given'}")
    for dataset in datasets:
        if requires_truth and not dataset.manifest.truth:
            raise FactoryError(f"{dataset.store} has no truth: generate it with --truth")


class ShardStream(wds.DataPipeline, FluidInterface):
    """A torch `IterableDataset` of {"__key__", "image": uint8 [1, H, W], "label", "finger_id"}.

    Each pass over it is a new epoch, in a new order. It is a webdataset pipeline, so `.map`, `.to_tuple` and
    `.batched` work on it.

    Args:
        data: one dataset's path or URI, or several to mix.
        batch_size: each rank gets the same whole number of batches of this size in every epoch.
        truth: whether to add "mask", "orientation", "clean", "warp", "minutiae", "cores", "deltas" and "pose".
        labels: the names of further labels to add.
        members: the names of members to add, decoded.
        epochs: the number of epochs in one pass, or None for an endless pass.
        start: the number of batches that this rank has already consumed, over all epochs.
        seed: the seed of the shuffle.
        window: the number of shards that are open and shuffled together.
        together: the number of consecutive samples, mostly of one finger, that stay adjacent, for pairwise losses.
        cache: a directory in which to cache shards from S3.
        cache_bytes: the size limit of `cache`.
        rank, world_size: by default those of torch's process group when a pass begins.

    Attributes:
        datasets: the opened datasets.
        classes: the number of distinct fingers. Every "label" is below it.

    Raises:
        FactoryError: if the datasets differ in size or dpi, lack the requested truth, or an argument is out of range.
    """

    def __init__(
        self,
        data: StoreLocation | Dataset | Sequence[StoreLocation | Dataset],
        *,
        batch_size: int = 1,
        truth: bool = False,
        labels: Sequence[str] = (),
        members: Sequence[str] = (),
        epochs: int | None = 1,
        start: int = 0,
        seed: int = 0,
        window: int = 8,
        together: int = 1,
        cache: str | os.PathLike[str] | None = None,
        cache_bytes: int = 20 << 30,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        sources = [data] if isinstance(data, str | os.PathLike | Store | Dataset) else data
        self.datasets = [source if isinstance(source, Dataset) else Dataset(source) for source in sources]
        _check_datasets(self.datasets, truth)
        if min(batch_size, window, together, 1 if epochs is None else epochs) < 1 or min(start, seed) < 0:
            raise FactoryError("a stream needs batch_size, window, together and epochs ≥ 1, and start and seed ≥ 0")
        sample_counts = [shard.nsamples for dataset in self.datasets for shard in dataset.manifest.shardlist]
        self._single_rank_order = ShuffleOrder(sample_counts, seed, batch_size, window, 0, 1, together)
        self._rank = rank
        self._world_size = world_size
        self._start = start
        self._epochs = epochs
        data_description = json.dumps([[dataset.manifest.recipe_hash for dataset in self.datasets], sample_counts])
        settings = {
            "data": hashlib.sha256(data_description.encode()).hexdigest()[:16],
            "batch_size": int(batch_size),
            "epochs": epochs and int(epochs),
            "start": int(start),
            "seed": int(seed),
            "window": int(window),
            "together": int(together),
            "world_size": world_size and int(world_size),
        }
        self._progress = IterationTracker(settings, epochs or 1)
        if rank is not None and world_size is not None:
            self._create_order(Partition())  # validates `rank` and `world_size`
        shard_cache = ShardCache(cache, cache_bytes) if cache else None
        self._reader = WindowReader(self.datasets, shard_cache, truth, labels, members)
        self.classes = count_class_labels(self._reader.class_labels)
        super().__init__(self._reader)

    def _create_order(self, partition: Partition) -> ShuffleOrder:
        rank = partition.rank if self._rank is None else self._rank
        world_size = partition.world_size if self._world_size is None else self._world_size
        if partition.is_prepared and (rank, world_size) != (0, 1):
            raise FactoryError("accelerator.prepare partitions the stream itself: omit rank and world_size")
        if not 0 <= rank < world_size:
            raise FactoryError(f"a stream needs 0 ≤ rank < world_size, but rank={rank} and world_size={world_size}")
        return dataclasses.replace(
            self._single_rank_order,
            rank=rank,
            world_size=world_size,
            batch_size=self._single_rank_order.batch_size * partition.batch_multiplier,
            step_multiple=partition.step_multiplier,
        )

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches that each rank of the current process group gets in an epoch."""
        partition = self._progress.get_partition()
        return self._create_order(partition).steps_per_epoch // partition.step_multiplier

    def _get_initial_epoch(self) -> int:
        return self._start // self.steps_per_epoch if self._epochs == 1 else 0

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass. Later passes continue from it.

        Args:
            epoch: counted from 0.

        Raises:
            FactoryError: if `epoch` is negative.
        """
        if epoch < 0:
            raise FactoryError(f"set_epoch needs epoch ≥ 0, but epoch={epoch}")
        # Accelerate's __iter__ passes its own counter, which starts at 0 in a resumed run and ignores a partial pass.
        if all(method_name != "__iter__" for _, method_name in find_accelerate_callers()):
            self._progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return this process's position, as torchdata's `StatefulDataLoader` requires."""
        return self._progress.get_state(self._get_initial_epoch())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass continue from a saved position, without decoding the earlier samples.

        Args:
            state_dict: the result of `state_dict` on any rank.

        Raises:
            FactoryError: if it was saved with other settings. The next pass checks the rank and worker counts.
        """
        self._progress.load_state(state_dict)

    def __bool__(self) -> bool:
        return True  # otherwise `bool` calls __len__, which an endless stream refuses

    def _count_worker_outputs(self, order: ShuffleOrder, worker_index: int, worker_count: int) -> int:
        if self._epochs is None:
            raise TypeError("a ShardStream with epochs=None has no len()")
        count = len(range(worker_index, self._epochs * order.steps_per_epoch, worker_count)) * order.batch_size
        for stage in self.pipeline[1:]:
            count = count_stage_outputs(stage, count)
        if self.repetitions != 1 and self.nsamples > 0:
            return min(count * self.repetitions, self.nsamples)
        if self.repetitions == sys.maxsize:
            raise TypeError("a ShardStream with .repeat() has no len()")
        return count * self.repetitions

    def __len__(self) -> int:
        """Return the number of items that this rank gets in a complete pass.

        Raises:
            TypeError: if the stream is endless, or a stage such as `.select` makes the number unknown.
        """
        partition = self._progress.get_partition()
        order = self._create_order(partition)
        loader, _ = next(find_callers("DataLoader"), (None, None))
        if loader is None or loader.num_workers < 2:
            return self._count_worker_outputs(order, 0, 1)
        # Each worker may end with a partial batch. Lightning stops at len(loader), which must include all of them.
        batch_size = (loader.batch_size or 1) * partition.batch_multiplier
        output_counts = (
            self._count_worker_outputs(order, index, loader.num_workers) for index in range(loader.num_workers)
        )
        return batch_size * sum(count_batches(count, batch_size, loader.drop_last) for count in output_counts)

    def _read_repetitions(self, partition: Partition, position: IterationPosition) -> Iterator[Any]:
        """Yield what `DataPipeline.iterator` would, starting at `position`."""
        order = self._create_order(partition)
        initial_epoch = self._get_initial_epoch()
        while position.repetition < self.repetitions:
            epoch = position.epoch + position.repetition * _REPETITION_EPOCH_STRIDE
            start_step = (
                self._start * partition.step_multiplier if epoch == initial_epoch else epoch * order.steps_per_epoch
            )
            stop_epoch = None if self._epochs is None else epoch + self._epochs
            windows = order.iter_windows(start_step, stop_epoch, *get_worker_position(), position.sample_count)
            is_empty = position.sample_count == 0
            for item in wds.DataPipeline(functools.partial(self._reader, windows, position), *self.pipeline[1:]):
                is_empty = False
                yield item
            if is_empty:
                return
            position.repetition += 1
            position.sample_count = 0

    def _read_items(self, partition: Partition, position: IterationPosition) -> Iterator[Any]:
        if position.sample_count and any(map(is_buffering_stage, self.pipeline[1:])):
            raise FactoryError(
                "a stream with .shuffle, .unbatched or .unlisted cannot resume within an epoch, because its buffer "
                "is not saved: remove the stage (the window argument controls shuffling)"
            )
        is_limited = self.repetitions != 1 and self.nsamples > 0
        remaining_count = max(0, self.nsamples - position.output_count) if is_limited else None
        return itertools.islice(self._read_repetitions(partition, position), remaining_count)

    def __iter__(self) -> Iterator[Any]:
        return self._progress.begin_pass(self._read_items, self._get_initial_epoch())
