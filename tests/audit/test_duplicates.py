"""Duplicates among lookalikes, and the censored minutia count."""

import itertools

import numpy as np
import pytest

from fpfactory import Synthesizer
from fpfactory.audit.overlap import compute_overlap_threshold, score_overlap
from fpfactory.audit.realism_verdict import assign_realism_verdict
from fpfactory.audit.report import DistributionSummary, RealismReport
from fpfactory.matching.backend import create_recognizer_backend
from fpfactory.registry.catalog import open_model
from tests.audit.helpers import run_inconclusive_audit
from tests.helpers import run_cli, save_finger_images


def render_fingers(finger_count, **settings):
    synthesizer = Synthesizer(generators="procedural", hardship=0, **settings)
    return [[sample.image for sample in synthesizer.finger(index)] for index in range(finger_count)]


def test_only_the_true_duplicate_among_rolled_lookalikes_is_reported(tmp_path):
    fingers = render_fingers(8, impressions=3, lookalikes=4, kind="rolled")
    image_directory = save_finger_images(tmp_path / "scans", [finger[:2] for finger in fingers] + [fingers[5][2:]])
    options = ["--dpi", 500, "--size", "640x576", "--names", "{subject}/{}", "--no-check-labels", "--no-ray"]
    run_cli("ingest", image_directory, *options, "--out", tmp_path / "dataset")
    report = run_inconclusive_audit(tmp_path / "dataset", tmp_path / "audit")
    assert [(pair.identity, pair.of) for pair in report.identity.duplicates] == [(8, 5)]


@pytest.mark.parametrize(("size", "quantile"), [(192, 1.0), (384, 0.5)])  # most 192 px impressions barely overlap
def test_the_overlap_separates_lookalikes_from_impressions_of_one_finger(size, quantile):
    backend = create_recognizer_backend(open_model("recognizer-fast", "recognizer"), "cpu")
    fingers = [
        list(backend.extract_templates(images, 500))
        for images in render_fingers(12, impressions=2, lookalikes=12, size=size)
    ]
    impostor_scores = [score_overlap(first[0], second[0]) for first, second in itertools.combinations(fingers, 2)]
    genuine_scores = [score_overlap(*templates) for templates in fingers]
    threshold = compute_overlap_threshold(len(impostor_scores), 0.02)
    assert max(impostor_scores) < threshold < np.quantile(genuine_scores, quantile)


def test_the_overlap_threshold_is_the_normal_quantile_for_all_pairs():
    assert compute_overlap_threshold(20, 0.02) == pytest.approx(3.0902, abs=1e-4)
    assert compute_overlap_threshold(20_000, 0.02) == pytest.approx(4.7534, abs=1e-4)


def test_a_minutia_count_at_the_extractor_limit_is_reported_as_a_lower_bound(tmp_path, with_html_report):
    options = ["--identities", 1, "--impressions", 2, "--kind", "rolled", "--size", 768, "--hardship", 4, "--seed", 1]
    run_cli(
        "generate", *options, "--skin", "dry", "--generator", "procedural", "--no-ray", "--out", tmp_path / "dataset"
    )
    counts = run_inconclusive_audit(tmp_path / "dataset", tmp_path / "audit").realism["procedural"].measures["minutiae"]
    assert counts.percentiles[-1] == 150
    assert counts.censored
    assert f"at least {counts.mean:.3g}" in (tmp_path / "audit/report.html").read_text()


@pytest.mark.parametrize(
    ("counts", "real_counts", "expected"),
    [
        ([150] * 20, [50] * 20, "more minutiae (at least 150 against 50)"),
        ([150] * 20, [100] * 19 + [150], "No measure differs clearly"),
    ],
)
def test_the_verdict_claims_no_difference_that_censoring_could_explain(counts, real_counts, expected):
    def create_group(values):
        measures = dict.fromkeys(
            ("nfiq2", "ridge_period_mm", "foreground_mm2", "nbis_genuine"), DistributionSummary.from_values([])
        )
        return RealismReport(
            images=30, measures=measures | {"minutiae": DistributionSummary.from_values(values, upper_limit=150)}
        )

    group = create_group(counts)
    features = np.random.default_rng(0).normal(size=(30, 4))
    assign_realism_verdict(group, features, create_group(real_counts), features)
    assert expected in group.verdict
