import json

import numpy as np
import pytest

import fpfactory
from fpfactory.evaluation.protocol import build_protocol
from fpfactory.evaluation.scoring import score_protocol
from fpfactory.matching import matcher as matcher_module
from fpfactory.matching.backend import open_matcher_backend
from fpfactory.matching.thresholds import compute_search_threshold, interpolate_threshold
from tests.helpers import ingest_fingers, run_cli


@pytest.fixture(scope="module")
def gallery(fingers, tmp_path_factory):
    """Three ingested fingers with two impressions each; the last image is noise."""
    images = [[sample.image for sample in fpfactory.Dataset(fingers).finger(index)[:2]] for index in range(3)]
    images[2][1] = np.random.default_rng(0).integers(0, 256, (384, 384), np.uint8)
    return ingest_fingers(tmp_path_factory.mktemp("gallery") / "data", images)


@pytest.mark.parametrize("comparison_count", [1, 50, 1000, 10**8])
def test_search_far_holds_for_exponential_impostor_scores(comparison_count):
    thresholds = {far: -np.log(far) for far in (0.1, 0.01, 0.001)}
    threshold = compute_search_threshold(thresholds, 0.001, comparison_count)
    search_far = -np.expm1(comparison_count * np.log1p(-np.exp(-threshold)))
    assert 0.0001 < search_far <= 0.001 + 1e-12


def test_hits_have_labels_and_the_threshold_of_the_whole_search(fingers, gallery, tmp_path, capsys):
    matcher = fpfactory.Matcher()
    probe = fpfactory.Dataset(fingers).finger(1)[2]
    (tmp_path / "probe.png").write_bytes(probe.contents["png"])
    run_cli("search", tmp_path / "probe.png", gallery, "--top", 10, "--json")
    output = capsys.readouterr()
    hits = json.loads(output.out)
    assert "1 of 6 images have no usable ridges" in output.err
    assert {(hit["subject"], hit["file"]) for hit in hits if hit["match"]} == {
        ("person-001", "person-001/scan0.png"),
        ("person-001", "person-001/scan1.png"),
    }
    assert (len(hits), hits[0]["comparison_count"], hits[0]["failure_to_acquire_count"]) == (5, 5, 1)
    assert hits[0]["threshold"] >= interpolate_threshold(matcher.thresholds, 0.001 / 5)
    assert [candidate._asdict() | {"far": 0.001} for candidate in matcher.search(probe, gallery, top=10)] == hits


def test_search_beyond_the_shortlist_scores_only_the_nearest_embeddings(fingers, monkeypatch):
    matcher = fpfactory.Matcher()
    templates = {sample.key: matcher.template(sample) for sample in fpfactory.Dataset(fingers)}
    probe = templates["0000000005_02"]  # its finger is the last that a search reads
    scores = {key: matcher.compare(probe, template) for key, template in templates.items()}
    keys_by_score = sorted(scores, key=scores.get, reverse=True)
    keys_by_cosine = sorted(templates, key=lambda key: templates[key].embedding @ probe.embedding, reverse=True)
    monkeypatch.setattr(matcher_module, "_SHORTLIST_SIZE", 6)

    for top, shortlist_size in [(5, 6), (9, 9)]:  # `top` enlarges the shortlist
        expected_keys = sorted(keys_by_cosine[:shortlist_size], key=scores.get, reverse=True)[:top]
        assert expected_keys != keys_by_score[:top]  # an exhaustive search would fail this test
        hits = matcher.search(probe, fingers, top=top)
        assert [(hit.key, hit.score) for hit in hits] == [(key, scores[key]) for key in expected_keys]
        assert [hit.identity for hit in hits if hit.match] == [5, 5, 5]
        assert hits[0].comparison_count == 18
        assert hits[0].threshold == compute_search_threshold(matcher.thresholds, 0.001, 18)


def test_evaluation_counts_failures_to_acquire(gallery):
    dataset = fpfactory.Dataset(gallery)
    result = score_protocol(open_matcher_backend("recognizer"), dataset, dataset.manifest, build_protocol(dataset, 100))
    assert (len(result.scores), result.failure_to_acquire_count) == (15, 1)
