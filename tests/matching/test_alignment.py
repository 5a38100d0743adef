import io

import numpy as np
import pytest
from PIL import Image

import fpfactory
from fpfactory.matching.preprocessing import prepare_image
from fpfactory.storage import open_store
from tests.helpers import REPOSITORY_ROOT, get_cli_error, run_cli, write_recipe


@pytest.mark.parametrize(("shape", "dpi"), [((1500, 2100), 1000), ((301, 203), 569), ((90, 70), 250), ((20, 90), 500)])
def test_prepared_positions_map_to_the_source_image(shape, dpi):
    pixels = np.zeros(shape, np.uint8)
    left = shape[1] * 2 // 3
    top = shape[0] // 2
    pixels[top - 3 : top + 4, left - 3 : left + 4] = 200
    prepared = prepare_image(pixels, dpi, keep_full_region=True)
    rows, columns = np.indices(prepared.pixels.shape)
    centroid = np.average(columns + 1j * rows, weights=prepared.pixels)
    np.testing.assert_allclose(prepared.to_source_points(np.array([centroid])), [[left, top]], atol=0.2)


def test_points_are_in_the_pixels_of_the_given_images(matcher, images):
    first = images[0][0]
    enlarged = np.array(Image.fromarray(np.rot90(first)).resize((768, 768), Image.Resampling.BICUBIC))
    second = np.pad(enlarged, ((100, 900), (1200, 0)), constant_values=255)
    alignment = matcher.align(first, second, dpi=(500, 1000))
    x, y = alignment.first_points.T
    expected = np.stack([y, 383 - x], axis=1) * 2 + 0.5 + [1200, 100]
    errors = alignment.second_points - expected
    assert len(errors) == len(alignment.similarities) >= 20
    assert np.linalg.norm(errors, axis=1).max() < 60  # keypoints lie on a lattice of up to 40 px at 1000 dpi
    assert np.linalg.norm(errors.mean(axis=0)) < 15
    assert alignment.rotation == pytest.approx(90, abs=3)
    assert alignment.score == matcher.compare(first, second, dpi=(500, 1000))
    swapped = matcher.align(second, first, dpi=(1000, 500))
    np.testing.assert_array_equal(swapped.second_points, alignment.first_points)
    assert swapped.rotation == pytest.approx(-alignment.rotation, abs=1e-3)


def test_the_picture_overlays_the_aligned_prints(matcher, images):
    first = images[0][0]
    picture = np.array(matcher.align(first, np.rot90(first), dpi=500).draw())
    overlay = picture[30:, picture.shape[1] * 2 // 3 :].reshape(-1, 3)
    blurred = np.array(Image.fromarray(picture).reduce(16))[2:, picture.shape[1] // 24 + 1 :].reshape(-1, 3)
    assert (overlay[:, 1] == overlay[:, 2]).all()
    assert np.corrcoef(blurred[:, 0], blurred[:, 1])[0, 1] > 0.9


def test_compare_plots_on_s3_and_replaces_only_its_own_file(matcher, images, bucket, tmp_path):
    paths = [str(tmp_path / "a.png"), str(tmp_path / "b.png")]
    for pixels, path in zip(images[0], paths, strict=False):
        Image.fromarray(pixels).save(path)
    run_cli("compare", paths[0], paths[0], "--plot", f"{bucket}/match.png")
    recipe = write_recipe(tmp_path / "recipe.yaml", first=paths[0], second=paths[1], plot=f"{bucket}/match.png")
    run_cli("compare", "--recipe", recipe)
    picture = Image.open(io.BytesIO(open_store(bucket).read("match.png")))
    np.testing.assert_array_equal(picture, matcher.align(*paths).draw())
    assert "choose another --plot" in get_cli_error("compare", *paths, "--plot", paths[0])
    assert "does not end in .png" in get_cli_error("compare", *paths, "--plot", tmp_path / "match.jpg")


@pytest.mark.parametrize("model", ["nbis", REPOSITORY_ROOT / "tests/releases/0.2.1/recognizer"])
def test_a_matcher_without_descriptors_cannot_align(model, images, tmp_path):
    with pytest.raises(fpfactory.FactoryError, match="has no descriptors"):
        fpfactory.Matcher(model).align(*images[0][:2])
    error = get_cli_error("compare", "a.png", "b.png", "--model", model, "--plot", tmp_path / "match.png")
    assert "has no descriptors" in error


def test_a_template_cannot_be_aligned(matcher, images):
    with pytest.raises(fpfactory.FactoryError, match="a template has no pixels"):
        matcher.align(images[0][0], matcher.template(images[0][1]))
