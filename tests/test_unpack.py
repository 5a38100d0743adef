import csv
import io
import json
import struct

import numpy as np
import pytest

from fpfactory import Dataset
from fpfactory.core.frame import FrameSize
from fpfactory.formats.iso import encode_iso_template, encode_nbis_template
from fpfactory.imaging.decoding import read_image
from fpfactory.models.common.minutiae import Minutiae
from fpfactory.registry.catalog import open_model
from fpfactory.storage import open_store
from tests import reference_measures
from tests.helpers import generate_tiny_dataset, get_cli_error, read_matching_files, run_cli

ROUND_TRIP_LABELS = ("subject", "finger", "pattern", "skin", "kind")


@pytest.fixture(scope="module")
def truth_dataset(tmp_path_factory):
    flags = ["--size", "320x384", "--truth", "--hardship", 0, "--fingers-per-subject", 2]
    return generate_tiny_dataset(tmp_path_factory.mktemp("truth_dataset") / "set", 4, 2, *flags)


def test_ingest_reads_back_the_labels_and_the_truth_is_written_too(truth_dataset, tmp_path):
    run_cli("unpack", truth_dataset, "--out", tmp_path / "files")
    run_cli("ingest", tmp_path / "files/labels.csv", "--size", "native", "--no-ray", "--out", tmp_path / "ingested")
    for first, second in zip(Dataset(truth_dataset), Dataset(tmp_path / "ingested"), strict=True):
        assert [first.labels[name] for name in ROUND_TRIP_LABELS] == [second.labels[name] for name in ROUND_TRIP_LABELS]
        assert np.array_equal(first.image, second.image)
    truth = json.loads((tmp_path / "files/truth/finger-00000003/impression-01.truth.json").read_text())
    assert truth == Dataset(truth_dataset).finger(3)[1].members["truth.json"]
    assert len(read_matching_files(tmp_path / "files", "truth/*/*")) == 8 * 5


def test_an_iso_template_has_the_standards_layout(truth_dataset, tmp_path):
    run_cli("unpack", truth_dataset, "--format", "iso", "--out", tmp_path)
    record = (tmp_path / "finger-00000001/impression-00.iso").read_bytes()
    minutiae = Dataset(truth_dataset).finger(1)[0].members["truth.json"]["minutiae"]
    header = struct.unpack(">4s4sIHHHHHBBBBBB", record[:28])
    assert header == (b"FMR\0", b" 20\0", 30 + 6 * len(minutiae), 0, 320, 384, 197, 197, 1, 0, 7, 0, 100, len(minutiae))
    assert (len(record), record[-2:]) == (header[2], b"\0\0")
    decoded_minutiae = {
        (x & 0x3FFF, y): (x >> 14, angle) for x, y, angle, _ in struct.iter_unpack(">HHBB", record[28:-2])
    }
    for minutia in minutiae:
        type_code, angle = decoded_minutiae[round(minutia["x"]), round(minutia["y"])]
        assert ["", "ending", "bifurcation"][type_code] == minutia["type"]
        assert abs((angle * 1.40625 - minutia["angle"] + 180) % 360 - 180) < 0.71


def test_nbis_matches_a_template_to_the_same_fingers_other_image(tmp_path):
    flags = ["--size", 448, "--truth", "--hardship", 0]  # in a smaller frame, two impressions may barely overlap
    truth_dataset = generate_tiny_dataset(tmp_path / "set", 4, 2, *flags)
    for name in ("iso", "nbis"):
        run_cli("unpack", truth_dataset, "--format", name, "--out", tmp_path / name)
    records = list(read_matching_files(tmp_path / "nbis", "finger-*/impression-00.*").values())
    iso_records = list(read_matching_files(tmp_path / "iso", "finger-*/impression-00.*").values())
    assert [record[26:] for record in records] == [record[28:-2] for record in iso_records]
    images = [
        reference_measures.extract_nbis_template(Dataset(truth_dataset).finger(identity)[1].image)
        for identity in range(4)
    ]
    templates = map(reference_measures.get_nbis_extractor().load_iso_19794_2_2005, records)
    scores = np.array([[template.compare(image) for image in images] for template in templates])
    assert np.median(scores.diagonal()) >= 40
    assert (scores.argmax(1) == range(4)).all()


@pytest.mark.parametrize(("size", "dpi"), [("320x290", 1000), ("81x90", 250)])
def test_wsq_files_decode_with_their_resolution(tmp_path, size, dpi):
    dataset = generate_tiny_dataset(tmp_path / "set", 1, 1, "--size", size, "--dpi", dpi)
    run_cli("unpack", dataset, "--format", "wsq", "--out", tmp_path / "files")
    pixels, decoded_dpi = read_image(tmp_path / "files/finger-00000000/impression-00.wsq")[:2]
    assert (decoded_dpi, "x".join(map(str, pixels.shape[::-1]))) == (dpi, size)
    assert np.corrcoef(pixels.ravel(), Dataset(dataset).finger(0)[0].image.ravel())[0, 1] > (0.95 if dpi > 250 else 0.8)


def test_templates_need_truth(tiny, tmp_path):
    assert "with --truth" in get_cli_error("unpack", tiny, "--format", "iso", "--out", tmp_path)


def test_on_s3_and_with_a_name_that_a_spreadsheet_would_run(bucket, tmp_path):
    model = tmp_path / "@SUM(A1)"
    open_model("ridge-w1", "generator").copy_to(open_store(model))
    flags = ["--size", 64, "--identities", 1, "--impressions", 1, "--no-ray"]
    run_cli("generate", "--generator", model, *flags, "--out", f"{bucket}/set")
    run_cli("unpack", f"{bucket}/set", "--out", f"{bucket}/files")
    (row,) = csv.DictReader(io.StringIO(open_store(f"{bucket}/files").read("labels.csv").decode()))
    assert row["generator"] == "'@SUM(A1)"
    assert row["path"] in open_store(f"{bucket}/files").list_file_sizes()


@pytest.mark.parametrize("size", ["80x192", "192x80"])
def test_wsq_refuses_frames_that_it_would_corrupt(tmp_path, size):
    dataset = generate_tiny_dataset(tmp_path / "set", 1, 1, "--size", size)
    assert "under 81 px" in get_cli_error("unpack", dataset, "--format", "wsq", "--out", tmp_path / "files")
    assert not (tmp_path / "files").exists()


def test_an_iso_template_at_250_dpi_is_rescaled_to_a_valid_resolution(tmp_path):
    dataset = generate_tiny_dataset(
        tmp_path / "set", 1, 1, "--size", "160x192", "--dpi", 250, "--truth", "--hardship", 0
    )
    run_cli("unpack", dataset, "--format", "iso", "--out", tmp_path / "files")
    record = (tmp_path / "files/finger-00000000/impression-00.iso").read_bytes()
    assert struct.unpack(">4H", record[14:22]) == (320, 384, 197, 197)
    points = np.array([(x & 0x3FFF, y) for x, y, _ in struct.iter_unpack(">3H", record[28:-2])])
    minutiae = Dataset(dataset).finger(0)[0].members["truth.json"]["minutiae"]
    assert len(points) == len(minutiae) > 0
    for minutia in minutiae:
        assert np.abs((points + 0.5) / 2 - 0.5 - (minutia["x"], minutia["y"])).max(1).min() <= 0.25


def test_a_template_without_minutiae_loads_in_nbis():
    record = encode_nbis_template(Minutiae.from_records([]), FrameSize(320, 384))
    assert reference_measures.get_nbis_extractor().load_iso_19794_2_2005(record).get() == []


def test_an_iso_template_holds_the_first_255_minutiae():
    minutiae = Minutiae.from_records([{"x": x, "y": 9, "angle": 90, "type": "ending"} for x in range(300)])
    record = encode_iso_template(minutiae, FrameSize(320, 384), 500, finger_position=3, is_rolled=True)
    assert list(record[24:28]) == [3, 1, 100, 255]
    assert list(struct.iter_unpack(">HHBB", record[28:-2])) == [(0x4000 + x, 9, 64, 100) for x in range(255)]
