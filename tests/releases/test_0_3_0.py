"""The datasets, models and checkpoints that release 0.3.0 stored open, verify and resume."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from fpfactory import Dataset, ShardStream, Synthesizer
from fpfactory.models.capture.conditions import create_plain_conditions
from fpfactory.models.common.random_streams import create_rng, sample_standard_normal
from fpfactory.models.common.rendering_config import RenderingConfig
from fpfactory.registry.catalog import open_model
from fpfactory.storage import open_store
from fpfactory.training import checkpoints
from tests.helpers import get_cli_error, read_matching_files, run_cli

RELEASE_DIRECTORY = Path(__file__).parent / "0.3.0"
LAST_RELEASE_HINT = "use release 0.3.0 (commit be49620)"
EXPECTED_OUTPUTS = dict(np.load(RELEASE_DIRECTORY / "outputs.npz"))


def stack_images(samples):
    return np.array([sample.image for sample in samples], int)


@pytest.mark.parametrize(("name", "image_count"), [("procedural", 12), ("mix", 6), ("enhanced", 4), ("ingested", 12)])
def test_datasets_verify_and_stream(name, image_count):
    run_cli("verify", RELEASE_DIRECTORY / name)
    assert len({sample["__key__"] for sample in ShardStream(RELEASE_DIRECTORY / name)}) == image_count


@pytest.mark.parametrize("name", ["procedural", "mix", "enhanced"])
def test_repair_names_the_last_release_and_modifies_nothing(name, tmp_path):
    copy = shutil.copytree(RELEASE_DIRECTORY / name, tmp_path / name)
    (copy / "shards/000000.tar").unlink()
    expected = read_matching_files(copy, "**/*")
    assert LAST_RELEASE_HINT in get_cli_error("verify", copy, "--repair", "--no-ray")
    assert read_matching_files(copy, "**/*") == expected


def test_repeating_a_command_of_the_earlier_default_mix_names_the_last_release(tmp_path):
    copy = shutil.copytree(RELEASE_DIRECTORY / "mix", tmp_path / "mix")
    assert LAST_RELEASE_HINT in get_cli_error("generate", "--impressions", 3, "--seed", 4, "--no-ray", "--out", copy)
    assert read_matching_files(copy, "**/*") == read_matching_files(RELEASE_DIRECTORY / "mix", "**/*")


def test_stylegan2_renders_the_recorded_images():
    synthesizer = Synthesizer(generators=str(RELEASE_DIRECTORY / "stylegan2"), impressions=2)
    np.testing.assert_allclose(stack_images(synthesizer.fingers(range(2))), EXPECTED_OUTPUTS["stylegan2"], atol=1)


@pytest.mark.parametrize("release", ["0.2.1", "0.3.0"])
def test_ridge_models_predict_the_recorded_appearance(release):
    """The master print depends on the rendering version, so straight ridges replace it."""
    generator = open_model(RELEASE_DIRECTORY.with_name(release) / "ridge", "generator").load_network()
    latents = sample_standard_normal(create_rng("stored models"), 1, 4, 256)
    z_id = latents[:, 0]
    z_app = latents[:, 1:]
    relief = torch.arange(640.0).mul(0.7).cos().expand(1, 576, -1).contiguous()
    masters = generator.generate_identity_state(z_id)._replace(relief=relief)
    conditions = create_plain_conditions(z_app)
    warped = generator.warp_masters(
        masters, z_id, z_app, conditions, RenderingConfig(generator.width, generator.height)
    )
    actual = generator.compute_appearance(warped, z_id, z_app, conditions).compute_intensity(0.5)
    np.testing.assert_allclose(actual, np.load(RELEASE_DIRECTORY / "appearance.npz")[release], atol=2e-3)


def test_the_enhancer_and_the_recognizer_give_the_recorded_outputs(tmp_path):
    dataset = RELEASE_DIRECTORY / "procedural"
    run_cli("enhance", dataset, "--model", RELEASE_DIRECTORY / "enhancer", "--no-ray", "--out", tmp_path)
    np.testing.assert_allclose(stack_images(Dataset(tmp_path)), EXPECTED_OUTPUTS["enhancer"], atol=1)
    network = open_model(RELEASE_DIRECTORY / "recognizer", "recognizer").load_network()
    embeddings = network(torch.from_numpy(stack_images(Dataset(dataset)).astype(np.uint8)))
    np.testing.assert_allclose(embeddings, EXPECTED_OUTPUTS["recognizer"], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "model_kind"), [("ridge", "generator"), ("stylegan2", "generator"), ("enhancer", "enhancer")]
)
def test_training_resumes_from_the_checkpoint(name, model_kind, tmp_path, monkeypatch):
    monkeypatch.chdir(RELEASE_DIRECTORY)
    run_directory = shutil.copytree(name, tmp_path / name)
    data_flags = ["--data", "procedural"] if model_kind == "generator" else []
    run_cli(
        f"train-{model_kind}", f"recipes/{name}.yaml", *data_flags, "--steps", 3, "--no-ray", "--out", run_directory
    )
    before, after = (checkpoints.read_replicated_state(open_store(run_directory), step)[1] for step in (2, 3))
    step_keys = [key for key in before if key.endswith(".step") and before[key] >= 2]  # updated in every step
    assert step_keys
    assert all(after[key] > before[key] for key in step_keys)
    changes = torch.cat([(after[key] - before[key]).flatten() for key in before if key.startswith("average.")])
    assert 0 < changes.abs().mean() < 0.01
