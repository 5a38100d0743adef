"""The objective of a sensor's texture network.

Each real crop is paired with a generated crop that has its appearance maps and a synthetic master print's ridges.
The generator therefore never receives a real ridge.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.capture.contact_outline import ContactOutline
from fpfactory.models.capture.placement import FITTED_PITCH_MEAN_PX
from fpfactory.models.cgan import losses
from fpfactory.models.cgan.appearance_maps import MAP_CELL_PX, AppearanceMaps, expand_to_canvas_cells
from fpfactory.models.cgan.discriminator import TextureDiscriminator
from fpfactory.models.cgan.generator import SKIN_NOISE_LAYER
from fpfactory.models.cgan.sensor import CganSensor, encode_condition
from fpfactory.models.common import distributed
from fpfactory.models.common.contrastive_losses import LatentBatch
from fpfactory.models.common.fields import CELL_SIZE_PX, upsample_cells
from fpfactory.models.common.generator import from_uint8
from fpfactory.models.common.image_ops import upsample_maps
from fpfactory.models.common.random_streams import LatentSampler
from fpfactory.models.common.rendering_config import RenderingConfig
from fpfactory.models.rendering.canvas import Canvas
from fpfactory.models.rendering.impression import AppearanceParameters
from fpfactory.training.cgan.prints import CganPrints, measure_master_log_periods
from fpfactory.training.generator.training_masters import TRAINING_MASTER_COUNT, get_master_layers, sample_master_layers
from fpfactory.training.learner import NamedTensors

_CROP_PX = 72
_MARGIN_PX = 8  # the discriminator sees a crop less this, at a random offset that hides the network's padding
_TEXTURED_RANGE = 0.3  # crops with a smaller intensity range are sampled less often
_MIN_CROP_WEIGHT = 0.08
_MASTER_OFFSET_STD_PX = 22
_ZOOM_LIMITS = (0.65, 1.4)
_RANGE_FLOOR = 0.1  # added to an intensity range that divides
_MAX_UNSATURATED_INTENSITY = 1.3  # a saturated pixel has no gradient, so a larger intensity is penalized
_SPECTRUM_WEIGHT = 3
_LOSS_WEIGHTS = {"features": 4, "histograms": 8, "intensity": 2, "ridges": 6, "checkerboard": 30, "overflow": 5}


class _CropBatch(NamedTuple):
    real: Tensor  # [N, side, side]
    appearance: AppearanceParameters
    maps: AppearanceMaps  # over the crops' cells
    layers: Tensor  # of the master print under each crop, [N, layers, side, side]
    layer_weights: Tensor


class TextureLosses(NamedTuple):
    generator: NamedTensors  # means over this worker's crops
    discriminator: Tensor
    spectrum: Tensor  # this and the next are over all workers
    identity_distances: Tensor | None  # [B, B]


class TextureObjective:
    def __init__(self, sensor: CganSensor, discriminator: TextureDiscriminator, prints: CganPrints) -> None:
        self._sensor = sensor
        self._discriminator = discriminator
        self._prints = prints
        self._device = prints.canvas.device
        rows, columns = (side // MAP_CELL_PX for side in prints.measured.images.shape[1:])
        cell_count = min(_CROP_PX // MAP_CELL_PX, rows, columns)
        self._side = cell_count * MAP_CELL_PX
        self._canvas = Canvas(RenderingConfig(self._side, self._side), self._device)
        maps = AppearanceMaps(*prints.maps[..., :rows, :columns].unbind(1))
        cell_weights = maps.contact / 2 + (maps.intensity_range / _TEXTURED_RANGE).clamp(max=1).square()
        weights = F.avg_pool2d(cell_weights, cell_count, 1) + _MIN_CROP_WEIGHT
        self._crop_grid_shape = weights.shape
        self._cumulative_weights = weights.flatten().double().cumsum(0)
        layers = [get_master_layers(index, self._device)[0] for index in range(TRAINING_MASTER_COUNT)]
        self._master_log_periods = torch.stack([measure_master_log_periods(master[0]).mean() for master in layers])

    def _sample_master_layers(self, z_id: Tensor, print_indices: Tensor, tops: Tensor, lefts: Tensor) -> Tensor:
        """Sample a master print under each crop of this worker, at the real print's period.

        Crops with the same `z_id` get the same skin, which is that of the first of them.
        """
        sampler = LatentSampler(z_id)
        master_indices = sampler.sample_categorical((1 / TRAINING_MASTER_COUNT,) * TRAINING_MASTER_COUNT)
        height, width = self._prints.measured.images.shape[1:]
        pixels = torch.arange(self._side) + 0.5
        x = pixels.view(1, 1, -1) + (lefts - width / 2).view(-1, 1, 1)
        y = pixels.view(1, -1, 1) + (tops - height / 2).view(-1, 1, 1)
        log_scale = self._sensor.log_scale_mean.cpu()
        aspect = ((log_scale[0] - log_scale[1]) / 2).exp()
        outline = ContactOutline.from_parameters(self._prints.measured.measurements.print_parameters[print_indices])
        outline = outline._replace(x=outline.x / aspect, y=outline.y * aspect)
        u, v = outline.to_local_coordinates(x / aspect, y * aspect)
        log_zoom = self._master_log_periods[master_indices] - self._prints.log_periods[print_indices].mean(1)
        zoom = log_zoom.exp().clamp(*_ZOOM_LIMITS).view(-1, 1, 1)
        u = (u * zoom + sampler.sample_normal(0, _MASTER_OFFSET_STD_PX)).to(self._device)
        v = (v * zoom + sampler.sample_normal(FITTED_PITCH_MEAN_PX, _MASTER_OFFSET_STD_PX)).to(self._device)
        source_rows = (z_id[:, None] == z_id).all(2).byte().argmax(1)[distributed.get_rank_slice(len(z_id))]
        return torch.cat([sample_master_layers(int(master_indices[row]), u[row], v[row]) for row in source_rows])

    def _sample_crops(self, latents: LatentBatch) -> _CropBatch:
        """Select each real crop by z_app, and the skin under it by z_id."""
        prints = self._prints
        quantiles = torch.special.ndtr(latents.z_app[:, 0].double()) * self._cumulative_weights[-1]
        flat_indices = torch.searchsorted(self._cumulative_weights[:-1], quantiles)
        print_indices, rows, columns = torch.unravel_index(flat_indices, self._crop_grid_shape)
        tops = rows * MAP_CELL_PX
        lefts = columns * MAP_CELL_PX
        rank_rows = distributed.get_rank_slice(len(flat_indices))
        corners = list(zip(*(values[rank_rows].tolist() for values in (print_indices, tops, lefts)), strict=True))

        def crop_map(values: Tensor, top: int, left: int, step_px: int) -> Tensor:
            size = self._side // step_px
            return values.narrow(-2, top // step_px, size).narrow(-1, left // step_px, size)

        real = [crop_map(prints.measured.images[index], top, left, 1) for index, top, left in corners]
        coarse_maps = [crop_map(prints.maps[index], top, left, MAP_CELL_PX) for index, top, left in corners]
        platen_detail = [crop_map(prints.platen_detail, top, left, CELL_SIZE_PX) for _, top, left in corners]
        patterns = [crop_map(prints.sensor_maps.fixed_pattern_noise, top, left, 1) for _, top, left in corners]
        maps = expand_to_canvas_cells(torch.stack(coarse_maps).to(self._device), self._canvas.grid_shape)
        parameters = prints.measured.measurements.print_parameters[print_indices[rank_rows]].to(self._device)
        appearance = self._sensor.build_appearance(parameters, maps, torch.cat(platen_detail))
        return _CropBatch(
            real=from_uint8(torch.stack(real).to(self._device)),
            appearance=appearance._replace(fixed_pattern_noise=patterns),
            maps=AppearanceMaps(*maps.unbind(1)),
            layers=self._sample_master_layers(latents.z_id, print_indices, tops, lefts),
            layer_weights=self._sensor.compute_detail_weights(parameters),
        )

    def _compute_adversarial_losses(
        self, generated: Tensor, crops: _CropBatch, rng: np.random.Generator
    ) -> tuple[NamedTensors, Tensor]:
        top, left = rng.integers(2, _MARGIN_PX - 1, size=2).tolist()
        view = (slice(None), slice(top, top + self._side - _MARGIN_PX), slice(left, left + self._side - _MARGIN_PX))
        mean_intensity = crops.maps.mean_intensity.mean((1, 2), keepdim=True)
        gain = (crops.maps.intensity_range + _RANGE_FLOOR).rsqrt().mean((1, 2), keepdim=True)
        condition = encode_condition(crops.appearance).mean((1, 2))
        real_output = self._discriminator(crops.real[view], mean_intensity, gain, condition)
        generated_output = self._discriminator(generated[view], mean_intensity, gain, condition)
        real_logits = [logits.detach() for logits in real_output.logits]
        generator_losses = {
            "adversarial": losses.compute_relativistic_loss(generated_output.logits, real_logits),
            "features": losses.compute_feature_matching_loss(generated_output, real_output),
            "histograms": losses.compute_histogram_loss(generated[view], crops.real[view], gain),
        }
        return generator_losses, losses.compute_relativistic_loss(real_output.logits, generated_output.logits)

    def _compute_spectrum_loss(self, generated: Tensor, crops: _CropBatch) -> Tensor:
        view = (slice(None), *[slice(_MARGIN_PX // 2, -_MARGIN_PX // 2)] * 2)
        differences = losses.compute_log_spectra(generated[view]) - losses.compute_log_spectra(crops.real[view])
        log_ranges = (crops.maps.intensity_range.mean((1, 2)) + _RANGE_FLOOR).log()
        return _SPECTRUM_WEIGHT * losses.compute_spectrum_loss(
            *map(distributed.gather_across_ranks, (differences, log_ranges))
        )

    def compute_losses(
        self, latents: LatentBatch, is_paired: bool, autocast: torch.autocast, rng: np.random.Generator
    ) -> TextureLosses:
        """Render this worker's rows of a batch of crops, and score them.

        Args:
            latents: The whole batch's latents, on the CPU.
            is_paired: Whether some rows share a latent, in which case the identity distances are computed.
            autocast: The context in which the networks run.
            rng: The step's random generator.
        """
        crops = self._sample_crops(latents)
        relief = (crops.layer_weights[:, None] @ crops.layers.flatten(2)).view_as(crops.real)
        z_app = latents.z_app[distributed.get_rank_slice(len(latents.z_app))].to(self._device)
        with autocast:
            skin_noise = crops.layers[:, SKIN_NOISE_LAYER]
            unsaturated = self._sensor.render_texture(relief, skin_noise, crops.appearance, z_app, self._canvas)
            generated = self._sensor.apply_saturation(unsaturated)
            quantized = ((generated + 1) * 127.5).round() / 127.5 - 1
            generated = generated + (quantized - generated).detach()
            terms, discriminator_loss = self._compute_adversarial_losses(generated, crops, rng)

        intensity_range = upsample_cells(crops.maps.intensity_range)
        contact = upsample_maps(crops.maps.contact, CELL_SIZE_PX // 2)
        coherence = upsample_maps(crops.maps.coherence, CELL_SIZE_PX // 2)
        generated_band = losses.extract_ridge_band(generated)
        master_band = losses.extract_ridge_band(-crops.layers[:, 0].clamp(-1, 1) * intensity_range)
        terms |= {
            "intensity": losses.compute_intensity_loss(
                (generated - crops.real) * (intensity_range + _RANGE_FLOOR).rsqrt()
            ),
            "ridges": losses.compute_ridge_loss(generated_band, master_band, contact, coherence),
            "checkerboard": losses.compute_checkerboard_loss(generated / (intensity_range + _RANGE_FLOOR)),
            "overflow": F.relu(unsaturated.abs() - _MAX_UNSATURATED_INTENSITY).mean(),
        }
        distances = None
        if is_paired:
            is_same_finger = (latents.z_id[:, None] == latents.z_id).all(2).to(self._device)
            bands, qualities = map(distributed.gather_across_ranks, (generated_band, contact * coherence))
            distances = losses.compute_identity_distances(bands, qualities, is_same_finger)
        weighted_terms = {name: loss * _LOSS_WEIGHTS.get(name, 1) for name, loss in terms.items()}
        return TextureLosses(
            weighted_terms, discriminator_loss, self._compute_spectrum_loss(generated, crops), distances
        )
