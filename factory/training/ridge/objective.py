"""The loss of one sensor: crops of real prints against crops rendered with the same outline and statistics."""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.capture.contact_outline import ContactOutline
from fpfactory.models.capture.placement import FITTED_PITCH_MEAN_PX, clip_contact_to_window
from fpfactory.models.common import latent_layout
from fpfactory.models.common.fields import CELL_SIZE_PX
from fpfactory.models.common.generator import from_uint8
from fpfactory.models.common.random_streams import LATENT_DIM, LatentSampler, sample_standard_normal
from fpfactory.models.common.rendering_config import RenderingConfig
from fpfactory.models.rendering.canvas import Canvas
from fpfactory.models.rendering.impression import render_impression
from fpfactory.models.sensors.fitted_sensor import CellFeatures, FittedSensor
from fpfactory.models.sensors.measurement import measure_ridge_periods
from fpfactory.models.sensors.platen import compute_window_distance
from fpfactory.models.sensors.sensor_maps import decompose_platen
from fpfactory.models.sensors.texture_loss import compute_background_loss, compute_texture_loss, measure_feature_stds
from fpfactory.training.generator.measured_prints import MeasuredPrints, subsample_images
from fpfactory.training.generator.training_masters import TRAINING_MASTER_COUNT, get_master_layers, sample_master_layers
from fpfactory.training.learner import NamedTensors

_CROP_PX = 176
_CROP_OVERHANG_PX = 60  # brings the frame's edges into as many crops as its centre
_ZOOM_LIMITS = (0.75, 1.3)
_ROLL_STD_PX = 20
_PITCH_STD_PX = 25
_FEATURE_STD_PRINT_COUNT = 32


@functools.cache
def _measure_master_period(master_index: int, device: torch.device) -> Tensor:
    return measure_ridge_periods(get_master_layers(master_index, device)[:, 0].clamp(-1, 1))


def _sample_scaled_master(master_index: int, u: Tensor, v: Tensor, ridge_period: Tensor) -> Tensor:
    """Sample a master's layers at (`u`, `v`) from its centre.

    The master is scaled to a real print's `ridge_period`, so that the network need not hide the difference with noise.
    """
    zoom = (_measure_master_period(master_index, u.device) / ridge_period).clamp(*_ZOOM_LIMITS)
    return sample_master_layers(master_index, u * zoom, v * zoom)


class SensorFitObjective:
    """Computes the losses of the appearance network of `sensor`, on its `measured` prints."""

    def __init__(self, sensor: FittedSensor, measured: MeasuredPrints) -> None:
        prints = measured.images
        measurements = measured.measurements
        device = sensor.platen.device
        self._real_images = prints
        self._sensor = sensor
        self._print_parameters = measurements.print_parameters.to(device)
        self._ridge_periods = measurements.ridge_periods.to(device)
        self._feature_stds = measure_feature_stds(from_uint8(subsample_images(prints, _FEATURE_STD_PRINT_COUNT))).to(
            device
        )
        height, width = (min(_CROP_PX, side // CELL_SIZE_PX * CELL_SIZE_PX) for side in prints.shape[1:])
        self._crop_shape = (height, width)
        self._canvas = Canvas(RenderingConfig(width, height), device)

    def _sample_crop_corners(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return the top and the left of `count` crops, [count, 2]."""
        max_corner = np.subtract(self._real_images.shape[1:], self._crop_shape)
        return rng.integers(-_CROP_OVERHANG_PX, max_corner + _CROP_OVERHANG_PX + 1, (count, 2)).clip(0, max_corner)

    def _compute_cell_features(
        self, print_parameters: Tensor, corners: np.ndarray, platen_intensity: Tensor, z_app: Tensor
    ) -> CellFeatures:
        """Return the cells of the crops at `corners`, with a random part of the finger inside each measured outline."""
        centres = corners + (np.array(self._crop_shape) - self._real_images.shape[1:]) / 2
        centre_y, centre_x = torch.from_numpy(centres.T).float().to(self._canvas.device)[..., None, None]
        x, y = self._canvas.compute_cell_coordinates()
        x = x + centre_x
        y = y + centre_y
        outline = ContactOutline.from_parameters(print_parameters)
        window_distance = compute_window_distance(self._sensor.window, x, y)
        u, v = outline.to_local_coordinates(x, y)
        sampler = LatentSampler(z_app, *latent_layout.PLACEMENT_RANGE)
        return CellFeatures(
            contact=clip_contact_to_window(1 - outline.compute_normalized_radius(u, v), window_distance),
            finger_x=u + sampler.sample_normal(0, _ROLL_STD_PX),
            finger_y=v + sampler.sample_normal(FITTED_PITCH_MEAN_PX, _PITCH_STD_PX),
            platen_intensity=platen_intensity,
            window_distance=window_distance,
            platen_x=x * (2 / self._real_images.shape[2]),
            platen_y=y * (2 / self._real_images.shape[1]),
        )

    def compute_losses(self, batch_size: int, local_rows: slice, rng: np.random.Generator) -> NamedTensors:
        """Compute the losses on random crops.

        Args:
            batch_size: The number of crops over all workers.
            local_rows: This worker's slice of them.
            rng: The step's random stream.

        Returns:
            The losses "texture" and "layout", as means over this worker's crops.
        """
        sensor = self._sensor
        canvas = self._canvas
        print_indices = rng.integers(len(self._real_images), size=batch_size)[local_rows].tolist()
        corners = self._sample_crop_corners(batch_size, rng)[local_rows]
        master_indices = rng.integers(TRAINING_MASTER_COUNT, size=batch_size)[local_rows].tolist()
        z_app = sample_standard_normal(rng, batch_size, LATENT_DIM)[local_rows].to(canvas.device)

        height, width = self._crop_shape
        crops = [(slice(top, top + height), slice(left, left + width)) for top, left in corners.tolist()]
        real_pixels = [self._real_images[index][crop] for index, crop in zip(print_indices, crops, strict=True)]
        real = from_uint8(torch.stack(real_pixels).to(canvas.device))
        platen_intensity, fixed_pattern_noise = decompose_platen(torch.stack([sensor.platen[crop] for crop in crops]))
        print_parameters = self._print_parameters[print_indices]
        cells = self._compute_cell_features(print_parameters, corners, platen_intensity, z_app)

        u = canvas.resample_cells_to_raster(cells.finger_x)
        v = canvas.resample_cells_to_raster(cells.finger_y)
        periods = self._ridge_periods[print_indices]
        layers = torch.cat(list(map(_sample_scaled_master, master_indices, u, v, periods, strict=True)))
        relief = (sensor.compute_detail_weights(print_parameters)[:, None] @ layers.flatten(2)).view_as(real)

        noise_maps = sensor.sample_noise_maps(
            LatentSampler(z_app, *latent_layout.FITTED_APPEARANCE_RANGE),
            LatentSampler(z_app, *latent_layout.FITTED_NOISE_RANGE),
            canvas,
        )
        appearance = sensor.predict_appearance(print_parameters, cells, noise_maps)
        appearance = appearance._replace(fixed_pattern_noise=fixed_pattern_noise.split(1))
        fake = render_impression(relief, appearance, z_app, canvas)
        fake = fake + (fake.clamp(-1, 1) - fake).detach()  # sensors saturate; the gradient is straight-through
        contact = cells.contact
        position_maps = torch.stack([(contact * 4).clamp(-1.5, 1.5), contact * 2, platen_intensity * 3], dim=1)
        return {
            "texture": compute_texture_loss(fake, real, position_maps, self._feature_stds, rng),
            "layout": compute_background_loss(fake, real, F.relu(-contact * 5).clamp(max=1)),
        }
