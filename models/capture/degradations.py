"""Random degradations: the poor captures that a generator's normal range lacks.

Each one is a cause of false non-matches among real prints. `hardship` multiplies their probabilities, so 0 disables
them. They modify cell maps, so they are cheap.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fpfactory.models.common import latent_layout
from fpfactory.models.common.random_streams import LatentSampler
from fpfactory.models.common.rendering_config import RenderingConfig
from fpfactory.models.rendering.canvas import Canvas
from fpfactory.models.rendering.impression import AppearanceParameters

_MIN_SEVERITY = 0.3


class _Degradation(NamedTuple):
    probability: float  # at hardship 1
    max_severity: float = 1.0

    def sample_severity(self, sampler: LatentSampler, hardship: float) -> Tensor:
        return sampler.sample_severity(self.probability * hardship, _MIN_SEVERITY) * self.max_severity


_ROTATION = _Degradation(0.15, 0.45)
_ROLL_PX = _Degradation(0.06, 60)
_PITCH_PX = _Degradation(0.03, 65)
_CONTACT_SHRINKAGE = _Degradation(0.02, 0.22)
_DISTORTION_GAIN = _Degradation(0.05, 1.3)
_WET_SKIN = _Degradation(0.07)
_DRY_SKIN = _Degradation(0.28)
_SMUDGE = _Degradation(0.07)
_DIRT = _Degradation(0.3, 0.1)
_LOW_CONTRAST = _Degradation(0.25, 0.5)
_NOISE = _Degradation(0.3)
_DEFOCUS = _Degradation(0.3, 0.5)
_RULED_LINE = _Degradation(0.03)
_CARD_EDGE_PROBABILITY = 0.04

_FINE_SIGMA_CELLS = 0.6
_COARSE_SIGMA_CELLS = 2.5
_REGION_X_PX = (0, 35)  # mean and standard deviation
_REGION_Y_PX = (10, 55)
_REGION_RADIUS_PX = (45, 130)
_REGION_VERTICAL_DECAY = 0.6
_LINE_ANGLE_STD = 0.2
_LINE_DISTANCE_PX = (75, 170)
_LINE_WIDTH_PX = 3
_CARD_EDGE_WIDTH_PX = 4
_CARD_MARGIN_BRIGHTNESS = (0, 0.3)
_CARD_EDGE_PRESSURE_DROP = 4

# The change in pressure at severity 1: everywhere, in one region, and by coarse and fine noise.
_WET_GLOBAL = 0.2
_WET_REGIONAL = 0.9
_WET_COARSE = 0.25
_DRY_GLOBAL = 0.55
_DRY_REGIONAL = 0.25
_DRY_COARSE = 0.12
_DRY_FINE = 0.2

_DRY_SPECKLE = 0.2
_DRY_BLOTCH = 0.25
_NOISE_SPECKLE = 0.1
_NOISE_BLOTCH = 0.15
_SMUDGE_COARSE = 0.25
_SMUDGE_FINE = 0.15
_MAX_SMUDGE = 0.92
_DIRT_WHITE_NOISE = 0.6
_DIRT_FINE = 0.5
_DIRT_DARKENING = 0.8
_LOW_CONTRAST_INTENSITY = (0.1, 1)


class PosePerturbation(NamedTuple):
    """Additions to a normal placement. Each is [N, 1, 1], and is 0 for most impressions."""

    rotation: Tensor
    roll: Tensor  # towards the side of the finger
    pitch: Tensor  # towards its tip or joint
    contact_shrinkage: Tensor
    distortion_gain: Tensor  # the distortion is multiplied by 1 + this


class MoistureSeverity(NamedTuple):
    """Severities [N, 1, 1], of which at most one is not 0."""

    wet: Tensor
    dry: Tensor


def sample_pose_perturbation(z_app: Tensor, rendering: RenderingConfig) -> PosePerturbation:
    sampler = LatentSampler(z_app, *latent_layout.POSE_PERTURBATION_RANGE)
    signed = [
        degradation.sample_severity(sampler, rendering.hardship) * sampler.sample_normal(0, 1).sign()
        for degradation in (_ROTATION, _ROLL_PX, _PITCH_PX)
    ]
    unsigned = [
        degradation.sample_severity(sampler, rendering.hardship)
        for degradation in (_CONTACT_SHRINKAGE, _DISTORTION_GAIN)
    ]
    return PosePerturbation(*signed, *unsigned)


def _sample_region(sampler: LatentSampler, x: Tensor, y: Tensor) -> Tensor:
    """Sample a Gaussian blob with a peak of 1."""
    dx = x - sampler.sample_normal(*_REGION_X_PX)
    dy = y - sampler.sample_normal(*_REGION_Y_PX)
    divisor = -sampler.sample_uniform(*_REGION_RADIUS_PX).square()
    return (dx.square() / divisor).exp() * (_REGION_VERTICAL_DECAY * dy.square() / divisor).exp()


def _sample_line_distance(sampler: LatentSampler, x: Tensor, y: Tensor) -> Tensor:
    """Sample a line that is nearly parallel to a side of the frame, and return the signed distance beyond it."""
    angle = sampler.sample_normal(0, _LINE_ANGLE_STD) + (sampler.sample_uniform() * 4).floor() * (math.pi / 2)
    return y * angle.cos() - x * angle.sin() - sampler.sample_uniform(*_LINE_DISTANCE_PX)


def apply_degradations(
    appearance: AppearanceParameters,
    z_app: Tensor,
    canvas: Canvas,
    requested_moisture: MoistureSeverity | None,
    is_full_frame: Tensor,
) -> tuple[AppearanceParameters, MoistureSeverity]:
    """Add wet, dry or smudged skin, a dirty or low-contrast sensor, and a card's ruled line or edge.

    `requested_moisture` replaces the sampled moisture. No card edge cuts an impression whose `is_full_frame` is true.
    """
    sampler = LatentSampler(z_app, *latent_layout.DEGRADATION_RANGE)
    hardship = canvas.rendering.hardship
    x, y = canvas.compute_cell_coordinates()
    pressure, sharpness, foreground, background = appearance[:4]
    fine_noise = canvas.sample_noise_texture(sampler, _FINE_SIGMA_CELLS)
    coarse_noise = canvas.sample_noise_texture(sampler, _COARSE_SIGMA_CELLS)

    wet = _WET_SKIN.sample_severity(sampler, hardship)
    dry = _DRY_SKIN.sample_severity(sampler, hardship) * (wet == 0)
    wet, dry = requested_moisture or (wet, dry)
    region = _sample_region(sampler, x, y)
    pressure = (pressure + (wet * _WET_GLOBAL - dry * _DRY_GLOBAL)).addcmul_(fine_noise, dry, value=-_DRY_FINE)
    pressure = pressure.addcmul_(region, wet * _WET_REGIONAL + dry * _DRY_REGIONAL)
    pressure = pressure.addcmul_(coarse_noise, torch.addcmul(dry * -_DRY_COARSE, region, wet * _WET_COARSE))

    smudge = _SMUDGE.sample_severity(sampler, hardship)
    region = _sample_region(sampler, x, y)
    if smudge.any():
        smudge = (smudge * region * (1 + _SMUDGE_COARSE * coarse_noise)).clamp(0, _MAX_SMUDGE)
        coverage = torch.sigmoid(pressure * 2 + 0.5) * (1 + _SMUDGE_FINE * fine_noise)
        mean_intensity = torch.lerp(background, foreground, coverage)
        foreground = torch.lerp(foreground, mean_intensity, smudge)
        background = torch.lerp(background, mean_intensity, smudge)

    dirt = _DIRT.sample_severity(sampler, hardship)
    white_noise = canvas.sample_noise_texture(sampler, 0.0)
    dirt_map = torch.addcmul(dirt * -_DIRT_DARKENING, white_noise, dirt, value=_DIRT_WHITE_NOISE)
    dirt_map = dirt_map.addcmul_(fine_noise * canvas.sample_smooth_field(sampler, 3), dirt, value=_DIRT_FINE)
    contrast_loss = _LOW_CONTRAST.sample_severity(sampler, hardship)
    flat_intensity = sampler.sample_uniform(*_LOW_CONTRAST_INTENSITY)
    foreground = torch.lerp(foreground + dirt_map, flat_intensity, contrast_loss)
    background = torch.lerp(background + dirt_map, flat_intensity, contrast_loss)

    line_distance = _sample_line_distance(sampler, x, y)
    has_card_edge = sampler.sample_bernoulli(_CARD_EDGE_PROBABILITY * hardship) * ~is_full_frame
    line_darkness = _RULED_LINE.sample_severity(sampler, hardship)
    margin_brightness = sampler.sample_uniform(*_CARD_MARGIN_BRIGHTNESS)
    if has_card_edge.any():
        margin_mask = has_card_edge * (line_distance / _CARD_EDGE_WIDTH_PX).clamp(0, 1)
        margin_intensity = background.mean((1, 2), keepdim=True) + margin_brightness
        foreground = torch.lerp(foreground, margin_intensity, margin_mask)
        background = torch.lerp(background, margin_intensity, margin_mask)
        pressure = pressure - _CARD_EDGE_PRESSURE_DROP * margin_mask
    if line_darkness.any():
        line = line_darkness * (1.5 - line_distance.abs() / _LINE_WIDTH_PX).clamp(0, 1)
        foreground = foreground - line
        background = background - line

    noise = _NOISE.sample_severity(sampler, hardship)
    appearance = appearance._replace(
        pressure=pressure,
        sharpness=sharpness * (1 - _DEFOCUS.sample_severity(sampler, hardship)),
        foreground_intensity=foreground,
        background_intensity=background,
        speckle=appearance.speckle + _DRY_SPECKLE * dry + _NOISE_SPECKLE * noise,
        blotch=appearance.blotch + _DRY_BLOTCH * dry + _NOISE_BLOTCH * noise,
        mottle=appearance.mottle * (1 - contrast_loss),
    )
    return appearance, MoistureSeverity(wet, dry)
