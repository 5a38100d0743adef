"""A sensor's real prints with the measurements that `cgan` trains on."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.cgan.appearance_maps import MAP_CELL_PX, compute_platen_detail, measure_appearance_maps
from fpfactory.models.cgan.magnification import estimate_log_scale, measure_log_periods
from fpfactory.models.cgan.sensor import CganSensor
from fpfactory.models.common.fields import upsample_cells
from fpfactory.models.common.generator import from_uint8
from fpfactory.models.common.random_streams import LATENT_DIM, create_rng, sample_standard_normal
from fpfactory.models.common.rendering_config import RenderingConfig
from fpfactory.models.finger.master import generate_master_prints
from fpfactory.models.rendering.canvas import Canvas
from fpfactory.models.sensors.sensor_maps import SensorMaps, build_sensor_maps
from fpfactory.training.generator.measured_prints import MeasuredPrints

_CHUNK_SIZE = 8
_REFERENCE_MASTER_COUNT = 64
_PLAIN_REGION = (slice(80, 416), slice(200, 440))  # of a master print, which a plain print typically shows
_SATURATION_QUANTILE = 0.001
_MIN_SATURATED_FRACTION = 0.004  # a level with fewer pixels is the tail of the histogram, not a limit


class CganPrints(NamedTuple):
    measured: MeasuredPrints
    canvas: Canvas  # of the sensor's whole frame
    sensor_maps: SensorMaps
    platen_detail: Tensor  # [1, rows, columns] over the canvas's cells
    maps: Tensor  # the `AppearanceMaps` of each print, on the CPU
    log_periods: Tensor  # [N, 2], along x and y


def measure_master_log_periods(ridges: Tensor) -> Tensor:
    """Apply `measure_log_periods` to the part of one master print's `ridges` [H, W] that a plain print shows."""
    region = ridges[_PLAIN_REGION].cpu()
    return measure_log_periods(region, torch.ones([side // MAP_CELL_PX for side in region.shape]))


@functools.cache
def _measure_reference_log_periods() -> Tensor:
    latents = sample_standard_normal(create_rng("reference masters"), _REFERENCE_MASTER_COUNT, 1, LATENT_DIM)
    return torch.stack([measure_master_log_periods(generate_master_prints(z_id).ridges[0]) for z_id in latents]).mean(0)


def measure_intensity_limits(images: Tensor) -> Tensor:
    """Return the intensities [2] at which uint8 `images` saturate, or -1 and 1 where they do not."""
    histogram = (
        torch.stack([torch.bincount(image.flatten(), minlength=256) for image in images]).sum(0) / images.numel()
    )
    quantiles = torch.tensor([_SATURATION_QUANTILE, 1 - _SATURATION_QUANTILE])
    levels = torch.searchsorted(histogram.cumsum(0), quantiles)
    return from_uint8(torch.where(histogram[levels] > _MIN_SATURATED_FRACTION, levels, torch.tensor([0, 255])))


def _pad_to_map_cells(images: Tensor) -> Tensor:
    return F.pad(images, (0, -images.shape[2] % MAP_CELL_PX, 0, -images.shape[1] % MAP_CELL_PX), mode="replicate")


def measure_cgan_prints(sensor: CganSensor, measured: MeasuredPrints) -> CganPrints:
    """Measure the prints' maps and periods, and set the saturation and the magnification of `sensor`."""
    height, width = measured.images.shape[1:]
    canvas = Canvas(RenderingConfig(width, height), sensor.platen.device)
    sensor_maps = build_sensor_maps(sensor, canvas, 1.0, 1.0)
    platen_detail = compute_platen_detail(sensor_maps.platen_intensity)
    fixed_detail = _pad_to_map_cells(upsample_cells(platen_detail) + sensor_maps.fixed_pattern_noise).cpu()
    contact_mask = measured.measurements.contact_mask
    chunks = zip(measured.images.split(_CHUNK_SIZE), contact_mask.split(_CHUNK_SIZE), strict=True)
    maps = [
        measure_appearance_maps(_pad_to_map_cells(from_uint8(images)) - fixed_detail, mask) for images, mask in chunks
    ]
    pairs = zip(measured.images, contact_mask, strict=True)
    log_periods = torch.stack([measure_log_periods(from_uint8(image), mask.float()) for image, mask in pairs])

    mean, std = estimate_log_scale(log_periods - _measure_reference_log_periods(), measured.finger_keys)
    sensor.log_scale_mean.copy_(mean)
    sensor.log_scale_std.copy_(std)
    sensor.intensity_limits.copy_(measure_intensity_limits(measured.images))
    return CganPrints(measured, canvas, sensor_maps, platen_detail, torch.cat(maps), log_periods)
