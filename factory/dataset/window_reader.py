"""The source stage of `ShardStream`: it prefetches the shards of each shuffle window and reads their samples."""

import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, NamedTuple

import numpy as np

from fpfactory.dataset.batching import to_tensor_dict
from fpfactory.dataset.cache import ShardCache
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.labels import assign_class_labels
from fpfactory.dataset.progress import IterationPosition
from fpfactory.dataset.sample import IMAGE_MEMBER, Sample
from fpfactory.dataset.shards import get_sample_byte_ranges, parse_tar_fragment
from fpfactory.dataset.shuffle_order import ShuffleWindow
from fpfactory.storage.local import LocalStore

_INDEX_LABELS = ["identity", "impression", "finger_id"]
_PREFETCH_THREAD_COUNT = 4


class _OpenShard(NamedTuple):
    tar: IO[bytes]
    rows: list[tuple]  # `_INDEX_LABELS`, the image's offset and size, and the sample's start and stop offsets
    class_labels: np.ndarray  # of the shard's dataset, by identity


def _close_shard(future: Future[_OpenShard]) -> None:
    if not future.cancelled() and future.exception() is None:
        future.result().tar.close()


def _list_shard_indices(window: ShuffleWindow | None) -> list[int]:
    return np.unique(window.shard_indices).tolist() if window else []


class WindowReader:
    """Reads shuffle windows as tensor dicts. The copies of one pipeline share it.

    Args:
        datasets: the datasets. A window's shard indices refer to their concatenated shard lists.
        cache: the cache for shards that are not on local disk.
        truth, labels, members: as for `to_tensor_dict`.
    """

    def __init__(
        self,
        datasets: list[Dataset],
        cache: ShardCache | None,
        truth: bool,
        labels: Sequence[str],
        members: Sequence[str],
    ) -> None:
        self._datasets = datasets
        self._cache = cache
        self._truth = truth
        self._label_names = labels
        self._member_names = members
        self.class_labels = assign_class_labels(datasets)
        self._shards = [
            (dataset_index, shard)
            for dataset_index, dataset in enumerate(datasets)
            for shard in dataset.manifest.shardlist
        ]

    def _open_shard(self, shard_index: int) -> _OpenShard:
        dataset_index, shard = self._shards[shard_index]
        dataset = self._datasets[dataset_index]
        index = dataset.read_index(shard)
        columns = index.select([*_INDEX_LABELS, "offset", "size"]).to_pydict().values()
        rows = list(zip(*columns, *get_sample_byte_ranges(index, shard.filesize), strict=True))
        cache = None if isinstance(dataset.store, LocalStore) else self._cache
        tar = cache.open_shard(dataset, shard) if cache else dataset.open_shard(shard)
        return _OpenShard(tar, rows, self.class_labels[dataset_index])

    def _prefetch_shards(
        self, windows: Iterator[ShuffleWindow]
    ) -> Iterator[tuple[ShuffleWindow, dict[int, _OpenShard]]]:
        """Yield each window with its open shards, while those of the next window are fetched."""
        pool = ThreadPoolExecutor(_PREFETCH_THREAD_COUNT)
        futures: dict[int, Future[_OpenShard]] = {}

        def release_shards(shard_indices: set[int]) -> None:
            for shard_index in shard_indices:
                futures[shard_index].cancel()
                futures.pop(shard_index).add_done_callback(_close_shard)

        try:
            for window, next_window in itertools.pairwise(itertools.chain(windows, [None])):
                assert window is not None
                current_indices = _list_shard_indices(window)
                required_indices = current_indices + _list_shard_indices(next_window)
                release_shards(set(futures) - set(required_indices))
                for shard_index in required_indices:
                    if shard_index not in futures:
                        futures[shard_index] = pool.submit(self._open_shard, shard_index)
                yield window, {shard_index: futures[shard_index].result() for shard_index in current_indices}
        finally:
            release_shards(set(futures))
            pool.shutdown(wait=False)

    def _read_row(self, shard: _OpenShard, row_index: int) -> dict[str, Any]:
        *label_values, image_offset, image_size, start_offset, stop_offset = shard.rows[row_index]
        sample = Sample(dict(zip(_INDEX_LABELS, label_values, strict=True)), {})
        descriptor = shard.tar.fileno()
        if self._truth or self._label_names or self._member_names:
            fragment = os.pread(descriptor, stop_offset - start_offset, start_offset)
            (sample,) = parse_tar_fragment(fragment, f"{sample.key}.")
        else:
            sample = sample.with_contents({IMAGE_MEMBER: os.pread(descriptor, image_size, image_offset)})
        class_label = int(shard.class_labels[sample.identity])
        return to_tensor_dict(sample, class_label, self._truth, self._label_names, self._member_names)

    def __call__(self, windows: Iterator[ShuffleWindow], position: IterationPosition) -> Iterator[dict[str, Any]]:
        """Yield the samples of `windows`, and count them in `position.sample_count`."""
        for window, shards in self._prefetch_shards(windows):
            for shard_index, row_index in zip(window.shard_indices.tolist(), window.row_indices.tolist(), strict=True):
                position.sample_count += 1
                yield self._read_row(shards[shard_index], row_index)
