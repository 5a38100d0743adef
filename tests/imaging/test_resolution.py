import json

import numpy as np
import pytest
from PIL import Image

import fpfactory
from fpfactory.imaging.resolution import resolve_dpi
from fpfactory.imaging.ridge_period import estimate_ridge_period
from tests.helpers import get_cli_error, run_cli


@pytest.fixture(scope="module")
def images():
    """One impression each of five fingers, at 500 dpi."""
    synthesizer = fpfactory.Synthesizer(generators="procedural", seed=8, impressions=1, hardship=0)
    return [Image.fromarray(sample.image) for sample in synthesizer.fingers(range(5))]


def resize_to_dpi(image, dpi):
    return image.resize([round(side * dpi / 500) for side in image.size], Image.Resampling.LANCZOS)


def save_images(directory, images, dpi, tags):
    for index, (image, tag) in enumerate(zip(images, tags, strict=True)):
        (directory / f"person-{index}").mkdir(parents=True)
        resize_to_dpi(image, dpi).save(directory / f"person-{index}/scan.png", dpi=(tag, tag))
    return directory


@pytest.mark.parametrize("period", [3, 4.6, 9, 18, 40])
def test_ridge_period_of_concentric_rings(period):
    radius = np.hypot(*np.mgrid[-300:300, -300:300])
    pixels = (128 + 100 * np.cos(2 * np.pi * radius / period)).astype(np.uint8)
    assert estimate_ridge_period(pixels) == pytest.approx(period, rel=0.05)


def test_noise_has_no_ridge_period():
    assert estimate_ridge_period(np.random.default_rng(0).integers(0, 256, (400, 400), np.uint8)) is None


@pytest.mark.parametrize(
    ("true_dpi", "tag", "expected_dpi", "expects_warning"),
    [
        (250, (250, 250), 250, False),
        (1000, (1000, 1000), 1000, False),
        (500, None, 500, False),
        (500, (72, 72), 500, True),
        (500, (150, 150), 500, True),
        (500, (300, 300), 500, True),
        (500, (1200, 1200), 500, True),
        (500, (500, 400), 500, True),
        (1000, (500, 500), 500, True),
        (1000, None, 500, True),
    ],
)
def test_tag_is_checked_against_ridge_period(images, true_dpi, tag, expected_dpi, expects_warning):
    for image in images:
        resolution = resolve_dpi(np.array(resize_to_dpi(image, true_dpi)), None, tag)
        assert (resolution.dpi, bool(resolution.warning)) == (expected_dpi, expects_warning)


def test_tag_that_barely_fits_is_used_with_a_warning():
    radius = np.hypot(*np.mgrid[-200:200, -200:200])
    pixels = (128 + 100 * np.cos(2 * np.pi * radius / 7.4)).astype(np.uint8)
    resolution = resolve_dpi(pixels, None, (250, 250))
    assert resolution.dpi == 250
    assert "suggests about 390 dpi" in resolution.warning


def test_true_300_dpi_tag_is_used(images):
    assert {resolve_dpi(np.array(resize_to_dpi(image, 300)), None, (300, 300)).dpi for image in images} == {300}


def test_ingest_uses_confirmed_low_tag(images, tmp_path):
    source = save_images(tmp_path / "in", images, 250, [250] * 5)
    run_cli("ingest", source, "--size", "native", "--no-ray", "--out", tmp_path / "out")
    assert fpfactory.Dataset(tmp_path / "out").manifest.frame == images[0].size


def test_ingest_reports_contradicted_tags(images, tmp_path):
    source = save_images(tmp_path / "one", images, 500, [500, 500, 500, 500, 1200])
    run_cli("ingest", source, "--no-ray", "--out", tmp_path / "out")
    assert "tag says 1200 dpi" in json.loads((tmp_path / "out/left-out.json").read_text())["person-4/scan.png"]
    source = save_images(tmp_path / "all", images, 1000, [500] * 5)
    assert "contradict the dpi tags of 5 of 5" in get_cli_error(
        "ingest", source, "--no-ray", "--out", tmp_path / "refused"
    )


def test_enhance_uses_low_tag_and_reports_placeholder(images, tmp_path, capsys):
    save_images(tmp_path / "in/low", images[:1], 250, [250])
    save_images(tmp_path / "in/placeholder", images[:1], 500, [72])
    run_cli("enhance", tmp_path / "in", "--no-ray", "--out", tmp_path / "out")
    for name, expected_dpi in (("low", 250), ("placeholder", 500)):
        with Image.open(tmp_path / f"out/{name}/person-0/scan.png") as image:
            assert round(image.info["dpi"][0]) == expected_dpi
    warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]
    assert len(warnings) == 1
    assert "placeholder/person-0/scan.png: its tag says 72 dpi" in warnings[0]
