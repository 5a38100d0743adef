"""The optimizer for networks that train on a non-adversarial loss."""

import torch
from torch import nn

from fpfactory.models.common import distributed
from fpfactory.models.common.muon import Muon
from fpfactory.training.learner import create_ema_model, update_ema_model
from fpfactory.training.recipe import OptimizerSchedule


class MuonAdamWOptimizer:
    """Muon for the weights that mix channels and AdamW for the rest, with a moving average to export.

    Args:
        network: The network to optimize.
        schedule: The learning rate, the weight decay and the half-life of the average.
    """

    def __init__(self, network: nn.Module, schedule: OptimizerSchedule) -> None:
        self._network = network
        self._schedule = schedule
        self.ema_model = create_ema_model(network)
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        muon_weights = {weight: None for weight in weights if weight.ndim > 1 and min(weight.shape[:2]) > 4}
        adam_weights = [weight for weight in weights if weight not in muon_weights]
        self._optimizers = {
            "muon": Muon(muon_weights, schedule.learning_rate, schedule.weight_decay),
            "adam": torch.optim.AdamW(adam_weights, schedule.learning_rate, weight_decay=0),
        }
        self.checkpoint_components = {"network": network, "average": self.ema_model, **self._optimizers}

    def step(self, step: int) -> None:
        """Sum the workers' gradients, apply them at the learning rate of `step`, and clear them."""
        distributed.sum_gradients(self._network.parameters())
        distributed.average_buffers(self._network)
        for optimizer in self._optimizers.values():
            optimizer.param_groups[0]["lr"] = self._schedule.compute_learning_rate(step)
            optimizer.step()
            optimizer.zero_grad()
        update_ema_model(self.ema_model, self._network, step, self._schedule.average_steps)
