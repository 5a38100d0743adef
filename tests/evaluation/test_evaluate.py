import itertools
import json
import os
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.optimize import brentq
from scipy.stats import binomtest
from sklearn.metrics import roc_curve

import fpfactory
from fpfactory.dataset.dataset import Dataset
from fpfactory.evaluation import finger_overlap
from fpfactory.evaluation.protocol import CategoricalLabels, build_protocol
from fpfactory.evaluation.rates import RocCurve
from fpfactory.evaluation.report import build_evaluation_report
from fpfactory.registry.catalog import open_model
from tests.helpers import (
    evaluate_matcher,
    generate_tiny_dataset,
    get_cli_error,
    require_shared_path,
    run_cli,
    save_finger_images,
)

SCORES = st.lists(st.tuples(st.integers(0, 12), st.integers(1, 3)), min_size=1, max_size=60)


@given(SCORES, SCORES, st.sampled_from([0.0, 0.01, 0.1, 0.25, 0.5]))
def test_rates_agree_with_scikit_learn_ties_and_weights_included(genuine, impostor, far):
    scores, weights = np.array(genuine + impostor, dtype=float).T
    labels = np.arange(len(scores)) < len(genuine)
    for curve, sample_weight in (
        (RocCurve(scores, labels), None),
        (RocCurve(scores, labels).with_weights(weights), weights),
    ):
        fars, tars, _ = roc_curve(labels, scores, sample_weight=sample_weight, drop_intermediate=False)
        assert curve.compute_tar(far) == pytest.approx(tars[fars <= far].max())
        eer = brentq(lambda rate, fars=fars, tars=tars: 1 - rate - np.interp(rate, fars, tars), -1e-9, 1 + 1e-9)
        assert curve.compute_eer() == pytest.approx(eer, abs=1e-6)


def ingest_prints(prints, directory, get_sensor, *flags):
    directory.mkdir()
    lines = ["path,subject,finger,sensor,dpi"]
    for finger, index in np.ndindex(prints.shape[:2]):
        Image.fromarray(prints[finger, index]).save(directory / f"{finger}-{index}.png")
        lines.append(f"{finger}-{index}.png,{directory.name}{finger},1,{get_sensor(finger, index)},500")
    (directory / "labels.csv").write_text("\n".join(lines))
    run_cli(
        "ingest",
        directory / "labels.csv",
        "--no-ray",
        "--no-check-labels",
        "--size",
        64,
        "--out",
        directory / "set",
        *flags,
    )
    return directory / "set"


def test_impostors_come_only_from_sensor_pairings_with_genuine_pairs(prints, tmp_path):
    dataset = Dataset(ingest_prints(prints, tmp_path / "p", lambda finger, index: "a" if finger < 3 else "bcc"[index]))
    labels = [sample.labels for sample in dataset]
    allowed = [{"a"}, {"c"}, {"b", "c"}]
    expected = {
        (i, j, labels[i]["identity"] == labels[j]["identity"])
        for i, j in itertools.combinations(range(18), 2)
        if {labels[i]["sensor"], labels[j]["sensor"]} in allowed
    }

    def list_pairs(protocol):
        return sorted(zip(*np.sort(protocol.pairs, axis=0).tolist(), protocol.genuine_mask.tolist(), strict=True))

    assert list_pairs(build_protocol(dataset, 1000)) == sorted(expected)
    subsampled = build_protocol(dataset, impostor_pairs=20)
    assert subsampled.is_subsampled
    assert subsampled.genuine_mask.sum() == 18
    assert set(list_pairs(subsampled)) < expected
    assert 10 < (~subsampled.genuine_mask).sum() < 30


def test_intervals_resample_subjects_and_unsupported_fars_are_withheld(tmp_path):
    protocol = build_protocol(Dataset(generate_tiny_dataset(tmp_path / "set", 10, 6, "--size", 32)), 10_000)
    # Every genuine pair of one subject in ten fails: far less certain than 15 independent failures in 150.
    scores = np.where(protocol.genuine_mask, np.where(protocol.subject_indices[protocol.pairs[0]] == 0, -1.0, 1.0), 0.0)
    report = build_evaluation_report(scores, protocol, "m", "d", [])
    assert report.tar_at_far == {"0.01": 0.9, "0.001": None, "0.0001": None}
    assert report.tar_at_far_interval["0.01"] == pytest.approx((0.7, 1.0), abs=0.01)
    assert "withheld" in report.format_summary()


def test_intervals_without_errors_have_the_clopper_pearson_width(tmp_path):
    protocol = build_protocol(Dataset(generate_tiny_dataset(tmp_path / "set", 10, 6, "--size", 32)), 10_000)
    report = build_evaluation_report(protocol.genuine_mask.astype(float), protocol, "m", "d", [])
    assert report.eer_interval == pytest.approx(binomtest(0, 150).proportion_ci())
    assert report.tar_at_far_interval["0.01"] == pytest.approx(binomtest(150, 150).proportion_ci())


@pytest.mark.slow
def test_prints_in_a_models_lineage_are_refused_under_any_name(prints, tmp_path):
    real = ingest_prints(prints[:3], tmp_path / "real", lambda *_: "a")
    run_cli("train-generator", "--no-ray", "--steps", 1, "--batch", 4, "--data", real, "--out", tmp_path / "generator")
    run_cli(
        "generate",
        "--no-ray",
        "--generator",
        tmp_path / "generator",
        "--identities",
        2,
        "--out",
        tmp_path / "generated",
    )
    holdout = ingest_prints(prints[3:], tmp_path / "holdout", lambda *_: "a")
    run_cli(*build_training_arguments(tmp_path / "model", tmp_path / "generated", "--validation", holdout))

    renamed = ingest_prints(prints[2:], tmp_path / "renamed", lambda *_: "b", "--size", 96)
    assert "trained on 3 images" in get_cli_error("evaluate", tmp_path / "model", renamed)
    run_cli("unpack", real, "--out", tmp_path / "files")
    assert "trained on 9 images" in get_cli_error(
        "evaluate", tmp_path / "model", ingest_tiff_copies(tmp_path / "files", tmp_path / "again")
    )
    assert "another --seed" in get_cli_error(
        "evaluate", tmp_path / "model", generate_tiny_dataset(tmp_path / "same", 2, 2)
    )
    assert "picked the model's checkpoint" in evaluate_matcher(tmp_path / "model", holdout).notes[0]


def ingest_tiff_copies(files, out, fingers="*"):
    """Ingest some of the files that `unpack` wrote, under other names, in another format and without labels.csv."""
    for index, path in enumerate(sorted(files.glob(f"finger-{fingers}/*.png"))):
        directory = out.with_suffix(".tiffs") / f"donor{path.parent.name[-3:]}"
        directory.mkdir(parents=True, exist_ok=True)
        Image.open(path).save(directory / f"{chr(97 + index)}.tif")
    run_cli(
        "ingest", out.with_suffix(".tiffs"), "--dpi", 500, "--size", 80, "--no-check-labels", "--no-ray", "--out", out
    )
    return out


def build_training_arguments(out, data, *flags):
    return "train-recognizer", "--no-ray", "--steps", 1, "--batch", 4, "--data", data, "--out", out, *flags


@pytest.mark.parametrize("kind", ["synthetic", "real"])
def test_training_images_are_detected_after_unpack_even_if_the_data_is_deleted(kind, prints, tmp_path):
    data = (
        ingest_prints(prints, tmp_path / "p", lambda *_: "a")
        if kind == "real"
        else generate_tiny_dataset(tmp_path / "d", 6, 3)
    )
    run_cli("unpack", data, "--out", tmp_path / "files")
    subset = ingest_tiff_copies(tmp_path / "files", tmp_path / "subset", "*[45]")
    assert "6 images" in get_cli_error(*build_training_arguments(tmp_path / "refused", data, "--validation", subset))
    run_cli(*build_training_arguments(tmp_path / "model", data))
    run_cli(*build_training_arguments(tmp_path / "later", subset))
    assert "trained on 6 images" in get_cli_error("evaluate", tmp_path / "later", data)
    shutil.rmtree(data)
    assert "trained on 6 images" in get_cli_error("evaluate", tmp_path / "model", subset)

    for path in tmp_path.glob("files/*/*.png"):  # edited, so that only labels.csv identifies them
        Image.fromarray(np.array(Image.open(path)) ^ 1).save(path)
    run_cli(
        "ingest",
        tmp_path / "files/labels.csv",
        "--size",
        64,
        "--no-check-labels",
        "--no-ray",
        "--out",
        tmp_path / "edited",
    )
    assert "trained on 18 images" in get_cli_error("evaluate", tmp_path / "model", tmp_path / "edited")


def test_other_impressions_of_training_fingers_get_a_note_if_the_data_can_be_reached(tmp_path, monkeypatch):
    def ingest_images(name, fingers):
        scans = save_finger_images(tmp_path / f"{name}-scans", fingers)
        run_cli("ingest", scans, "--dpi", 500, "--no-check-labels", "--no-ray", "--out", tmp_path / name)
        return tmp_path / name

    synthesizer = fpfactory.Synthesizer(generators="procedural", impressions=4, hardship=0, seed=5)
    fingers = [[sample.image for sample in synthesizer.finger(index)] for index in range(11)]
    data = ingest_images("data", [finger[:2] for finger in fingers[:8]])
    model = tmp_path / "model"
    run_cli(*build_training_arguments(model, data))
    test = ingest_images("test", [finger[2:] for finger in fingers[6:]])
    assert evaluate_matcher(model, test).notes[0].startswith("2 of 5 test fingers")
    assert not evaluate_matcher(model, ingest_images("holdout", fingers[8:])).notes

    moved = data.rename(tmp_path / "moved")
    assert not evaluate_matcher(model, test).notes
    card = (model / "model.json").read_text()
    run_cli(*build_training_arguments(model, moved))  # the same run, although its data has moved
    assert (model / "model.json").read_text() == card

    data.mkdir()
    os.mkfifo(data / "manifest.json")  # reading it blocks, as on a dead mount
    monkeypatch.setattr(finger_overlap, "_OPEN_TIMEOUT_SECONDS", 0.1)
    assert not evaluate_matcher(model, test).notes
    (data / "manifest.json").write_text("")  # unblocks the abandoned thread


def test_subjects_and_kinds_of_a_synthetic_dataset_are_respected(tmp_path):
    flags = ["--fingers-per-subject", 3, "--size", "64x96", "--dpi", 250, "--kind", "plain", "--kind", "latent"]
    dataset = generate_tiny_dataset(tmp_path / "set", 6, 4, *flags)
    assert build_protocol(Dataset(dataset), 1000).subject_indices.tolist() == [0] * 12 + [1] * 12
    report = evaluate_matcher("recognizer", dataset)
    assert (report.subjects, report.genuine_pairs) == (2, 36)
    assert report.by_kind["latent × plain"].genuine_pairs == 24


def test_spellings_of_a_stored_label_are_one_group():
    merged = CategoricalLabels(["Plain", "Rolled", "plain"], np.array([0, 1, 2, 0])).merge_spellings()
    assert [merged.names[code] for code in merged.codes] == ["plain", "Rolled", "plain", "plain"]


def test_datasets_without_pairs_are_refused(tmp_path):
    assert "no genuine pairs" in get_cli_error("evaluate", "nbis", generate_tiny_dataset(tmp_path / "a", 2, 1))
    assert "no impostor pairs" in get_cli_error("evaluate", "nbis", generate_tiny_dataset(tmp_path / "b", 1, 2))


def test_json_and_plots(tiny, tmp_path, capsys):
    run_cli("evaluate", "recognizer", tiny, "--json", "--out", tmp_path)
    report = json.loads(capsys.readouterr().out)
    assert (report["genuine_pairs"], report["impostor_pairs"]) == (21, 189)
    assert report == json.loads((tmp_path / "evaluation.json").read_text())
    assert all(np.ptp(Image.open(tmp_path / name)) for name in ("det.png", "scores.png"))


@pytest.mark.slow
def test_onnx_gives_the_same_embeddings_at_any_size(prints, tmp_path):
    run_cli("export", "recognizer", "--out", tmp_path / "r.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "r.onnx")
    network = open_model("recognizer", "recognizer").load_network()
    for pixels in (np.tile(prints[:3, 0], (1, 4, 4)), np.tile(prints[:1, 1], (1, 3, 2))[:, :277, :190].copy()):
        np.testing.assert_allclose(
            session.run(None, {"pixels": pixels})[0], network(torch.from_numpy(pixels)), atol=1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize("generators", [["procedural"], ["ridge-w1", "ridge-w20"]])
def test_nbis_finds_generated_fingers_about_as_hard_as_real_ones(tmp_path, generators):
    """On FVC2002 its EER is 5.7%, and its mean scores are 91 and 7.5. The bounds allow for a sample of 16 fingers."""
    flags = [flag for name in generators for flag in ("--generator", name)]
    run_cli("generate", *flags, "--no-ray", "--identities", 16, "--impressions", 5, "--seed", 11, "--out", tmp_path)
    report = evaluate_matcher("nbis", tmp_path)
    print(report.format_summary())
    assert 0.01 <= report.eer <= 0.15
    assert 55 <= report.genuine_mean <= 130
    assert 4 <= report.impostor_mean <= 11


@pytest.mark.slow
def test_the_published_protocol_on_real_prints(tmp_path):
    run_cli("ingest", require_shared_path("fingerprints/test/labels.csv"), "--no-ray", "--out", tmp_path)
    nbis_report = evaluate_matcher("nbis", tmp_path)
    recognizer_report = evaluate_matcher("recognizer", tmp_path)
    assert (nbis_report.genuine_pairs, nbis_report.impostor_pairs, len(nbis_report.by_sensor)) == (840, 8640, 3)
    assert nbis_report.eer == pytest.approx(0.055, abs=0.01)
    assert recognizer_report.tar_at_far["0.001"] >= 0.96
    assert recognizer_report.eer <= 0.015


def test_nbis_scores_prints_without_minutiae_as_zero(tiny):
    report = evaluate_matcher("nbis", tiny)
    assert (report.genuine_mean, report.impostor_mean, report.genuine_pairs) == (0, 0, 21)
