"""Ingest preserves a print's extent and contrast for any pixel encoding and any position on the scan."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from skimage.feature import match_template
from skimage.io import imsave

from fpfactory.dataset.dataset import Dataset
from fpfactory.imaging.contrast import compute_block_contrast
from fpfactory.imaging.decoding import read_image
from tests.helpers import REPOSITORY_ROOT, get_cli_error, read_matching_files, run_cli, save_finger_images


def set_first_pixel(values, value):
    values[0, 0] = value
    return values


def stack_channels(*channels):
    return np.dstack(np.broadcast_arrays(*channels)).astype(np.uint8)


ENCODINGS = {
    "floats a little over one": lambda pixels: (pixels / pixels.max() * 1.02).astype("f4"),
    "floats around zero": lambda pixels: (pixels / 127.5 - 1).astype("f4"),
    "percentages": lambda pixels: (pixels / 2.55).astype("f4"),
    "floats with a hole": lambda pixels: set_first_pixel((pixels / 255).astype("f4"), np.nan),
    "11 bits": lambda pixels: (pixels * 8).astype("u2"),
    "12 bits with a hot pixel": lambda pixels: set_first_pixel((pixels * 16).astype("u2"), 65535),
    "an offset": lambda pixels: (pixels * 12 + 30000).astype("u2"),
    "signed 8 bits": lambda pixels: (pixels - 128).astype("i1"),
    "signed 16 bits": lambda pixels: (pixels * 257 - 32768).astype("i2"),
    "unsigned 32 bits": lambda pixels: (pixels * 0x01010101).astype("u4"),
    "5 bits in a byte": lambda pixels: (pixels // 8).astype("u1"),
    "an unused alpha": lambda pixels: stack_channels(pixels, pixels, pixels, 0),
    "half transparent": lambda pixels: stack_channels(pixels, pixels, pixels, 128),
    "black on alpha": lambda pixels: stack_channels(0, 0, 0, 255 - pixels),
    "white on alpha": lambda pixels: stack_channels(255, 255, 255, 255 - pixels),
    "blue light": lambda pixels: stack_channels(0, 0, pixels),
    "yellow ink": lambda pixels: stack_channels(255, 255, pixels),
}


def assert_same_print(actual, expected):
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.98
    assert actual.std() > 0.85 * expected.std()


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_any_range_of_values_keeps_the_contrast(prints, tmp_path, encoding):
    imsave(tmp_path / "a.tif", ENCODINGS[encoding](prints[0, 0].astype(np.int64)), check_contrast=False)
    assert_same_print(read_image(tmp_path / "a.tif")[0], prints[0, 0])


def test_deep_tiffs_may_have_white_as_zero(prints, tmp_path):
    Image.fromarray((255 - prints[0, 0]).astype(np.uint16) * 257).save(tmp_path / "a.tif", tiffinfo={262: 0})
    assert np.array_equal(read_image(tmp_path / "a.tif")[0], prints[0, 0])


def test_a_faint_print_widened_to_16_bits_keeps_its_tones(prints, tmp_path):
    faint = prints[0, 0] // 4 + 150
    Image.fromarray(faint.astype(np.uint16) * 257).save(tmp_path / "a.png")
    assert np.array_equal(read_image(tmp_path / "a.png")[0], faint)


@pytest.mark.parametrize("suffix", ["jp2", "j2k", "webp", "gif", "tga", "pcx", "ppm"])
def test_other_pillow_formats_are_decoded(prints, tmp_path, suffix):
    Image.fromarray(prints[0, 0]).save(tmp_path / f"a.{suffix}")
    assert_same_print(read_image(tmp_path / f"a.{suffix}")[0], prints[0, 0])


@pytest.mark.parametrize(("ppi", "dpi"), [(500, 500), (1000, 1000), (-1, None)])
def test_a_wsq_file_states_its_resolution(full_size_prints, tmp_path, ppi, dpi):
    from wsq.WsqImagePlugin import _wsq  # Pillow 13 cannot save through the plug-in

    side = round(384 * (dpi or 500) / 500)
    content = _wsq.compress(Image.fromarray(full_size_prints[0, 0]).resize((side, side)).tobytes(), side, side, 12)
    if content[2:4] == b"\xff\xa8":
        content = content[:2] + content[4 + int.from_bytes(content[4:6]) :]
    comment = f"NIST_COM 3\nPIX_WIDTH {side}\nPPI {ppi}".encode()
    (tmp_path / "a.wsq").write_bytes(content[:2] + b"\xff\xa8" + (len(comment) + 2).to_bytes(2) + comment + content[2:])
    assert read_image(tmp_path / "a.wsq")[1] == dpi


def draw_page(kind):
    image = Image.new("L", (1300, 1500), 245)
    draw = ImageDraw.Draw(image)
    if kind == "border":
        draw.rectangle((0, 0, 1299, 1499), outline=0, width=40)
    if kind == "form":
        for y in range(0, 1000, 70):
            draw.text(
                (20, y), "Name of WAVY subject, minimum 0123456789 " * 2, font=ImageFont.load_default(20 + y / 20)
            )
            draw.line((0, y, 1300, y), width=4)
    if kind == "bar code":
        for x in range(100, 700, 10):
            draw.line((x, 100, x, 700), width=5)
    shadow = np.linspace(0.4, 1, 1300) if kind == "shadow" else 1
    return np.array(image) * shadow + np.random.default_rng(0).normal(0, 12 if kind == "grain" else 3, (1500, 1300))


@pytest.mark.parametrize("kind", ["plain", "grain", "border", "form", "bar code", "shadow"])
def test_print_is_located_anywhere_on_a_scan(full_size_prints, tmp_path, kind):
    scans = [draw_page(kind), draw_page(kind)]
    scans[0][1050:1434, 860:1244] = full_size_prints[0, 0]
    scans[1][1070:1454, 60:444] = full_size_prints[1, 0] / 4 + 180
    save_finger_images(tmp_path / "in", [[scan.clip(0, 255).astype(np.uint8)] for scan in scans])
    run_cli("ingest", tmp_path / "in", "--dpi", 500, "--no-ray", "--out", tmp_path / "out")
    for sample, original in zip(Dataset(tmp_path / "out"), full_size_prints[:2, 0], strict=True):
        assert match_template(sample.image, original[82:302, 82:302]).max() > 0.99


def test_blank_paper_is_excluded(full_size_prints, tmp_path):
    paper = draw_page("plain").clip(0, 255).astype(np.uint8)
    save_finger_images(tmp_path / "in", [[full_size_prints[0, 0], paper], [full_size_prints[1, 0], paper[:400, :400]]])
    run_cli("ingest", tmp_path / "in", "--dpi", 500, "--no-ray", "--out", tmp_path / "out")
    excluded_files = json.loads((tmp_path / "out/left-out.json").read_text())
    assert list(excluded_files) == [f"person-00{index}/scan1.png" for index in (0, 1)]


def test_block_contrast_is_the_standard_deviation(prints):
    expected = prints[0, 0, :91, :91].reshape(7, 13, 7, 13).std(axis=(1, 3))
    assert compute_block_contrast(prints[0, 0], 13) == pytest.approx(expected)


def test_names_that_are_not_utf_8_remain_distinct(prints, tmp_path):
    source = save_finger_images(tmp_path / "in", prints[:2])
    for index, name in enumerate([b"M\xfcller", b"M\xf6ller"]):
        try:
            (source / f"person-00{index}").rename(source / os.fsdecode(name))
        except OSError:
            pytest.skip("this file system takes only UTF-8 names")
    run_cli("ingest", source, "--dpi", 500, "--no-ray", "--out", tmp_path / "out")
    assert {sample.labels["subject"] for sample in Dataset(tmp_path / "out")} == {r"M\xfcller", r"M\xf6ller"}


def test_a_dataset_of_the_last_release_is_repaired_by_its_ingest(tmp_path):
    release = REPOSITORY_ROOT / "tests/releases/0.2.1"
    for sample in Dataset(release / "procedural"):
        file = tmp_path / f"in/finger-{sample.identity:08d}/impression-{sample.labels['impression']:02d}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(sample.contents["png"])
    (shutil.copytree(release / "ingested", tmp_path / "out") / "shards/000000.tar").unlink()
    run_cli("ingest", tmp_path / "in", "--size", 64, "--no-ray", "--out", tmp_path / "out")
    assert read_matching_files(tmp_path / "out") == read_matching_files(release / "ingested")


@pytest.mark.parametrize("job", ["ingest", "enhance"])
@pytest.mark.parametrize(
    "output_template",
    ["{}/in/out", "file://{}/%69n/out", "{}/alias/out", "{}/other/../in/out", "{}/other/out", "{}/later/out", "{}/in"],
)
def test_an_output_inside_the_input_is_rejected_for_any_path_spelling(prints, tmp_path, job, output_template):
    source = save_finger_images(tmp_path / "in", prints[:2])
    (tmp_path / "other").mkdir()
    for link, target in (("alias", "in"), ("in/linked", "other"), ("in/dangling", "later")):
        (tmp_path / link).symlink_to(tmp_path / target)
    assert "lies inside the input" in get_cli_error(
        job, f"file://{source}", "--out", output_template.format(tmp_path), "--dpi", 500
    )


def test_enhance_accepts_a_directory_with_an_unrelated_manifest(prints, tmp_path):
    source = save_finger_images(tmp_path / "in", prints[:1])
    (source / "manifest.json").write_text('{"study": "mine"}')
    (source / "layout").mkdir()
    run_cli("enhance", source, "--no-ray", "--out", tmp_path / "out")
    assert len(read_matching_files(tmp_path / "out", "*/*.png")) == 3
