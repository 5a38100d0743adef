"""A stream's sample order. It is computed from shard sizes alone, so seeking reads no data."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class ShuffleWindow(NamedTuple):
    """The samples to read while a few shards are open."""

    shard_indices: np.ndarray  # [samples]: indices into the list of all shards
    row_indices: np.ndarray  # [samples]: rows of those shards' indexes


def _shuffle_groups(group_ids: np.ndarray, seed: list[int]) -> np.ndarray:
    """Return a permutation that keeps equal `group_ids` adjacent. The ids must be consecutive from 0."""
    return np.argsort(np.random.default_rng(seed).permutation(group_ids.max() + 1)[group_ids], kind="stable")


@dataclass(frozen=True)
class ShuffleOrder:
    """The order in which one rank reads samples.

    An epoch concatenates the shuffled shards, and splits that sequence into equal ranges, one for each rank. A rank's
    range is split into a segment for each DataLoader worker, and a segment is shuffled in windows. The sequence is
    cyclic, so a few samples repeat if the ranks' batches do not divide it.
    """

    shard_sample_counts: Sequence[int]
    seed: int
    batch_size: int
    shards_per_window: int
    rank: int
    world_size: int
    group_size: int = 1  # this many consecutive samples stay adjacent in the shuffle
    step_multiple: int = 1  # `steps_per_epoch` is rounded up to a multiple of this

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches that each rank gets in an epoch."""
        samples_per_multiple = self.world_size * self.batch_size * self.step_multiple
        return -(-sum(self.shard_sample_counts) // samples_per_multiple) * self.step_multiple

    def _list_shard_slices(self, epoch: int, start: int, stop: int) -> list[tuple[int, int, int]]:
        """Return (shard index, start row, stop row) for the samples `start` to `stop` of the epoch's sequence."""
        shard_order = np.random.default_rng([self.seed, epoch]).permutation(len(self.shard_sample_counts)).tolist()
        shard_slices = []
        offset = 0
        for shard_index in itertools.cycle(shard_order):
            if offset >= stop:
                break
            sample_count = self.shard_sample_counts[shard_index]
            if offset + sample_count > start:
                shard_slices.append((shard_index, max(start - offset, 0), min(stop - offset, sample_count)))
            offset += sample_count
        return shard_slices

    def _shuffle_rows(self, epoch: int, shard_index: int) -> np.ndarray:
        group_ids = np.arange(self.shard_sample_counts[shard_index]) // self.group_size
        return _shuffle_groups(group_ids, [self.seed, epoch, 1, shard_index])

    def _shuffle_window(self, epoch: int, shard_slices: list[tuple[int, int, int]], seed: list[int]) -> ShuffleWindow:
        shard_indices = np.concatenate([np.full(stop - start, index) for index, start, stop in shard_slices])
        row_indices = np.concatenate(
            [self._shuffle_rows(epoch, index)[start:stop] for index, start, stop in shard_slices]
        )
        group_keys = row_indices // self.group_size * len(self.shard_sample_counts) + shard_indices
        _, group_ids = np.unique(group_keys, return_inverse=True)
        permutation = _shuffle_groups(group_ids, seed)
        return ShuffleWindow(shard_indices[permutation], row_indices[permutation])

    def _iter_segment_windows(
        self, epoch: int, segment_index: int, segment_count: int, skip_count: int
    ) -> Iterator[ShuffleWindow]:
        segment_lengths = [
            len(range(index, self.steps_per_epoch, segment_count)) * self.batch_size
            for index in range(segment_index + 1)
        ]
        segment_start = self.rank * self.steps_per_epoch * self.batch_size + sum(segment_lengths[:-1])
        shard_slices = self._list_shard_slices(epoch, segment_start, segment_start + segment_lengths[-1])
        window_count = -(-len(shard_slices) // self.shards_per_window)
        for window_index in range(window_count):  # of equal size, so that the last is not a single shard
            start_index = window_index * len(shard_slices) // window_count
            stop_index = (window_index + 1) * len(shard_slices) // window_count
            window_slices = shard_slices[start_index:stop_index]
            sample_count = sum(stop - start for _, start, stop in window_slices)
            if skip_count < sample_count:
                window = self._shuffle_window(epoch, window_slices, [self.seed, epoch, 2, segment_start, window_index])
                yield ShuffleWindow(window.shard_indices[skip_count:], window.row_indices[skip_count:])
            skip_count = max(0, skip_count - sample_count)

    def iter_windows(
        self, start_step: int, stop_epoch: int | None, worker_index: int, worker_count: int, skip_count: int = 0
    ) -> Iterator[ShuffleWindow]:
        """Yield the windows of one DataLoader worker.

        A DataLoader polls its workers round-robin, so each worker serves every `worker_count`-th step.

        Args:
            start_step: the rank's first step, counted over all epochs.
            stop_epoch: the first epoch that is not read, or None for no limit.
            worker_index: the index of this worker.
            worker_count: the number of workers of this rank.
            skip_count: the number of this worker's first samples to omit.
        """
        step = start_step + worker_index
        while stop_epoch is None or step // self.steps_per_epoch < stop_epoch:
            epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
            step_count = len(range(step_in_epoch, self.steps_per_epoch, worker_count))
            if skip_count < step_count * self.batch_size:
                step_in_segment, segment_index = divmod(step_in_epoch, worker_count)
                segment_skip_count = step_in_segment * self.batch_size + skip_count
                yield from self._iter_segment_windows(epoch, segment_index, worker_count, segment_skip_count)
            skip_count = max(0, skip_count - step_count * self.batch_size)
            step += step_count * worker_count
