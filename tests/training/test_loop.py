import json
import shutil

import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.dataset import Dataset
from fpfactory.models.common import distributed
from fpfactory.registry.catalog import open_model
from fpfactory.storage import open_store
from fpfactory.training import checkpoints
from fpfactory.training.loop import TrainingRun
from fpfactory.training.recognizer.learner import RecognizerInputs, RecognizerLearner
from fpfactory.training.recognizer.recipe import RecognizerRecipe
from tests.helpers import flip_bit, generate_tiny_dataset, get_cli_error, read_matching_files, run_cli, write_recipe
from tests.ranks import run_on_ranks


def build_train_command(job, data, out, steps, **settings):
    recipe = write_recipe(out.with_suffix(".yaml"), **{"batch": 4, "checkpoint_every": 5} | settings)
    return f"train-{job}", recipe, "--no-ray", "--data", data, "--out", out, "--steps", steps


def read_weights(out):
    return (out / "model.safetensors").read_bytes()


@pytest.mark.parametrize(("job", "settings"), [("generator", {}), ("recognizer", {"sampled_classes": 2})])
def test_twenty_steps_equal_ten_and_ten_resumed(tiny, tmp_path, job, settings):
    uninterrupted = tmp_path / "uninterrupted"
    resumed = tmp_path / "resumed"
    run_cli(*build_train_command(job, tiny, uninterrupted, 20, **settings))
    run_cli(*build_train_command(job, tiny, resumed, 10, **settings))
    step_10_weights = read_weights(resumed)
    run_cli(*build_train_command(job, tiny, resumed, 20, **settings))
    assert read_weights(resumed) == read_weights(uninterrupted) != step_10_weights
    assert read_weights(resumed / "earlier/000000010/resumed") == step_10_weights
    assert checkpoints.list_checkpoint_steps(open_store(resumed)) == [15, 20]
    events = EventAccumulator(str(resumed / "logs")).Reload()
    loss_events = events.Scalars("loss/cosface" if job == "recognizer" else "loss/adversarial")
    assert [point.step for point in loss_events] == list(range(1, 21))


@pytest.fixture(scope="module")
def trained_run(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "trained_run"
    run_cli(*build_train_command("recognizer", tiny, out, 10))
    return out


def test_other_settings_data_or_fewer_steps_are_refused(tiny, trained_run, tmp_path):
    out = shutil.copytree(trained_run, tmp_path / "run")
    assert "margin differs" in get_cli_error(*build_train_command("recognizer", tiny, out, 20, margin=0.4))
    assert "data" in get_cli_error(
        *build_train_command("recognizer", generate_tiny_dataset(tmp_path / "other", 2, 1), out, 20)
    )
    assert "already reached step 10" in get_cli_error(*build_train_command("recognizer", tiny, out, 5))
    run_cli(*build_train_command("recognizer", tiny, out, 10))
    assert read_matching_files(out, "**/*") == read_matching_files(trained_run, "**/*")


def test_a_corrupt_checkpoint_falls_back_to_the_previous_one(tiny, trained_run, tmp_path):
    out = shutil.copytree(trained_run, tmp_path / "run")
    (out / "model.json").unlink()
    flip_bit(out / "checkpoints/000000010/rows-0.safetensors")
    run_cli(*build_train_command("recognizer", tiny, out, 10))
    assert read_weights(out) == read_weights(trained_run)


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(tiny, trained_run, tmp_path, monkeypatch):
    out = tmp_path / "run"
    original_step = RecognizerLearner.step

    def run_step_with_nan(learner, step):
        if step == 7:
            next(learner.network.parameters()).data.fill_(torch.nan)
        return original_step(learner, step)

    with monkeypatch.context() as patch:
        patch.setattr(RecognizerLearner, "step", run_step_with_nan)
        assert "NaN at step 8. The checkpoint of step 5 is kept" in get_cli_error(
            *build_train_command("recognizer", tiny, out, 10)
        )
    assert not (out / "model.json").exists()
    run_cli(*build_train_command("recognizer", tiny, out, 10))
    assert read_weights(out) == read_weights(trained_run)


def create_recognizer_inputs(data):
    recipe = RecognizerRecipe(out="unused", data=[str(data)], batch=4, steps=1)
    return RecognizerInputs(recipe, recipe.resolve_network_settings({}), [Dataset(data)], None, None)


def restore_then_save(data, source, target):
    learner = create_recognizer_inputs(data)("cpu")
    step, *best = checkpoints.restore_checkpoint(open_store(source), learner)
    checkpoints.save_checkpoint(open_store(target), learner, step, *best)
    distributed.wait_for_all_ranks()
    return learner.head.class_centres


def test_the_sharded_head_loads_on_any_number_of_workers(tiny, trained_run, tmp_path):
    centres = safetensors.torch.load_file(trained_run / "checkpoints/000000010/rows-0.safetensors")["centres"]
    shards = run_on_ranks(3, restore_then_save, tiny, trained_run, tmp_path / "three")
    assert [len(shard) for shard in shards] == [2, 2, 3]
    assert torch.equal(torch.cat(shards), centres)
    assert torch.equal(restore_then_save(tiny, tmp_path / "three", tmp_path / "one"), centres)


def train_with_diverging_workers(data, out, card):
    inputs = create_recognizer_inputs(data)
    learner = inputs("cpu")
    learner.seek_data_loader(0)
    learner.step(0)
    before = {name: value.clone() for name, value in checkpoints.collect_replicated_state(learner).items()}
    next(learner.network.parameters()).data += distributed.get_rank()
    with pytest.raises(FactoryError, match="drifted apart"):
        TrainingRun(open_store(out), inputs.recipe, card, lambda _: learner)("cpu")
    return before


def test_workers_stay_equal_and_the_loop_detects_diverging_weights(tiny, trained_run, tmp_path):
    state_0, state_1 = run_on_ranks(
        2, train_with_diverging_workers, tiny, tmp_path, open_model(trained_run, "recognizer").card
    )
    assert all(torch.equal(state_0[name], state_1[name]) for name in state_0)


def test_a_sweep_gives_one_usable_model_for_each_weight(tiny, tmp_path):
    out = tmp_path / "sweep"
    run_cli(*build_train_command("generator", tiny, out, 9), "--w-app", 0.5, "--w-app", 20)
    assert read_weights(out / "w0.5") != read_weights(out / "w20")
    assert (out / "w20/grids/000000009.png").exists()
    run_cli("generate", "--no-ray", "--generator", out / "w20", "--identities", 1, "--out", tmp_path / "generated")
    assert Dataset(tiny).manifest.recipe_hash in Dataset(tmp_path / "generated").manifest.lineage.datasets

    expected_shards = read_matching_files(tmp_path / "generated")
    run_cli(*build_train_command("generator", tiny, out, 10), "--w-app", 0.5, "--w-app", 20)
    (tmp_path / "generated/shards/000000.tar").unlink()
    run_cli("verify", tmp_path / "generated", "--repair", "--no-ray")  # from the model that the longer run replaced
    assert read_matching_files(tmp_path / "generated") == expected_shards


def test_a_recognizer_learns_and_the_best_snapshot_is_exported(tiny, tmp_path):
    out = tmp_path / "run"
    validation = generate_tiny_dataset(tmp_path / "validation", 5, 3, "--seed", 5)
    settings = {"batch": 16, "snapshot_every": 10, "warmup_steps": 5, "augmentation": 0.2, "checkpoint_every": 40}
    run_cli(*build_train_command("recognizer", tiny, out, 100, validation=str(validation), decay_until=100, **settings))
    events = EventAccumulator(str(out / "logs")).Reload()
    card = json.loads((out / "model.json").read_text())
    assert sum(point.value for point in events.Scalars("loss/accuracy")[-10:]) / 10 > 0.8
    errors = {point.step: point.value for point in events.Scalars("snapshot/validation_eer")}
    assert errors[card["training"]["exported_step"]] == min(errors.values())
    assert "validate on other subjects" in get_cli_error(
        *build_train_command("recognizer", tiny, tmp_path / "x", 1, validation=str(tiny))
    )


def test_a_warm_start_keeps_weights_and_lineage(tiny, trained_run, tmp_path):
    other_data = generate_tiny_dataset(tmp_path / "other", 2, 2, "--seed", 9)
    out = tmp_path / "tuned"
    run_cli(*build_train_command("recognizer", other_data, out, 1, init=str(trained_run), learning_rate=1e-9))
    before, after = (open_model(path, "recognizer") for path in (trained_run, out))
    for old, new in zip(before.load_network().parameters(), after.load_network().parameters(), strict=True):
        torch.testing.assert_close(old, new)
    assert after.card.lineage.fingers == ["master-4/0", "master-4/9"]
    assert "has backbone narrow" in get_cli_error(
        *build_train_command("recognizer", tiny, tmp_path / "x", 1, init=str(out), backbone="resnet18")
    )


def test_a_timm_backbone_trains_in_mixed_precision_and_a_misspelt_name_is_rejected(tiny, tmp_path):
    run_cli(
        *build_train_command("recognizer", tiny, tmp_path / "run", 1, backbone="mobilenetv2_050", precision="bfloat16")
    )
    assert open_model(tmp_path / "run", "recognizer").card.settings["reduction"] == 1
    assert "did you mean 'resnet18'" in get_cli_error(
        *build_train_command("recognizer", tiny, tmp_path / "x", 1, backbone="ResNet-18")
    )
