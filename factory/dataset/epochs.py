"""A shared-memory count of the passes over a torch dataset, whose copies DataLoader workers iterate."""

from typing import Any

import torch

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.partition import Partition, get_worker_position

MAX_LOADER_WORKERS = 1024
_MAX_LOCAL_RANKS = 32
_PASS_BITS = 32  # a slot is `loader_id << _PASS_BITS | pass_count`
_LOADER_ID_COUNT = 2**31 - 1
_NO_LOADER_ID = _LOADER_ID_COUNT  # matches no loader
_UNSET_EPOCH = -(2**63)


def _get_row_index(partition: Partition) -> int:
    return 1 + partition.process_rank % _MAX_LOCAL_RANKS if partition.process_count > 1 else 0


class EpochCounter:
    """Each worker has a slot in shared memory, with the last pass that it began and the id of its loader.

    The first worker of a pass starts a new one, and the others join it. A slot is one number, so no lock is needed.
    Ranks that were spawned or forked from one process share the memory, so each rank has a separate row of slots. Row 0
    counts the passes outside a process group, and the other rows continue from it.

    Args:
        epochs_per_pass: the difference between the first epochs of consecutive passes.
    """

    def __init__(self, epochs_per_pass: int) -> None:
        self._epochs_per_pass = epochs_per_pass
        self._slots = torch.empty(1 + _MAX_LOCAL_RANKS, MAX_LOADER_WORKERS, dtype=torch.int64).share_memory_()
        self._base_epochs = torch.empty(1 + _MAX_LOCAL_RANKS, dtype=torch.int64).share_memory_()
        self._reset_slots()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._slots.share_memory_()  # a plain pickle gives a private copy
        self._base_epochs.share_memory_()

    def _reset_slots(self) -> None:
        self._slots.numpy().fill(_NO_LOADER_ID << _PASS_BITS)
        self._base_epochs.fill_(_UNSET_EPOCH)

    def _get_pass_count(self, row_index: int) -> int:
        return int((self._slots.numpy()[row_index] % (1 << _PASS_BITS)).max())

    def _get_next_slot(self, row_index: int) -> tuple[int, int]:
        """Return this process's loader id, and the row's pass count once this process has begun its next pass."""
        worker = torch.utils.data.get_worker_info()
        worker_index, worker_count = get_worker_position()
        if worker_count > MAX_LOADER_WORKERS:
            raise FactoryError(f"a DataLoader may have at most {MAX_LOADER_WORKERS:,} workers, not {worker_count:,}")
        loader_id = (worker.seed - worker_index + worker_count) % _LOADER_ID_COUNT if worker else 0
        slots = [divmod(slot, 1 << _PASS_BITS) for slot in self._slots[row_index].tolist()]
        latest_loader_id, latest_pass_count = max(slots, key=lambda slot: slot[1])
        joins_latest_pass = latest_loader_id == loader_id and slots[worker_index][1] != latest_pass_count
        return loader_id, latest_pass_count if joins_latest_pass else latest_pass_count + 1

    def _get_epoch_offset(self, row_index: int) -> int:
        earlier_pass_count = self._get_next_slot(row_index)[1] - 1 + (self._get_pass_count(0) if row_index else 0)
        return earlier_pass_count * self._epochs_per_pass

    def get_pass_count(self, partition: Partition) -> int:
        """Return the number of passes that this rank or its workers have begun."""
        return self._get_pass_count(_get_row_index(partition))

    def get_next_epoch(self, partition: Partition, initial_epoch: int) -> int:
        """Return the first epoch of this process's next pass. Passes count from `initial_epoch` unless one was set."""
        row_index = _get_row_index(partition)
        base_epochs = [*self._base_epochs[[row_index, 0]].tolist(), initial_epoch]
        return next(epoch for epoch in base_epochs if epoch != _UNSET_EPOCH) + self._get_epoch_offset(row_index)

    def set_next_epoch(self, partition: Partition, epoch: int) -> None:
        """Make `epoch` the first epoch of the next pass. Each worker of one DataLoader may set the same value."""
        row_index = _get_row_index(partition)
        if not torch.utils.data.get_worker_info():
            pass_count = self._get_pass_count(row_index)
            if row_index == 0:
                self._reset_slots()
            self._slots[row_index] = _NO_LOADER_ID << _PASS_BITS | pass_count  # no worker joins the previous pass
        self._base_epochs[row_index] = epoch - self._get_epoch_offset(row_index)

    def set_default_epoch(self, partition: Partition, epoch: int) -> None:
        """Count passes from `epoch`, unless an epoch has already been set."""
        row_index = _get_row_index(partition)
        if (self._base_epochs[[row_index, 0]] == _UNSET_EPOCH).all():
            self._base_epochs[row_index] = epoch

    def begin_pass(self, partition: Partition) -> None:
        """Record that this process has begun its next pass."""
        row_index = _get_row_index(partition)
        loader_id, pass_count = self._get_next_slot(row_index)
        self._slots[row_index, get_worker_position()[0]] = loader_id << _PASS_BITS | pass_count
