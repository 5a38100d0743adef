"""The training step and validation of Finger-UNet."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fpfactory.dataset.dataset import Dataset
from fpfactory.enhancement.enhancer import Enhancer
from fpfactory.evaluation.protocol import build_protocol
from fpfactory.evaluation.rates import RocCurve
from fpfactory.evaluation.scoring import score_pairs
from fpfactory.formats import png
from fpfactory.generation.synthesizer import Synthesizer
from fpfactory.matching.nbis import NbisBackend
from fpfactory.models.augmentation.crops import CROP_TRUTH_KEYS
from fpfactory.models.augmentation.degrade import DegradedCrops, sample_degraded_crops
from fpfactory.models.common import distributed
from fpfactory.models.common.generator import to_uint8
from fpfactory.models.common.random_streams import create_rng
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.models.enhancement.losses import compute_enhancement_losses, render_target_image
from fpfactory.models.enhancement.similarity import compute_psnr, compute_ssim
from fpfactory.models.enhancement.unet import FingerUNet
from fpfactory.registry.catalog import StoredModel
from fpfactory.training.enhancer.recipe import EnhancerRecipe
from fpfactory.training.generated_prints import GeneratedPrints, resolve_training_plan
from fpfactory.training.learner import Learner, NamedTensors, SnapshotEvaluation
from fpfactory.training.optimization import MuonAdamWOptimizer

_CROPS_PER_PRINT = 4  # several crops amortize the cost of rendering or decoding a print
_HOLDOUT_SETTINGS = {"generators": "procedural", "seed": 2**62 + 1, "impressions": 3}
_HOLDOUT_FINGER_COUNT = 8
_GRID_COLUMN_COUNT = 12
_VALIDATION_IMPOSTOR_PAIR_COUNT = 4000


@dataclass(frozen=True)
class EnhancerInputs:
    """A picklable factory: each worker calls it with its device to create its learner."""

    recipe: EnhancerRecipe
    network_settings: dict[str, Any]
    source: list[Dataset] | GeneratedPrints
    validation: Dataset | None
    init: StoredModel | None

    def __call__(self, device: str) -> EnhancerLearner:
        return EnhancerLearner(self, device)


class EnhancerLearner(Learner):
    """Trains Finger-UNet to restore degraded crops of prints that are read from datasets or generated in each step.

    Args:
        inputs: the recipe, the data and the initial model.
        device: this worker's torch device.
    """

    prefers_cpu_bfloat16 = True

    def __init__(self, inputs: EnhancerInputs, device: str) -> None:
        super().__init__(inputs.recipe, device)
        self._recipe = inputs.recipe
        source = inputs.source
        self._source = source
        self._dpi = source.plan.rendering.dpi if isinstance(source, GeneratedPrints) else source[0].manifest.dpi
        self._validation = inputs.validation
        self.network = FingerUNet(**inputs.network_settings).to(device)
        if inputs.init:
            self.network.load_state_dict(inputs.init.load_network().state_dict())
        self._local_crop_count = inputs.recipe.batch // distributed.get_world_size()
        self._optimizer = MuonAdamWOptimizer(self.network, inputs.recipe)
        self.checkpoint_components = self._optimizer.checkpoint_components
        self.export_model = self._optimizer.ema_model

    def seek_data_loader(self, step: int) -> None:
        print_count = math.ceil(self._local_crop_count / _CROPS_PER_PRINT)
        self._batches = self.iter_prints(self._recipe, self._source, print_count, step, 1, CROP_TRUTH_KEYS)

    def _sample_crops(self, prints: NamedTensors, dpi: float, rng: np.random.Generator) -> DegradedCrops:
        prints = prints | {"label": torch.arange(len(prints["image"]), device=self.device)}  # unaligned crops
        return sample_degraded_crops(prints, self._recipe.crop, dpi / REFERENCE_DPI, _CROPS_PER_PRINT, rng)

    def step(self, step: int) -> NamedTensors:
        rng = create_rng("enhancer step", self._recipe.seed, step, distributed.get_rank())
        crops = self._sample_crops(next(self._batches), self._dpi, rng)
        with self.autocast():
            predictions = self.network.predict_maps(crops.images)
        losses = compute_enhancement_losses(predictions, crops, squared=self._recipe.loss == "l2")
        (torch.stack(list(losses.values())).sum() / distributed.get_world_size()).backward()
        self._optimizer.step(step)
        return losses

    @functools.cached_property
    def _holdout_crops(self) -> DegradedCrops:
        """Degraded crops that are identical for all runs with the same crop size."""
        synthesizer = Synthesizer.from_plan(resolve_training_plan(_HOLDOUT_SETTINGS), str(self.device))
        prints = synthesizer.render_batch(range(_HOLDOUT_FINGER_COUNT))
        return self._sample_crops(prints, REFERENCE_DPI, create_rng("unseen pairs"))

    def _measure_nbis_eer(self, validation: Dataset) -> float:
        protocol = build_protocol(validation, _VALIDATION_IMPOSTOR_PAIR_COUNT)
        samples = Enhancer(self._optimizer.ema_model, self.device).enhance_samples(validation, validation.manifest.dpi)
        scores = score_pairs(NbisBackend(), samples, validation.manifest, protocol)
        return RocCurve(scores, protocol.genuine_mask).compute_eer()

    @torch.no_grad()
    def evaluate_snapshot(self) -> SnapshotEvaluation:
        images = self._holdout_crops.images
        expected = render_target_image(self._holdout_crops)
        enhanced = torch.cat([self.export_model(batch) for batch in images.split(self._local_crop_count)])
        metrics = {"ssim": compute_ssim(enhanced, expected), "psnr": compute_psnr(enhanced, expected)}
        rows = [to_uint8(row[:: len(row) // _GRID_COLUMN_COUNT, 0]).cpu() for row in (images, enhanced, expected)]
        grid = png.tile_images(np.stack(rows))
        if self._validation is None:
            return SnapshotEvaluation(metrics, grid)
        eer = self._measure_nbis_eer(self._validation)
        return SnapshotEvaluation(metrics | {"validation_nbis_eer": eer}, grid, selection_error=eer)
