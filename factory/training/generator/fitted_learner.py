"""What the `ridge` and `cgan` trainers share: measuring the sensors, the appearance loss, and snapshots."""

import functools
from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.dataset import Dataset
from fpfactory.models.capture.conditions import CaptureConditions, create_plain_conditions
from fpfactory.models.common import contrastive_losses, distributed
from fpfactory.models.common.appearance_features import compute_feature_distance, extract_appearance_features
from fpfactory.models.common.generator import from_uint8
from fpfactory.models.common.random_streams import LATENT_DIM, create_rng, sample_standard_normal
from fpfactory.models.common.rendering_config import REFERENCE_DPI, RenderingConfig
from fpfactory.models.sensors.fitted_generator import FittedSensorGenerator
from fpfactory.training.generator.learner import GeneratorInputs
from fpfactory.training.generator.losses import compute_appearance_loss
from fpfactory.training.generator.measured_prints import MeasuredPrints, fit_sensor_statistics, subsample_images
from fpfactory.training.generator.metrics import FRECHET_IMAGE_COUNT, evaluate_generator
from fpfactory.training.generator.recipe import GeneratorRecipe
from fpfactory.training.generator.sensor_prints import read_print_images, split_prints_by_sensor
from fpfactory.training.learner import Learner, NamedTensors, SnapshotEvaluation, create_ema_model, update_ema_model

_FINGER_FRACTION_WEIGHT = 0.7  # of the loss that opposes w_app

_EVALUATION_FINGER_COUNT = 6
_EVALUATION_IMPRESSION_COUNT = 8
_VARIANCE_PRINT_COUNT = 32
_FEATURE_BATCH_SIZE = 8


def _create_sensor_conditions(z_app: Tensor, sensor_index: int) -> CaptureConditions:
    """Create plain conditions on one sensor, or on a sampled one if `sensor_index` is -1."""
    conditions = create_plain_conditions(z_app)
    return conditions._replace(sensor=torch.full_like(conditions.sensor, sensor_index))


class FittedSensorLearner(Learner):
    """Fits a `FittedSensorGenerator` to the sensors of the training data.

    Random numbers are sampled for the whole batch, so any number of workers takes the same step.

    Args:
        inputs: The recipe, the network settings, the data and the models.
        device: This worker's torch device.
    """

    generator_class: type[FittedSensorGenerator]

    @staticmethod
    def resolve_network_settings(recipe: GeneratorRecipe, datasets: list[Dataset]) -> dict[str, Any]:
        """Return the arguments of a `FittedSensorGenerator` for the sensors of `datasets`.

        Raises:
            FactoryError: The datasets are not at 500 dpi, or have too many sensors.
        """
        manifest = datasets[0].manifest
        if manifest.dpi != REFERENCE_DPI:
            raise FactoryError(
                f"{recipe.arch} learns from prints at {REFERENCE_DPI} dpi, not {manifest.dpi}: `ingest` resamples them"
            )
        splits = split_prints_by_sensor(datasets, recipe.fit_settings.held_back, recipe.seed)
        return {
            "size": manifest.frame.recipe_value,
            "dpi": REFERENCE_DPI,
            "sensors": [split.to_sensor_settings() for split in splits],
            "hardship": recipe.fit_settings.hardship,
        }

    def __init__(self, inputs: GeneratorInputs, device: str) -> None:
        super().__init__(inputs.recipe, device)
        self.recipe = inputs.recipe
        self.generator = self.generator_class(**inputs.network_settings).to(device)
        self.local_rows = distributed.get_rank_slice(self.recipe.batch)
        self._recognizer = inputs.recognizer.load_network().to(device) if inputs.recognizer else None
        self._init_generator = inputs.init.load_network().to(device) if inputs.init else None
        self.measured_prints: list[MeasuredPrints] = []
        self._holdout_images: list[Tensor] = []
        self._initialize_sensors(inputs.datasets)

    def _initialize_sensors(self, datasets: list[Dataset]) -> None:
        """Measure each sensor, and load the networks of the initial model's sensor of that name, or of its first."""
        splits = split_prints_by_sensor(datasets, self.recipe.fit_settings.held_back, self.recipe.seed)
        for sensor, split in zip(self.generator.sensors, splits, strict=True):
            references = split.training_prints + split.holdout_prints
            images = torch.from_numpy(read_print_images(datasets, references, split.frame))
            finger_keys = [reference.finger_key for reference in split.training_prints]
            self.measured_prints.append(fit_sensor_statistics(sensor, images[: len(finger_keys)], finger_keys))
            self._holdout_images.append(images[len(finger_keys) :])
            if self._init_generator:
                names = self._init_generator.sensor_names
                init_sensor = self._init_generator.sensors[names.index(split.name) if split.name in names else 0]
                for name, network in sensor.named_children():
                    network.load_state_dict(init_sensor.get_submodule(name).state_dict())

    def register_components(self, **components: torch.nn.Module | torch.optim.Optimizer) -> None:
        """Create the exported moving average, and checkpoint it with the generator and `components`."""
        self._ema_generator = create_ema_model(self.generator)
        self.export_model = self._ema_generator
        self.checkpoint_components = {"generator": self.generator, **components, "average": self._ema_generator}

    def update_export_model(self, step: int) -> None:
        update_ema_model(self._ema_generator, self.generator, step, self.recipe.ema_half_life_steps)

    def accumulate_finger_angle_gradient(
        self, sensor_index: int, rng: np.random.Generator, weight: float
    ) -> NamedTensors:
        """Backpropagate `weight` times equation 1's appearance term and the loss that opposes it, on a paired batch.

        d_app blurs ridges, so none are rendered. Only `finger_angle` gets the gradient: a network would separate
        appearances with shading that no real print has.
        """
        sensor = self.generator.sensors[sensor_index]
        z_id, z_app = (z.to(self.device) for z in contrastive_losses.sample_paired_latents(rng, self.recipe.batch))
        local_z_app = z_app[self.local_rows, None]
        conditions = _create_sensor_conditions(local_z_app, sensor_index)
        height, width = sensor.platen.shape
        intensities = self.generator.predict_mean_intensity(
            z_id[self.local_rows], local_z_app, conditions, RenderingConfig(width, height)
        )
        fraction_error = (
            sensor.finger_angle.sin().square() - self.measured_prints[sensor_index].finger_variance_fraction
        )
        losses = {
            "appearance": compute_appearance_loss(self.recipe, intensities, z_app),
            "finger_share": _FINGER_FRACTION_WEIGHT * fraction_error.square(),
        }
        total = losses["appearance"] + losses["finger_share"] / distributed.get_world_size()  # the second is replicated
        (total * (weight / self.recipe.accumulate)).backward(inputs=[sensor.finger_angle])
        return losses

    @abstractmethod
    def accumulate_sensor_gradients(self, sensor_index: int, step: int, rng: np.random.Generator) -> NamedTensors:
        """Add this worker's gradients for one batch of one sensor, and return its losses."""

    def accumulate_gradients(self, step: int, rng: np.random.Generator) -> NamedTensors:
        """Set the generator's gradients for `step`, and return the mean of each loss over the sensors and batches."""
        self.generator.zero_grad()
        sensor_indices = [*range(len(self.measured_prints))] * self.recipe.accumulate
        batch_losses = [self.accumulate_sensor_gradients(index, step, rng) for index in sensor_indices]
        distributed.sum_gradients(self.generator.parameters())
        return {
            name: torch.stack([losses[name].detach() for losses in batch_losses]).mean() for name in batch_losses[0]
        }

    def _extract_real_features(self, prints: Tensor) -> Tensor:
        batches = prints.split(_FEATURE_BATCH_SIZE)
        return torch.cat([extract_appearance_features(from_uint8(batch.to(self.device))) for batch in batches])

    @torch.inference_mode()
    def _measure_holdout_distances(self, generator: FittedSensorGenerator, *, match_sensors: bool) -> dict[int, float]:
        """Return the feature distance from generated prints to each nonempty holdout set, by sensor index.

        With `match_sensors`, `generator` renders on the sensor of the same index, and otherwise on sampled sensors.
        """
        sensor_indices = [index for index, images in enumerate(self._holdout_images) if len(images)]
        if not sensor_indices:
            return {}
        fake_features: dict[int, list[Tensor]] = {index: [] for index in sensor_indices}
        latents = sample_standard_normal(
            create_rng("judged fingers"), _EVALUATION_FINGER_COUNT, 1, 1 + _EVALUATION_IMPRESSION_COUNT, LATENT_DIM
        )
        for finger_latents in latents.to(self.device):
            z_id = finger_latents[:, 0]
            z_app = finger_latents[:, 1:]
            masters = generator.generate_identity_state(z_id)
            for index in sensor_indices:
                height, width = self._holdout_images[index].shape[1:]
                conditions = _create_sensor_conditions(z_app, index if match_sensors else -1)
                rendering = RenderingConfig(width, height)
                images = generator.generate_impressions(masters, z_id, z_app, conditions, rendering).images
                fake_features[index].append(extract_appearance_features(images.clamp(-1, 1)))
        distances = {}
        for index in sensor_indices:
            training_images = subsample_images(self.measured_prints[index].images, _VARIANCE_PRINT_COUNT)
            variance = self._extract_real_features(training_images).var(0).sum()
            real_features = self._extract_real_features(self._holdout_images[index])
            distances[index] = compute_feature_distance(real_features, torch.cat(fake_features[index]), variance)
        return distances

    def _format_distance_metrics(self, metric_name: str, distances: dict[int, float]) -> dict[str, float]:
        """Return the mean of `distances` as `metric_name`, and with several sensors each as `metric_name`/SENSOR."""
        if not distances:
            return {}
        metrics = {metric_name: float(np.mean(list(distances.values())))}
        names = self.generator.sensor_names
        if len(names) > 1:
            metrics |= {f"{metric_name}/{names[index] or index}": distance for index, distance in distances.items()}
        return metrics

    @functools.cached_property
    def _init_metrics(self) -> dict[str, float]:
        if not self._init_generator:
            return {}
        distances = self._measure_holdout_distances(self._init_generator, match_sensors=False)
        return self._format_distance_metrics("start_look_distance", distances)

    @functools.cached_property
    def _real_embeddings(self) -> Tensor | None:
        if not self._recognizer:
            return None
        max_count = FRECHET_IMAGE_COUNT // len(self.measured_prints)
        images = (
            from_uint8(pixels[None, None].to(self.device))
            for measured in self.measured_prints
            for pixels in subsample_images(measured.images, max_count)
        )
        return torch.cat([self._recognizer.compute_embeddings(image, REFERENCE_DPI) for image in images])

    def evaluate_snapshot(self) -> SnapshotEvaluation:
        snapshot = evaluate_generator(self._ema_generator, self.device, self._recognizer, self._real_embeddings)
        distances = self._measure_holdout_distances(self._ema_generator, match_sensors=True)
        snapshot.metrics |= self._format_distance_metrics("look_distance", distances)
        snapshot.metrics |= self._init_metrics
        return snapshot
