import numpy as np
import pytest

from fpfactory.dataset.dataset import Dataset
from tests.helpers import get_cli_error, run_cli, save_finger_images


def build_ingest_arguments(source, output_directory, *flags):
    return "ingest", source, "--out", output_directory, "--no-ray", "--dpi", 500, *flags


def test_native_frames_preserve_pixel_positions(full_size_prints, tmp_path):
    wide = full_size_prints[0, 0, :201, :330]
    tall = full_size_prints[1, 0, 20:, 100:351]
    source = save_finger_images(tmp_path / "in", [[wide], [tall]])
    run_cli(*build_ingest_arguments(source, tmp_path / "out", "--size", "native"))
    dataset = Dataset(tmp_path / "out")
    first, second = list(dataset)
    assert dataset.manifest.frame == (330, 364)
    assert [first.labels["frame"], second.labels["frame"]] == ["330x201", "251x364"]
    assert np.array_equal(first.image[81:282], wide)
    assert np.array_equal(second.image[:, 39:290], tall)
    assert np.ptp(first.image[:81]) == 0


def test_rectangular_frame_is_cropped_around_the_same_centre(full_size_prints, tmp_path):
    source = save_finger_images(tmp_path / "in", full_size_prints[:2, :1])
    run_cli(*build_ingest_arguments(source, tmp_path / "square"))
    run_cli(*build_ingest_arguments(source, tmp_path / "tall", "--size", "320x480"))
    for square, tall in zip(Dataset(tmp_path / "square"), Dataset(tmp_path / "tall"), strict=True):
        assert tall.image.shape == (480, 320)
        assert np.array_equal(tall.image[48:432], square.image[:, 32:352])


@pytest.mark.parametrize(
    ("size", "expected_message"), [("native", "1920 × 1920 px"), ("8x400", "sides from 32"), ("big", "320x480")]
)
def test_frames_outside_the_size_limits_are_rejected(full_size_prints, tmp_path, size, expected_message):
    source = save_finger_images(tmp_path / "in", np.tile(full_size_prints[:2, :1], (5, 5)))
    assert expected_message in get_cli_error(*build_ingest_arguments(source, tmp_path / "out", "--size", size))


def read_labels_by_image(path):
    names = ("subject", "finger", "pattern", "skin", "kind")
    return {sample.image.tobytes(): [sample.labels[name] for name in names] for sample in Dataset(path)}


def test_unpack_and_ingest_round_trip_preserves_labels(tmp_path):
    flags = ["--identities", 3, "--impressions", 2, "--fingers-per-subject", 2, "--size", 128, "--truth"]
    run_cli("generate", "--generator", "procedural", "--no-ray", "--out", tmp_path / "generated", *flags)
    run_cli("unpack", tmp_path / "generated", "--out", tmp_path / "files")
    run_cli("ingest", tmp_path / "files", "--no-ray", "--size", "native", "--out", tmp_path / "ingested")
    assert read_labels_by_image(tmp_path / "ingested") == read_labels_by_image(tmp_path / "generated")
