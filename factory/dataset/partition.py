"""The partition of an epoch that a process reads, under torch's process group, DataLoader workers and Accelerate.

Accelerate partitions an `IterableDataset` itself and has no protocol that tells the dataset so. The same dataset may
also be read through an unprepared DataLoader in the same process, so only the call stack identifies the consumer.
"""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fpfactory.core.errors import FactoryError


class Partition(NamedTuple):
    """The distributed configuration of one iteration."""

    process_rank: int = 0
    process_count: int = 1
    is_prepared: bool = False  # Accelerate partitions the samples, so the dataset must yield those of all ranks
    is_dispatched: bool = False  # Accelerate broadcasts batches from rank 0, which requires tensors
    batch_multiplier: int = 1  # Accelerate consumes this many batches from one worker in each step
    step_multiplier: int = 1  # Accelerate consumes this many batches from successive workers in each step

    @property
    def rank(self) -> int:
        """The rank by which the dataset partitions its samples."""
        return 0 if self.is_prepared else self.process_rank

    @property
    def world_size(self) -> int:
        """The number of partitions that the dataset makes."""
        return 1 if self.is_prepared else self.process_count


def get_worker_position() -> tuple[int, int]:
    """Return this process's DataLoader worker index and the worker count, or (0, 1) outside a worker."""
    worker = torch.utils.data.get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 1)


def find_callers(class_name: str) -> Iterator[tuple[Any, str]]:
    """Yield (instance, method name) for each method of `class_name` or a subclass on the call stack."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        instance = frame.f_locals.get("self")
        if any(base.__name__ == class_name for base in type(instance).__mro__):
            yield instance, frame.f_code.co_name


def find_accelerate_callers() -> list[tuple[Any, str]]:
    """Return (loader, method name) for each method of a loader from `Accelerator.prepare` on the call stack."""
    return list(find_callers("DataLoaderAdapter"))


def detect_partition() -> Partition | None:
    """Return the partition of the current call, or None outside a process group of several ranks.

    Raises:
        FactoryError: if Accelerate would save an incorrect position for the dataset.
    """
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1):
        return None
    partition = Partition(distributed.get_rank(), distributed.get_world_size())
    callers = find_accelerate_callers()
    if not callers:
        return partition
    loader = callers[0][0]
    if loader.use_stateful_dataloader:
        # DataLoaderDispatcher saves the dataset's state after prefetching, and IterableDatasetShard does not save it.
        raise FactoryError(
            "Accelerate's use_stateful_dataloader=True resumes an IterableDataset at an incorrect position on several "
            "ranks: pass a StatefulDataLoader to accelerator.register_for_checkpointing instead of accelerator.prepare"
        )
    partition = partition._replace(is_prepared=True)
    if type(loader).__name__ == "DataLoaderDispatcher":
        step_multiplier = 1 if loader.split_batches else partition.process_count
        return partition._replace(is_dispatched=True, step_multiplier=step_multiplier)
    if getattr(loader.dataset, "split_batches", True):
        return partition
    return partition._replace(batch_multiplier=loader.dataset.num_processes)
