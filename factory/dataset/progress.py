"""The iteration state of `ShardStream` and `Synthesizer`: partition, epoch and position, and their `state_dict`."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.batching import encode_strings
from fpfactory.dataset.epochs import EpochCounter
from fpfactory.dataset.lightning_resume import ResumePoint, detect_resume_point
from fpfactory.dataset.partition import Partition, detect_partition, get_worker_position


@dataclass
class IterationPosition:
    """The position of one worker in one pass. Ranks advance together, so it is valid for any rank."""

    epoch: int  # the first epoch of the pass
    repetition: int = 0  # of the source, under webdataset's `repeat` and `with_epoch`
    sample_count: int = 0  # read from the source in this repetition
    output_count: int = 0  # yielded by the last pipeline stage in this pass


def _serialize_values(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: json.dumps(value, sort_keys=True) for name, value in values.items()}


def _check_equal(saved: Mapping[str, str], current: Mapping[str, str]) -> None:
    for name in sorted({*saved, *current}):
        if saved.get(name) != current.get(name):
            raise FactoryError(
                f"the state was saved with {name}={saved.get(name)}, but this loader has {name}={current.get(name)}: "
                "use the saved value, or start without load_state_dict"
            )


def _describe_topology(partition: Partition) -> dict[str, str]:
    worker_index, worker_count = get_worker_position()
    return _serialize_values(
        {
            "world_size": partition.process_count,
            "accelerate": [partition.is_prepared, partition.batch_multiplier, partition.step_multiplier],
            "num_workers": worker_count,
            "worker_id": worker_index,
        }
    )


class IterationTracker:
    """Tracks the passes over one dataset.

    Args:
        settings: the JSON values that determine the sequence of samples. A state with other values is refused.
        epochs_per_pass: the number of epochs in one pass.
    """

    def __init__(self, settings: Mapping[str, Any], epochs_per_pass: int = 1) -> None:
        self._settings = _serialize_values(settings)
        self._epoch_counter = EpochCounter(epochs_per_pass)
        self._epochs_per_pass = epochs_per_pass
        self._inherited_partition = Partition()
        self._inherited_resume_point: ResumePoint | None = None
        self._loaded_state: dict[str, Any] | None = None
        self._is_loaded_in_worker = False
        self._active_pass: tuple[IterationPosition, dict[str, str], int] | None = None  # position, topology, pass count

    def __getstate__(self) -> dict[str, Any]:
        """Add what a spawned DataLoader worker cannot detect without its parent's process group and call stack."""
        return self.__dict__ | {
            "_inherited_partition": self.get_partition(),
            "_inherited_resume_point": self._get_resume_point(),
            "_active_pass": None,
        }

    def get_partition(self) -> Partition:
        """Return the partition of the current call, or else that of the process that pickled this object."""
        return detect_partition() or self._inherited_partition

    def _get_resume_point(self) -> ResumePoint | None:
        return detect_resume_point() or self._inherited_resume_point

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the first epoch of the next pass."""
        self._epoch_counter.set_next_epoch(self.get_partition(), epoch)
        self._active_pass = None

    def get_state(self, initial_epoch: int = 0) -> dict[str, Any]:
        """Return the position in the active pass. Between passes, return the next epoch and an empty topology."""
        if self._active_pass:
            position, topology, pass_count = self._active_pass
            if torch.utils.data.get_worker_info() or pass_count == self._epoch_counter.get_pass_count(
                self.get_partition()
            ):
                return self._create_state(position, topology)
        epoch = self._epoch_counter.get_next_epoch(self.get_partition(), initial_epoch)
        state = self._loaded_state
        if state and (self._is_loaded_in_worker or state["position"]["epoch"] == epoch):
            return self._create_state(IterationPosition(**state["position"]), state["topology"])
        return self._create_state(IterationPosition(epoch), {})

    def _create_state(self, position: IterationPosition, topology: dict[str, str]) -> dict[str, Any]:
        return {"settings": dict(self._settings), "topology": dict(topology), "position": dataclasses.asdict(position)}

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from `state`. Its topology is checked then, once the process group exists.

        Raises:
            FactoryError: if `state` is not a result of `get_state` with the same settings.
        """
        try:
            saved_settings = dict(state["settings"])
            position = IterationPosition(**state["position"])
            topology = dict(state["topology"])
        except (KeyError, TypeError, ValueError) as error:
            raise FactoryError("load_state_dict needs the result of state_dict() of this dataset class") from error
        _check_equal(saved_settings, self._settings)
        resume_point = self._get_resume_point()
        if topology and resume_point and resume_point.skips_saved_pass:
            position = IterationPosition(position.epoch + self._epochs_per_pass)
        self._loaded_state = self._create_state(position, topology)
        self._is_loaded_in_worker = torch.utils.data.get_worker_info() is not None
        self.set_epoch(position.epoch)

    def begin_pass(
        self, read_items: Callable[[Partition, IterationPosition], Iterator[Any]], initial_epoch: int = 0
    ) -> Iterator[Any]:
        """Begin a pass. `read_items` yields its items from a position, and updates the source's counts in it."""
        if self._loaded_state and not self._loaded_state["topology"] and not torch.utils.data.get_worker_info():
            self._loaded_state = None
            return self._iterate_lazily(read_items, initial_epoch)
        partition = self.get_partition()
        resume_point = self._get_resume_point() if initial_epoch == 0 else None
        if resume_point:
            self._epoch_counter.set_default_epoch(partition, resume_point.pass_index * self._epochs_per_pass)
        topology = _describe_topology(partition)
        position = IterationPosition(self._epoch_counter.get_next_epoch(partition, initial_epoch))
        state = self._loaded_state
        if state and state["topology"] and state["position"]["epoch"] == position.epoch:
            _check_equal(state["topology"], topology)
            position = IterationPosition(**state["position"])
        items = read_items(partition, position)
        self._loaded_state = None
        self._epoch_counter.begin_pass(partition)
        self._active_pass = (position, topology, self._epoch_counter.get_pass_count(partition))
        return self._count_items(map(encode_strings, items) if partition.is_dispatched else items, self._active_pass)

    def _iterate_lazily(
        self, read_items: Callable[[Partition, IterationPosition], Iterator[Any]], initial_epoch: int
    ) -> Iterator[Any]:
        """Begin the pass at the first `next`: StatefulDataLoader discards the first iterator after a finished pass,
        and that iterator must not consume an epoch.
        """
        yield from self.begin_pass(read_items, initial_epoch)

    def _count_items(
        self, items: Iterator[Any], active_pass: tuple[IterationPosition, dict[str, str], int]
    ) -> Iterator[Any]:
        for item in items:
            active_pass[0].output_count += 1
            self._active_pass = active_pass
            yield item
        if not torch.utils.data.get_worker_info():  # one exhausted worker does not end the pass
            self._active_pass = None
