"""The ground truth, compared with MINDTCT's minutiae and with the images."""

import itertools

import numpy as np
import pytest
from scipy import ndimage

from fpfactory import Synthesizer
from tests.reference_measures import (
    compute_pair_differences,
    extract_nbis_minutiae,
    measure_minutiae_agreement,
    read_true_minutiae,
    synthesize_samples,
)

FRAME_SETTINGS = {
    "default": {},
    "rotated-odd-size": {"size": "301x250", "rotation": 180},
    "250-dpi": {"dpi": 250},
    "1000-dpi": {"dpi": 1000, "size": "760x600"},
    "rolled": {"kind": ["plain", "rolled"]},
}


@pytest.fixture(scope="module", params=FRAME_SETTINGS)
def settings(request):
    return {"generators": "procedural", "impressions": 2, "hardship": 0, "seed": 12} | FRAME_SETTINGS[request.param]


@pytest.fixture(scope="module")
def samples(settings):
    """Two impressions of one finger."""
    return Synthesizer(truth=True, **settings).finger(3)


@pytest.fixture(scope="module")
def scale(settings):
    """The image's pixels for one pixel at 500 dpi."""
    return settings.get("dpi", 500) / 500


def test_mindtct_finds_the_true_minutiae_and_few_others():
    agreement = measure_minutiae_agreement(synthesize_samples(16, truth=True))
    assert agreement.precision >= 0.85
    assert agreement.recall >= 0.8
    assert agreement.median_angle_error < 8


def test_types_agree_with_mindtcts_on_the_clean_ridges():
    type_matches = []
    for sample in synthesize_samples(4, truth=True, generators="procedural"):
        expected = read_true_minutiae(sample)
        detected, _ = extract_nbis_minutiae(sample.members["clean.png"])
        distances, _ = compute_pair_differences(detected, expected)
        is_same_type = detected.is_ending == expected.is_ending[distances.argmin(1)]
        type_matches.extend(is_same_type[distances.min(1) < 6])
    assert len(type_matches) > 60
    assert np.mean(type_matches) > 0.75


def test_requesting_truth_changes_no_pixel(samples, settings):
    for sample, expected in zip(samples, Synthesizer(**settings).finger(3), strict=True):
        assert np.array_equal(sample.image, expected.image)
        assert sample.labels == expected.labels


def map_to_finger(sample, positions):
    """Map image `positions`, [2] or [N, 2], to finger coordinates through the sample's warp."""
    warp = sample.members["warp.npy"]
    cell_coordinates = (np.atleast_2d(positions).T[::-1] - 3.5) / 8
    axes = [ndimage.map_coordinates(warp[..., axis], cell_coordinates, order=1, mode="nearest") for axis in (0, 1)]
    return np.stack(axes, axis=1).reshape(np.shape(positions))


def test_ids_and_poses_agree_with_the_warps(samples, scale):
    first, second = map(read_true_minutiae, samples)
    shared_ids, first_rows, second_rows = np.intersect1d(first.ids, second.ids, return_indices=True)
    first_positions = map_to_finger(samples[0], first.positions[first_rows])
    second_positions = map_to_finger(samples[1], second.positions[second_rows])
    assert len(shared_ids) >= 8
    assert np.median(np.linalg.norm(first_positions - second_positions, axis=1)) < 0.3
    for sample in samples:
        pose = sample.members["truth.json"]["pose"]
        centre = np.array([pose["x"], pose["y"]])
        rotation = np.radians(pose["angle"])
        offset = 20 * scale * np.array([np.cos(rotation), -np.sin(rotation)])
        assert map_to_finger(sample, centre) == pytest.approx([0, 0], abs=0.5)
        assert map_to_finger(sample, centre + offset) == pytest.approx([20, 0], abs=3)


def test_the_maps_agree_with_the_image(samples, scale):
    for sample in samples:
        mask = sample.members["mask.png"]
        clean = sample.members["clean.png"]
        orientation = sample.members["orientation.png"]
        assert set(np.unique(mask)) == {0, 255}
        assert (clean[mask == 0] == 255).all()
        x, y = np.rint(read_true_minutiae(sample).positions).astype(int).T
        assert mask[y, x].all()

        interior = ndimage.binary_erosion(mask, iterations=round(12 * scale))
        image = sample.image.astype(float)
        high_pass = image - ndimage.gaussian_filter(image, 4 * scale)
        correlations = {
            shift: np.corrcoef(high_pass[interior], np.roll(clean, shift, (0, 1))[interior])[0, 1]
            for shift in itertools.product((-1, 0, 1), repeat=2)
        }
        assert correlations[0, 0] == max(correlations.values()) > 0.7

        dy, dx = np.gradient(clean.astype(float))
        doubled_angle = np.angle(-ndimage.gaussian_filter((dx - 1j * dy) ** 2, 4 * scale))
        assert orientation.max() < 180
        assert np.median(np.cos(doubled_angle - np.radians(2.0 * orientation))[interior]) > 0.97


def test_cores_and_deltas_follow_the_pattern():
    for pattern, count in {"arch": 0, "tented-arch": 1, "left-loop": 1, "whorl": 2}.items():
        (sample,) = synthesize_samples(1, truth=True, kind="rolled", pattern=pattern, generators="procedural")
        truth = sample.members["truth.json"]
        assert len(truth["cores"]) == len(truth["deltas"]) == count
        if pattern == "left-loop":
            assert all(truth["deltas"][0][axis] > truth["cores"][0][axis] for axis in "xy")
