"""What a platen must not contain: the surroundings of a few prints, and magnified marks."""

import numpy as np
import pytest
import torch

from fpfactory.models.common.rendering_config import CAPTURE_TYPES, RenderingConfig
from fpfactory.models.rendering.canvas import Canvas
from fpfactory.models.sensors.fitted_sensor import FittedSensor
from fpfactory.models.sensors.platen import estimate_platen_image
from fpfactory.models.sensors.sensor_maps import build_sensor_maps

SIDE = 192
Y, X = np.mgrid[:SIDE, :SIDE] - (SIDE - 1) / 2
RADIUS = np.hypot(X, Y)


def estimate_platen(ring_intensities):
    """Estimate the platen from 40 prints, of which the first few are small and show a ring of `ring_intensities`."""
    images = np.random.default_rng(0).normal(0.9, 0.01, (40, SIDE, SIDE))
    background_masks = np.repeat(RADIUS[None] > 80, 40, axis=0)
    for index, intensity in enumerate(ring_intensities):
        background_masks[index] = RADIUS > 40
        images[index][RADIUS <= 80] += intensity - 0.9
    window_distance = torch.full((SIDE, SIDE), 100.0)
    return estimate_platen_image(torch.tensor(images).float(), torch.tensor(background_masks), window_distance).numpy()


def test_smudges_around_a_few_small_prints_are_not_part_of_the_platen():
    assert np.abs(estimate_platen([0.9, 0.9, 0.85, 0.7, 0.65, 0.6, 0.4]) - 0.9).max() < 0.03


def test_shading_on_which_a_few_prints_agree_is_part_of_the_platen():
    assert estimate_platen([0.7] * 7)[abs(RADIUS - 58) < 5].mean() == pytest.approx(0.7, abs=0.03)


@pytest.mark.parametrize(("zoom", "capture_type"), [(3.0, "plain"), (3.0, "rolled"), (1.125, "rolled")])
def test_an_enlarged_platen_has_no_marks_and_no_window(zoom, capture_type):
    sensor = FittedSensor(SIDE, SIDE)
    sensor.window.fill_(80)
    sensor.platen.copy_(torch.tensor(np.where(RADIUS < 80, 0.6, -0.8)))
    sensor.platen[60:70, 100:110] = -0.5
    side = round(SIDE * zoom)
    rendering = RenderingConfig(side, side, kind=tuple(float(name == capture_type) for name in CAPTURE_TYPES))
    maps = build_sensor_maps(sensor, Canvas(rendering, torch.device("cpu")), zoom, zoom)
    assert (maps.platen_intensity - 0.6).abs().max() < 0.04
    assert maps.window_distance.min() > side / 2
    assert not maps.fixed_pattern_noise.any()
