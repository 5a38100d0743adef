"""The objective of a sensor's appearance network: its maps must be distributed like those of each real print."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.capture.contact_outline import ContactOutline
from fpfactory.models.capture.placement import FITTED_PITCH_MEAN_PX, clip_contact_to_window
from fpfactory.models.cgan.appearance_maps import MAP_CELL_RATIO, clamp_appearance_maps
from fpfactory.models.cgan.losses import compute_map_loss, extract_map_features
from fpfactory.models.cgan.sensor import CganSensor
from fpfactory.models.common import latent_layout
from fpfactory.models.common.random_streams import LATENT_DIM, LatentSampler, sample_standard_normal
from fpfactory.training.cgan.prints import CganPrints

_POSITION_SCALE_PX = 150
_MAX_OVERSHOOT = 0.15  # beyond its limits a map has no gradient, so a larger overshoot is penalized
_STATISTICS_PRINT_COUNT = 64


class AppearanceObjective:
    def __init__(self, sensor: CganSensor, prints: CganPrints) -> None:
        self._sensor = sensor
        self._prints = prints
        sample = prints.maps[:: max(1, len(prints.maps) // _STATISTICS_PRINT_COUNT)]
        self._feature_stds = (extract_map_features(sample).std((0, 2)) + 0.005).to(prints.canvas.device)

    def compute_loss(self, batch_size: int, rank_rows: slice, rng: np.random.Generator) -> Tensor:
        """Return the loss of the rows `rank_rows` of a random batch of whole prints."""
        prints = self._prints
        canvas = prints.canvas
        indices = torch.from_numpy(rng.integers(len(prints.maps), size=batch_size))[rank_rows]
        z_app = sample_standard_normal(rng, batch_size, LATENT_DIM)[rank_rows].to(canvas.device)
        parameters = prints.measured.measurements.print_parameters[indices].to(canvas.device)
        outline = ContactOutline.from_parameters(parameters)
        x, y = canvas.compute_cell_coordinates()
        u, v = outline.to_local_coordinates(x, y)
        contact = clip_contact_to_window(
            1 - outline.compute_normalized_radius(u, v), prints.sensor_maps.window_distance
        )
        cells = prints.sensor_maps.to_cell_features(contact, u, v + FITTED_PITCH_MEAN_PX)
        noise_maps = self._sensor.sample_noise_maps(
            LatentSampler(z_app, *latent_layout.FITTED_APPEARANCE_RANGE),
            LatentSampler(z_app, *latent_layout.FITTED_NOISE_RANGE),
            canvas,
        )
        unclamped_maps = self._sensor.predict_maps(parameters, cells, noise_maps)
        maps = clamp_appearance_maps(unclamped_maps)

        coordinates = [axis / _POSITION_SCALE_PX for axis in (u, v, x, y)]
        positions = [(contact * 4).clamp(-1.5, 1.5), contact * 2, cells.platen_intensity * 3, *coordinates]
        map_positions = torch.stack(torch.broadcast_tensors(*positions), dim=1)[..., ::MAP_CELL_RATIO, ::MAP_CELL_RATIO]
        real_features = extract_map_features(prints.maps[indices].to(canvas.device))
        distance = compute_map_loss(
            extract_map_features(maps),
            real_features,
            map_positions[..., :-1:2, :-1:2].flatten(2),
            self._feature_stds,
            rng,
        )
        return distance + F.relu((unclamped_maps - maps).abs() - _MAX_OVERSHOOT).mean()
