"""A training step of FPGAN-Control: the adversarial losses, plus the contrastive losses on paired latents."""

import contextlib
import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fpfactory.core.errors import MissingFileError
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.manifest import Manifest
from fpfactory.dataset.stream import ShardStream
from fpfactory.models.common import contrastive_losses, distributed
from fpfactory.models.common.generator import FingerprintGenerator, from_uint8
from fpfactory.models.common.random_streams import LATENT_DIM, create_rng, sample_standard_normal
from fpfactory.registry.catalog import StoredModel
from fpfactory.training import checkpoints
from fpfactory.training.generator.losses import compute_appearance_loss, compute_identity_loss
from fpfactory.training.generator.metrics import FRECHET_IMAGE_COUNT, evaluate_generator
from fpfactory.training.generator.recipe import GeneratorRecipe
from fpfactory.training.learner import Learner, NamedTensors, SnapshotEvaluation, create_ema_model, update_ema_model

# Computes named losses from a batch of real images and the step's random stream.
type LossFunction = Callable[[Tensor, np.random.Generator], NamedTensors]
type OptimizerPhase = tuple[nn.Module, LossFunction]  # one optimizer step of that network

_ADAM_BETA2 = 0.99  # beta1 is 0
_GLOBAL_BATCH_LOSSES = ("identity", "appearance", "path_length")  # the others are means over one worker's slice


@dataclass(frozen=True)
class GeneratorInputs:
    """What the learner of any generator architecture is created from."""

    recipe: GeneratorRecipe  # with one w_app
    network_settings: dict[str, Any]
    datasets: list[Dataset]
    recognizer: StoredModel | None = None
    init: StoredModel | None = None


def _compute_logistic_loss(logits: list[Tensor], sign: int) -> Tensor:
    """Return the non-saturating loss, with equal weight for each discriminator head. `sign` is -1 to target "real"."""
    return torch.stack([F.softplus(sign * head_logits).mean() for head_logits in logits]).mean()


class GeneratorLearner(Learner):
    """The base class of adversarial learners.

    Random numbers are sampled for the whole batch, so any number of workers takes the same step.

    Args:
        inputs: The recipe, the network settings, the data and the models.
        device: This worker's torch device.
    """

    generator: FingerprintGenerator
    discriminator: Any  # has `UNIFORMS_PER_IMAGE` and `create_augmented_views`

    def __init__(self, inputs: GeneratorInputs, device: str) -> None:
        super().__init__(inputs.recipe, device)
        self.recipe = inputs.recipe
        self.local_rows = distributed.get_rank_slice(inputs.recipe.batch)
        self._datasets = inputs.datasets
        self.checkpoint_components = {
            name: module.to(device) for name, module in self.build_networks(inputs.network_settings).items()
        }
        self._recognizer = inputs.recognizer.load_network().to(device) if inputs.recognizer else None
        self._optimizers: dict[nn.Module, torch.optim.Optimizer] = {}
        for name, network in (("generator_adam", self.generator), ("discriminator_adam", self.discriminator)):
            ratio = self.get_lazy_regularization_ratio(network)
            optimizer = torch.optim.Adam(
                network.parameters(), self.recipe.learning_rate * ratio, betas=(0.0, _ADAM_BETA2**ratio), fused=True
            )
            self._optimizers[network] = optimizer
            self.checkpoint_components[name] = optimizer
        if inputs.init:
            self._load_init_model(inputs.init)
        self._ema_generator = create_ema_model(self.generator)
        self.export_model = self._ema_generator
        self.checkpoint_components["average"] = self._ema_generator

    @staticmethod
    @abstractmethod
    def resolve_network_settings(recipe: GeneratorRecipe, data: Manifest, inherited: dict[str, Any]) -> dict[str, Any]:
        """Resolve the generator's constructor arguments.

        Args:
            recipe: The training settings.
            data: The manifest of the training data.
            inherited: The arguments of the model to start from; empty without one.

        Returns:
            The arguments, as a model card stores them.

        Raises:
            FactoryError: The recipe does not fit the data.
        """

    @abstractmethod
    def build_networks(self, network: dict[str, Any]) -> dict[str, nn.Module]:
        """Set `generator` and `discriminator`. Return them, and any other modules to checkpoint, by name."""

    @abstractmethod
    def list_phases(self, step: int) -> list[OptimizerPhase]:
        """List the optimizer steps of the training step `step`, in order."""

    @abstractmethod
    def render_images(self, z_id: Tensor, z_app: Tensor, rng: np.random.Generator, /) -> Tensor:
        """Render this worker's slice of the images, from the whole batch's latents [batch, LATENT_DIM]."""

    @abstractmethod
    def preprocess_real_images(self, real: Tensor, /) -> Tensor:
        """Convert a dataset's images [N, 1, H, W] to the generator's output format, [N, size, size]."""

    def get_lazy_regularization_ratio(self, network: nn.Module) -> float:
        """Return the fraction of the optimizer steps of `network` that apply its main loss, and not a regularizer.

        It scales Adam's learning rate and betas, to compensate for lazy regularization (Karras et al., appendix B).
        """
        return 1.0

    def _load_init_model(self, init: StoredModel) -> None:
        """Load the generator, and also the discriminator and the optimizers if `init` has a compatible checkpoint."""
        training = init.card.training
        has_patch_critic = training.get("stylegan2", {}).get("patch_critic", False)
        if init.store and has_patch_critic == self.recipe.stylegan2.patch_critic:
            with contextlib.suppress(MissingFileError):
                _, state = checkpoints.read_replicated_state(init.store, training.get("steps", 0))
                checkpoints.load_replicated_state(self, state)
        self.generator.load_state_dict(init.load_network().state_dict())

    def seek_data_loader(self, step: int) -> None:
        self._batches = self.iter_batches(self.recipe, self._datasets, step * self.recipe.accumulate)

    def to_device(self, tensor: Tensor) -> Tensor:
        """Copy `tensor` to the device, without waiting for the work that is queued there."""
        return tensor.to(self.device, non_blocking=True)

    def create_discriminator_views(self, images: Tensor, rng: np.random.Generator) -> list[Tensor]:
        """Return the discriminator's augmented inputs for this worker's `images`."""
        shape = (self.recipe.batch, self.discriminator.UNIFORMS_PER_IMAGE)
        uniforms = torch.from_numpy(rng.random(shape, dtype=np.float32))
        return self.discriminator.create_augmented_views(images, self.to_device(uniforms[self.local_rows]))

    def compute_logits(self, views: list[Tensor]) -> list[Tensor]:
        """Return the logits of each discriminator head for `views`."""
        with self.autocast():
            return self.discriminator(views)

    def sample_unpaired_latents(self, rng: np.random.Generator) -> contrastive_losses.LatentBatch:
        """Sample independent latents for the whole batch."""
        latents = sample_standard_normal(rng, 2, self.recipe.batch, LATENT_DIM)
        return contrastive_losses.LatentBatch(*self.to_device(latents))

    def sample_paired_latents(self, rng: np.random.Generator) -> contrastive_losses.LatentBatch:
        """Sample latents for the whole batch, in pairs that share z_id or z_app."""
        latents = contrastive_losses.sample_paired_latents(rng, self.recipe.batch)
        return contrastive_losses.LatentBatch(*map(self.to_device, latents))

    def generate_fake_images(self, rng: np.random.Generator) -> Tensor:
        """Generate this worker's images for the discriminator's step, from unpaired latents and without gradients."""
        with torch.no_grad(), self.autocast():
            z_id, z_app = self.sample_unpaired_latents(rng)
            return self.render_images(z_id, z_app, rng)

    def compute_discriminator_loss(
        self, real_logits: list[Tensor], fake_images: Tensor, rng: np.random.Generator
    ) -> NamedTensors:
        """Return the loss "discriminator" for `real_logits` and `fake_images`."""
        fake_logits = self.compute_logits(self.create_discriminator_views(fake_images, rng))
        return {"discriminator": _compute_logistic_loss(fake_logits, 1) + _compute_logistic_loss(real_logits, -1)}

    def compute_r1_penalty(self, real_logits: list[Tensor], inputs: list[Tensor]) -> NamedTensors:
        """Return the loss "r1": the squared gradient of `real_logits` by `inputs`, scaled by `recipe.r1_every`."""
        logit_sum = torch.stack([head_logits.mean(1).sum() for head_logits in real_logits]).sum()
        gradients = torch.autograd.grad(logit_sum, inputs, create_graph=True)
        squared_norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum()
        return {"r1": squared_norm * (self.recipe.r1 / 2 * self.recipe.r1_every / len(inputs[0]) / len(real_logits))}

    def compute_adversarial_loss(self, images: Tensor, rng: np.random.Generator) -> NamedTensors:
        """Return the generator's loss "adversarial" for its `images`."""
        logits = self.compute_logits(self.create_discriminator_views(images, rng))
        return {"adversarial": _compute_logistic_loss(logits, -1)}

    def compute_contrastive_losses(self, images: Tensor, z_id: Tensor, z_app: Tensor) -> NamedTensors:
        """Return "appearance" and, with a recognizer, "identity", from this worker's images and all the latents."""
        losses = {"appearance": compute_appearance_loss(self.recipe, images, z_app)}
        if self._recognizer:
            with self.autocast():
                embeddings = self._recognizer.compute_embeddings(images[:, None], self.generator.dpi)
            losses["identity"] = compute_identity_loss(self.recipe, embeddings, z_id)
        return losses

    def accumulate_gradients(
        self, phase: OptimizerPhase, real_batches: list[Tensor], rng: np.random.Generator
    ) -> NamedTensors:
        """Set the gradients of a phase's network to their mean over all batches and workers.

        Args:
            phase: The network and its loss function.
            real_batches: This worker's slice of each batch of real images.
            rng: The step's random stream.

        Returns:
            The losses of the last batch.
        """
        network, compute_losses = phase
        network.zero_grad(set_to_none=False)  # so that Adam also counts steps in which a regularizer misses a weight
        world_size = distributed.get_world_size()
        for real_images in real_batches:
            losses = compute_losses(real_images, rng)
            terms = [loss if name in _GLOBAL_BATCH_LOSSES else loss / world_size for name, loss in losses.items()]
            (torch.stack(terms).sum() / len(real_batches)).backward(inputs=list(network.parameters()))
        distributed.sum_gradients(network.parameters())
        return losses

    def _prepare_real_images(self, pixels: Tensor) -> Tensor:
        return self.preprocess_real_images(from_uint8(self.to_device(pixels)))

    def update(self, step: int, real_batches: list[Tensor], rng: np.random.Generator, /) -> NamedTensors:
        """Run each phase of `step` on this worker's slices `real_batches`, and return the losses."""
        losses: NamedTensors = {}
        for network, compute_losses in self.list_phases(step):
            losses |= self.accumulate_gradients((network, compute_losses), real_batches, rng)
            self._optimizers[network].step()
        return losses

    def train_on_batches(self, step: int, real_batches: list[Tensor]) -> NamedTensors:
        """Update the networks and the generator's moving average, and return the losses of `step`."""
        recipe = self.recipe
        losses = self.update(step, real_batches, create_rng("generator step", recipe.seed, step))
        update_ema_model(self._ema_generator, self.generator, step, recipe.ema_half_life_steps)
        return losses

    def step(self, step: int) -> NamedTensors:
        real_batches = [self._prepare_real_images(next(self._batches)["image"]) for _ in range(self.recipe.accumulate)]
        return self.train_on_batches(step, real_batches)

    @functools.cached_property
    def _real_embeddings(self) -> Tensor | None:
        if not self._recognizer:
            return None
        samples = itertools.islice(ShardStream(self._datasets, window=32, rank=0, world_size=1), FRECHET_IMAGE_COUNT)
        images = (self._prepare_real_images(sample["image"][None])[:, None] for sample in samples)
        return torch.cat([self._recognizer.compute_embeddings(image, self.generator.dpi) for image in images])

    def evaluate_snapshot(self) -> SnapshotEvaluation:
        return evaluate_generator(self._ema_generator, self.device, self._recognizer, self._real_embeddings)
