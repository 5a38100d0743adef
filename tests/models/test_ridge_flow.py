"""The orientation field around the core, and the short ridges, lakes and dots of the master print."""

import math

import numpy as np
import pytest
import torch
from scipy import ndimage

from fpfactory.models.common.random_streams import LATENT_DIM, create_rng, sample_standard_normal
from fpfactory.models.common.rendering_config import PATTERN_CLASSES
from fpfactory.models.finger.landmarks import find_phase_spirals
from fpfactory.models.finger.ridge_flow import RidgeFlow, sample_ridge_flow
from fpfactory.models.finger.ridge_synthesis import NODE_SPACING_PX, synthesize_ridges
from fpfactory.models.finger.traits import FingerTraits

CELL_SIZE_PX = 4
FINGER_COUNT = 40


def sample_orientations(pattern_name):
    latents = sample_standard_normal(create_rng("ridge flow"), FINGER_COUNT, LATENT_DIM)
    traits = FingerTraits(torch.full((FINGER_COUNT,), PATTERN_CLASSES.index(pattern_name)), torch.ones(FINGER_COUNT))
    return sample_ridge_flow(latents, traits, (576, 640), CELL_SIZE_PX).orientation.numpy()


def find_singularities(orientation):
    """Return x + iy in cells of the cores and of the deltas, by the Poincaré index."""
    phasors = np.exp(2j * orientation)
    corners = np.stack([phasors[:-1, :-1], phasors[:-1, 1:], phasors[1:, 1:], phasors[1:, :-1]])
    poincare_index = np.rint(np.angle(np.roll(corners, -1, 0) / corners).sum(0) / (2 * np.pi))
    return [(np.argwhere(poincare_index == sign) + 0.5) @ [1j, 1] for sign in (1, -1)]


@pytest.mark.parametrize(
    ("pattern_name", "expected_count"),
    [("arch", 0), ("tented-arch", 1), ("left-loop", 1), ("right-loop", 1), ("whorl", 2)],
)
def test_every_finger_has_the_cores_and_deltas_of_its_pattern(pattern_name, expected_count):
    for orientation in sample_orientations(pattern_name):
        cores, deltas = find_singularities(orientation)
        assert len(cores) == len(deltas) == expected_count
        if "loop" in pattern_name:
            assert ((deltas[0] - cores[0]).real > 0) == (pattern_name == "left-loop")


def test_ridges_below_a_loop_core_are_nearly_parallel():
    """At 45° to either side of the axis, a zero-pole core's ridges diverge by 45° and a hairpin's by 0°."""
    ring = 30 / CELL_SIZE_PX * np.exp(2j * np.pi * np.arange(72) / 72)
    divergences = []
    for orientation in sample_orientations("left-loop"):
        points = find_singularities(orientation)[0][0] + ring
        phasors = ndimage.map_coordinates(np.exp(2j * orientation), [points.imag, points.real], order=1)
        axis_index = abs(np.angle(phasors / ring**2)).argmin()
        divergences.append(np.angle(phasors[(axis_index + 9) % 72] / phasors[axis_index - 9], deg=True) / 2)
    assert abs(np.median(divergences)) < 20


def test_parallel_ridges_get_short_ridges_lakes_and_dots():
    """The initial phases match a plane wave, so only the fragments can add minutiae or closed components."""
    period = 10
    shape = (6, 73, 81)
    flow = RidgeFlow(torch.zeros(shape), torch.full(shape, float(period)), torch.zeros(6, 1, 1))
    phase = torch.arange(shape[1])[:, None] * (2 * math.pi * NODE_SPACING_PX / period)
    initial_phasors = torch.stack([phase.cos(), phase.sin()]).expand(6, 2, *shape[1:]).clone()
    initial_phasors[:, :, :2] = sample_standard_normal(create_rng("fragments"), 6, 2, 2, shape[2])
    ridge_lengths = []
    valley_lengths = []
    for ridges in synthesize_ridges(flow, initial_phasors)[:, 80:]:
        for lengths, mask in ((ridge_lengths, ridges > 0), (valley_lengths, ridges < 0)):
            boxes = ndimage.find_objects(ndimage.label(mask.numpy())[0])
            widths = [columns.stop - columns.start for rows, columns in boxes if rows.start > 0]  # not cut by the crop
            lengths += [width for width in widths if width < 100]
        _, (directions,), _ = find_phase_spirals(ridges[None], torch.zeros_like(ridges)[None])
        assert directions[:, 0].sum() == pytest.approx(0, abs=1e-3)
    dot_count = sum(length <= period for length in ridge_lengths)
    short_ridge_count = sum(period < length <= 34 for length in ridge_lengths)
    assert dot_count + short_ridge_count == len(ridge_lengths)
    assert short_ridge_count > dot_count >= 6
    assert len(valley_lengths) >= 6
