"""The `procedural` generator: one of four sensor types and a skin moisture, sampled with no trained weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from fpfactory.models.capture.conditions import CaptureConditions
from fpfactory.models.common import latent_layout
from fpfactory.models.common.random_streams import LatentSampler
from fpfactory.models.rendering.canvas import Canvas
from fpfactory.models.rendering.impression import AppearanceParameters
from fpfactory.models.rendering.warping import WarpedMasters
from fpfactory.models.sensors.master_generator import MasterPrintGenerator

ValueRange = tuple[float, float]


class _SensorType(NamedTuple):
    probability: float
    background_intensity: ValueRange
    foreground_intensity: ValueRange
    sharpness: ValueRange
    blur: ValueRange
    noise: ValueRange
    dirt: ValueRange


_SENSOR_TYPES = {
    "bright optical": _SensorType(0.42, (1.03, 1.2), (-1.0, -0.4), (3.0, 7.0), (0.2, 0.9), (0.0, 0.02), (0.0, 0.02)),
    "dim optical": _SensorType(0.2, (0.25, 0.9), (-1.0, -0.55), (2.2, 5.0), (0.5, 1.0), (0.015, 0.05), (0.02, 0.07)),
    "capacitive": _SensorType(0.24, (0.65, 1.05), (-0.9, -0.1), (2.5, 6.0), (0.0, 0.6), (0.02, 0.08), (0.01, 0.08)),
    "faint": _SensorType(0.14, (0.75, 1.0), (-0.3, 0.3), (1.4, 3.0), (0.6, 1.0), (0.005, 0.03), (0.01, 0.04)),
}

# The terms of the pressure.
_MOISTURE_STD = 0.36
_MOISTURE_FIELD_AMPLITUDE = (0.08, 0.28)
_MOISTURE_LIMITS = (-0.8, 0.85)
_DRYNESS_THRESHOLD = 0.15
_COARSE_SIGMA_CELLS = 3.0
_COARSE_AMPLITUDE = (0.03, 0.2)
_FINE_SIGMA_CELLS = 0.7
_FINE_AMPLITUDE = (0.04, 0.16)
_DRY_FINE_AMPLITUDE = 0.25
_SMUDGE_SIGMA_CELLS = 5.0
_SMUDGE_THRESHOLD = 1.4
_SMUDGE_STD = 0.9
_EDGE_WIDTH = (0.06, 0.3)  # in units of contact
_CONTACT_PRESSURE = 0.45
_EDGE_PRESSURE_DROP = 1.3
_MIN_PRESSURE = -8

# The terms of the intensities.
_DIRT_SIGMA_CELLS = 1.5
_DIRT_NOISE = 0.35
_VIGNETTING = 1.5
_OPACITY = 0.88
_OPACITY_PER_MOISTURE = 0.25
_OPACITY_PER_COARSE_NOISE = 0.35
_OPACITY_PER_FINE_NOISE = 0.25
_OPACITY_LIMITS = (0.2, 1.05)
_EDGE_OPACITY = 0.7
_VALLEY_OPACITY = 0.25
_VALLEY_OPACITY_PER_MOISTURE = 0.3
_SPECKLE = (0.04, 0.22)
_DRY_SPECKLE = 0.3
_BLOTCH = (0.03, 0.15)
_DRY_BLOTCH = 0.15
_MOTTLE = (0.02, 0.14)


def sample_procedural_appearance(z_app: Tensor, contact: Tensor, canvas: Canvas) -> AppearanceParameters:
    sampler = LatentSampler(z_app, *latent_layout.APPEARANCE_RANGE)
    sensor_index = sampler.sample_categorical(tuple(sensor.probability for sensor in _SENSOR_TYPES.values()))
    low, high = contact.new_tensor([sensor[1:] for sensor in _SENSOR_TYPES.values()])[sensor_index].unbind(-1)
    sensor_values = torch.lerp(low, high, sampler.sample_uniform_tensor(6))
    background, foreground, sharpness, blur, sensor_noise, dirt = sensor_values.T[..., None, None]

    moisture = sampler.sample_normal(0, _MOISTURE_STD)
    moisture = moisture + sampler.sample_uniform(*_MOISTURE_FIELD_AMPLITUDE) * canvas.sample_smooth_field(sampler, 6)
    dryness = (_DRYNESS_THRESHOLD - moisture.mean((1, 2), keepdim=True)).clamp(min=0)
    coarse_noise = canvas.sample_noise_texture(sampler, _COARSE_SIGMA_CELLS) * sampler.sample_uniform(
        *_COARSE_AMPLITUDE
    )
    fine_noise = canvas.sample_noise_texture(sampler, _FINE_SIGMA_CELLS)
    fine_noise = fine_noise * (sampler.sample_uniform(*_FINE_AMPLITUDE) + _DRY_FINE_AMPLITUDE * dryness)
    smudges = (canvas.sample_noise_texture(sampler, _SMUDGE_SIGMA_CELLS) - _SMUDGE_THRESHOLD).clamp(min=0)
    smudges = smudges * sampler.sample_normal(0, _SMUDGE_STD)
    edge_ramp = (contact / sampler.sample_uniform(*_EDGE_WIDTH)).clamp(max=1)
    pressure = moisture.clamp(*_MOISTURE_LIMITS) + coarse_noise + fine_noise + smudges + _CONTACT_PRESSURE * contact
    pressure = pressure - _EDGE_PRESSURE_DROP * (1 - edge_ramp).square()

    x, y = canvas.compute_cell_coordinates()
    height, width = canvas.extent
    shading = canvas.sample_smooth_field(sampler, 4)
    shading = shading + _DIRT_NOISE * canvas.sample_noise_texture(sampler, _DIRT_SIGMA_CELLS)
    background = background + dirt * (shading - _VIGNETTING * ((2 * x / width).square() + (2 * y / height).square()))
    opacity = _OPACITY + _OPACITY_PER_MOISTURE * moisture + _OPACITY_PER_COARSE_NOISE * coarse_noise
    opacity = opacity + _OPACITY_PER_FINE_NOISE * fine_noise
    opacity = opacity * (_EDGE_OPACITY + (1 - _EDGE_OPACITY) * edge_ramp.clamp(min=0))
    max_valley_opacity = (_VALLEY_OPACITY + _VALLEY_OPACITY_PER_MOISTURE * moisture).clamp(min=0)
    valley_opacity = sampler.sample_uniform() ** 2 * max_valley_opacity * edge_ramp.clamp(min=0)
    return AppearanceParameters(
        pressure=pressure.clamp(min=_MIN_PRESSURE),
        sharpness=sharpness.expand_as(contact),
        foreground_intensity=torch.lerp(background, foreground, opacity.clamp(*_OPACITY_LIMITS)),
        background_intensity=torch.lerp(background, foreground, valley_opacity),
        speckle=sampler.sample_uniform(*_SPECKLE) + _DRY_SPECKLE * dryness,
        blotch=sampler.sample_uniform(*_BLOTCH) + _DRY_BLOTCH * dryness,
        mottle=sampler.sample_uniform(*_MOTTLE),
        blur=blur,
        sensor_noise=sensor_noise,
    )


class ProceduralGenerator(MasterPrintGenerator):
    def compute_appearance(
        self, warped: WarpedMasters, z_id: Tensor, z_app: Tensor, conditions: CaptureConditions
    ) -> AppearanceParameters:
        with torch.autocast(z_app.device.type, enabled=False):
            return sample_procedural_appearance(z_app.flatten(0, 1), warped.contact, warped.canvas)
