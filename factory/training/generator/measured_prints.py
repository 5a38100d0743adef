"""Measuring a sensor's real prints before its networks train."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fpfactory.models.sensors.fitted_sensor import POSE_PARAMETER_COUNT, FittedSensor
from fpfactory.models.sensors.measurement import SensorMeasurements, measure_sensor

# The prior of the finger variance fraction, which dominates if few fingers have two prints.
_PRIOR_FINGER_FRACTION = 0.5
_PRIOR_PAIR_COUNT = 10


class MeasuredPrints(NamedTuple):
    """One sensor's training prints, on the CPU."""

    images: Tensor  # uint8 [N, H, W]
    finger_keys: list[tuple[int, int]]  # a finger's prints are adjacent
    measurements: SensorMeasurements
    finger_variance_fraction: float


def subsample_images(images: Tensor, max_count: int) -> Tensor:
    """Return at most `max_count` evenly spaced rows of `images`."""
    return images[:: math.ceil(len(images) / max_count)]


def estimate_finger_variance_fraction(print_parameters: Tensor, finger_keys: list[tuple[int, int]]) -> float:
    """Estimate the fraction of the variance of `print_parameters` [N, ...] that is between fingers, not within them.

    Adjacent prints with equal `finger_keys` give the variance within a finger.
    """
    pairs = [
        (index, index + 1) for index, (key, next_key) in enumerate(itertools.pairwise(finger_keys)) if key == next_key
    ]
    first, second = print_parameters[torch.tensor(pairs, dtype=torch.long).view(-1, 2).T]
    total_variance = print_parameters.var(0, correction=0)
    within_sum = ((first - second).square() / (2 * total_variance + 1e-9)).mean(1).sum().item()
    prior_sum = (1 - _PRIOR_FINGER_FRACTION) * _PRIOR_PAIR_COUNT
    return max(0, 1 - (within_sum + prior_sum) / (len(pairs) + _PRIOR_PAIR_COUNT))


def fit_sensor_statistics(sensor: FittedSensor, images: Tensor, finger_keys: list[tuple[int, int]]) -> MeasuredPrints:
    """Measure uint8 `images` [N, H, W], and set the parts of `sensor` that need no training."""
    measurements = measure_sensor(images)
    fraction = estimate_finger_variance_fraction(measurements.print_parameters[:, POSE_PARAMETER_COUNT:], finger_keys)
    sensor.platen.copy_(measurements.platen)
    sensor.window.copy_(measurements.window)
    sensor.fit_parameter_distribution(measurements.print_parameters)
    torch.nn.init.constant_(sensor.finger_angle, math.asin(fraction**0.5))
    return MeasuredPrints(images, finger_keys, measurements, fraction)
