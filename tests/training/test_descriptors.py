"""Training recognizers with descriptors."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fpfactory
from fpfactory.registry.catalog import open_model
from tests.helpers import generate_tiny_dataset, get_cli_error, run_cli


def build_training_arguments(data, out, steps, *flags):
    return (
        "train-recognizer",
        "--no-ray",
        "--data",
        data,
        "--out",
        out,
        "--steps",
        steps,
        "--batch",
        8,
        "--crop",
        96,
        *flags,
    )


def read_losses(run, name):
    return [point.value for point in EventAccumulator(str(run / "logs")).Reload().Scalars(f"loss/{name}")]


def test_truth_selects_the_dense_backbone_and_its_run_resumes_exactly(tiny, tmp_path):
    data = generate_tiny_dataset(tmp_path / "data", 4, 3, "--truth", "--size", "96x80")
    run_cli(*build_training_arguments(data, tmp_path / "uninterrupted", 2))
    for steps in (1, 2):
        run_cli(*build_training_arguments(data, tmp_path / "resumed", steps))
    uninterrupted = open_model(tmp_path / "uninterrupted", "recognizer")
    resumed = open_model(tmp_path / "resumed", "recognizer")
    assert uninterrupted.card.settings["backbone"] == "dense"
    assert uninterrupted.hash == resumed.hash


def test_without_truth_a_bundled_teacher_supplies_the_targets(tiny, tmp_path):
    run_cli(*build_training_arguments(tiny, tmp_path / "run", 1, "--backbone", "steered"))
    assert (
        open_model(tmp_path / "run", "recognizer").lineage.models.count(
            open_model("recognizer-fast", "recognizer").hash
        )
        == 1
    )
    assert "works at 500 dpi" in get_cli_error(
        *build_training_arguments(tiny, tmp_path / "refused", 1, "--backbone", "dense", "--reduction", 2)
    )


@pytest.mark.parametrize("model", ["recognizer", "recognizer-fast"])
@pytest.mark.parametrize("truth_flags", [["--truth"], []])
def test_fine_tuning_starts_with_correct_correspondences_and_stores_thresholds(tmp_path, truth_flags, model):
    """A batch has hundreds of points, so the network would almost never predict incorrect correspondences."""
    flags = ["--size", 192, "--hardship", 0]
    data = generate_tiny_dataset(tmp_path / "data", 3, 3, *flags, *truth_flags)
    validation = generate_tiny_dataset(tmp_path / "validation", 14, 2, *flags, "--seed", 1)
    settings = ["--init", model, "--validation", validation, "--augmentation", 0.2]
    settings += ["--crop", 128, "--crops-per-print", 1, "--page-share", 0]
    run_cli(*build_training_arguments(data, tmp_path / "run", 2, *settings))
    assert min(read_losses(tmp_path / "run", "descriptor_accuracy")) > 0.5
    assert max(read_losses(tmp_path / "run", "orientation")) < 0.15
    matcher = fpfactory.Matcher(tmp_path / "run")
    assert 0 < matcher.threshold(0.1) < matcher.threshold(0.01) < matcher.threshold(0.001) < 0.5
