import json

import numpy as np
import pytest
from PIL import Image

import fpfactory
from fpfactory.formats.png import encode_png
from fpfactory.matching.thresholds import compute_search_threshold
from fpfactory.storage import open_store
from tests.helpers import run_cli, write_recipe

BLANK = np.full((200, 200), 255, np.uint8)


def test_the_best_impression_counts_against_a_stricter_threshold(matcher, images):
    top = images[0][0][:180]
    bottom = images[0][0][204:]
    probe = matcher.template(images[0][0][220:], 500)
    enrolled = matcher.enroll([top, bottom], 500)
    assert isinstance(enrolled, fpfactory.Template)
    comparison = matcher.verify(probe, enrolled)
    scores = [matcher.compare(probe, pixels, 500) for pixels in (top, bottom)]
    assert scores[0] < scores[1] == comparison.score == matcher.compare(enrolled, probe)
    assert (comparison.match, comparison.comparison_count) == (True, 2)
    assert comparison.threshold == matcher.threshold(0.001, 2) >= matcher.threshold(0.0005)
    assert not matcher.matches(matcher.template(images[1][0]), enrolled)
    extended = matcher.enroll([enrolled, probe])
    assert [impression.extra_impressions for impression in extended.impressions] == [()] * 3
    assert matcher.verify(extended, enrolled).threshold == matcher.threshold(0.001, 6)


def test_a_score_between_the_two_thresholds_matches_only_one_impression(matcher, images, monkeypatch):
    first, second = (matcher.template(pixels, 500) for pixels in images[0][:2])
    score = matcher.compare(first, second)
    monkeypatch.setattr(matcher, "thresholds", {0.01: score - 0.1, 0.001: score - 0.01})
    assert matcher.matches(first, second)
    assert not matcher.matches(first, matcher.enroll([second, second]))


def test_an_enrolled_finger_is_a_search_probe(matcher, images, fingers):
    hits = matcher.search(matcher.enroll([images[1][0], images[4][0]]), fingers, top=6)
    assert sorted(hit.identity for hit in hits if hit.match) == [1, 1, 1, 4, 4, 4]
    assert hits[0].threshold == compute_search_threshold(matcher.thresholds, 0.001, 2 * 18)


def test_failures_to_acquire_are_skipped_unless_all_fail(matcher, images, caplog):
    assert len(matcher.enroll(iter([BLANK, images[0][0]])).impressions) == 1
    assert "the image at index 0 has no usable ridges" in caplog.text
    with pytest.raises(fpfactory.FailureToAcquireError, match="none of the 2 impressions"):
        matcher.enroll([BLANK, BLANK])
    with pytest.raises(fpfactory.FactoryError, match="images is empty"):
        matcher.enroll([])


@pytest.mark.parametrize("image", ["a.png", b"PNG", BLANK, np.dstack([BLANK] * 3), Image.fromarray(BLANK)])
def test_a_single_print_is_refused(matcher, image):
    with pytest.raises(fpfactory.FactoryError, match="give a list of prints"):
        matcher.enroll(image)


def test_compare_enrolls_from_flags_and_from_a_recipe(matcher, images, bucket, tmp_path, capsys):
    contents = {"probe": images[0][0], "blank": BLANK, "crop": images[0][1][100:260, 100:260], "whole": images[0][2]}
    for name, pixels in contents.items():
        open_store(bucket).write(f"{name}.png", encode_png(pixels, 500))
    probe, blank, crop, whole = (f"{bucket}/{name}.png" for name in contents)
    run_cli("compare", "--enroll", crop, probe, blank, "--enroll", whole, "--plot", tmp_path / "match.png", "--json")
    output = capsys.readouterr()
    result = json.loads(output.out)
    assert f"{blank} has no usable ridges" in output.err
    assert result["score"] == matcher.compare(probe, matcher.enroll([crop, whole]))
    assert (result["match"], result["comparison_count"], result["threshold"]) == (True, 2, matcher.threshold(0.001, 2))
    assert Image.open(tmp_path / "match.png").mode == "RGB"
    run_cli("compare", "--recipe", write_recipe(tmp_path / "recipe.yaml", first=probe, second=crop, enroll=whole))
    assert "the best of 2 impressions" in capsys.readouterr().out
