"""The base class of generators that render master prints on sensors that were fitted to real prints."""

from typing import Any

import torch
from torch import Tensor, nn

from fpfactory.models.capture.capture_types import list_capture_masks, list_capture_types
from fpfactory.models.capture.conditions import CaptureConditions
from fpfactory.models.capture.contact_outline import ContactOutline
from fpfactory.models.capture.placement import SensorContact, sample_placement
from fpfactory.models.common import latent_layout
from fpfactory.models.common.random_streams import LatentSampler
from fpfactory.models.common.rendering_config import RenderingConfig
from fpfactory.models.rendering.canvas import Canvas
from fpfactory.models.rendering.impression import AppearanceParameters
from fpfactory.models.rendering.warping import FingerPlacement, WarpedMasters
from fpfactory.models.sensors.fitted_sensor import FittedSensor
from fpfactory.models.sensors.master_generator import MasterPrintGenerator
from fpfactory.models.sensors.sensor_maps import SensorMaps, build_sensor_maps

_TYPICAL_RELIEF = 0.65  # the height of a ridge above the skin's mean, and the depth of a valley below it


def _create_appearance_sampler(sensor: FittedSensor, z_id: Tensor, z_app: Tensor, rows: Tensor) -> LatentSampler:
    """Blend both latents for the impressions `rows`. As in the paper, only w_app keeps z_id out of the appearance."""
    columns = slice(*latent_layout.FITTED_APPEARANCE_RANGE)
    finger_indices = rows // z_app.shape[1]
    return LatentSampler(sensor.blend_latents(z_app.flatten(0, 1)[rows, columns], z_id[finger_indices, columns]))


def _merge_fixed_patterns(group_patterns: list[Tensor], batch_order: Tensor) -> Tensor | list[Tensor]:
    """Return `AppearanceParameters.fixed_pattern_noise` from the patterns [rows, H, W] of each sensor's group."""
    if batch_order.is_cuda:
        return torch.cat(group_patterns)[batch_order]
    views = [view for patterns in group_patterns for view in patterns.split(1)]
    return [views[index] for index in batch_order.tolist()]


class FittedSensorGenerator(MasterPrintGenerator):
    """Renders master prints on one or more fitted sensors.

    Args:
        size: The default frame: a side in pixels, or "WIDTHxHEIGHT".
        dpi: The resolution of that frame.
        sensors: Each sensor's `name`, `width`, `height` and `share` of the impressions.
        hardship: The default of `generate` for this model. The network does not use it.
    """

    sensor_class: type[FittedSensor]

    def __init__(self, size: int | str, dpi: int, sensors: list[dict[str, Any]], hardship: float) -> None:
        super().__init__(size, dpi)
        self.sensors: Any = nn.ModuleList(self.sensor_class(sensor["width"], sensor["height"]) for sensor in sensors)
        self.sensor_names = tuple(sensor["name"] for sensor in sensors)
        self._sensor_probabilities = tuple(sensor["share"] for sensor in sensors)

    def select_sensor_indices(self, z_app: Tensor, conditions: CaptureConditions) -> Tensor:
        """Return `conditions.sensor`, or where that is negative, an index sampled with the training data's shares."""
        sampler = LatentSampler(z_app, *latent_layout.SENSOR_SELECTION_RANGE)
        sampled_indices = sampler.sample_categorical(self._sensor_probabilities)
        return torch.where(conditions.sensor < 0, sampled_indices, conditions.sensor)

    def _group_by_sensor(
        self, z_app: Tensor, conditions: CaptureConditions
    ) -> tuple[list[tuple[FittedSensor, Tensor]], Tensor]:
        """Return each sensor in use with its rows, and the permutation from the concatenated groups to batch order."""
        sensor_indices = self.select_sensor_indices(z_app.flatten(0, 1), conditions.flatten_impressions())
        groups = [
            (self.sensors[index], (sensor_indices == index).nonzero().flatten())
            for index in sorted(set(sensor_indices.tolist()))
        ]
        return groups, torch.cat([rows for _, rows in groups]).argsort()

    def _get_sensor_maps(
        self, sensor: FittedSensor, canvas: Canvas, conditions: CaptureConditions, rows: Tensor
    ) -> SensorMaps:
        """Return the maps of the impressions `rows`. Only a larger frame or a full-frame type enlarges a platen."""
        has_full_frame_type = any(kind.is_full_frame for kind in list_capture_types(canvas.rendering).values())
        limits = sensor.platen.shape if has_full_frame_type else (self.height, self.width)
        zoom_y, zoom_x = (
            frame_side / platen_side if frame_side > limit + 1 else 1.0
            for frame_side, limit, platen_side in zip(canvas.extent, limits, sensor.platen.shape, strict=True)
        )
        maps = build_sensor_maps(sensor, canvas, zoom_y, zoom_x)
        for capture_type, mask in list_capture_masks(conditions.flatten_impressions(), canvas):
            if not capture_type.uses_platen:
                maps = maps.remove_platen(~mask[rows])
        return maps

    def sample_sensor_contact(
        self, z_id: Tensor, z_app: Tensor, conditions: CaptureConditions, canvas: Canvas
    ) -> SensorContact:
        """Sample the contact outline and the skin detail weights of the impressions [F, I]."""
        groups, batch_order = self._group_by_sensor(z_app, conditions)
        group_results = []
        for sensor, rows in groups:
            parameters = sensor.sample_print_parameters(_create_appearance_sampler(sensor, z_id, z_app, rows))
            detail_weights = sensor.compute_detail_weights(parameters)
            for column, frame_side, platen_side in zip((1, 0), canvas.extent, sensor.platen.shape, strict=True):
                parameters[:, column] *= min(1, frame_side / platen_side)  # keeps the finger within a smaller frame
            window_distance = self._get_sensor_maps(sensor, canvas, conditions, rows).window_distance
            magnification = sensor.sample_magnification(z_app.flatten(0, 1)[rows])
            group_results.append((parameters, window_distance.expand(len(rows), -1, -1), detail_weights, magnification))
        parameters, *other_fields = (torch.cat(tensors)[batch_order] for tensors in zip(*group_results, strict=True))
        return SensorContact(ContactOutline.from_parameters(parameters), *other_fields)

    def _predict_appearance(
        self, placement: FingerPlacement, canvas: Canvas, z_id: Tensor, z_app: Tensor, conditions: CaptureConditions
    ) -> AppearanceParameters:
        groups, batch_order = self._group_by_sensor(z_app, conditions)
        appearances = []
        fixed_patterns: list[Tensor] = []
        for sensor, rows in groups:
            maps = self._get_sensor_maps(sensor, canvas, conditions, rows)
            cells = maps.to_cell_features(placement.contact[rows], *placement.warp[rows].unbind(1))
            sampler = _create_appearance_sampler(sensor, z_id, z_app, rows)
            parameters = sensor.sample_print_parameters(sampler)
            texture_sampler = LatentSampler(z_app.flatten(0, 1)[rows], *latent_layout.FITTED_NOISE_RANGE)
            noise_maps = sensor.sample_noise_maps(sampler, texture_sampler, canvas)
            appearances.append(sensor.predict_appearance(parameters, cells, noise_maps))
            fixed_patterns.append(maps.fixed_pattern_noise.expand(len(rows), -1, -1))
        fields: list[Any] = [
            None if tensors[0] is None else torch.cat(tensors)[batch_order]
            for tensors in zip(*appearances, strict=True)
        ]
        fixed_pattern_noise = _merge_fixed_patterns(fixed_patterns, batch_order)
        return AppearanceParameters(*fields)._replace(fixed_pattern_noise=fixed_pattern_noise)

    def compute_appearance(
        self, warped: WarpedMasters, z_id: Tensor, z_app: Tensor, conditions: CaptureConditions
    ) -> AppearanceParameters:
        """Predict the appearance of the impressions [F, I] on their sensors, in float32."""
        with torch.autocast(z_app.device.type, enabled=False):
            return self._predict_appearance(warped.placement, warped.canvas, z_id, z_app, conditions)

    def predict_mean_intensity(
        self, z_id: Tensor, z_app: Tensor, conditions: CaptureConditions, rendering: RenderingConfig
    ) -> Tensor:
        """Predict the mean intensity of each cell, which needs no master print.

        Args:
            z_id: Identity latents [F, LATENT_DIM].
            z_app: Appearance latents [F, I, LATENT_DIM].
            conditions: The conditions of the impressions [F, I].
            rendering: The frame.

        Returns:
            Intensities [F × I, rows, columns].
        """
        canvas = Canvas(rendering, z_app.device)
        contact = self.sample_sensor_contact(z_id, z_app, conditions, canvas)
        finger_scale = z_app.new_ones(1, 1, 1)
        placement = sample_placement(
            z_app.flatten(0, 1), conditions.flatten_impressions(), finger_scale, canvas, contact
        )
        appearance = self._predict_appearance(placement, canvas, z_id, z_app, conditions)
        return (appearance.compute_intensity(_TYPICAL_RELIEF) + appearance.compute_intensity(-_TYPICAL_RELIEF)) / 2
