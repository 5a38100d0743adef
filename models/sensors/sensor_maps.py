"""A fitted sensor's platen and window, laid out on a canvas."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.capture.capture_types import list_capture_types
from fpfactory.models.common.fields import CELL_SIZE_PX, upsample_cells
from fpfactory.models.common.image_ops import resize_maps
from fpfactory.models.rendering.canvas import Canvas
from fpfactory.models.sensors.fitted_sensor import CellFeatures, FittedSensor
from fpfactory.models.sensors.platen import compute_window_distance

_UNBOUNDED_WINDOW_PX = 1000
_MAX_DETAILED_ZOOM = 1.25  # a platen that is enlarged more than this keeps only its broad shading
_SHADING_SIGMA_FRACTION = 0.25  # of each side of the frame
_WINDOW_MARGIN_PX = 16  # cells this close to the window's edge do not count towards the shading
_MIN_SHADING_WEIGHT = 1e-6  # avoids a division by 0 if the window is empty


def decompose_platen(platens: Tensor) -> tuple[Tensor, Tensor]:
    """Split `platens` [N, H, W] into the mean intensity of each cell and the residual fixed-pattern noise."""
    cell_intensity = F.avg_pool2d(platens, CELL_SIZE_PX)
    return cell_intensity, platens - upsample_cells(cell_intensity)


class SensorMaps(NamedTuple):
    """A sensor's constant maps on a canvas, each [1, ...]."""

    window_distance: Tensor  # of each cell inside the window, in pixels
    platen_intensity: Tensor  # of each cell
    fixed_pattern_noise: Tensor  # on the canvas's raster
    platen_x: Tensor  # this and the next are as in CellFeatures
    platen_y: Tensor

    def to_cell_features(self, contact: Tensor, finger_x: Tensor, finger_y: Tensor) -> CellFeatures:
        return CellFeatures(
            contact, finger_x, finger_y, self.platen_intensity, self.window_distance, self.platen_x, self.platen_y
        )

    def remove_platen(self, uses_platen: Tensor) -> SensorMaps:
        """Return maps [N, ...] that are uniform and have no window where `uses_platen` [N, 1, 1] is false."""
        return SensorMaps(
            window_distance=torch.where(uses_platen, self.window_distance, _UNBOUNDED_WINDOW_PX),
            platen_intensity=torch.where(uses_platen, self.platen_intensity, self.platen_intensity.median()),
            fixed_pattern_noise=self.fixed_pattern_noise * uses_platen,
            platen_x=self.platen_x * uses_platen,
            platen_y=self.platen_y * uses_platen,
        )


def _compute_shading_kernel(cell_count: int, device: torch.device) -> Tensor:
    positions = torch.linspace(0, 1 / _SHADING_SIGMA_FRACTION, cell_count, device=device)
    return torch.exp(-(positions[:, None] - positions).square() / 2)


def _reduce_to_shading(maps: SensorMaps) -> SensorMaps:
    """Return `maps` without marks or a window: the broad shading inside the window extends over the whole frame."""
    weight = (maps.window_distance > _WINDOW_MARGIN_PX) + _MIN_SHADING_WEIGHT
    row_kernel, column_kernel = (_compute_shading_kernel(count, weight.device) for count in weight.shape[1:])
    with torch.autocast(weight.device.type, enabled=False):
        weighted_sum, weight_sum = row_kernel @ torch.stack([maps.platen_intensity * weight, weight]) @ column_kernel
    uniform_maps = maps.remove_platen(weight.new_zeros(1, 1, 1, dtype=torch.bool))
    return uniform_maps._replace(platen_intensity=weighted_sum / weight_sum)


@functools.lru_cache(64)
@torch.inference_mode(False)  # training uses the cached tensors too
def build_sensor_maps(sensor: FittedSensor, canvas: Canvas, zoom_y: float, zoom_x: float) -> SensorMaps:
    """Scale the platen by `zoom_y` and `zoom_x`, and centre it in the frame of `canvas`.

    A platen that is enlarged for a full-frame capture type, or by more than `_MAX_DETAILED_ZOOM`, stands for a larger
    sensor. It loses its marks and its window, which would be magnified and would lie inside the prints.
    """
    x, y = canvas.compute_cell_coordinates()
    height, width = sensor.platen.shape
    platen = resize_maps(sensor.platen[None], (round(height * zoom_y), round(width * zoom_x)))
    padding: list[int] = []
    for frame_side, platen_side, cell_count in zip(canvas.extent, platen.shape[1:], canvas.grid_shape, strict=True):
        leading = int((round(frame_side) - platen_side) / 2)
        padding = [leading, cell_count * CELL_SIZE_PX - platen_side - leading, *padding]
    cell_intensity, fixed_pattern_noise = decompose_platen(F.pad(platen, padding, mode="replicate"))
    maps = SensorMaps(
        window_distance=compute_window_distance(sensor.window, x / zoom_x, y / zoom_y),
        platen_intensity=cell_intensity,
        fixed_pattern_noise=canvas.resample_pixels_to_raster(fixed_pattern_noise),
        platen_x=(x * (2 / (zoom_x * width))).expand_as(cell_intensity),
        platen_y=(y * (2 / (zoom_y * height))).expand_as(cell_intensity),
    )
    has_full_frame_type = any(kind.is_full_frame for kind in list_capture_types(canvas.rendering).values())
    max_zoom = 1 if has_full_frame_type else _MAX_DETAILED_ZOOM
    return _reduce_to_shading(maps) if max(zoom_y, zoom_x) > max_zoom else maps
