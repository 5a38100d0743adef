import torch

from fpfactory.models.common.random_streams import LATENT_DIM, create_rng, sample_standard_normal
from fpfactory.models.stylegan2.generator import StyleGAN2
from fpfactory.models.stylegan2.teacher import render_teacher_images, sample_teacher_layout
from fpfactory.registry.catalog import open_model
from fpfactory.training.stylegan2.distillation import DistillationTrainer
from tests.helpers import generate_tiny_dataset, get_cli_error, run_cli, write_recipe
from tests.ranks import run_on_ranks


def test_the_student_learns_the_teachers_intensity_and_ridges_from_two_noise_maps():
    torch.manual_seed(0)
    generator = StyleGAN2(24, 167, [32, 32, 32, 16], mapping_depth=1)
    distillation = DistillationTrainer(generator, 8, 300)
    for step in range(150):
        distillation.step(step, create_rng(step), lambda: torch.autocast("cpu", enabled=False))
    z_id, z_app = sample_standard_normal(create_rng("unseen"), 2, 64, LATENT_DIM)
    noise = generator.generate_identity_state(z_id)
    expected = render_teacher_images(
        sample_teacher_layout(z_id, z_app, 24, 167), *generator.split_noise_maps(noise)[1:3], 167
    )
    images = torch.stack([generator(noise, z_id, z_app[:, None]), expected])
    mean_intensities = images.mean((2, 3), keepdim=True)
    assert mean_intensities.flatten(1).corrcoef()[0, 1] > 0.7
    assert (images - mean_intensities).flatten(1).corrcoef()[0, 1] > 0.2  # untrained, it is under 0.05
    assert [bool(layer.noise) for layer in generator.layers] == [False, True, True, False, False, False, False]


def compute_first_gradients():
    """Return Muon's momentum after one step, which is a tenth of the gradient."""
    torch.manual_seed(0)
    distillation = DistillationTrainer(StyleGAN2(24, 167, [8] * 4, mapping_depth=1), 4, 1)
    distillation.step(0, create_rng(0), lambda: torch.autocast("cpu", enabled=False))
    muon = distillation.checkpoint_components["distillation_muon"]
    return torch.cat([state["momentum"].flatten() for state in muon.state.values()])


def test_two_workers_gradients_match_one_workers():
    expected = compute_first_gradients()
    first, second = run_on_ranks(2, compute_first_gradients)
    assert torch.equal(first, second)
    assert (first - expected).norm() < 1e-3 * expected.norm()


def test_a_run_resumes_exactly_while_it_distils_and_after(tmp_path):
    data = generate_tiny_dataset(tmp_path / "data", 4, 1, "--size", 128)

    def build_training_arguments(out, steps, *flags, **overrides):
        settings = {
            "reduction": 2,
            "size": 32,
            "channels": [4] * 4,
            "mapping_depth": 1,
            "distillation_steps": 2,
        } | overrides
        recipe = write_recipe(tmp_path / "recipe.yaml", arch="stylegan2", batch=4, w_id=0, stylegan2=settings)
        return "train-generator", recipe, "--no-ray", "--data", data, "--out", tmp_path / out, "--steps", steps, *flags

    assert "give 64 or more" in get_cli_error(*build_training_arguments("small", 1))
    for out, steps in (("resumed", 1), ("resumed", 3), ("resumed", 4), ("uninterrupted", 4)):
        run_cli(*build_training_arguments(out, steps, reduction=4, size=24))
    assert (
        open_model(tmp_path / "resumed", "generator").hash == open_model(tmp_path / "uninterrupted", "generator").hash
    )
    assert "give only one" in get_cli_error(
        *build_training_arguments("again", 1, "--init", tmp_path / "uninterrupted", reduction=4, size=24)
    )
