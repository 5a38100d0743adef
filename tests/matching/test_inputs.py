import io
import json

import numpy as np
import pytest
import torch
from PIL import Image

import fpfactory
from tests.helpers import generate_tiny_dataset, get_cli_error, run_cli


@pytest.fixture(scope="module")
def matcher():
    return fpfactory.Matcher()


@pytest.fixture(scope="module")
def samples(fingers):
    return fpfactory.Dataset(fingers).finger(0)


def encode_png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer


CONVERSIONS = {
    "bytes": lambda pixels: encode_png(pixels).getvalue(),
    "file object": encode_png,
    "HWC": lambda pixels: np.dstack([pixels] * 3),
    "CHW": lambda pixels: np.stack([pixels] * 3),
    "RGBA": lambda pixels: np.dstack([pixels] * 3 + [np.full_like(pixels, 255)]),
    "int64": lambda pixels: pixels.astype(np.int64),
    "uint8 tensor": lambda pixels: torch.tensor(pixels)[None],
    "float tensor": lambda pixels: (torch.tensor(pixels) / 255).expand(1, 3, -1, -1).requires_grad_(),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_every_input_type_gives_the_same_template(matcher, samples, name):
    pixels = samples[0].image
    assert matcher.template(CONVERSIONS[name](pixels)).local_features == matcher.template(pixels).local_features


def test_ambiguous_inputs_are_refused(matcher, samples):
    pixels = samples[0].image
    for image, message in [
        (np.stack([sample.image for sample in samples]), "different images"),
        (np.stack([pixels] * 2), "not clearly one image"),
        (pixels / 127.5 - 1, "floats from 0 to 1"),
        (np.full((9, 9), np.nan), "floats from 0 to 1"),
        (pixels > 128, "bool"),
        (None, "NoneType"),
        (pixels.tobytes(), "not an image"),
        (io.StringIO("text"), "text mode"),
    ]:
        with pytest.raises(fpfactory.FactoryError, match=message):
            matcher.template(image)


@pytest.mark.parametrize("dpi", [250, 1000])
def test_samples_and_images_keep_their_dpi(matcher, tmp_path, dpi):
    dataset = fpfactory.Dataset(generate_tiny_dataset(tmp_path / "data", 1, 1, "--dpi", dpi, "--size", dpi * 3 // 5))
    [sample] = dataset
    expected = matcher.template(sample.image, dpi=dpi)
    assert not expected.failure_to_acquire
    content = sample.contents["png"]
    for image in (sample, dataset.finger(0)[0].with_labels(note="x"), content, Image.open(io.BytesIO(content))):
        assert matcher.template(image).local_features == expected.local_features


def test_compare_takes_one_dpi_for_each_image(matcher, samples, tmp_path, capsys):
    first = tmp_path / "first.png"
    second = tmp_path / "second.png"
    Image.fromarray(samples[0].image).save(first)
    Image.fromarray(samples[1].image).resize((768, 768)).save(second)
    assert matcher.matches(first, second, dpi=(None, 1000))
    assert not matcher.matches(first, second, dpi=500)
    (tmp_path / "recipe.yaml").write_text("dpi: 500")
    for arguments, dpi in [
        ((first, second, "--dpi", 500, 1000), (500, 1000)),
        (("--dpi", 500, 1000, first, second), (500, 1000)),
        (("--dpi", 500, first, second), 500),
        ((first, second, "--recipe", tmp_path / "recipe.yaml"), 500),
    ]:
        run_cli("compare", *arguments, "--json")
        assert json.loads(capsys.readouterr().out)["score"] == matcher.compare(first, second, dpi)
    assert "at most 2" in get_cli_error("compare", first, second, "--dpi", 500, 500, 500)


@pytest.mark.parametrize("model", ["recognizer", "nbis"])
def test_blank_capture_is_a_failure_to_acquire(fingers, tmp_path, model):
    path = tmp_path / "blank.png"
    Image.fromarray(np.random.default_rng(0).normal(230, 4, (288, 256)).astype(np.uint8)).save(path)
    assert f"failure to acquire: {path}" in get_cli_error("compare", path, path, "--model", model)
    assert f"failure to acquire: {path}" in get_cli_error("search", path, fingers, "--model", model)
