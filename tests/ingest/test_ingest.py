import json

import numpy as np
import pytest
from PIL import Image

from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.stream import ShardStream
from fpfactory.formats import png
from fpfactory.imaging.decoding import UnusableImageError, read_image
from tests.helpers import get_cli_error, read_matching_files, require_shared_path, run_cli, save_finger_images


@pytest.fixture
def csv_path(prints, tmp_path):
    """A clean CSV file of three subjects with two fingers each."""
    (tmp_path / "scans").mkdir()
    lines = ["path,subject,finger,sensor,dpi"]
    for finger, impressions in enumerate(prints):
        for index, pixels in enumerate(impressions):
            Image.fromarray(pixels).save(tmp_path / f"scans/{finger}-{index}.png")
            lines.append(f"scans/{finger}-{index}.png,s{finger // 2},{finger % 2 + 1},optical,500")
    (tmp_path / "labels.csv").write_text("\n".join(lines) + "\n")
    return tmp_path / "labels.csv"


def build_ingest_arguments(source, output_directory, *flags):
    return "ingest", source, "--out", output_directory, "--no-ray", "--size", 128, *flags


CSV_VARIANTS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "header case": lambda text: text.replace("path,subject,finger,sensor,dpi", "Path, SUBJECT ,Finger,Sensor,DPI"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n,,,,\n"),
    "title row": lambda text: "My prints; 2024\n\n" + text,
    "windows": lambda text: text.replace("\n", "\r\n").replace("/", "\\"),
    "quotes": lambda text: "\n".join('"' + line.replace(",", '","') + '"' for line in text.splitlines()),
    "decimals": lambda text: text.replace(",500", ",500.0").replace(",1,", ",01,").replace(",2,", ",2.0,"),
    "other order": lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]),
    "invisible characters": lambda text: text.replace("0-1.png,s0", "0-1.png\u200e,\xa0s\u200b0"),
    "control characters": lambda text: text.replace("s0,", "s0\0,", 1).replace("s1,", "\x1b[32ms1\x1b[0m,", 1),
    "exponents": lambda text: text.replace(",2,", ",2.00E+00,", 1),
    "a note of two lines": lambda text: text.replace("dpi\n", "dpi,note\n").replace("500\n", '500,"a,\nb"\n', 1),
    "more columns": lambda text: text.replace("\n", ",note\n"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_the_same_dataset(csv_path, tmp_path, variant):
    run_cli(*build_ingest_arguments(csv_path, tmp_path / "clean"))
    csv_path.write_bytes(CSV_VARIANTS[variant](csv_path.read_text()).encode())
    run_cli(*build_ingest_arguments(csv_path, tmp_path / "variant"))
    assert read_matching_files(tmp_path / "variant", "**/*") == read_matching_files(tmp_path / "clean", "**/*")


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("subject", "person", "no header row"),
        ("0-1.png", "gone.png", "line 3: there is no file 'scans/gone.png'"),
        ("s0,1", ",1", "line 2: the subject is empty"),
        (",500", ",high", "line 2: the dpi is 'high'"),
        (",500", ",", "give --dpi"),
        (",500", ",500,1", "more values than columns"),
        ("s0,1", "S0,1", "both 'S0' and 's0'"),
        ("s0,1,optical,500\n", 's0,1,"optical,500\n', "line 2: a quotation mark is not closed"),
        ("s0,1", "2.02401E+11,1", "a spreadsheet has rounded"),
        ("s0,1", '"2,02E+11",1', "a spreadsheet has rounded"),
        ("s0,1", "123456789012345000,1", "rounded to zeros"),
        ("s0,1", "02-Jan,1", "took for a date"),
        ("s0,1", "#REF!,1", "a spreadsheet's error"),
        ("s0,1", "s0,N/A", "fill it in"),
        ("s0,1", "s00,1", "both 's00' and 's0'"),
        ("s0,1", "\uff53\uff10,1", "spell it one way"),
        ("s0,1", 's0",1', "spell it one way"),
        ("optical", "optical.", "both 'optical.' and 'optical'"),
        ("5-2.png", "0-0.png", "listed earlier with other labels"),
    ],
)
def test_invalid_csv_is_rejected_with_its_cause(csv_path, tmp_path, old, new, expected_message):
    csv_path.write_text(csv_path.read_text().replace(old, new, 1))
    assert expected_message in get_cli_error(*build_ingest_arguments(csv_path, tmp_path / "out"))
    assert not (tmp_path / "out").exists()


def test_a_real_dataset_is_marked_and_has_no_preview(csv_path, tmp_path):
    run_cli(*build_ingest_arguments(csv_path, tmp_path / "out"))
    manifest = Dataset(tmp_path / "out").manifest
    assert (manifest.kind, manifest.identities, manifest.samples) == ("real", 6, 18)
    assert len(manifest.lineage.real[0].hashes) == 18
    assert not (tmp_path / "out/preview.png").exists()


def test_every_excluded_file_is_reported_with_its_reason(csv_path, tmp_path, capsys):
    scans = tmp_path / "scans"
    (scans / "0-0.png").write_bytes((scans / "0-0.png").read_bytes()[:900])
    (scans / "0-1.png").write_text("not an image")
    Image.new("L", (50, 50), 255).save(scans / "1-0.png")
    Image.new("1", (7000, 7000)).save(scans / "1-1.png")
    (scans / "2-1.png").write_bytes((scans / "2-0.png").read_bytes())
    (scans / "4-0.png").write_bytes((scans / "3-0.png").read_bytes())
    run_cli(*build_ingest_arguments(csv_path, tmp_path / "out"))
    reasons = json.loads((tmp_path / "out/left-out.json").read_text())
    stderr = capsys.readouterr().err
    expected = {"0-0": "truncated", "0-1": "not an image", "1-0": "blank", "1-1": "pixels", "2-1": "same image"}
    expected |= {"3-0": "another finger", "4-0": "same image"}
    assert len(reasons) == 7
    assert all(reason in reasons[f"scans/{name}.png"] and name in stderr for name, reason in expected.items())
    assert Dataset(tmp_path / "out").manifest.samples == 11


def test_a_split_keeps_each_subject_in_one_dataset(csv_path, tmp_path, capsys):
    csv_path.write_text(
        csv_path.read_text().replace(",2,optical", "b,1,optical").replace("scans/1-0.png,s0b,1", "scans/1-0.png,s0b,2")
    )
    run_cli(*build_ingest_arguments(csv_path, tmp_path / "out", "--split", 1, 1, 1))
    split_subjects = [
        {sample.labels["subject"] for sample in Dataset(tmp_path / "out" / name)}
        for name in ("train", "validation", "test")
    ]
    assert sorted(subject for subjects in split_subjects for subject in subjects) == [
        "s0",
        "s0b",
        "s1",
        "s1b",
        "s2",
        "s2b",
    ]
    assert "Warning: test has only 2 subjects" in capsys.readouterr().err
    assert "leaves validation 1 of the 6 subjects" in get_cli_error(
        *build_ingest_arguments(csv_path, tmp_path / "other", "--split", 4, 1, 1)
    )
    assert "raise its share" in get_cli_error(
        *build_ingest_arguments(csv_path, tmp_path / "other", "--split", 98, 1, 1)
    )


def test_real_fingers_are_identified_by_pixels_instead_of_labels(csv_path, tmp_path):
    header, *rows = csv_path.read_text().splitlines()
    rows_by_dataset = {
        "a": rows[0:2] + rows[3:6],
        "b": [row.replace("s0", "renamed") for row in rows[1:3]] + [row.replace("s1", "s0") for row in rows[6:9]],
    }
    for name, selected_rows in rows_by_dataset.items():
        csv_path.write_text("\n".join([header, *selected_rows]))
        run_cli(*build_ingest_arguments(csv_path, tmp_path / name))
    assert ShardStream([tmp_path / "a", tmp_path / "b"]).classes == 3


def invert_palette(image):
    indexed = Image.fromarray(255 - np.array(image))
    indexed.putpalette([255 - index for index in range(256) for _ in "rgb"])
    return indexed


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("a.PNG", lambda image: image.convert("RGB")),
        ("a.png", lambda image: image.convert("RGBA")),
        ("a.png", lambda image: Image.fromarray(np.array(image).astype(np.uint16) * 257)),
        ("a.Tiff", lambda image: Image.fromarray(np.array(image).astype(np.uint16) * 257)),
        ("a.tif", lambda image: Image.fromarray(np.rint(np.array(image) * (4095 / 255)).astype(np.uint16))),
        ("a.tif", invert_palette),
        ("a.BMP", lambda image: image),
        ("a.pgm", lambda image: Image.fromarray(np.array(image).astype(np.uint16) * 257)),
    ],
)
def test_lossless_formats_give_the_same_pixels(prints, tmp_path, name, convert):
    convert(Image.fromarray(prints[0, 0])).save(tmp_path / name)
    assert np.array_equal(read_image(tmp_path / name)[0], prints[0, 0])


@pytest.mark.parametrize("name", ["a.JPG", "a.WSQ"])
def test_lossy_formats_correlate_with_the_original(prints, tmp_path, name):
    from wsq.WsqImagePlugin import _wsq  # Pillow 13 cannot save through the plug-in

    pixels = png.tile_images(prints[:3])
    if name.endswith("WSQ"):
        (tmp_path / name).write_bytes(_wsq.compress(pixels.tobytes(), *pixels.shape, 12))
    else:
        Image.fromarray(pixels).save(tmp_path / name)
    assert np.corrcoef(read_image(tmp_path / name)[0].ravel(), pixels.ravel())[0, 1] > 0.95


def test_nists_wsq_files_open_with_their_dpi():
    for path in require_shared_path("fingerprints/wsq").iterdir():
        pixels, dpi = read_image(path)
        assert pixels.std() > 10
        assert dpi in (500, None)


@pytest.mark.parametrize(
    ("tag", "expected"), [((500, 500), 500), ((1000, 1000), 1000), ((72, 72), None), ((1, 1), None), ((500, 400), None)]
)
def test_only_credible_dpi_tags_are_used(prints, tmp_path, tag, expected):
    side = 96 * (expected or 500) // 500
    Image.fromarray(prints[0, 0]).resize((side, side)).save(tmp_path / "a.png", dpi=tag)
    assert read_image(tmp_path / "a.png")[1] == expected


def test_multipage_tiff_is_rejected(prints, tmp_path):
    first, second, _ = map(Image.fromarray, prints[0])
    first.save(tmp_path / "a.tif", save_all=True, append_images=[second])
    with pytest.raises(UnusableImageError, match="several pages"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("dpi", [250, 500, 569, 1000])
def test_framing_centres_the_finger_and_never_stretches_it(dpi, tmp_path):
    y, x = np.mgrid[: round(1.6 * dpi), :dpi] * (500 / dpi)  # an 800 × 500 scan, with a disc of rings off its centre
    radius = np.hypot(y - 620, x - 150)
    pixels = np.where(radius < 100, 128 + 100 * np.cos(radius * 2 * np.pi / 10), 240).astype(np.uint8)
    scans = save_finger_images(tmp_path / "scans", [[pixels]])
    run_cli(
        "ingest",
        scans,
        "--names",
        "{subject}/{}",
        "--dpi",
        dpi,
        "--size",
        384,
        "--no-ray",
        "--out",
        tmp_path / "dataset",
    )
    framed = Dataset(tmp_path / "dataset").finger(0)[0].image
    rows, columns = np.nonzero(framed < 128)
    assert [rows.mean(), columns.mean()] == pytest.approx([192, 192], abs=5)
    assert [np.ptp(rows), np.ptp(columns)] == pytest.approx([195, 195], abs=3)
    assert framed[0, 0] == 240
