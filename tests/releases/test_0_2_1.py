"""What release 0.2.1 stored opens, verifies and resumes. Its rendering version, 2, is retired."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.stream import ShardStream
from fpfactory.registry.catalog import open_model
from fpfactory.storage import open_store
from fpfactory.training import checkpoints
from tests.helpers import TINY_GENERATOR_FLAGS, get_cli_error, read_matching_files, read_shard_members, run_cli

RELEASE_DIRECTORY = Path(__file__).parent / "0.2.1"
EXPECTED_OUTPUTS = dict(np.load(RELEASE_DIRECTORY / "outputs.npz"))
LAST_RELEASE_HINT = "use release 0.3.0 (commit be49620)"
GENERATE_FLAGS = {  # those that made each dataset
    "procedural": [*TINY_GENERATOR_FLAGS, "--impressions", 2, "--seed", 3],
    "mix": ["--impressions", 1, "--hardship", 3, "--seed", 4],
    "enhanced": [*TINY_GENERATOR_FLAGS, "--impressions", 2, "--enhance", "--keep-raw"],
}


def read_images(dataset_directory):
    return np.array([sample.image for sample in Dataset(dataset_directory)])


def assert_within_one_grey_level(actual, expected):
    np.testing.assert_allclose(actual.astype(int), expected, atol=1, rtol=0)


@pytest.mark.parametrize(
    ("name", "image_count"), [("procedural", 8), ("procedural-grown", 12), ("mix", 2), ("enhanced", 4), ("ingested", 8)]
)
def test_datasets_verify_and_stream(name, image_count):
    run_cli("verify", RELEASE_DIRECTORY / name)
    assert len({sample["__key__"] for sample in ShardStream(RELEASE_DIRECTORY / name)}) == image_count


@pytest.mark.parametrize("name", GENERATE_FLAGS)
def test_growth_names_the_last_release_and_modifies_nothing(name, tmp_path):
    copy = shutil.copytree(RELEASE_DIRECTORY / name, tmp_path / name)
    command = ["generate", *GENERATE_FLAGS[name], "--identities", 6, "--no-ray", "--out", copy]
    assert LAST_RELEASE_HINT in get_cli_error(*command)
    assert "rendering_version differs" in get_cli_error(*command, "--rendering-version", 4)
    assert read_matching_files(copy, "**/*") == read_matching_files(RELEASE_DIRECTORY / name, "**/*")


@pytest.mark.parametrize("name", GENERATE_FLAGS)
def test_repair_names_the_last_release_and_modifies_nothing(name, tmp_path):
    copy = shutil.copytree(RELEASE_DIRECTORY / name, tmp_path / name)
    (copy / "shards/000000.tar").write_bytes(b"truncated")
    (copy / "shards/000001.tar").unlink()
    expected = read_matching_files(copy, "**/*")
    assert LAST_RELEASE_HINT in get_cli_error("verify", copy, "--repair", "--no-ray")
    assert read_matching_files(copy, "**/*") == expected


def test_a_stylegan2_dataset_of_version_2_grows_and_is_repaired(tmp_path):
    command = ["generate", "--generator", RELEASE_DIRECTORY / "stylegan2", "--impressions", 2, "--no-ray"]
    command += ["--shard-identities", 1, "--out", tmp_path]
    run_cli(*command, "--identities", 1, "--rendering-version", 2)
    run_cli(*command, "--identities", 2)
    expected = read_shard_members(tmp_path)
    (tmp_path / "shards/000000.tar").unlink()
    run_cli("verify", tmp_path, "--repair", "--no-ray")
    assert read_shard_members(tmp_path) == expected
    assert_within_one_grey_level(read_images(tmp_path), EXPECTED_OUTPUTS["stylegan2"])
    stored_label_names = list(Dataset(RELEASE_DIRECTORY / "procedural").finger(0)[0].labels)
    assert all(list(sample.labels) == stored_label_names for sample in Dataset(tmp_path))


def test_a_ridge_model_renders_only_the_current_version(tmp_path):
    command = ["generate", "--generator", RELEASE_DIRECTORY / "ridge", "--identities", 2, "--impressions", 2]
    command += ["--no-ray", "--out", tmp_path]
    assert LAST_RELEASE_HINT in get_cli_error(*command, "--rendering-version", 2)
    run_cli(*command, "--truth")
    for sample in Dataset(tmp_path):
        mask = sample.members["mask.png"] > 0
        assert np.corrcoef(sample.image[mask], sample.members["clean.png"][mask])[0, 1] > 0.5


def test_the_enhancer_and_the_recognizer_give_the_recorded_outputs(tmp_path):
    dataset = RELEASE_DIRECTORY / "procedural"
    run_cli("enhance", dataset, "--model", RELEASE_DIRECTORY / "enhancer", "--no-ray", "--out", tmp_path)
    assert_within_one_grey_level(read_images(tmp_path), EXPECTED_OUTPUTS["enhancer"])
    network = open_model(RELEASE_DIRECTORY / "recognizer", "recognizer").load_network()
    embeddings = network(torch.from_numpy(read_images(dataset)))
    np.testing.assert_allclose(embeddings, EXPECTED_OUTPUTS["recognizer"], atol=1e-4)


@pytest.mark.parametrize(("name", "model_kind"), [("stylegan2", "generator"), ("enhancer", "enhancer")])
def test_training_resumes_from_the_checkpoint(name, model_kind, tmp_path, monkeypatch):
    monkeypatch.chdir(RELEASE_DIRECTORY)
    run_directory = shutil.copytree(name, tmp_path / name)
    data_flags = ["--data", "procedural"] if model_kind == "generator" else []
    run_cli(
        f"train-{model_kind}", f"recipes/{name}.yaml", *data_flags, "--steps", 3, "--no-ray", "--out", run_directory
    )
    before, after = (checkpoints.read_replicated_state(open_store(run_directory), step)[1] for step in (2, 3))
    assert {after[key].item() for key in after if key.endswith(".step")} == {3}
    changes = torch.cat([(after[key] - before[key]).flatten() for key in before if key.startswith("average.")])
    assert 0 < changes.abs().mean() < 0.01


def test_rendering_version_1_opens_and_names_its_last_release(tmp_path):
    copy = shutil.copytree(RELEASE_DIRECTORY.with_name("0.1.0"), tmp_path / "copy")
    run_cli("verify", copy)
    assert len(list(ShardStream(copy))) == len(list(Dataset(copy))) == 4
    assert "use release 0.2.1" in get_cli_error(
        "generate", *TINY_GENERATOR_FLAGS, "--identities", 3, "--impressions", 2, "--out", copy
    )
    (copy / "shards/000001.tar").unlink()
    assert "use release 0.2.1" in get_cli_error("verify", copy, "--repair")


def test_a_card_whose_globs_match_unlisted_shards_is_detected_and_rewritten(tmp_path):
    copy = shutil.copytree(RELEASE_DIRECTORY / "procedural", tmp_path / "copy")
    shutil.copy(copy / "shards/000001.tar", copy / "shards/000002.tar")
    assert "README.md" in get_cli_error("verify", copy)
    run_cli("verify", copy, "--repair")
    assert "shards/00000[0-1].tar" in (copy / "README.md").read_text()
    assert (copy / "manifest.json").read_bytes() == (RELEASE_DIRECTORY / "procedural/manifest.json").read_bytes()


def test_a_dataset_without_the_newer_labels_streams_with_one_that_has_them(tiny):
    samples = ShardStream([RELEASE_DIRECTORY / "procedural", tiny], labels=["kind"])
    assert {sample["kind"] for sample in samples} == {"", "plain"}
