"""Training `cgan`: an adversarial game for each sensor's texture, and distribution matching for its appearance maps."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import nn

from fpfactory.models.cgan.discriminator import TextureDiscriminator
from fpfactory.models.cgan.generator import CganGenerator
from fpfactory.models.common import distributed
from fpfactory.models.common.contrastive_losses import LatentBatch, compute_contrastive_loss, sample_paired_latents
from fpfactory.models.common.muon import Muon
from fpfactory.models.common.random_streams import LATENT_DIM, create_rng, sample_standard_normal
from fpfactory.training.cgan.appearance_objective import AppearanceObjective
from fpfactory.training.cgan.prints import measure_cgan_prints
from fpfactory.training.cgan.texture_objective import TextureObjective
from fpfactory.training.generator.fitted_learner import FittedSensorLearner
from fpfactory.training.generator.learner import GeneratorInputs
from fpfactory.training.learner import NamedTensors

_MOMENTUM = 0.5
_MIN_MUON_RANK = 12  # Adam updates narrower matrices
_DISCRIMINATOR_RATE_FACTOR = 0.5
_WARMUP_STEPS = 50
_FINAL_RATE_FACTOR = 0.05
_PAIRED_BATCH_INTERVAL = 4  # steps; a paired batch has fewer distinct real crops

# The appearance network and z_id's share of the appearance converge in few steps, so they are updated less often.
_APPEARANCE_INTERVAL = 8
_APPEARANCE_RATE = 0.01
_FINGER_ANGLE_INTERVAL = 32
_FINGER_ANGLE_RATE = 0.06
_APPEARANCE_DECAY_STEPS = 2400  # both rates fall as 1 / (1 + step / this)


def _create_optimizers(name: str, parameters: Iterable[nn.Parameter]) -> dict[str, torch.optim.Optimizer]:
    """Create Muon for the matrices and Adam for the rest. Muon converges in far fewer steps here."""
    matrices: list[nn.Parameter] = []
    others: list[nn.Parameter] = []
    for parameter in parameters:
        is_matrix = min(len(parameter), parameter[0].numel()) >= _MIN_MUON_RANK
        (matrices if is_matrix else others).append(parameter)
    return {
        f"{name}_muon": Muon(matrices, lr=0, weight_decay=0, momentum=_MOMENTUM),
        f"{name}_adam": torch.optim.Adam(others, betas=(_MOMENTUM, 0.99), fused=True),
    }


def _list_texture_parameters(sensor: nn.Module) -> list[nn.Parameter]:
    names = ("texture_network", "transfer_filter", "scalar_head", "detail_head")
    return [parameter for name in names for parameter in sensor.get_submodule(name).parameters()]


class CganLearner(FittedSensorLearner):
    generator_class = CganGenerator

    def __init__(self, inputs: GeneratorInputs, device: str) -> None:
        super().__init__(inputs, device)
        sensors = self.generator.sensors
        discriminators = [TextureDiscriminator() for _ in sensors]
        self._discriminators = nn.ModuleList(discriminators).to(device)
        self._texture_objectives = []
        self._appearance_objectives = []
        for sensor, discriminator, measured in zip(sensors, discriminators, self.measured_prints, strict=True):
            prints = measure_cgan_prints(sensor, measured)
            self._texture_objectives.append(TextureObjective(sensor, discriminator, prints))
            self._appearance_objectives.append(AppearanceObjective(sensor, prints))

        texture_parameters = [parameter for sensor in sensors for parameter in _list_texture_parameters(sensor)]
        appearance_parameters = [
            parameter for sensor in sensors for parameter in sensor.appearance_network.parameters()
        ]
        finger_angles = [sensor.finger_angle for sensor in sensors]
        self._optimizers = {
            **_create_optimizers("texture", texture_parameters),
            **_create_optimizers("discriminator", self._discriminators.parameters()),
            "appearance_adam": torch.optim.Adam(appearance_parameters, betas=(0.8, 0.98), fused=True),
            "finger_angle_adam": torch.optim.Adam(finger_angles, betas=(0.5, 0.98), fused=True),
        }
        self.register_components(discriminator=self._discriminators, **self._optimizers)

    def _accumulate_texture_gradients(self, sensor_index: int, step: int, rng: np.random.Generator) -> NamedTensors:
        """Backpropagate both sides of the game from one forward pass."""
        recipe = self.recipe
        is_paired = step % _PAIRED_BATCH_INTERVAL == 0
        if is_paired:
            latents = sample_paired_latents(rng, recipe.batch)
        else:
            latents = LatentBatch(*sample_standard_normal(rng, 2, recipe.batch, LATENT_DIM))
        objective = self._texture_objectives[sensor_index]
        losses, discriminator_loss, spectrum_loss, distances = objective.compute_losses(
            latents, is_paired, self.autocast(), rng
        )
        world_size = distributed.get_world_size()
        total = torch.stack(list(losses.values())).sum() / world_size
        # Every worker has the whole of the next two losses, and the gradient of its own rows.
        losses["spectrum"] = spectrum_loss
        total = total + spectrum_loss
        if distances is not None:
            margins = dict(recipe.identity_margins)
            losses["identity"] = recipe.w_id * compute_contrastive_loss(
                distances, latents.z_id.to(self.device), **margins
            )
            total = total + losses["identity"]
        texture_parameters = _list_texture_parameters(self.generator.sensors[sensor_index])
        (total / recipe.accumulate).backward(inputs=texture_parameters, retain_graph=True)
        discriminator_parameters = list(self._discriminators[sensor_index].parameters())
        (discriminator_loss / (world_size * recipe.accumulate)).backward(inputs=discriminator_parameters)
        return losses | {"discriminator": discriminator_loss}

    def accumulate_sensor_gradients(self, sensor_index: int, step: int, rng: np.random.Generator) -> NamedTensors:
        recipe = self.recipe
        losses = self._accumulate_texture_gradients(sensor_index, step, rng)
        if step % _APPEARANCE_INTERVAL == 0:
            rank_rows = distributed.get_rank_slice(recipe.batch)
            losses["maps"] = self._appearance_objectives[sensor_index].compute_loss(recipe.batch, rank_rows, rng)
            (losses["maps"] / (distributed.get_world_size() * recipe.accumulate)).backward()
        if step % _FINGER_ANGLE_INTERVAL == 0:
            losses |= self.accumulate_finger_angle_gradient(sensor_index, rng, weight=1)
        return losses

    def _compute_learning_rate(self, optimizer_name: str, step: int) -> float:
        """The rates do not depend on `steps`, so a continued run equals one that never stopped."""
        if optimizer_name.startswith("finger_angle"):
            return _FINGER_ANGLE_RATE / (1 + step / _APPEARANCE_DECAY_STEPS)
        decay = float(np.clip(2 * (1 - step / self.recipe.cgan.decay_until), _FINAL_RATE_FACTOR, 1))
        if optimizer_name.startswith("appearance"):
            return _APPEARANCE_RATE * decay / (1 + step / _APPEARANCE_DECAY_STEPS)
        factor = _DISCRIMINATOR_RATE_FACTOR if optimizer_name.startswith("discriminator") else 1
        return self.recipe.learning_rate * factor * decay * min(1, (step + 1) / _WARMUP_STEPS)

    def step(self, step: int) -> NamedTensors:
        self._discriminators.zero_grad()
        losses = self.accumulate_gradients(step, create_rng("generator step", self.recipe.seed, step))
        distributed.sum_gradients(self._discriminators.parameters())
        for name, optimizer in self._optimizers.items():
            optimizer.param_groups[0]["lr"] = self._compute_learning_rate(name, step)
            optimizer.step()
        self.update_export_model(step)
        return losses
