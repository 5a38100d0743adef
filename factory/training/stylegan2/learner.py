"""Training `stylegan2`, with the regularisers and adaptive augmentation of Karras et al. (2020)."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.manifest import Manifest
from fpfactory.models.common import distributed
from fpfactory.models.common.filters import downsample_images
from fpfactory.models.common.random_streams import LATENT_DIM, sample_standard_normal
from fpfactory.models.stylegan2.discriminator import StyleGAN2Discriminator
from fpfactory.models.stylegan2.double_backward import DoubleBackwardMode
from fpfactory.models.stylegan2.generator import (
    PAIRED_LATENT_GROUPS,
    SINGLE_LATENT_GROUPS,
    StyleGAN2,
    compute_channel_counts,
    list_level_resolutions,
)
from fpfactory.models.stylegan2.path_length import PathLengthRegularizer
from fpfactory.models.stylegan2.teacher import compute_wavelet_spacing
from fpfactory.training.generator.learner import GeneratorInputs, GeneratorLearner, OptimizerPhase
from fpfactory.training.generator.recipe import GeneratorRecipe
from fpfactory.training.learner import NamedTensors
from fpfactory.training.stylegan2.distillation import DistillationTrainer
from fpfactory.training.stylegan2.noise import sample_training_noise

_PATH_LENGTH_INTERVAL_STEPS = 4
_PAPER_MAPPING_DEPTH = 8  # layers


class StyleGAN2Learner(GeneratorLearner):
    """Trains `stylegan2` adversarially, after any distillation steps.

    Args:
        inputs: the recipe, the data and the initial models.
        device: this worker's torch device.
    """

    generator: StyleGAN2
    discriminator: StyleGAN2Discriminator

    def __init__(self, inputs: GeneratorInputs, device: str) -> None:
        super().__init__(inputs, device)
        self._split_parameter_groups(self._optimizers[self.generator])
        if step_count := self._settings.distillation_steps:
            self._distillation = DistillationTrainer(self.generator, self.recipe.batch, step_count)
            self.checkpoint_components |= self._distillation.checkpoint_components

    def _split_parameter_groups(self, optimizer: torch.optim.Optimizer) -> None:
        """Regroup the generator's weights by learning rate. Their order is kept, since checkpoints index them by it."""
        settings = self._settings
        mapping_weights = set(self.generator.mappings.parameters())

        def get_rate_factor(weight: Tensor) -> float:
            return settings.mapping_rate if weight in mapping_weights else settings.synthesis_rate

        original_group = optimizer.param_groups.pop()
        for rate_factor, weights in itertools.groupby(original_group["params"], get_rate_factor):
            optimizer.add_param_group({"params": list(weights), "full_lr": original_group["lr"] * rate_factor})

    @staticmethod
    def resolve_network_settings(recipe: GeneratorRecipe, data: Manifest, inherited: dict[str, Any]) -> dict[str, Any]:
        """Resolve the constructor arguments of `StyleGAN2`.

        Args:
            recipe: its explicit settings take precedence.
            data: the training data's manifest.
            inherited: the initial model's settings, which take precedence over the paper's.

        Returns:
            The arguments by name.

        Raises:
            FactoryError: `size`, `channels` or `distillation_steps` conflicts with the data or another setting.
        """
        settings = recipe.stylegan2
        max_size = min(data.frame) // settings.reduction
        size = settings.size or inherited.get("size", max_size)
        resolutions = list_level_resolutions(size)
        if len(resolutions) < 3 or size > max_size:
            raise FactoryError(
                f"stylegan2.size is {size}: give 2ⁿ or 3·2ⁿ, from 12 up to the data's {min(max_size, 512)}"
            )
        channels = settings.channels or inherited.get("channels") or compute_channel_counts(size)
        if len(channels) != len(resolutions):
            raise FactoryError(f"stylegan2.channels needs {len(resolutions)} widths, for the sides {resolutions}")
        dpi = round(data.dpi / settings.reduction)
        if settings.distillation_steps:
            if recipe.init:
                raise FactoryError("stylegan2.distillation_steps would overwrite the weights of --init: give only one")
            min_size = resolutions[1] * compute_wavelet_spacing(dpi)
            if size < min_size:
                raise FactoryError(
                    f"stylegan2.size is {size}, too small to distil at {dpi} dpi: give {min_size} or more"
                )
        return {
            "size": size,
            "dpi": dpi,
            "channels": channels,
            "groups": SINGLE_LATENT_GROUPS if settings.plain else inherited.get("groups", PAIRED_LATENT_GROUPS),
            "mapping_depth": settings.mapping_depth or inherited.get("mapping_depth", _PAPER_MAPPING_DEPTH),
        }

    def build_networks(self, network: dict[str, Any]) -> dict[str, nn.Module]:
        self._settings = self.recipe.stylegan2
        self.generator = StyleGAN2(**network)
        self._path_length = PathLengthRegularizer()
        self.discriminator = StyleGAN2Discriminator(network["size"], network["channels"], self._settings.patch_critic)
        return {"generator": self.generator, "discriminator": self.discriminator, "path_length": self._path_length}

    def preprocess_real_images(self, real: Tensor) -> Tensor:
        real = downsample_images(real, self._settings.reduction)[:, 0]
        size = self.generator.size
        margin = (real.shape[-1] - size) // 2
        return real[:, margin : margin + size, margin : margin + size]

    def _map_latents(self, z_id: Tensor, z_app: Tensor) -> Tensor:
        # A plain model does not use z_app, so appending it avoids extending z_id on the host.
        if self._settings.plain and z_id.is_cuda:
            z_id = torch.cat([z_id, z_app], dim=1)
        return self.generator.compute_styles(z_id, z_app[:, None])

    def _sample_styles(self, z_id: Tensor, z_app: Tensor, rng: np.random.Generator) -> Tensor:
        """Return w for each layer, for this worker's rows. With style mixing, later layers use a second latent."""
        local_rows = distributed.get_rank_slice(len(z_id))
        styles = self._map_latents(z_id[local_rows], z_app[local_rows])
        if not self._settings.style_mixing or rng.random() >= self._settings.style_mixing:
            return styles
        z_id, z_app = self.to_device(sample_standard_normal(rng, 2, len(z_id), LATENT_DIM)[:, local_rows])
        crossover = int(rng.integers(1, styles.shape[1]))
        return torch.cat([styles[:, :crossover], self._map_latents(z_id, z_app)[:, crossover:]], dim=1)

    def render_images(self, z_id: Tensor, z_app: Tensor, rng: np.random.Generator) -> Tensor:
        styles = self._sample_styles(z_id, z_app, rng)
        return self.generator.synthesize_images(styles, sample_training_noise(self.generator, z_id, rng))

    def _compute_discriminator_phase(self, real_images: Tensor, rng: np.random.Generator) -> NamedTensors:
        """Return the discriminator's loss, and adapt its augmentation probability."""
        settings = self._settings
        fake_images = self.generate_fake_images(rng)
        real_logits = self.compute_logits(self.create_discriminator_views(real_images, rng))
        losses = self.compute_discriminator_loss(real_logits, fake_images, rng)
        probability_step = self.recipe.batch / settings.augmentation_images
        self.discriminator.update_augmentation_probability(
            real_logits[0].detach(), settings.augmentation_target, probability_step
        )
        return losses

    def _compute_r1_phase(self, real_images: Tensor, rng: np.random.Generator) -> NamedTensors:
        real_images = real_images.detach().requires_grad_()
        with DoubleBackwardMode():
            real_logits = self.compute_logits(self.create_discriminator_views(real_images, rng))
        return self.compute_r1_penalty(real_logits, [real_images])

    def _compute_generator_phase(self, _: Tensor, rng: np.random.Generator) -> NamedTensors:
        z_id, z_app = self.sample_unpaired_latents(rng) if self._settings.plain else self.sample_paired_latents(rng)
        with self.autocast():
            images = self.render_images(z_id, z_app, rng)
        losses = self.compute_adversarial_loss(images, rng)
        return losses if self._settings.plain else losses | self.compute_contrastive_losses(images, z_id, z_app)

    def _compute_path_length_phase(self, _: Tensor, rng: np.random.Generator) -> NamedTensors:
        """Return the path length penalty of half a batch."""
        world_size = distributed.get_world_size()
        batch_size = max(1, self.recipe.batch // world_size // 2) * world_size
        size = self.generator.size
        local_rows = distributed.get_rank_slice(batch_size)
        z_id, z_app = self.to_device(sample_standard_normal(rng, 2, batch_size, LATENT_DIM))
        styles = self._sample_styles(z_id, z_app, rng)
        with self.autocast(), DoubleBackwardMode():
            images = self.generator.synthesize_images(styles, sample_training_noise(self.generator, z_id, rng))
        directions = self.to_device(sample_standard_normal(rng, batch_size, size, size)[local_rows])
        penalty = self._path_length(images, styles, directions)
        return {"path_length": penalty * (self._settings.path_length * _PATH_LENGTH_INTERVAL_STEPS)}

    def _get_regularization_interval(self, network: nn.Module) -> int | None:
        """Return the number of steps between the regularization phases of `network`, or None if it has none."""
        if network is self.generator:
            return _PATH_LENGTH_INTERVAL_STEPS if self._settings.path_length else None
        return self.recipe.r1_every if self.recipe.r1 else None

    def get_lazy_regularization_ratio(self, network: nn.Module) -> float:
        interval = self._get_regularization_interval(network)
        return interval / (interval + 1) if interval else 1.0

    def list_phases(self, step: int) -> list[OptimizerPhase]:
        phases: list[OptimizerPhase] = []
        for network, compute_losses, compute_penalty in (
            (self.discriminator, self._compute_discriminator_phase, self._compute_r1_phase),
            (self.generator, self._compute_generator_phase, self._compute_path_length_phase),
        ):
            phases.append((network, compute_losses))
            interval = self._get_regularization_interval(network)
            if interval and step % interval == 0:
                phases.append((network, compute_penalty))
        return phases

    def update(self, step: int, reals: list[Tensor], rng: np.random.Generator) -> NamedTensors:
        settings = self._settings
        if step < settings.distillation_steps:
            return self._distillation.step(step, rng, self.autocast)
        warmup_fraction = min(1, (step - settings.distillation_steps + 1) / (settings.warmup_steps + 1))
        for group in self._optimizers[self.generator].param_groups:
            group["lr"] = group["full_lr"] * warmup_fraction**2
        return super().update(step, reals, rng)
