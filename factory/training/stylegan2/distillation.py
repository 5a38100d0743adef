"""Pretraining `stylegan2` by regression on a procedural teacher, before adversarial training. Not in the paper."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from fpfactory.models.common import distributed
from fpfactory.models.common.muon import Muon
from fpfactory.models.common.random_streams import LATENT_DIM, sample_standard_normal
from fpfactory.models.stylegan2 import teacher
from fpfactory.models.stylegan2.generator import StyleGAN2
from fpfactory.training.learner import NamedTensors
from fpfactory.training.recipe import OptimizerSchedule
from fpfactory.training.stylegan2.noise import sample_training_noise

_LAYOUTS_PER_IMAGE = 8  # a layout needs only the coarsest layers, and takes more examples to learn
_LAYOUT_LOSS_WEIGHT = 4  # relative to the pixel loss
_NOISE_STRENGTH = 0.4  # fixed, for the two noise maps that the teacher reads; the others stay at 0
_WARMUP_STEPS = 30

# The generator's weights have a standard deviation of 1, and the mapping networks' are stored 100 times as large.
_KERNEL_LEARNING_RATE = 0.08
_MAPPING_LEARNING_RATE = 2.0
_READOUT_LEARNING_RATE = 0.002
_DEFAULT_LEARNING_RATE = 0.025

# Factors on the initial weights, which attenuate the latents' unused coordinates and the outputs.
_MAPPING_INPUT_INIT_SCALE = 0.3
_COARSE_STYLE_INIT_SCALE = 0.25
_OUTPUT_INIT_SCALE = 0.1


class DistillationTrainer:
    """Trains a linear readout of the coarse layers on the teacher's layout, and the image on the teacher's print.

    The target print is rendered from the readout's layout, not the true one. An error of a few degrees in the ridge
    flow would otherwise put the ridges out of phase, and regression would blur them into dashes.

    Args:
        generator: a new generator. Its initial weights are rescaled in place.
        batch_size: the global batch size.
        step_count: the number of steps over which the learning rates decay.
    """

    def __init__(self, generator: StyleGAN2, batch_size: int, step_count: int) -> None:
        self._generator = generator
        self._batch_size = batch_size
        self._device = generator.start.device
        self._schedule = OptimizerSchedule(learning_rate=1, warmup_steps=_WARMUP_STEPS, decay_until=step_count)
        # The coarse layers precede the first layer whose noise map has a cell for each wavelet.
        wavelet_resolution = generator.size // teacher.compute_wavelet_spacing(generator.dpi)
        self._coarse_layer_count = generator.noise_resolutions.index(wavelet_resolution)
        channel_count = len(generator.layers[self._coarse_layer_count - 1].get_parameter("bias"))
        readout = nn.ConvTranspose2d(channel_count, teacher.LAYOUT_CHANNEL_COUNT, 4, stride=2, padding=1)
        self._readout = readout.to(self._device)
        self._rescale_initial_weights()

        kernels = [layer.get_parameter("weight") for layer in generator.layers]
        mapping_weights = [weight for weight in generator.mappings.parameters() if weight.ndim > 1]
        excluded_weights = {*kernels, *mapping_weights, *(layer.noise for layer in generator.layers)}
        remaining_weights = [weight for weight in generator.parameters() if weight not in excluded_weights]
        adam_groups = [
            {"params": weights} for weights in (mapping_weights, list(self._readout.parameters()), remaining_weights)
        ]
        muon = Muon(kernels, 0, weight_decay=0)
        adam = torch.optim.Adam(adam_groups, betas=(0.9, 0.99), fused=True)
        self._optimizers = (muon, adam)
        self.checkpoint_components: dict[str, nn.Module | torch.optim.Optimizer] = {
            "readout": self._readout,
            "distillation_muon": muon,
            "distillation_adam": adam,
        }

    @torch.no_grad()
    def _rescale_initial_weights(self) -> None:
        get_parameter = self._generator.get_parameter
        for index in range(len(self._generator.mappings)):
            get_parameter(f"mappings.{index}.layers.0.weight").mul_(_MAPPING_INPUT_INIT_SCALE)
        for index in range(len(self._generator.layers)):
            is_coarse = index < self._coarse_layer_count
            has_teacher_noise = index - self._coarse_layer_count in (0, 1)
            get_parameter(f"layers.{index}.style.weight").mul_(_COARSE_STYLE_INIT_SCALE if is_coarse else 0)
            get_parameter(f"layers.{index}.noise").fill_(_NOISE_STRENGTH if has_teacher_noise else 0)
        for index in range(len(self._generator.outputs)):
            get_parameter(f"outputs.{index}.style.weight").zero_()
            get_parameter(f"outputs.{index}.weight").mul_(_OUTPUT_INIT_SCALE)

    def _compute_losses(self, rng: np.random.Generator, autocast: Callable[[], torch.autocast]) -> NamedTensors:
        generator = self._generator
        coarse_count = self._coarse_layer_count
        local_rows = distributed.get_rank_slice(self._batch_size)
        latents = sample_standard_normal(rng, 2, self._batch_size, _LAYOUTS_PER_IMAGE, LATENT_DIM)
        latents = latents.to(self._device, non_blocking=True)
        z_id, z_app = latents[:, local_rows].flatten(1, 2)
        target_layout = teacher.sample_teacher_layout(z_id, z_app, generator.size, generator.dpi)
        styles = generator.compute_styles(z_id, z_app[:, None])
        noise = sample_training_noise(generator, latents[0, :, 0], rng)
        with autocast():
            images = generator.synthesize_images(styles[::_LAYOUTS_PER_IMAGE], noise)
            *_, coarse_features = itertools.islice(generator.iter_layer_features(styles, noise), coarse_count)
        layout = self._readout(coarse_features.float())
        layout_loss = F.mse_loss(layout, target_layout)
        teacher_noise_maps = generator.split_noise_maps(noise)[coarse_count : coarse_count + 2]
        target_images = teacher.render_teacher_images(
            layout[::_LAYOUTS_PER_IMAGE].detach(), teacher_noise_maps[0], teacher_noise_maps[1], generator.dpi
        )
        return {"layout": layout_loss, "pixels": F.mse_loss(images, target_images)}

    def step(self, step: int, rng: np.random.Generator, autocast: Callable[[], torch.autocast]) -> NamedTensors:
        """Take one optimizer step.

        Args:
            step: the step's index, from 0.
            rng: the step's random stream, which is the same on all workers.
            autocast: creates the context in which the generator runs.

        Returns:
            This worker's `layout` and `pixels` losses.
        """
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        rates = (_KERNEL_LEARNING_RATE, _MAPPING_LEARNING_RATE, _READOUT_LEARNING_RATE, _DEFAULT_LEARNING_RATE)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate * self._schedule.compute_learning_rate(step)
        weights = [weight for group in groups for weight in group["params"]]
        losses = self._compute_losses(rng, autocast)
        total_loss = _LAYOUT_LOSS_WEIGHT * losses["layout"] + losses["pixels"]
        (total_loss / distributed.get_world_size()).backward(inputs=weights)
        distributed.sum_gradients(weights)
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return losses
