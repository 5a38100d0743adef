"""A finger's ridge flow: its orientation field and ridge period."""

from typing import NamedTuple

import torch
from torch import Tensor

from fpfactory.models.common import latent_layout
from fpfactory.models.common.fields import compute_grid_coordinates, sample_noise_texture, sample_smooth_field
from fpfactory.models.common.random_streams import LatentSampler
from fpfactory.models.common.rendering_config import PATTERN_CLASSES
from fpfactory.models.finger.orientation_field import compute_orientation
from fpfactory.models.finger.orientation_parameters import sample_orientation_parameters
from fpfactory.models.finger.traits import FingerTraits

_SMOOTH_PERTURBATION = 0.04  # of the orientation, in radians
_SMOOTH_PERTURBATION_SIGMA_PX = 60
_RIPPLE_AMPLITUDE = 0.04  # in radians
_RIPPLE_SIGMA_PX = 20
_MODE_COUNT = 5
_CREASE_BELOW_BASELINE_PX = 35

# The period varies in its logarithm. It is shortest near the tip and longest near the joint's crease.
_MEDIAN_PERIOD_PX = 9.75
_LOG_PERIOD_STD = 0.1
_MAX_LOG_PERIOD_CHANGE = 0.22  # between fingers
_LOCAL_LOG_PERIOD_LIMITS = (-0.22, 0.3)
_VERTICAL_PERIOD_GAIN = (0.05, 0.28)
_GAIN_MIDPOINT_Y_PX = 70
_GAIN_TRANSITION_PX = 45
_GAIN_OFFSET = 0.3
_LATERAL_PERIOD_GAIN = 0.04
_LATERAL_REFERENCE_PX = 150
_PERIOD_NOISE_STD = 0.05
_PERIOD_RIPPLE_STD = 0.075
_PERIOD_SCALE_EXPONENT = 0.4  # the period is proportional to this power of the finger's scale


class RidgeFlow(NamedTuple):
    orientation: Tensor  # [N, rows, columns], in radians modulo pi
    period: Tensor  # [N, rows, columns], in pixels
    crease_y: Tensor  # [N, 1, 1], of the joint's crease


def _sample_side(sampler: LatentSampler, pattern: Tensor) -> Tensor:
    """Return [N, 1, 1]: 1 if the first delta is on the right, as in a left loop, and -1 for the mirror image."""
    pattern = pattern.view(-1, 1, 1)
    side = 2 * sampler.sample_bernoulli(0.5) - 1
    side = torch.where(pattern == PATTERN_CLASSES.index("left-loop"), 1.0, side)
    return torch.where(pattern == PATTERN_CLASSES.index("right-loop"), -1.0, side)


def sample_ridge_flow(z_id: Tensor, traits: FingerTraits, extent: tuple[int, int], cell_size_px: int) -> RidgeFlow:
    """Sample the flow on a grid of `cell_size_px` over `extent`, which is (height, width) in pixels."""
    sampler = LatentSampler(z_id, *latent_layout.RIDGE_FLOW_RANGE)
    sampler.sample_uniform()  # consumed by `sample_pattern`
    field = sample_orientation_parameters(sampler, traits.pattern)
    shape = (extent[0] // cell_size_px, extent[1] // cell_size_px)
    finger_scale = traits.finger_scale.view(-1, 1, 1)
    x, y = (axis / finger_scale for axis in compute_grid_coordinates(shape, extent[0], z_id.device))

    def sample_ripples() -> Tensor:
        return sample_noise_texture(sampler, _RIPPLE_SIGMA_PX / cell_size_px, shape)

    is_whorl = (traits.pattern == PATTERN_CLASSES.index("whorl")).view(-1, 1, 1)
    side = _sample_side(sampler, traits.pattern)
    orientation = side * compute_orientation(field, is_whorl, side * x, y)
    smooth_noise = sample_noise_texture(sampler, _SMOOTH_PERTURBATION_SIGMA_PX / cell_size_px, shape)
    orientation += _SMOOTH_PERTURBATION * smooth_noise
    orientation += _RIPPLE_AMPLITUDE * sample_ripples()

    vertical_profile = torch.sigmoid((y - _GAIN_MIDPOINT_Y_PX) / _GAIN_TRANSITION_PX) - _GAIN_OFFSET
    local_change = sampler.sample_uniform(*_VERTICAL_PERIOD_GAIN) * vertical_profile
    local_change = local_change + _LATERAL_PERIOD_GAIN * (x / _LATERAL_REFERENCE_PX).square()
    local_change += _PERIOD_NOISE_STD * sample_smooth_field(sampler, _MODE_COUNT, shape)
    local_change += _PERIOD_RIPPLE_STD * sample_ripples()
    limits = (-_MAX_LOG_PERIOD_CHANGE, _MAX_LOG_PERIOD_CHANGE)
    log_period = sampler.sample_normal(0, _LOG_PERIOD_STD).clamp(*limits) + local_change.clamp(
        *_LOCAL_LOG_PERIOD_LIMITS
    )
    period = log_period.exp() * _MEDIAN_PERIOD_PX * finger_scale**_PERIOD_SCALE_EXPONENT
    return RidgeFlow(orientation, period, (field.baseline_y + _CREASE_BELOW_BASELINE_PX) * finger_scale)
