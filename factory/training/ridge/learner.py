"""Training `ridge`: each sensor is measured, and its network then learns to match the statistics of real prints."""

import numpy as np
import torch

from fpfactory.models.common import distributed
from fpfactory.models.common.random_streams import create_rng
from fpfactory.models.sensors.ridge_generator import RidgeGenerator
from fpfactory.training.generator.fitted_learner import FittedSensorLearner
from fpfactory.training.generator.learner import GeneratorInputs
from fpfactory.training.learner import NamedTensors
from fpfactory.training.ridge.objective import SensorFitObjective

_ADAM_BETAS = (0.8, 0.98)
_DECAY_STEPS = 400  # the learning rate decays as 1 / (1 + step / _DECAY_STEPS)
_ANGLE_RATE_FACTOR = 4  # the learning rate of `finger_angle`, relative to the network's
_PAIRED_LOSS_INTERVAL = 4  # in steps; as with a lazy regularizer, those losses are scaled by it


class RidgeLearner(FittedSensorLearner):
    generator_class = RidgeGenerator

    def __init__(self, inputs: GeneratorInputs, device: str) -> None:
        super().__init__(inputs, device)
        sensors = self.generator.sensors
        self._objectives = list(map(SensorFitObjective, sensors, self.measured_prints, strict=True))
        weights = [weight for sensor in sensors for weight in sensor.network.parameters()]
        angles = [sensor.finger_angle for sensor in sensors]
        self._optimizer = torch.optim.Adam([{"params": weights}, {"params": angles}], betas=_ADAM_BETAS, fused=True)
        self.register_components(generator_adam=self._optimizer)

    def accumulate_sensor_gradients(self, sensor_index: int, step: int, rng: np.random.Generator) -> NamedTensors:
        recipe = self.recipe
        losses = self._objectives[sensor_index].compute_losses(recipe.batch, self.local_rows, rng)
        (torch.stack([*losses.values()]).sum() / (distributed.get_world_size() * recipe.accumulate)).backward()
        if step % _PAIRED_LOSS_INTERVAL == 0:
            losses |= self.accumulate_finger_angle_gradient(sensor_index, rng, weight=_PAIRED_LOSS_INTERVAL)
        return losses

    def step(self, step: int) -> NamedTensors:
        recipe = self.recipe
        losses = self.accumulate_gradients(step, create_rng("generator step", recipe.seed, step))
        for group, factor in zip(self._optimizer.param_groups, (1, _ANGLE_RATE_FACTOR), strict=True):
            group["lr"] = recipe.learning_rate * factor / (1 + step / _DECAY_STEPS)
        self._optimizer.step()
        self.update_export_model(step)
        return losses
