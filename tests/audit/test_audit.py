import hashlib
import html
import json
import shutil

import jsonschema
import numpy as np
import pytest
import safetensors.torch
from PIL import Image, ImageFilter, ImageOps

from fpfactory.audit.job import _select_verifier
from fpfactory.audit.recipe import AuditRecipe
from fpfactory.audit.removal import remove_fingers
from fpfactory.cli.schemas import build_json_schema
from fpfactory.config.recipes import ComputeConfig
from fpfactory.core.errors import FactoryError
from fpfactory.dataset.dataset import Dataset
from fpfactory.formats import png
from fpfactory.registry.catalog import open_model, save_model
from fpfactory.registry.lineage import Lineage
from fpfactory.storage import open_store
from tests.audit.helpers import (
    get_audit_error,
    ingest_fingers_unchecked,
    read_audit_report,
    run_inconclusive_audit,
    run_successful_audit,
)
from tests.helpers import flip_bit, generate_tiny_dataset, get_cli_error, read_matching_files, run_cli, write_recipe

DATASET_NAME = "<img src=x onerror=alert(1)> $x^$ {{7*7}}"
LEAKED_IDENTITIES = {10, 11, 12, 13, 14}
ORIGINAL_BY_DUPLICATE = {15: 0, 16: 1}
MISMATCHED_IDENTITY = 17


def transform_image(pixels, degrees=0, shift=(0, 0)):
    return np.array(Image.fromarray(pixels).rotate(degrees, Image.Resampling.BICUBIC, translate=shift, fillcolor=255))


@pytest.fixture(scope="module")
def failed_audit(tmp_path_factory, real_images, gallery_path, synthetic):
    """A directory with a dataset that has every kind of fault, its audit, and its clean copy."""
    directory = tmp_path_factory.mktemp("failed_audit")
    images = synthetic.images
    faulty_fingers = [
        [real_images[0][0]],
        [transform_image(real_images[1][0], shift=(35, -25))],
        [transform_image(real_images[2][1], 100)],
        [real_images[3][2]],
        [*images[9], real_images[4][2]],  # one leaked image in a finger that is otherwise synthetic
        [transform_image(images[0][0], 8, (10, 5)), transform_image(images[0][1], -8)],
        [transform_image(images[1][0], 3)],
        images[8][:1] + images[7][:1],
    ]
    mirrored_fingers = [[np.fliplr(transform_image(images[identity][0], 180))] for identity in (5, 6, 4)]
    dataset_path = ingest_fingers_unchecked(directory / DATASET_NAME, images[:7] + mirrored_fingers + faulty_fingers)
    message = get_audit_error(dataset_path, directory / "audit", "--real", gallery_path, "--clean", directory / "clean")
    assert "5 fingers" in message
    assert "audit --clean" in message
    return directory


def test_every_kind_of_leak_duplicate_and_mismatch_is_detected(failed_audit):
    report = read_audit_report(failed_audit / "audit")
    assert report.leakage.verdict == "fail"
    assert {leak.identity for leak in report.leakage.flagged} == LEAKED_IDENTITIES
    assert {pair.identity: pair.of for pair in report.identity.duplicates} == ORIGINAL_BY_DUPLICATE
    assert {14, MISMATCHED_IDENTITY} <= set(report.identity.mismatched)
    assert len(report.identity.mismatched) <= 3
    assert report.identity.duplicate_rate[-1] == (18, 2 / 18)
    assert "NBIS also matches 5 of the 5" in report.format_summary()


def test_the_report_has_the_manifest_hash_escapes_names_and_omits_private_data(failed_audit, gallery_path):
    page = (failed_audit / "audit/report.html").read_text()
    report_text = (failed_audit / "audit/report.json").read_text()
    jsonschema.validate(json.loads(report_text), build_json_schema("audit-report"))
    manifest_hash = hashlib.sha256((failed_audit / DATASET_NAME / "manifest.json").read_bytes()).hexdigest()
    assert manifest_hash in page
    assert manifest_hash in report_text
    assert "<img src=x" not in page
    assert DATASET_NAME in html.unescape(page)
    assert page.count("<img") == page.count('src="data:image/png') == 3  # the plots, and no print
    private_rows = Dataset(gallery_path).table("subject", "source").to_pylist()
    assert not any(value in page + report_text for row in private_rows for value in row.values())
    assert sorted(read_matching_files(failed_audit / "audit", "**/*")) == [
        ".report.html.fpfactory",  # the checksums of `OutputFiles`
        ".report.json.fpfactory",
        "recipe.json",
        "report.html",
        "report.json",
    ]


def test_removal_leaves_no_byte_of_a_flagged_finger(failed_audit):
    parent = Dataset(failed_audit / DATASET_NAME)
    clean_copy = Dataset(failed_audit / "clean")
    removed_identities = LEAKED_IDENTITIES | set(ORIGINAL_BY_DUPLICATE)
    expected = [sample.contents["png"] for sample in parent if sample.identity not in removed_identities]
    assert [sample.contents["png"] for sample in clean_copy] == expected
    assert sorted({sample.identity for sample in clean_copy}) == list(range(11))
    stored_bytes = b"".join(read_matching_files(failed_audit / "clean", "**/*").values())
    removed_images = [sample.contents["png"] for sample in parent if sample.identity in removed_identities]
    assert not any(content[200:300] in stored_bytes for content in removed_images)
    assert clean_copy.manifest.recipe["parent"] == parent.manifest.recipe_hash


def test_the_preview_of_a_clean_copy_does_not_show_a_removed_finger(tiny, tmp_path):
    remove_fingers(Dataset(tiny), {0, 1, 2, 3, 4}, open_store(tmp_path / "clean"), ComputeConfig(ray=False))
    expected = np.block([[sample.image for sample in Dataset(tiny).finger(identity)] for identity in (5, 6)])
    assert (png.decode_png((tmp_path / "clean/preview.png").read_bytes()) == expected).all()


def test_neither_growth_nor_repair_restores_a_removed_finger(failed_audit, gallery_path, tmp_path):
    clean_path = shutil.copytree(failed_audit / "clean", tmp_path / "clean")
    original_shards = read_matching_files(clean_path)
    assert "another recipe" in get_cli_error("generate", "--out", clean_path, "--identities", 30, "--no-ray")
    flip_bit(clean_path / "shards/000000.tar")
    assert "audit" in get_cli_error("verify", clean_path, "--repair", "--no-ray")
    get_audit_error(failed_audit / DATASET_NAME, failed_audit / "audit", "--real", gallery_path, "--clean", clean_path)
    assert read_matching_files(clean_path) == original_shards


def test_a_clean_dataset_passes_until_it_grows(tmp_path, gallery_path, synthetic, capsys):
    dataset_path = shutil.copytree(synthetic.directory, tmp_path / "set")
    report = run_successful_audit(dataset_path, tmp_path / "audit", "--real", gallery_path)
    leakage = report.leakage
    assert (leakage.verdict, leakage.images_searched, leakage.comparisons) == ("pass", 20, 240)
    assert leakage.controls.planted == 20
    assert not leakage.real_faults.format_summary()
    assert not report.identity.duplicates
    assert report.realism["procedural"].verdict.startswith("A verdict needs 30 images")
    assert 0.4 < report.realism["procedural"].measures["ridge_period_mm"].mean < 0.6
    run_cli("verify", dataset_path, "--audit", tmp_path / "audit", "--no-ray")
    assert "Leakage: pass" in capsys.readouterr().out
    flags = ["--generator", "procedural", "--impressions", 2, "--seed", 82, "--no-ray"]
    run_cli("generate", *flags, "--identities", 11, "--out", dataset_path)
    assert "is void" in get_cli_error("verify", dataset_path, "--audit", tmp_path / "audit", "--no-ray")


def test_a_shortlist_smaller_than_the_gallery_detects_the_same_leaks_as_an_exhaustive_search(
    tmp_path, real_images, gallery_path, synthetic
):
    """The mates lie at the start, middle and end of the gallery's 40 prints, and no leaked image is enrolled itself."""
    leaked_fingers = [[real_images[identity][2]] for identity in (0, 11, 19)]
    dataset_path = ingest_fingers_unchecked(tmp_path / "set", [synthetic.images[0], *leaked_fingers])
    get_audit_error(dataset_path, tmp_path / "shortlist", "--real", gallery_path, "--shortlist", 3)
    get_audit_error(dataset_path, tmp_path / "exhaustive", "--real", gallery_path, "--budget", 5 * 40)
    shortlisted = read_audit_report(tmp_path / "shortlist").leakage
    exhaustive = read_audit_report(tmp_path / "exhaustive").leakage
    assert (shortlisted.exhaustive, shortlisted.real_prints, shortlisted.comparisons) == (False, 40, 5 * 3)
    assert (exhaustive.exhaustive, exhaustive.comparisons) == (True, 5 * 40)
    assert [leak.identity for leak in shortlisted.flagged] == [1, 2, 3]
    assert shortlisted.flagged == exhaustive.flagged  # including the NBIS score against the matched gallery print


@pytest.mark.slow
def test_a_random_shortlist_cannot_pass_but_an_exhaustive_search_can(tmp_path, gallery_path, synthetic):
    """The recognizer's descriptors are intact, but its embedding has a single feature and ranks at random."""
    model = open_model("recognizer-fast", "recognizer")
    weights = safetensors.torch.load(model.read_weights())
    weights["neck.0.weight"][1:] = 0
    weights["neck.1.running_mean"][1:] = 0
    content = safetensors.torch.save(weights)
    card = model.card.model_copy(update={"weights_sha256": hashlib.sha256(content).hexdigest()})
    save_model(open_store(tmp_path / "model"), card, content)
    flags = ["--real", gallery_path, "--recognizer", tmp_path / "model", "--shortlist", 4]
    leakage = run_inconclusive_audit(synthetic.directory, tmp_path / "shortlist", *flags).leakage
    assert (leakage.verdict, leakage.exhaustive) == ("inconclusive", False)
    assert "The shortlist lost" in " ".join(leakage.reasons)
    leakage = run_successful_audit(synthetic.directory, tmp_path / "exhaustive", *flags, "--budget", 800).leakage
    assert (leakage.verdict, leakage.exhaustive, leakage.comparisons) == ("pass", True, 800)


def test_nbis_is_the_verifier_if_the_recognizer_is_in_the_lineage(tiny):
    dataset = Dataset(tiny)
    recognizer = open_model("recognizer-fast", "recognizer")
    recipe = AuditRecipe(dataset=str(tiny), out="unused")
    assert _select_verifier(recipe, dataset, recognizer) == "descriptors"
    assert _select_verifier(recipe, dataset, open_model("recognizer", "recognizer")) == "dense-descriptors"
    dataset.manifest.lineage = Lineage.merge([dataset.manifest.lineage, recognizer.lineage])
    assert _select_verifier(recipe, dataset, recognizer) == "nbis"
    with pytest.raises(FactoryError, match="was trained with it"):
        _select_verifier(recipe.model_copy(update={"judge": "descriptors"}), dataset, recognizer)


@pytest.mark.slow
def test_nbis_as_the_verifier_detects_a_leak(tmp_path, real_images, gallery_path, synthetic):
    dataset_path = ingest_fingers_unchecked(tmp_path / "set", [synthetic.images[0], [real_images[3][2]]])
    assert "1 finger of" in get_audit_error(dataset_path, tmp_path / "audit", "--real", gallery_path, "--judge", "nbis")
    (leak,) = read_audit_report(tmp_path / "audit").leakage.flagged
    assert (leak.identity, leak.score) == (1, leak.nbis)


@pytest.mark.slow
def test_an_incomplete_search_cannot_pass(tmp_path, real_images):
    dataset_path = tmp_path / "set"
    flags = ["--identities", 2, "--impressions", 1, "--shard-identities", 1, "--no-ray"]
    run_cli("generate", *flags, "--out", dataset_path)
    real_path = ingest_fingers_unchecked(tmp_path / "real", [finger[:1] for finger in real_images[:3]])
    leakage = run_inconclusive_audit(dataset_path, tmp_path / "partial", "--real", real_path, "--fingers", 1).leakage
    assert leakage.verdict == "inconclusive"
    for reason in ("real prints that the dataset's lineage names", "Only 1 of 2 images", "There are 0 controls"):
        assert reason in " ".join(leakage.reasons)
    assert run_inconclusive_audit(dataset_path, tmp_path / "no-gallery").leakage.verdict == "inconclusive"


@pytest.mark.usefixtures("with_html_report")
def test_leaks_are_detected_although_two_real_fingers_have_two_labels(tmp_path, real_images, synthetic, capsys):
    """Their genuine pairs exceed 1% of the impostor pairs, and would therefore determine the fitted tail."""
    gallery_fingers = [finger[:2] for finger in real_images] + [real_images[18][2:], real_images[19][2:]]
    real_path = ingest_fingers_unchecked(tmp_path / "real/set", gallery_fingers)
    leaked_fingers = [[real_images[3][2]], [real_images[4][2]], [real_images[18][0]]]
    dataset_path = ingest_fingers_unchecked(tmp_path / "set", [*synthetic.images[:2], *leaked_fingers])
    audit_path = tmp_path / "audit"
    assert "3 fingers" in get_audit_error(dataset_path, audit_path, "--real", real_path, "--clean", tmp_path / "clean")
    leakage = read_audit_report(audit_path).leakage
    output = capsys.readouterr()
    assert [leak.identity for leak in leakage.flagged] == [2, 3, 4]
    assert (leakage.real_faults.split_labels, leakage.controls.planted) == (2, 18)
    assert Dataset(tmp_path / "clean").manifest.identities == 2
    assert all(f"person-{number:03d}" in output.err for number in (18, 19, 20, 21))
    assert "person-" not in output.out + b"".join(read_matching_files(audit_path, "*").values()).decode()
    assert "3 fingers" in get_cli_error("verify", dataset_path, "--audit", audit_path, "--no-ray")


@pytest.mark.slow
def test_merged_labels_and_a_repeated_finger_are_reported(tmp_path, real_images, synthetic):
    fingers = [finger[:2] for finger in real_images]
    merged_path = ingest_fingers_unchecked(tmp_path / "merged/set", [fingers[0] + fingers[1], *fingers[2:]])
    repeated_path = ingest_fingers_unchecked(tmp_path / "repeated/set", [[image ^ 1 for image in fingers[5]]])
    report = run_successful_audit(synthetic.directory, tmp_path / "audit", "--real", merged_path, repeated_path)
    assert (report.leakage.real_faults.merged_labels, report.leakage.real_faults.split_labels) == (1, 1)


def test_real_prints_without_ridges_allow_neither_a_pass_nor_a_clean_copy(
    tmp_path, real_images, gallery_path, synthetic, capsys
):
    noise_fingers = [
        [np.array(ImageOps.autocontrast(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(2))))]
        for pixels in np.random.default_rng(0).integers(0, 256, (3, 384, 384), np.uint8)
    ]
    noise_path = ingest_fingers_unchecked(tmp_path / "noise/set", noise_fingers)
    flags = ["--real", gallery_path, noise_path, "--clean", tmp_path / "clean"]
    leakage = run_inconclusive_audit(synthetic.directory, tmp_path / "first", *flags).leakage
    assert leakage.reasons == ["3 of 43 real prints have no usable ridges: check their images and their dpi."]
    assert "Nothing was written" in capsys.readouterr().out
    assert "inconclusive" in get_cli_error("verify", synthetic.directory, "--audit", tmp_path / "first", "--no-ray")

    dataset_path = ingest_fingers_unchecked(tmp_path / "set", [synthetic.images[0], [real_images[3][2]]])
    assert "There may be more" in get_audit_error(dataset_path, tmp_path / "second", *flags)
    assert not (tmp_path / "clean").exists()


def test_removing_duplicates_without_a_search_prints_a_warning(tiny, tmp_path, capsys):
    run_inconclusive_audit(tiny, tmp_path / "audit", "--clean", tmp_path / "copy", "--remove", "duplicates")
    assert "without the duplicates. It may hold real fingers" in capsys.readouterr().out


def test_a_report_of_an_earlier_method_opens_and_is_recomputed(tmp_path, failed_audit, gallery_path):
    # Earlier releases wrote no checksum files.
    audit_path = shutil.copytree(failed_audit / "audit", tmp_path / "audit", ignore=shutil.ignore_patterns(".*"))
    old_report = json.loads((audit_path / "report.json").read_text())
    old_report["settings"]["method_version"] = 1
    old_report["format_version"] = 1
    old_report["leakage"] |= {"verdict": "pass", "flagged": []}
    del old_report["leakage"]["sound"]
    del old_report["leakage"]["real_faults"]
    (audit_path / "report.json").write_text(json.dumps(old_report))
    dataset_path = failed_audit / DATASET_NAME
    assert read_audit_report(audit_path).leakage.verdict == "pass"
    assert "Run the same audit again" in get_cli_error("verify", dataset_path, "--audit", audit_path, "--no-ray")
    assert "5 fingers" in get_audit_error(dataset_path, audit_path, "--real", gallery_path)


def test_an_edited_report_is_rejected_before_the_scan(tmp_path, failed_audit):
    audit_path = shutil.copytree(failed_audit / "audit", tmp_path / "audit")
    (audit_path / "report.html").write_text("notes")
    original_files = read_matching_files(audit_path, "**/*")
    assert "was edited" in get_audit_error(failed_audit / DATASET_NAME, audit_path)
    assert read_matching_files(audit_path, "**/*") == original_files  # a scan would add its partial results


def test_the_copy_preserves_unknown_labels_and_members(tmp_path):
    parent = Dataset(generate_tiny_dataset(tmp_path / "set", 3, 2, "--truth", "--fingers-per-subject", 2))
    copy = remove_fingers(parent, {1}, open_store(tmp_path / "copy"), ComputeConfig(ray=False))
    expected = [sample.with_labels(identity=sample.identity // 2) for sample in parent if sample.identity != 1]
    assert list(copy) == expected
    assert copy.manifest.truth
    assert {"truth.json", "warp.npy"} <= set(expected[0].contents)


@pytest.mark.slow
@pytest.mark.parametrize(
    "frame_flags",
    [
        ["--size", "300x420"],
        ["--size", "330x280", "--dpi", 250, "--kind", "plain", "--kind", "rolled", "--kind", "latent"],
    ],
)
def test_the_same_fingers_are_detected_in_another_frame_and_capture_type(tmp_path, gallery_path, frame_flags):
    """`real_images` is generated with seed 81."""
    flags = ["--generator", "procedural", "--identities", 3, "--impressions", 3, "--hardship", 0, "--no-ray"]
    run_cli("generate", *flags, *frame_flags, "--seed", 81, "--out", tmp_path / "same")
    assert "3 fingers" in get_audit_error(tmp_path / "same", tmp_path / "same-audit", "--real", gallery_path)
    run_cli("generate", *flags, *frame_flags, "--seed", 83, "--out", tmp_path / "other")
    report = run_successful_audit(tmp_path / "other", tmp_path / "other-audit", "--real", gallery_path)
    assert not report.identity.mismatched
    assert not report.identity.duplicates


def test_a_pipeline_continues_only_with_leak_free_data(tmp_path, real_images, gallery_path, synthetic, capsys):
    dataset_path = ingest_fingers_unchecked(tmp_path / "set", [*synthetic.images[:2], [real_images[3][2]]])

    def build_run_arguments(**overrides):
        audit = {"job": "audit", "dataset": str(dataset_path), "real": str(gallery_path), "sample": 8, "clean": True}
        stages = {"audit": audit | overrides, "files": {"job": "unpack", "dataset": "$audit/clean"}}
        return "run", write_recipe(tmp_path / "pipeline.yaml", stages=stages), "--out", tmp_path / "run", "--no-ray"

    assert "stage audit: 1 finger of" in get_cli_error(*build_run_arguments(remove="duplicates"))
    small_gallery_path = ingest_fingers_unchecked(tmp_path / "small/set", real_images[:2])
    unsound_arguments = build_run_arguments(dataset=str(synthetic.directory), real=str(small_gallery_path))
    for _ in range(2):
        assert "is inconclusive" in get_cli_error(*unsound_arguments)
    assert not list(tmp_path.glob("run/files-*"))
    run_cli(*build_run_arguments())
    assert len(list(tmp_path.glob("run/files-*/finger-*"))) == 2

    assert "audit: Removed: 1 finger" in capsys.readouterr().out
    audit_stage = json.loads((tmp_path / "run/report.json").read_text())["stages"]["audit"]
    assert list(audit_stage) == ["job", "folder", "seconds", "ran", "summary"]
    assert f'href="{audit_stage["folder"]}/report.html"' in (tmp_path / "run/report.html").read_text()


def test_invalid_arguments_are_rejected_before_any_output(tmp_path, tiny):
    audit_path = tmp_path / "audit"
    other_path = generate_tiny_dataset(tmp_path / "other", 1, 1)
    assert "no dataset at" in get_audit_error(tiny, audit_path, "--real", tmp_path / "nowhere")
    assert "drop --fingers" in get_audit_error(tiny, audit_path, "--fingers", 1, "--clean", tmp_path / "clean")
    assert "is in use" in get_audit_error(tiny, audit_path, "--real", tiny, "--clean", other_path)
    assert "without --real" in get_audit_error(tiny, audit_path, "--clean", tmp_path / "clean")
    assert "another recipe" in get_audit_error(tiny, other_path)
    assert not audit_path.exists()
