import json

import numpy as np
import pytest
from PIL import Image, ImageDraw

import fpfactory
from fpfactory.matching.thresholds import DEFAULT_FAR, interpolate_threshold
from fpfactory.storage import open_store
from tests.helpers import REPOSITORY_ROOT, get_cli_error, run_cli


def rotate_image(pixels, degrees):
    return Image.fromarray(pixels).rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor=255)


def pad_into_corner(pixels):
    return np.pad(pixels, ((500, 0), (0, 700)), constant_values=255)


@pytest.mark.parametrize(
    ("transform", "far"),
    [
        (np.asarray, 1e-4),
        (lambda image: rotate_image(image, 47), 1e-4),
        (lambda image: rotate_image(image, 180), 1e-4),
        (lambda image: image[112:272, 112:272], DEFAULT_FAR),  # a sixth of the area holds less evidence
        (pad_into_corner, 1e-4),
    ],
    ids=["upright", "rotated", "upside down", "small", "large"],
)
def test_a_finger_matches_only_itself_in_any_pose(matcher, images, transform, far):
    gallery = [matcher.template(finger[0]) for finger in images]
    probes = [matcher.template(transform(finger[1])) for finger in images]
    scores = np.array([[matcher.compare(probe, reference) for reference in gallery] for probe in probes])
    assert ((scores >= matcher.threshold(far)) == np.eye(6, dtype=bool)).all()


def test_rolled_prints_at_another_resolution_match_plain_ones(matcher, images):
    rolled = fpfactory.Synthesizer(generators="procedural", seed=31, kind="rolled", dpi=1000, impressions=1, hardship=0)
    probe = matcher.template(rolled.finger(2)[0], dpi=1000)
    assert [matcher.matches(probe, finger[0], far=1e-4) for finger in images] == [
        identity == 2 for identity in range(6)
    ]


def test_scores_are_symmetric(matcher, images):
    templates = [matcher.template(image) for finger in images[:3] for image in finger]
    scores = np.array([[matcher.compare(first, second) for first in templates] for second in templates])
    assert (scores == scores.T).all()


def test_images_without_ridges_match_nothing_not_even_themselves(matcher):
    noise = np.random.default_rng(0).integers(0, 256, (384, 384), np.uint8)
    page = Image.new("L", (384, 384), 255)
    ImageDraw.Draw(page).multiline_text((10, 10), "Left thumb, taken twice\n" * 12, 0, font_size=28)
    for image in (np.full((384, 384), 255, np.uint8), np.zeros((3, 5), np.uint8), noise):
        template = matcher.template(image)
        assert template.failure_to_acquire
        assert not matcher.matches(template, template)
        with pytest.raises(fpfactory.FailureToAcquireError, match="the first image has no usable ridges"):
            matcher.matches(image, image)
    mirrored_page = rotate_image(np.array(page), 180).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    assert not matcher.matches(matcher.template(page), matcher.template(mirrored_page))


@pytest.mark.parametrize("font_size", [9, 11, 14, 20])
def test_text_gives_no_descriptors(matcher, font_size):
    page = Image.new("L", (300, 300), 255)
    letters = np.random.default_rng(font_size).choice(list("abcdefghijklmnopqrstuvwxyz    "), (30, 70))
    ImageDraw.Draw(page).multiline_text((2, 2), "\n".join(map("".join, letters)), 0, font_size=font_size, spacing=2)
    assert matcher.template(page, 500).failure_to_acquire


def test_ruled_lines_and_circles_give_no_descriptors(matcher):
    y, x = np.mgrid[:300, :300]
    for phase in (x, 0.8 * x + 0.6 * y, np.hypot(x - 140, y - 170)):
        assert matcher.template((128 + 100 * np.sin(phase * (2 * np.pi / 9))).astype(np.uint8), 500).failure_to_acquire


def test_a_small_sensors_capture_matches_only_its_own_finger(matcher, images):
    probe = matcher.template(images[0][0][144:240, 144:240], 500)
    assert [matcher.matches(probe, matcher.template(finger[1], 500)) for finger in images[:3]] == [True, False, False]


def test_compare_and_search_on_s3(fingers, images, bucket, tmp_path, capsys):
    store = open_store(bucket)
    for path in (path for path in fingers.rglob("*") if path.is_file()):
        store.write(f"set/{path.relative_to(fingers)}", path.read_bytes())
    rotate_image(images[4][1], 100).resize((900, 900)).save(tmp_path / "probe.tif", dpi=(1000, 1000))
    store.write("probe.tif", (tmp_path / "probe.tif").read_bytes())
    run_cli("search", f"{bucket}/probe.tif", f"{bucket}/set", "--top", 4, "--json")
    hits = json.loads(capsys.readouterr().out)
    assert hits[0]["key"] == "0000000004_01"
    assert [(hit["identity"] == 4, hit["match"]) for hit in hits] == [(True, True)] * 3 + [(False, False)]

    Image.fromarray(images[4][0]).save(tmp_path / "mate.png")
    run_cli("compare", tmp_path / "mate.png", f"{bucket}/probe.tif", "--json")
    decision = json.loads(capsys.readouterr().out)
    assert (decision["match"], decision["far"]) == (True, 0.001)
    assert decision["score"] == next(hit["score"] for hit in hits if hit["key"] == "0000000004_00")


@pytest.mark.parametrize("model", ["nbis", REPOSITORY_ROOT / "tests/releases/0.2.1/recognizer"])
def test_a_matcher_without_a_threshold_scores_but_decides_nothing(model, images, tmp_path, capsys):
    Image.fromarray(images[0][0]).save(tmp_path / "a.png")
    run_cli("compare", tmp_path / "a.png", tmp_path / "a.png", "--model", model, "--json")
    decision = json.loads(capsys.readouterr().out)
    assert decision["match"] is None
    assert decision["score"] > 0.99
    with pytest.raises(fpfactory.FactoryError, match="carries no threshold"):
        fpfactory.Matcher(model).matches(images[0][0], images[0][1])


def test_thresholds_follow_an_exponential_tail():
    thresholds = {0.1: 1.0, 0.01: 3.0, 0.001: 4.0}
    assert [interpolate_threshold(thresholds, far) for far in (0.1, 10**-1.5, 0.001, 1e-5)] == pytest.approx(
        [1, 2, 4, 6]
    )


def test_errors_name_the_invalid_input(tmp_path):
    (tmp_path / "notes.png").write_text("not an image")
    assert "there is no file" in get_cli_error("compare", tmp_path / "a.png", tmp_path / "a.png")
    assert "notes.png cannot be compared: it is not an image" in get_cli_error("compare", *[tmp_path / "notes.png"] * 2)
    assert "dpi is 5" in get_cli_error("compare", "a.png", "b.png", "--dpi", 5)
