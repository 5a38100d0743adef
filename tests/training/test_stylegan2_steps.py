"""Training steps against those of NVIDIA's stylegan2-ada-pytorch, given the same weights, latents, noise and images.

Its numbers come from its own networks and loss, without augmentation. It was set to the three ways in which
we differ: a box filter on the discriminator's skip connections, biases of its convolutions that are stored √2 times
as large, and a moving average whose half-life starts to grow one step sooner.
"""

import pytest
import torch

from fpfactory.models.common.random_streams import create_rng, sample_standard_normal
from fpfactory.models.stylegan2 import discriminator as stylegan2_discriminator
from fpfactory.models.stylegan2 import generator as stylegan2_generator
from fpfactory.models.stylegan2.generator import SINGLE_LATENT_GROUPS
from fpfactory.training.generator.learner import GeneratorInputs
from fpfactory.training.generator.recipe import GeneratorRecipe
from fpfactory.training.stylegan2.learner import StyleGAN2Learner

FIRST_GRADIENTS = {  # the loss, then the summary of its gradient
    "discriminator": [1.2613, 0.747617, -0.606271],
    "r1": [0.0261756, 0.0693744, -0.0290747],
    "adversarial": [0.617665, 0.33084, -0.153381],
    "path_length": [0.801221, 1.66475, 0.276586],
}
FIFTH_STEP_LOSSES = {"discriminator": 1.43066, "r1": 0.0235301, "adversarial": 0.647741, "path_length": 0.951858}
WEIGHT_CHANGES = {  # summaries of the change in five steps
    "generator": [3.1853, -2.47269],
    "discriminator": [0.294853, -0.196649],
    "average": [3.10071, -2.44974],
}


def create_seeded_learner(**overrides):
    settings = {"plain": True, "style_mixing": 0.9, "augmentation_target": 1} | overrides
    recipe = GeneratorRecipe(out="", data="", arch="stylegan2", batch=4, r1_every=4, stylegan2=settings)
    network = {"size": 16, "dpi": 500, "channels": [8, 8, 4], "groups": SINGLE_LATENT_GROUPS, "mapping_depth": 2}
    learner = StyleGAN2Learner(GeneratorInputs(recipe, network, []), "cpu")
    with torch.no_grad():
        for name, weight in [*learner.generator.named_parameters(), *learner.discriminator.named_parameters()]:
            std = 0.1 if weight.ndim == 1 else 100 if name.startswith("mappings") else 1
            weight.copy_(
                sample_standard_normal(create_rng(name), *weight.shape) * std + float(name.endswith("style.bias"))
            )
    learner.export_model.load_state_dict(learner.generator.state_dict())
    return learner


def sample_real_images(step):
    return sample_standard_normal(create_rng("real", step), 4, 16, 16).tanh()


def summarize_tensors(values):
    """Return the norm of the concatenated `values`, and their projection onto a fixed direction."""
    vector = torch.cat([value.detach().flatten() for value in values]).double()
    return [
        vector.norm().item(),
        (vector @ sample_standard_normal(create_rng("direction"), len(vector)).double()).item(),
    ]


@pytest.mark.parametrize("fold_blur", [False, True])
def test_losses_and_gradients_match_the_reference(monkeypatch, fold_blur):
    for module in (stylegan2_generator, stylegan2_discriminator):
        monkeypatch.setattr(module, "should_fold_blur", lambda _: fold_blur)
    learner = create_seeded_learner()
    rng = create_rng("generator step", 0, 0)
    for phase, (name, (loss, *gradient)) in zip(learner.list_phases(0), FIRST_GRADIENTS.items(), strict=True):
        assert learner.accumulate_gradients(phase, [sample_real_images(0)], rng)[name].item() == pytest.approx(
            loss, rel=1e-4
        )
        assert summarize_tensors(weight.grad for weight in phase[0].parameters()) == pytest.approx(gradient, rel=1e-3)


def test_five_steps_of_adam_and_of_the_moving_average():
    learner = create_seeded_learner()
    initial_learner = create_seeded_learner()
    for step in range(5):
        losses = learner.train_on_batches(step, [sample_real_images(step)])
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(FIFTH_STEP_LOSSES, rel=2e-3)
    for name, (norm, projection) in WEIGHT_CHANGES.items():
        pairs = zip(
            learner.checkpoint_components[name].parameters(),
            initial_learner.checkpoint_components[name].parameters(),
            strict=True,
        )
        assert summarize_tensors(trained - initial for trained, initial in pairs) == pytest.approx(
            [norm, projection], abs=5e-3 * norm
        )


@pytest.mark.parametrize(
    ("overrides", "factors"),
    [({}, [1, 1]), ({"mapping_rate": 10, "synthesis_rate": 0}, [10, 0]), ({"warmup_steps": 1}, [0.25, 0.25])],
)
def test_adams_first_step_equals_the_parameter_groups_learning_rate(overrides, factors):
    learner = create_seeded_learner(path_length=0, **overrides)
    initial_generator = create_seeded_learner().generator
    learner.train_on_batches(0, [sample_real_images(0)])
    names = ("mappings.0.layers.0.bias", "layers.1.weight")
    step_sizes = [
        (learner.generator.get_parameter(name) - initial_generator.get_parameter(name)).abs().max().item()
        for name in names
    ]
    assert step_sizes == pytest.approx([learner.recipe.learning_rate * factor for factor in factors], rel=1e-2)
