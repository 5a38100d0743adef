"""Training on fingers that are rendered during training."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fpfactory.registry.catalog import open_model
from fpfactory.training.generated_prints import GeneratedPrints, resolve_training_plan
from tests.helpers import generate_tiny_dataset, get_cli_error, run_cli

PLAN = resolve_training_plan({"generators": "procedural", "size": 64, "impressions": 2, "kind": "plain"})
CPU = torch.device("cpu")
COMMAND = ("train-recognizer", "--no-ray", "--generator", "procedural", "--size", 128, "--batch", 8, "--together", 2)


def test_no_finger_comes_twice_and_seeking_renders_the_same_batch():
    batches = list(itertools.islice(GeneratedPrints(PLAN, None).iter_batches(4, 0, CPU), 3))
    assert [batch["label"].tolist() for batch in batches] == [[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]]
    resumed = next(GeneratedPrints(PLAN, None).iter_batches(4, 2, CPU, loader_count=1))
    assert all(torch.equal(values, batches[2][name]) for name, values in resumed.items())


@given(st.integers(1, 60), st.integers(0, 5))
def test_each_pass_over_a_finite_set_has_every_finger_once(identity_count, epoch):
    positions = range(epoch * identity_count, (epoch + 1) * identity_count)
    assert sorted(map(GeneratedPrints(PLAN, identity_count).get_identity, positions)) == list(range(identity_count))


@pytest.mark.parametrize("flags", [("--crop", 64, "--skin", "dry"), ("--backbone", "narrow", "--identities", 3)])
def test_a_run_resumes_exactly_and_records_its_fingers(tmp_path, flags):
    run_cli(*COMMAND, *flags, "--steps", 2, "--out", tmp_path / "uninterrupted")
    for steps in (1, 2):
        run_cli(*COMMAND, *flags, "--steps", steps, "--out", tmp_path / "resumed")
    model = open_model(tmp_path / "resumed", "recognizer")
    assert model.hash == open_model(tmp_path / "uninterrupted", "recognizer").hash
    assert "synthesis.rotation differs" in get_cli_error(
        *COMMAND, *flags, "--rotation", 9, "--out", tmp_path / "resumed"
    )
    training_fingers = generate_tiny_dataset(tmp_path / "set", 2, 2, "--seed", model.card.training["synthesis"]["seed"])
    assert "trained on" in get_cli_error("evaluate", tmp_path / "resumed", training_fingers)


def test_a_run_needs_exactly_one_source(tiny, tmp_path):
    assert "give --data, or --generator" in get_cli_error("train-recognizer", "--out", tmp_path / "run")
    assert "give it or data, not both" in get_cli_error(*COMMAND, "--data", tiny, "--out", tmp_path / "run")
    assert "--together 2" in get_cli_error(*COMMAND, "--together", 1, "--out", tmp_path / "run")
