import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fpfactory.audit.calibration import ImpostorCalibration
from fpfactory.audit.gallery import EnrolledPrint, GalleryComparisons, RealPrintGallery
from fpfactory.audit.mislabels import calibrate_verifier
from fpfactory.audit.positive_controls import ProbeResult
from fpfactory.audit.realism import estimate_ridge_period_mm, measure_foreground_area_mm2
from fpfactory.audit.realism_verdict import assign_realism_verdict
from fpfactory.audit.report import DistributionSummary, RealismReport
from fpfactory.identification.nearest_neighbors import find_nearest_predecessors


def normalize_rows(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float16)


@given(st.integers(1, 60), st.integers(0, 1000))
def test_a_small_search_equals_the_exhaustive_search(vector_count, seed):
    vectors = normalize_rows(np.random.default_rng(seed).normal(size=(vector_count, 16)))
    all_cosines = vectors.astype(np.float32) @ vectors.astype(np.float32).T
    all_cosines[np.triu_indices(vector_count)] = -np.inf
    neighbours, cosines = find_nearest_predecessors(vectors)
    np.testing.assert_allclose(cosines, all_cosines.max(1), atol=1e-6)
    assert (neighbours == all_cosines.argmax(1)).all()


def test_the_index_finds_near_duplicates():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(20_000, 128))
    vectors[-300:] = vectors[:300] + 0.65 * rng.normal(size=(300, 128))  # a cosine of 0.84
    neighbours, _ = find_nearest_predecessors(normalize_rows(vectors))
    assert (neighbours[-300:] == np.arange(300)).mean() > 0.98


def test_the_threshold_allows_for_the_number_of_comparisons():
    rng = np.random.default_rng(0)
    calibration = ImpostorCalibration.fit("nbis", rng.exponential(5, 6000), np.zeros(6000))
    for comparison_count in (100, 10_000):
        threshold = calibration.compute_threshold(comparison_count, 0.1)
        max_scores = rng.exponential(5, (1000, comparison_count)).max(1)
        assert 0.03 < (calibration.compute_evidence(max_scores, np.zeros(1000)) >= threshold).mean() < 0.25


@pytest.mark.parametrize(("period", "dpi"), [(8, 500), (11, 500), (5, 250)])
def test_period_and_area_of_known_stripes(period, dpi):
    y, x = np.mgrid[:384, :384]
    mask = (abs(x - 191.5) < 96) & (abs(y - 191.5) < 144)
    pixels = np.where(mask, 128 + 100 * np.sin((0.6 * x + 0.8 * y) * 2 * np.pi / period), 228).astype(np.uint8)
    assert estimate_ridge_period_mm(pixels, dpi) == pytest.approx(period * 25.4 / dpi, rel=0.02)
    assert measure_foreground_area_mm2(pixels, dpi) == pytest.approx(mask.sum() * (25.4 / dpi) ** 2, rel=0.2)


@pytest.mark.parametrize("split_count", [0, 2, 60])
def test_split_fingers_are_detected_and_do_not_change_the_threshold(split_count):
    """There are 200 fingers × 2 prints, and the first `split_count` fingers have a separate label for each print."""
    rng = np.random.default_rng(0)
    scores = rng.gamma(4, 2.5, (400, 15)).round()
    cosines = rng.normal(0.5, 0.06, (400, 15))
    expected = ImpostorCalibration.fit("nbis", scores.ravel(), cosines.ravel()).compute_threshold(10_000, 0.02)

    indices = np.arange(400)
    impostor_indices = (indices[:, None] + np.arange(2, 17)) % 400
    split_indices = indices[: 2 * split_count]
    impostor_indices[split_indices, 0] = split_indices ^ 1
    scores[split_indices, 0] = rng.uniform(45, 150, 2 * split_count)
    cosines[split_indices, 0] = 0.75
    prints = [EnrolledPrint(str(index), (0, 0, 0), [], True, None, None) for index in indices]
    labels = np.where(indices < 2 * split_count, 1000 + indices, indices // 2)
    no_mates = GalleryComparisons(*np.empty((3, 0)))
    probes = [
        ProbeResult(index, GalleryComparisons(*row), no_mates, np.empty(0), None)
        for index, *row in zip(indices, impostor_indices, scores, cosines, strict=True)
    ]

    result = calibrate_verifier("nbis", RealPrintGallery([], prints, labels, np.empty(0)), probes)
    assert (result.fault_counts.split_labels, len(result.probe_results)) == (split_count, 400 - 2 * split_count)
    assert result.calibration.compute_threshold(10_000, 0.02) == pytest.approx(expected, rel=0.05)


def test_the_verdict_names_only_the_metrics_that_differ():
    rng = np.random.default_rng(0)

    def create_group(minutiae):
        means = {"nfiq2": 50, "minutiae": minutiae, "ridge_period_mm": 0.5, "foreground_mm2": 200, "nbis_genuine": 80}
        measures = {
            name: DistributionSummary.from_values(mean * rng.normal(1, 0.1, 50)) for name, mean in means.items()
        }
        return RealismReport(images=50, measures=measures)

    real = create_group(minutiae=60)
    similar = create_group(minutiae=60)
    different = create_group(minutiae=40)
    features = rng.normal(size=(3, 50, 20))
    assign_realism_verdict(similar, features[1], real, features[0])
    assign_realism_verdict(different, features[2] + 2, real, features[0])
    assert re.fullmatch(r"Its prints look like the real ones \(.*\)\. No measure differs clearly\.", similar.verdict)
    assert re.fullmatch(r"Its prints look unlike .* They have fewer minutiae \([\d. against]+\)\.", different.verdict)
    assert different.look_distance == pytest.approx(4, rel=0.25)
