import numpy as np
import pytest
import torch
from scipy import linalg

from fpfactory.dataset.dataset import Dataset
from fpfactory.models.common import distributed
from fpfactory.models.common.random_streams import create_rng, sample_standard_normal
from fpfactory.registry.catalog import open_model
from fpfactory.storage import open_store
from fpfactory.training import checkpoints
from fpfactory.training.generator.learner import GeneratorInputs
from fpfactory.training.generator.metrics import compute_frechet_distance
from fpfactory.training.generator.recipe import GeneratorRecipe
from fpfactory.training.ridge.learner import RidgeLearner
from fpfactory.training.stylegan2.learner import StyleGAN2Learner
from tests.helpers import get_cli_error, run_cli, write_recipe
from tests.ranks import run_on_ranks

BATCH_SIZE = 8
STYLEGAN2_NETWORK = {"size": 48, "dpi": 167, "channels": [8] * 5}


def create_stylegan2_learner(**settings):
    margins = {"same": 0, "other": 2}
    recipe = GeneratorRecipe(
        out="unused", data="unused", arch="stylegan2", batch=BATCH_SIZE, identity_margins=margins, **settings
    )
    inputs = GeneratorInputs(recipe, STYLEGAN2_NETWORK, [], open_model("recognizer-fast", "recognizer"))
    learner = StyleGAN2Learner(inputs, "cpu")
    learner.discriminator.probability.fill_(0.5)
    return learner


def create_ridge_learner(data, **settings):
    recipe = GeneratorRecipe(out="unused", data="unused", arch="ridge", batch=BATCH_SIZE, **settings)
    datasets = [Dataset(data)]
    network_settings = RidgeLearner.resolve_network_settings(recipe, datasets)
    return RidgeLearner(GeneratorInputs(recipe, network_settings, datasets), "cpu")


def flatten_gradients(network):
    return torch.cat([weight.grad.flatten() for weight in network.parameters()])


def compute_phase_gradient(learner, phase, rng, batch_count=1):
    """Return the losses and the gradient of one phase of an adversarial learner."""
    size = learner.generator.size
    real_images = sample_standard_normal(create_rng("real"), BATCH_SIZE, size, size)
    local_images = real_images[distributed.get_rank_slice(BATCH_SIZE)]
    losses = learner.accumulate_gradients(phase, [local_images] * batch_count, rng)
    return losses, flatten_gradients(phase[0])


def compute_ridge_gradient(learner, rng):
    """Return the losses and the gradient of step 0, which includes the paired losses."""
    losses = learner.accumulate_gradients(0, rng)
    return losses, flatten_gradients(learner.generator)


def compute_all_gradients(data):
    """Return the loss names and the gradient of every phase of step 0, which includes both regularizers."""
    learners = [create_stylegan2_learner(), create_stylegan2_learner(stylegan2={"plain": True, "style_mixing": 1})]
    results = [
        compute_phase_gradient(learner, phase, create_rng(1))
        for learner in learners
        for phase in learner.list_phases(0)
    ]
    results.append(compute_ridge_gradient(create_ridge_learner(data), create_rng(1)))
    return [(set(losses), gradient) for losses, gradient in results]


def test_two_workers_gradients_match_one_workers_regularizers_included(tiny):
    single_worker = compute_all_gradients(tiny)
    rank_0, rank_1 = run_on_ranks(2, compute_all_gradients, tiny)
    loss_names = set.union(*(names for names, _ in single_worker))
    assert loss_names >= {"r1", "path_length", "identity", "appearance", "texture", "finger_share"}
    for (_, expected), (_, gradient_0), (_, gradient_1) in zip(single_worker, rank_0, rank_1, strict=True):
        assert torch.equal(gradient_0, gradient_1)
        assert (gradient_0 - expected).norm() < 1e-3 * expected.norm()


def test_stylegan2_gradients_in_bfloat16_are_close_to_those_in_float32():
    full, half = (create_stylegan2_learner(precision=precision) for precision in ("float32", "bfloat16"))
    for full_phase, half_phase in zip(full.list_phases(0), half.list_phases(0), strict=True):
        _, expected = compute_phase_gradient(full, full_phase, create_rng(1))
        _, actual = compute_phase_gradient(half, half_phase, create_rng(1))
        assert torch.cosine_similarity(expected, actual, dim=0) > 0.8


def test_stylegan2_accumulation_averages_the_gradients_of_its_batches():
    learner = create_stylegan2_learner()
    rng = create_rng(1)
    phase = learner.list_phases(1)[-1]
    expected = sum(compute_phase_gradient(learner, phase, rng)[1] for _ in range(2)) / 2
    torch.testing.assert_close(compute_phase_gradient(learner, phase, create_rng(1), batch_count=2)[1], expected)


def test_ridge_accumulation_averages_the_gradients_of_its_batches(tiny):
    learner = create_ridge_learner(tiny)
    rng = create_rng(1)
    expected = sum(compute_ridge_gradient(learner, rng)[1] for _ in range(2)) / 2
    _, actual = compute_ridge_gradient(create_ridge_learner(tiny, accumulate=2), create_rng(1))
    torch.testing.assert_close(actual, expected)


def test_equation_1_weighs_the_appearance_loss_by_w_app():
    learners = [create_stylegan2_learner(w_app=w_app) for w_app in (1, 20)]
    low, high = (compute_phase_gradient(learner, learner.list_phases(1)[-1], create_rng(1))[0] for learner in learners)
    assert high["appearance"].item() == pytest.approx(20 * low["appearance"].item())
    assert high["identity"] == low["identity"] > 0


def test_the_frechet_distance_against_scipy():
    first = sample_standard_normal(create_rng(1), 40, 5)
    second = sample_standard_normal(create_rng(2), 30, 5) * 2 + 1
    first_covariance = np.cov(first.T)
    second_covariance = np.cov(second.T)
    mean_term = (first.mean(0) - second.mean(0)).square().sum().item()
    cross_term = linalg.sqrtm(first_covariance @ second_covariance).real
    expected = mean_term + np.trace(first_covariance + second_covariance - 2 * cross_term)
    assert compute_frechet_distance(first, second) == pytest.approx(expected, rel=1e-4)


def build_stylegan2_command(data, out, steps, *flags, **overrides):
    settings = {"reduction": 2, "size": 24, "channels": [8] * 4, "patch_critic": True, "augmentation_target": 0}
    recipe = write_recipe(out.with_suffix(".yaml"), arch="stylegan2", batch=4, stylegan2=settings | overrides)
    return "train-generator", recipe, "--no-ray", "--data", data, "--out", out, "--steps", steps, *flags


def test_stylegan2_resumes_exactly_and_initializes_a_sweep(tiny, tmp_path):
    resumed = tmp_path / "resumed"
    uninterrupted = tmp_path / "uninterrupted"
    flags = ["--recognizer", "recognizer"]
    assert "needs a recognizer" in get_cli_error(*build_stylegan2_command(tiny, resumed, 3))
    assert "give 2ⁿ or 3·2ⁿ" in get_cli_error(*build_stylegan2_command(tiny, resumed, 3, *flags, size=20))
    assert "with plain: true" in get_cli_error(*build_stylegan2_command(tiny, resumed, 3, *flags, style_mixing=0.9))
    for out, steps in ((resumed, 3), (resumed, 6), (uninterrupted, 6)):
        run_cli(*build_stylegan2_command(tiny, out, steps, *flags))
    model = open_model(resumed, "generator")
    assert model.hash == open_model(uninterrupted, "generator").hash
    assert model.card.settings["dpi"] == 250
    assert {"appearance_ratio", "same_identity_score", "frechet_distance"} <= set(model.card.metrics)

    flags += ["--init", resumed]
    run_cli(*build_stylegan2_command(tiny, tmp_path / "sweep", 1, *flags, "--w-app", 0, 20))
    _, before = checkpoints.read_replicated_state(open_store(resumed), 6)
    _, after = checkpoints.read_replicated_state(open_store(tmp_path / "sweep/w20"), 1)
    assert after["discriminator_adam.0.step"] == 9  # 6 + 1 steps, and one for R1 at the start of each run
    assert 0 < (after["discriminator.hidden.weight"] - before["discriminator.hidden.weight"]).abs().max() < 0.1
    assert model.hash in open_model(tmp_path / "sweep/w0", "generator").card.lineage.models
    assert "has dpi 250" in get_cli_error(*build_stylegan2_command(tiny, tmp_path / "x", 1, *flags, reduction=1))


def test_all_three_kinds_of_generator_mix_in_one_dataset(tiny, tmp_path):
    plain = tmp_path / "plain"
    cgan = tmp_path / "cgan"
    run_cli(*build_stylegan2_command(tiny, plain, 1, plain=True, reduction=1, size=64, channels=[4] * 5))
    run_cli("train-generator", "--no-ray", "--data", tiny, "--out", cgan, "--steps", 1, "--recognizer", "recognizer")
    assert open_model(cgan, "generator").card.metrics["frechet_distance"] > 0
    flags = [flag for name in (plain, cgan, "procedural") for flag in ("--generator", name)]
    run_cli("generate", "--no-ray", *flags, "--identities", 3, "--impressions", 2, "--out", tmp_path / "set")
    has_equal_impressions = {
        first.labels["generator"]: first.contents["png"] == second.contents["png"]
        for first, second in map(Dataset(tmp_path / "set").finger, range(3))
    }
    assert has_equal_impressions == {"plain": True, "cgan": False, "procedural": False}
