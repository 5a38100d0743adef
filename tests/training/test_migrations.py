"""Training runs that release 0.2.1 stored."""

import json
import shutil
from pathlib import Path

import safetensors.torch
import torch

from fpfactory import Synthesizer
from fpfactory.registry.catalog import open_model
from fpfactory.storage import open_store
from fpfactory.storage.records import RecipeLock
from fpfactory.training import checkpoints
from fpfactory.training.generator.learner import GeneratorInputs
from fpfactory.training.generator.recipe import GeneratorRecipe
from fpfactory.training.stylegan2.learner import StyleGAN2Learner
from tests.helpers import flip_bit, get_cli_error, read_matching_files, run_cli

RELEASE_DIRECTORY = Path(__file__).parents[1] / "releases/0.2.1"
RIDGE_RUN = RELEASE_DIRECTORY / "ridge"
CHECKPOINT_KEY = "checkpoints/000000002/shared.safetensors"
LAST_RELEASE = "release 0.3.0 (commit be49620)"


def test_every_tensor_of_a_stylegan2_checkpoint_is_restored():
    run_directory = RELEASE_DIRECTORY / "stylegan2"
    recipe = GeneratorRecipe(out="", data="", arch="stylegan2")
    learner = StyleGAN2Learner(GeneratorInputs(recipe, open_model(run_directory, "generator").card.settings, []), "cpu")
    checkpoints.restore_checkpoint(open_store(run_directory), learner)
    stored = safetensors.torch.load_file(run_directory / CHECKPOINT_KEY)
    restored = checkpoints.collect_replicated_state(learner)
    assert sorted(tensor.flatten().tolist() for tensor in restored.values()) == sorted(
        tensor.flatten().tolist() for name, tensor in stored.items() if not name.startswith("best.")
    )
    assert torch.equal(restored["discriminator_adam.0.exp_avg_sq"], stored["critic_adam.0.exp_avg_sq"])


def build_ridge_command(out, *flags):
    recipe = RELEASE_DIRECTORY / "recipes/ridge.yaml"
    return "train-generator", recipe, "--data", RELEASE_DIRECTORY / "procedural", "--no-ray", "--out", out, *flags


def copy_unfinished_run(directory):
    return shutil.copytree(RIDGE_RUN, directory, ignore=shutil.ignore_patterns("model.*"))


def assert_is_the_released_model(location):
    """Release 0.2.1 exported its model from the same step as the checkpoint."""
    actual = open_model(location, "generator")
    expected = open_model(RIDGE_RUN, "generator")
    assert actual.hash == expected.hash
    assert actual.card.training["steps"] == actual.card.training["exported_step"] == 2
    assert actual.card.lineage.datasets == expected.card.lineage.datasets


def test_a_finished_ridge_run_is_not_modified_and_takes_no_more_steps(tmp_path):
    out = shutil.copytree(RIDGE_RUN, tmp_path / "run")
    run_cli(*build_ridge_command(out, "--steps", 2))
    assert LAST_RELEASE in get_cli_error(*build_ridge_command(out, "--steps", 3))
    assert "to step 2,000" in get_cli_error(*build_ridge_command(out))  # the default of release 0.2.1
    assert "already reached step 2" in get_cli_error(*build_ridge_command(out, "--steps", 1))
    assert "seed differs" in get_cli_error(*build_ridge_command(out, "--steps", 2, "--seed", 1))
    assert LAST_RELEASE in get_cli_error(*build_ridge_command(tmp_path / "tuned", "--init", out))
    assert not (tmp_path / "tuned").exists()
    assert read_matching_files(out, "**/*") == read_matching_files(RIDGE_RUN, "**/*")


def test_an_unfinished_ridge_run_exports_its_averaged_weights_and_fails(tmp_path):
    out = copy_unfinished_run(tmp_path / "run")
    assert "command again" in get_cli_error(*build_ridge_command(tmp_path / "tuned", "--init", out))
    message = get_cli_error(*build_ridge_command(out, "--steps", 3))
    assert "usable model of step 2" in message
    assert LAST_RELEASE in message
    assert_is_the_released_model(out)
    assert read_matching_files(out, "checkpoints/**/*") == read_matching_files(RIDGE_RUN, "checkpoints/**/*")
    (sample,) = Synthesizer(generators=str(out), impressions=1).finger(0)
    assert sample.image.std() > 10


def test_a_ridge_run_on_s3_at_the_requested_step_exports_and_succeeds(bucket, tmp_path, capfd):
    out = f"{bucket}/run"
    for key, content in read_matching_files(copy_unfinished_run(tmp_path / "run"), "**/*").items():
        open_store(out).write(key, content)
    run_cli(*build_ridge_command(out, "--steps", 2))
    assert LAST_RELEASE in capfd.readouterr().err
    assert_is_the_released_model(out)


def test_a_ridge_sweep_exports_a_later_run_although_an_earlier_one_has_no_checkpoint(tmp_path):
    out = tmp_path / "sweep"
    copy_unfinished_run(out / "w1")
    lock = RecipeLock.load(open_store(RIDGE_RUN), RecipeLock.KEY)
    RecipeLock.from_recipe(lock.recipe | {"w_app": [20.0]}).acquire(open_store(out / "w20"))
    assert "w20 has no checkpoint" in get_cli_error(*build_ridge_command(out, "--steps", 2, "--w-app", 20, 1))
    assert_is_the_released_model(out / "w1")


def test_a_ridge_export_skips_a_corrupt_checkpoint_and_archives_an_older_model(tmp_path):
    out = shutil.copytree(RIDGE_RUN, tmp_path / "run")
    card = json.loads((out / "model.json").read_text())
    card["training"]["steps"] = 1
    (out / "model.json").write_text(json.dumps(card))
    flip_bit(shutil.copytree(out / "checkpoints/000000002", out / "checkpoints/000000003") / "shared.safetensors")
    assert "usable model of step 2" in get_cli_error(*build_ridge_command(out, "--steps", 3))
    assert_is_the_released_model(out)
    assert open_model(out / "earlier/000000001/run", "generator").card.training["steps"] == 1


def test_a_ridge_run_without_an_intact_checkpoint_exports_nothing(tmp_path):
    out = copy_unfinished_run(tmp_path / "run")
    flip_bit(out / CHECKPOINT_KEY)
    assert "is damaged" in get_cli_error(*build_ridge_command(out, "--steps", 2))
    assert not (out / "model.json").exists()
