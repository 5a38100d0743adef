"""The skin conditions that the `skin` control requests."""

import math

import torch
from torch import Tensor

from fpfactory.models.capture.conditions import CaptureConditions
from fpfactory.models.capture.degradations import MoistureSeverity
from fpfactory.models.common import latent_layout
from fpfactory.models.common.image_ops import interpolate_images
from fpfactory.models.common.random_streams import LatentSampler
from fpfactory.models.common.rendering_config import SKIN_CONDITIONS
from fpfactory.models.rendering.canvas import Canvas
from fpfactory.models.rendering.impression import AppearanceParameters

_SEVERITY = (0.7, 1.15)  # 1 is the maximum of a random degradation
_NOISE_SIGMA_CELLS = 2.5

# Sweat fills the valleys in the whole contact area.
_WET_PRESSURE = 0.08
_WET_PRESSURE_NOISE = 0.15
_WET_VALLEY_FILL = 0.18
_WET_BLOTCH = 0.12

# Worn ridges are low, and cracks cross them.
_WORN_FLATNESS = 0.45
_WORN_FLATNESS_NOISE = 0.2
_MAX_FLATNESS = 0.9
_WORN_SPECKLE = 0.12
_WORN_BLOTCH = 0.25
_CRACK_SIGMA_CELLS = 5.0
_CRACK_WIDTH = 0.16
_CRACK_DEPTH = 1.5
_CRACK_ELONGATION = 4


def _sample_severity(conditions: CaptureConditions, skin_name: str) -> Tensor:
    severity = LatentSampler(conditions.z_control, *latent_layout.SKIN_CONDITION_RANGE).sample_uniform(*_SEVERITY)
    return severity * (conditions.skin == SKIN_CONDITIONS.index(skin_name)).view(-1, 1, 1)


def sample_requested_moisture(conditions: CaptureConditions) -> MoistureSeverity:
    return MoistureSeverity(_sample_severity(conditions, "wet"), _sample_severity(conditions, "dry"))


def apply_skin_conditions(
    appearance: AppearanceParameters, contact: Tensor, conditions: CaptureConditions, canvas: Canvas
) -> AppearanceParameters:
    """Apply the effects of wet and worn skin that `apply_degradations` does not."""
    sampler = LatentSampler(conditions.z_control, *latent_layout.SKIN_CONDITION_RANGE)
    sampler.sample_uniform()  # consumed by `_sample_severity`
    wet = _sample_severity(conditions, "wet")
    worn = _sample_severity(conditions, "worn")
    noise = canvas.sample_noise_texture(sampler, _NOISE_SIGMA_CELLS)
    contact_mask = (contact * 5).clamp(0, 1)

    valley_fill = (wet * _WET_VALLEY_FILL * (1 + noise / 3) * contact_mask).clamp(0, 1)
    wet_pressure = wet * contact_mask * (_WET_PRESSURE + _WET_PRESSURE_NOISE * noise)
    flatness = (worn * (_WORN_FLATNESS + _WORN_FLATNESS_NOISE * noise) * contact_mask).clamp(0, _MAX_FLATNESS)
    column_count = math.ceil(canvas.grid_shape[1] / _CRACK_ELONGATION)
    crack_field = canvas.sample_noise_texture(sampler, _CRACK_SIGMA_CELLS)[:, None, :, :column_count]
    crack_field = interpolate_images(crack_field, canvas.grid_shape)[:, 0]
    cracks = (1 - crack_field.abs() / _CRACK_WIDTH).clamp(min=0) * (1 + noise / 2).clamp(min=0) * contact_mask
    return appearance._replace(
        pressure=appearance.pressure + wet_pressure - worn * _CRACK_DEPTH * cracks,
        sharpness=appearance.sharpness * (1 - flatness),
        background_intensity=torch.lerp(appearance.background_intensity, appearance.foreground_intensity, valley_fill),
        speckle=appearance.speckle + _WORN_SPECKLE * worn,
        blotch=appearance.blotch + _WORN_BLOTCH * worn + _WET_BLOTCH * wet,
    )
