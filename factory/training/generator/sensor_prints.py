"""Groups the training prints by sensor, and splits each sensor's into a training set and a holdout set."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fpfactory.core.errors import FactoryError
from fpfactory.core.frame import FrameSize
from fpfactory.dataset.dataset import Dataset
from fpfactory.storage.records import hash_json

MAX_SENSOR_COUNT = 32

# Limits for each sensor. More prints do not improve so few weights.
_MAX_PRINT_COUNT = 800
_MAX_PIXEL_COUNT = 128_000_000
_MIN_HOLDOUT_COUNT = 2  # a distance cannot be estimated from fewer
_MAX_HOLDOUT_COUNT = 64
_MIN_FINGERS_TO_SPLIT_BY_FINGER = 20  # with fewer, training needs every finger, so single prints are held out


class TrainingPrintReference(NamedTuple):
    """The location of one print in a list of datasets."""

    dataset_index: int
    shard_index: int
    identity: int
    impression: int

    @property
    def shard_key(self) -> tuple[int, int]:
        return self.dataset_index, self.shard_index

    @property
    def finger_key(self) -> tuple[int, int]:
        return self.dataset_index, self.identity


@dataclass(frozen=True)
class SensorDataSplit:
    """The prints of one sensor."""

    name: str  # empty if its prints have no sensor label
    frame: FrameSize
    print_fraction: float  # of the prints of all sensors
    training_prints: list[TrainingPrintReference]
    holdout_prints: list[TrainingPrintReference]

    def to_sensor_settings(self) -> dict[str, Any]:
        """Return this sensor's entry in the `sensors` of a model card's settings."""
        return {"name": self.name, **self.frame._asdict(), "share": self.print_fraction}


def _split_holdout(
    prints: list[TrainingPrintReference], max_count: int, holdout_fraction: float, seed: int
) -> tuple[list[TrainingPrintReference], list[TrainingPrintReference]]:
    """Return the training and holdout prints. Over `max_count`, whole shards are selected so that few are read."""
    prints = sorted(
        prints,
        key=lambda reference: (hash_json([seed, *reference.shard_key]), hash_json([seed, *reference.finger_key])),
    )[:max_count]
    holdout_count = min(round(len(prints) * holdout_fraction), _MAX_HOLDOUT_COUNT)
    if holdout_count < _MIN_HOLDOUT_COUNT:
        return prints, []
    by_finger = len({reference.finger_key for reference in prints}) >= _MIN_FINGERS_TO_SPLIT_BY_FINGER
    prints.sort(
        key=lambda reference: hash_json([seed, "held back", *(reference.finger_key if by_finger else reference)])
    )
    while (
        by_finger
        and holdout_count < len(prints) // 2
        and prints[holdout_count].finger_key == prints[holdout_count - 1].finger_key
    ):
        holdout_count += 1
    return sorted(prints[holdout_count:]), sorted(prints[:holdout_count])


def split_prints_by_sensor(datasets: list[Dataset], holdout_fraction: float, seed: int) -> list[SensorDataSplit]:
    """Select each sensor's prints from the datasets' indexes, without reading an image.

    Args:
        datasets: Datasets of one frame size. In each, the prints without a sensor label count as one sensor.
        holdout_fraction: The fraction of each sensor's prints to hold out.
        seed: Seeds the selection.

    Returns:
        One split for each sensor, sorted by name.

    Raises:
        FactoryError: There are more than `MAX_SENSOR_COUNT` sensors.
    """
    sensor_prints: dict[tuple[str, int], list[TrainingPrintReference]] = defaultdict(list)
    sensor_frames: dict[tuple[str, int], set[str]] = defaultdict(set)
    for dataset_index, dataset in enumerate(datasets):
        rows = dataset.table("identity", "impression", "sensor", "frame")
        shard_sizes = [shard.nsamples for shard in dataset.manifest.shardlist]
        shard_indices = np.repeat(np.arange(len(shard_sizes)), shard_sizes)
        for shard_index, row in zip(shard_indices.tolist(), rows.to_pylist(), strict=True):
            key = (row["sensor"], 0) if row["sensor"] else ("", dataset_index)
            reference = TrainingPrintReference(dataset_index, shard_index, row["identity"], row["impression"])
            sensor_prints[key].append(reference)
            sensor_frames[key].add(row["frame"] or str(dataset.manifest.frame.recipe_value))
    if len(sensor_prints) > MAX_SENSOR_COUNT:
        raise FactoryError(
            f"the data name {len(sensor_prints):,} sensors, and a generator learns at most {MAX_SENSOR_COUNT}: "
            "check the sensor column, or train on some of them"
        )
    total_count = sum(map(len, sensor_prints.values()))
    splits = []
    for key, prints in sorted(sensor_prints.items()):
        max_sides = map(max, zip(*map(FrameSize.parse, sensor_frames[key]), strict=True))
        frame = FrameSize(*map(min, max_sides, datasets[0].manifest.frame, strict=True))
        max_count = min(_MAX_PRINT_COUNT, _MAX_PIXEL_COUNT // frame.pixel_count)
        training_prints, holdout_prints = _split_holdout(prints, max_count, holdout_fraction, seed)
        print_fraction = round(len(prints) / total_count, 9)
        splits.append(SensorDataSplit(key[0], frame, print_fraction, training_prints, holdout_prints))
    return splits


def read_print_images(datasets: list[Dataset], prints: list[TrainingPrintReference], frame: FrameSize) -> np.ndarray:
    """Read `prints` as uint8 [N, height, width], cropped to `frame` at the centre of the datasets' frame."""
    row_indices = {reference: index for index, reference in enumerate(prints)}
    images = np.empty((len(prints), frame.height, frame.width), np.uint8)
    dataset_frame = datasets[0].manifest.frame
    left = (dataset_frame.width - frame.width) // 2
    top = (dataset_frame.height - frame.height) // 2
    for dataset_index, shard_index in sorted({reference.shard_key for reference in prints}):
        dataset = datasets[dataset_index]
        for sample in dataset.iter_shard_samples(dataset.manifest.shardlist[shard_index]):
            reference = TrainingPrintReference(dataset_index, shard_index, sample.identity, sample.labels["impression"])
            if reference in row_indices:
                images[row_indices[reference]] = sample.image[top : top + frame.height, left : left + frame.width]
    return images
