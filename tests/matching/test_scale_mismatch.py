import json

import numpy as np
import pytest
from PIL import Image

from fpfactory.matching import comparison as comparison_module
from tests.helpers import run_cli


def resample_to_dpi(pixels, dpi):
    side = round(len(pixels) * dpi / 500)
    return np.array(Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC))


@pytest.mark.parametrize("dpi", [300, 750, 1000])
def test_a_print_at_a_wrong_scale_matches_and_its_dpi_is_named(matcher, images, caplog, dpi):
    first = images[0][0]
    second = resample_to_dpi(images[0][1], dpi)
    comparison = matcher.verify(first, second)
    assert comparison.match
    assert comparison.estimated_dpi == (500, pytest.approx(dpi, rel=0.06))
    assert f"the second image has about {comparison.estimated_dpi[1]:g} dpi, not 500" in caplog.text
    assert comparison.threshold >= matcher.threshold(0.001 / 20)
    assert comparison.score == matcher.compare(first, second, comparison.estimated_dpi)
    assert comparison.score == matcher.compare(second, first)
    alignment = comparison.alignment
    assert alignment.estimated_dpi == comparison.estimated_dpi
    assert alignment.second_points.mean() / alignment.first_points.mean() == pytest.approx(dpi / 500, rel=0.2)


def test_a_slightly_wrong_scale_matches(matcher, images):
    assert all(matcher.matches(finger[0], resample_to_dpi(finger[1], 569)) for finger in images[:3])


def test_only_an_image_without_a_given_dpi_is_rescaled(matcher, images, caplog):
    first = images[0][0]
    second = resample_to_dpi(images[0][1], 750)
    assert not matcher.matches(first, second, dpi=500)
    assert not matcher.matches(matcher.template(first, 500), matcher.template(second, 500))
    assert not caplog.text
    assert matcher.verify(first, second, (500, None)).estimated_dpi == (500, pytest.approx(750, rel=0.06))
    assert matcher.verify(second, matcher.enroll([first])).estimated_dpi == (pytest.approx(750, rel=0.06), None)


def test_different_fingers_at_different_scales_get_a_warning_and_their_original_score(matcher, images, caplog):
    first = images[0][0]
    second = resample_to_dpi(images[1][1], 900)
    comparison = matcher.verify(first, second)
    assert (comparison.match, comparison.estimated_dpi, comparison.threshold) == (False, None, matcher.threshold())
    assert comparison.score == matcher.compare(first, second, dpi=500)
    assert "give them with --dpi" in caplog.text


def test_a_retry_must_reach_a_stricter_threshold(matcher, images, monkeypatch):
    first = images[0][0]
    second = resample_to_dpi(images[0][1], 750)
    score = matcher.compare(first, second)
    monkeypatch.setattr(matcher, "thresholds", {0.01: score - 0.3, 0.001: score - 0.1})
    assert matcher.matches(first, second, dpi=(500, 750))
    assert not matcher.matches(first, second)


def test_a_match_as_given_is_not_retried(matcher, images, monkeypatch, caplog):
    monkeypatch.delattr(comparison_module, "find_scale_mismatch")
    assert matcher.verify(*images[0][:2]).estimated_dpi is None
    assert not caplog.text


def test_compare_prints_the_estimated_dpi(images, tmp_path, capsys):
    paths = [tmp_path / "a.png", tmp_path / "b.png"]
    Image.fromarray(images[0][0]).save(paths[0])
    Image.fromarray(resample_to_dpi(images[0][1], 750)).save(paths[1])
    run_cli("compare", *paths, "--json")
    output = capsys.readouterr()
    dpi = json.loads(output.out)["estimated_dpi"][1]
    assert f"{paths[1]} has about {dpi:g} dpi" in output.err
    run_cli("compare", *paths)
    assert f"at an estimated 500 and {dpi:g} dpi" in capsys.readouterr().out
