"""The training step and validation of a recognizer."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.labels import count_distinct_fingers
from fpfactory.dataset.sample import REVERSED_LABEL
from fpfactory.evaluation.protocol import build_protocol
from fpfactory.evaluation.rates import RocCurve, find_thresholds
from fpfactory.evaluation.scoring import score_pairs
from fpfactory.matching.recognizer_backend import RecognizerBackend
from fpfactory.matching.thresholds import MODEL_CARD_FARS, to_threshold_metrics
from fpfactory.models.augmentation.crops import CROP_TRUTH_KEYS
from fpfactory.models.augmentation.degrade import sample_degraded_crops
from fpfactory.models.common import distributed
from fpfactory.models.common.random_streams import create_rng
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.models.recognition.augment import augment_prints
from fpfactory.models.recognition.correspondence import (
    REQUIRED_TRUTH_KEYS,
    LocalFeatureTargets,
    build_crop_targets,
    build_ground_truth_targets,
    build_teacher_targets,
    compute_local_feature_losses,
)
from fpfactory.models.recognition.head import CosFaceHead, compute_pairwise_loss
from fpfactory.models.recognition.recognizer import Recognizer
from fpfactory.models.recognition.steered import SteeredFeatures
from fpfactory.models.recognition.steered_designs import STEERED_DESIGNS
from fpfactory.registry.catalog import StoredModel
from fpfactory.training.generated_prints import GeneratedPrints
from fpfactory.training.learner import Learner, NamedTensors, SnapshotEvaluation
from fpfactory.training.optimization import MuonAdamWOptimizer
from fpfactory.training.recognizer.recipe import RecognizerRecipe

_LOCAL_FEATURE_LOSS_WEIGHT = 10  # relative to the CosFace loss
_VALIDATION_IMPOSTOR_PAIR_COUNT = 20_000  # for descriptors, which are slower to compare than embeddings
_MIN_CENTRE_DECAY_FACTOR = 0.3


@dataclass(frozen=True)
class RecognizerInputs:
    """A picklable factory: each worker calls it with its device to create its learner."""

    recipe: RecognizerRecipe
    network_settings: dict[str, Any]
    source: list[Dataset] | GeneratedPrints
    validation: Dataset | None
    init: StoredModel | None
    enhancer: StoredModel | None = None
    teacher: StoredModel | None = None  # for descriptors, if the prints have no truth
    shortlist: StoredModel | None = None
    uses_crops: bool = False  # instead of whole prints

    def __call__(self, device: str) -> RecognizerLearner:
        return RecognizerLearner(self, device)


class _TrainingImages(NamedTuple):
    images: Tensor  # [N, 1, H, W]
    labels: Tensor  # [N]: the fingers
    groups: Tensor  # [N]: equal for the images that show one area of one finger
    targets: LocalFeatureTargets | None  # from ground truth
    noise_generator: torch.Generator


class RecognizerLearner(Learner):
    """Trains any descriptors from ground truth or a teacher, and a learned embedding with a pairwise loss.

    If the number of fingers is finite, they are also the classes of a CosFace loss on that embedding.

    Args:
        inputs: the recipe, the data and the initial models.
        device: this worker's torch device.
    """

    prefers_cpu_bfloat16 = True

    def __init__(self, inputs: RecognizerInputs, device: str) -> None:
        super().__init__(inputs.recipe, device)
        self._inputs = inputs
        recipe = inputs.recipe
        self.network = Recognizer(**inputs.network_settings).to(device)
        if inputs.init:
            self.network.load_state_dict(self.network.state_dict() | inputs.init.load_network().state_dict())
        if inputs.shortlist and self.network.shortlist:
            self.network.shortlist.load_state_dict(inputs.shortlist.load_network().state_dict())
        if inputs.enhancer and self.network.enhancer:
            self.network.enhancer.load_state_dict(inputs.enhancer.load_network().state_dict())

        source = inputs.source
        class_count = source.identity_count if isinstance(source, GeneratedPrints) else count_distinct_fingers(source)
        self.head = None
        if class_count and self.network.learns_embedding:
            embedding_dim = inputs.network_settings["embedding"]
            self.head = CosFaceHead(
                class_count, embedding_dim, recipe.scale, recipe.margin, recipe.sampled_classes, self.device
            )
            # With few classes, every step updates each centre many times, and the full rate overshoots.
            self._centre_learning_rate = recipe.centre_pull * min(1, class_count / (4 * recipe.batch))
        self._optimizer = MuonAdamWOptimizer(self.network, recipe)
        self.checkpoint_components = self._optimizer.checkpoint_components
        self.export_model = self._optimizer.ema_model

        self._dpi = source.plan.rendering.dpi if isinstance(source, GeneratedPrints) else source[0].manifest.dpi
        self._teacher: Any = inputs.teacher.load_network().to(device) if inputs.teacher else None
        self._uses_ground_truth = self.network.has_descriptors and not inputs.teacher

    def get_sharded_state(self) -> NamedTensors:
        return {"centres": self.head.class_centres} if self.head else {}

    def seek_data_loader(self, step: int) -> None:
        inputs = self._inputs
        recipe = inputs.recipe
        print_count = recipe.batch // distributed.get_world_size()
        truth_keys: tuple[str, ...] = REQUIRED_TRUTH_KEYS if self._uses_ground_truth else ()
        if inputs.uses_crops:
            print_count = math.ceil(print_count / recipe.crops_per_print)
            truth_keys = CROP_TRUTH_KEYS
        self._batches = self.iter_prints(recipe, inputs.source, print_count, step, recipe.together, truth_keys)

    def _sample_crops(self, batch: NamedTensors, rng: np.random.Generator) -> _TrainingImages:
        recipe = self._inputs.recipe
        crop_count = recipe.crops_per_print
        crops = sample_degraded_crops(
            batch, recipe.crop, self._dpi / REFERENCE_DPI, crop_count, rng, recipe.augmentation, recipe.page_share
        )
        is_reversed = batch[REVERSED_LABEL].repeat_interleave(crop_count).view(-1, 1, 1, 1)
        return _TrainingImages(
            images=torch.where(is_reversed, -crops.images, crops.images),  # a matcher is not told the polarity
            labels=batch["label"].repeat_interleave(crop_count),
            groups=crops.truth.group,
            targets=build_crop_targets(crops),
            noise_generator=torch.Generator(self.device).manual_seed(int(rng.integers(2**63))),
        )

    def _sample_whole_prints(self, batch: NamedTensors, rng: np.random.Generator) -> _TrainingImages:
        labels = batch["label"]
        scale = REFERENCE_DPI / self.network.reduction / self._dpi
        descriptor_labels = labels if self.network.has_descriptors else None
        views = augment_prints(batch["image"], scale, rng, self._inputs.recipe.augmentation, descriptor_labels)
        targets = build_ground_truth_targets(views, batch, self._dpi) if self._uses_ground_truth else None
        return _TrainingImages(views.images, labels, labels, targets, views.noise_generator)

    def _compute_local_losses(self, inputs: _TrainingImages, features: SteeredFeatures) -> tuple[Tensor, NamedTensors]:
        targets = inputs.targets
        if targets is None:
            with torch.no_grad(), self.autocast():
                targets = build_teacher_targets(self._teacher.extract_features(inputs.images, features.points)[1])
        mask_weight = self._inputs.recipe.mask_weight if self._inputs.uses_crops else 1
        design = STEERED_DESIGNS[self.network.backbone_name]
        return compute_local_feature_losses(
            features, targets, design, inputs.labels, inputs.groups, inputs.noise_generator, mask_weight
        )

    def step(self, step: int) -> NamedTensors:
        recipe = self._inputs.recipe
        rng = create_rng("recognizer step", recipe.seed, step, distributed.get_rank())
        sample_images = self._sample_crops if self._inputs.uses_crops else self._sample_whole_prints
        inputs = sample_images(next(self._batches), rng)
        with self.autocast():
            embeddings, local_features = self.network.extract_features(inputs.images)

        total_loss = embeddings.new_zeros(())
        losses = {}
        if self.network.learns_embedding:
            losses["pairs"] = compute_pairwise_loss(embeddings, inputs.labels, recipe.scale / 2)
            total_loss = recipe.pair_weight * losses["pairs"]
        if self.head:
            head_result = self.head.step(embeddings, inputs.labels, rng)
            total_loss = total_loss + (embeddings * head_result.embedding_gradient).sum()
            losses |= {"cosface": head_result.loss, "accuracy": head_result.accuracy}
        if local_features:
            local_loss, local_terms = self._compute_local_losses(inputs, local_features)
            total_loss = total_loss + _LOCAL_FEATURE_LOSS_WEIGHT * local_loss / distributed.get_world_size()
            losses |= local_terms

        total_loss.backward()
        with self.autocast():  # Muon's orthogonalization is as accurate in half precision
            self._optimizer.step(step)
        if self.head:
            decay_factor = max(_MIN_CENTRE_DECAY_FACTOR, recipe.compute_decay_factor(step))
            self.head.update(head_result, self._centre_learning_rate * decay_factor, recipe.batch)
        return losses

    def evaluate_snapshot(self) -> SnapshotEvaluation:
        validation = self._inputs.validation
        if validation is None:
            return SnapshotEvaluation()
        backend = RecognizerBackend(self._optimizer.ema_model)
        impostor_pair_count = (
            _VALIDATION_IMPOSTOR_PAIR_COUNT if backend.has_local_features else backend.default_impostor_pair_count
        )
        protocol = build_protocol(validation, impostor_pair_count)
        scores = score_pairs(backend, validation, validation.manifest, protocol)
        curve = RocCurve(scores, protocol.genuine_mask)
        eer = curve.compute_eer()
        metrics = {"validation_eer": eer, "validation_tar_at_far_0.01": curve.compute_tar(0.01)}
        thresholds = find_thresholds(scores, protocol.genuine_mask, MODEL_CARD_FARS)
        return SnapshotEvaluation(metrics | to_threshold_metrics(thresholds), selection_error=eer)
