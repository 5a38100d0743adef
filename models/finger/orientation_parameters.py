"""The parameters of a finger's orientation field, and their distributions.

The constants here map z-scores to parameters. The z-scores of loops and whorls follow a joint Gaussian distribution
that `benchmarks.quality.fit_orientation` fits to NIST's MINEX III prints, and those of arches are independent.
Parameters describe a finger with its first delta on the right. Angles are radians.
"""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fpfactory.models.common.random_streams import LatentSampler
from fpfactory.models.common.rendering_config import PATTERN_CLASSES

DISTRIBUTION_PATH = Path(__file__).with_name("orientation_distribution.json")
SHAPE_SCORE_COUNT = 19  # the z-scores of all parameters but `residual_weights`
RESIDUAL_KNOT_COUNT = 7  # along each axis
RESIDUAL_WEIGHT_STD = 0.14  # in radians
SCORE_COUNT = SHAPE_SCORE_COUNT + RESIDUAL_KNOT_COUNT**2
FACTOR_COUNT = 56  # the rank of the z-scores' covariance


class _LogNormal(NamedTuple):
    median: float  # of loops and arches
    whorl_median: float
    log_std: float


class _DeltaOffset(NamedTuple):
    """The distribution of a delta's offset from its core."""

    min_distance_px: float
    distance_range_px: float
    angle_mean: float  # from straight down
    angle_std: float


_CORE_HEIGHT_PX = _LogNormal(203, 243, 0.14)
_VERTICAL_SCALE = _LogNormal(1.03, 0.83, 0.13)
_CORE_SEPARATION_PX = _LogNormal(52, 52, 0.5)
_ARCH_HALF_WIDTH_PX = _LogNormal(246, 347, 0.13)
_STEEPNESS = _LogNormal(1.8, 0.7, 0.42)
_STEEPNESS_RADIUS_PX = _LogNormal(129, 100, 0.18)
_HAIRPIN_RADIUS_PX = _LogNormal(80, 60, 0.3)
_MAX_Z_SCORE = 2

# Normal variables. A loop shifts the mean by the _LOOP value.
_CORE_X_STD_PX = 14
_LOOP_CORE_X_PX = 18
_SHEAR_STD = 0.09
_LOOP_SHEAR = 0.06
_TILT_STD = 0.05
_LOOP_TILT = 0.13
_LOOP_TILT_PER_SLANT = 0.045
_CORE_Y_STD_PX = 16
_CORE_ABOVE_CENTRE_PX = 32
_WHORL_CORE_ABOVE_CENTRE_PX = 45
_STEEPNESS_OFFSET_STD_PX = 22
_LOOP_STEEPNESS_OFFSET_PX = 31
_SECOND_CORE_ANGLE_STD = 0.55
_SPIRAL_ANGLE_STD = 0.35

# Uniform variables.
_HAIRPIN_STRENGTH = (0.1, 0.7)
_ARCH_DAMPING = (0.32, 0.9)  # times the squared core-to-delta distance; above 0.25 the two cancel
_SECOND_DELTA_DISTANCE_PX = (125, 240)
_SECOND_DELTA_ANGLE = (0.65, 1.1)

_WHORL_DELTA = _DeltaOffset(120, 120, 0.86, 0.16)
_LOOP_DELTA = _DeltaOffset(60, 150, 0.66, 0.1)  # shorter or more upright loops look like tented arches
_ARCH_DELTA = _DeltaOffset(55, 50, 0, 0.03)
_ARCH_LATERAL_LIMIT = 0.95  # times the arch's half width
_ARCH_SKEW_FACTOR = 0.3  # on the shear and tilt of an arch
_PLAIN_ARCH_DAMPING_FACTOR = 1.7  # this and the next keep a plain arch from looking tented
_PLAIN_ARCH_STEEPNESS_FACTOR = 0.45
_TENTED_ARCH_HAIRPIN_FACTOR = 0.3  # its ridges meet at an angle instead of recurving
_MAX_CORE_SEPARATION = 0.6  # times the distance to the nearer delta, which the second core would otherwise cancel
_DELTA_CLEARANCE_PX = 35  # above the baseline, where the flow is horizontal and a delta would vanish


class OrientationFieldParameters(NamedTuple):
    """Scalars are [N, 1, 1]. Complex ones lie in a plane whose real axis is the baseline, with the fingertip above."""

    baseline_y: Tensor  # the flow is horizontal below it
    vertical_scale: Tensor  # of that plane
    shear: Tensor
    core: Tensor
    delta: Tensor
    singularity_damping: Tensor  # enough of it cancels the core and the delta, which leaves a plain arch
    second_core: Tensor  # of a whorl
    second_delta: Tensor
    spiral_angle: Tensor
    arch_half_width: Tensor  # of the arch field that underlies every pattern
    arch_lateral_limit: Tensor  # the arch field is constant beyond it; ridges would fan out from its poles
    steepness: Tensor  # how vertical the ridges are around the core
    steepness_offset: Tensor
    steepness_radius: Tensor
    tilt: Tensor
    hairpin_strength: Tensor  # at 0.5 the ridges below a core are parallel; at 0 they diverge from it
    hairpin_radius: Tensor
    residual_weights: Tensor  # [N, RESIDUAL_KNOT_COUNT, RESIDUAL_KNOT_COUNT], of radial basis functions around the core


def _compute_downward_direction(angle: Tensor) -> Tensor:
    return -1j * torch.exp(1j * angle)


def _clamp_above_baseline(delta: Tensor, core: Tensor) -> Tensor:
    """Move `delta` towards `core` until it is _DELTA_CLEARANCE_PX above the baseline."""
    return core + (delta - core) * ((core.imag - _DELTA_CLEARANCE_PX) / (core - delta).imag).clamp(max=1)


def decode_orientation_parameters(scores: Tensor, pattern: Tensor, core_y_score: Tensor) -> OrientationFieldParameters:
    """Map z-scores [N, SCORE_COUNT] to parameters. `core_y_score` [N, 1, 1] only shifts the field vertically."""
    sampler = LatentSampler(scores)
    is_plain_arch, is_tented_arch, _, _, is_whorl = (
        (pattern == index).view(-1, 1, 1) for index in range(len(PATTERN_CLASSES))
    )
    is_arch = is_plain_arch | is_tented_arch

    def sample_log_normal(distribution: _LogNormal) -> Tensor:
        limit = _MAX_Z_SCORE * distribution.log_std
        factor = sampler.sample_normal(0, distribution.log_std).clamp(-limit, limit).exp()
        return torch.where(is_whorl, distribution.whorl_median, distribution.median) * factor

    def select_by_pattern(whorl_value: Tensor, arch_value: Tensor, loop_value: Tensor) -> Tensor:
        return torch.where(is_whorl, whorl_value, torch.where(is_arch, arch_value, loop_value))

    is_loop = ~(is_whorl | is_arch)
    core_height = sample_log_normal(_CORE_HEIGHT_PX)
    vertical_scale = sample_log_normal(_VERTICAL_SCALE)
    core_x = sampler.sample_normal(0, _CORE_X_STD_PX) + _LOOP_CORE_X_PX * is_loop
    core = torch.complex(core_x, core_height * vertical_scale)

    spacing = sampler.sample_uniform()
    slant = sampler.sample_normal(0, 1).clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE)
    offsets = (_WHORL_DELTA, _ARCH_DELTA, _LOOP_DELTA)
    distance = select_by_pattern(*(offset.min_distance_px + offset.distance_range_px * spacing for offset in offsets))
    delta_angle = select_by_pattern(*(offset.angle_mean + offset.angle_std * slant for offset in offsets))
    delta = _clamp_above_baseline(core + distance * _compute_downward_direction(delta_angle), core)

    core_above_centre = torch.where(is_whorl, _WHORL_CORE_ABOVE_CENTRE_PX, _CORE_ABOVE_CENTRE_PX)
    baseline_y = core_height - core_above_centre + _CORE_Y_STD_PX * core_y_score
    shear = sampler.sample_normal(0, _SHEAR_STD) - _LOOP_SHEAR * is_loop
    damping = is_plain_arch * distance.square() * sampler.sample_uniform(*_ARCH_DAMPING)

    core_separation = sample_log_normal(_CORE_SEPARATION_PX)
    second_core = core + core_separation * _compute_downward_direction(sampler.sample_normal(0, _SECOND_CORE_ANGLE_STD))
    second_distance = sampler.sample_uniform(*_SECOND_DELTA_DISTANCE_PX)
    second_direction = _compute_downward_direction(-sampler.sample_uniform(*_SECOND_DELTA_ANGLE))
    second_delta = _clamp_above_baseline(core + second_distance * second_direction, core)
    max_separation = _MAX_CORE_SEPARATION * torch.minimum((delta - core).abs(), (second_delta - core).abs())
    core_offset = second_core - core

    spiral_angle = sampler.sample_normal(0, _SPIRAL_ANGLE_STD)
    arch_half_width = sample_log_normal(_ARCH_HALF_WIDTH_PX)
    steepness = sample_log_normal(_STEEPNESS)
    steepness_offset = sampler.sample_normal(0, _STEEPNESS_OFFSET_STD_PX)
    steepness_radius = sample_log_normal(_STEEPNESS_RADIUS_PX)
    tilt = sampler.sample_normal(0, _TILT_STD) - is_loop * (_LOOP_TILT + _LOOP_TILT_PER_SLANT * slant)
    hairpin_strength = sampler.sample_uniform(*_HAIRPIN_STRENGTH) * ~is_plain_arch
    hairpin_strength = hairpin_strength * torch.where(is_tented_arch, _TENTED_ARCH_HAIRPIN_FACTOR, 1.0)
    hairpin_radius = sample_log_normal(_HAIRPIN_RADIUS_PX)
    residual_weights = RESIDUAL_WEIGHT_STD * sampler.sample_normal_tensor(RESIDUAL_KNOT_COUNT, RESIDUAL_KNOT_COUNT)
    skew_factor = torch.where(is_arch, _ARCH_SKEW_FACTOR, 1.0)
    return OrientationFieldParameters(
        baseline_y=baseline_y,
        vertical_scale=vertical_scale,
        shear=shear * skew_factor,
        core=core,
        delta=delta,
        singularity_damping=damping * _PLAIN_ARCH_DAMPING_FACTOR,
        second_core=core + core_offset * (max_separation / core_offset.abs()).clamp(max=1),
        second_delta=second_delta,
        spiral_angle=spiral_angle,
        arch_half_width=arch_half_width,
        arch_lateral_limit=_ARCH_LATERAL_LIMIT * arch_half_width,
        steepness=steepness * torch.where(is_plain_arch, _PLAIN_ARCH_STEEPNESS_FACTOR, 1.0),
        steepness_offset=-1j * (steepness_offset + torch.where(is_whorl, 0, _LOOP_STEEPNESS_OFFSET_PX)),
        steepness_radius=steepness_radius,
        tilt=tilt * skew_factor,
        hairpin_strength=hairpin_strength,
        hairpin_radius=hairpin_radius,
        residual_weights=residual_weights,
    )


@functools.cache
@torch.inference_mode(False)  # cached tensors are also used in training
def _load_score_distributions(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the means [classes, SCORE_COUNT] and the covariance factors [classes, FACTOR_COUNT, SCORE_COUNT]."""
    fitted = json.loads(DISTRIBUTION_PATH.read_text())
    means = torch.zeros(len(PATTERN_CLASSES), SCORE_COUNT)
    factors = torch.zeros(len(PATTERN_CLASSES), FACTOR_COUNT, SCORE_COUNT)
    for index, name in enumerate(PATTERN_CLASSES):
        family = name.rpartition("-")[2]
        if family == "arch":
            factors[index, :SHAPE_SCORE_COUNT] = torch.eye(SHAPE_SCORE_COUNT, SCORE_COUNT)
        else:
            means[index] = torch.tensor(fitted[family]["mean"])
            factors[index] = torch.tensor(fitted[family]["factors"])
    return means.to(device), factors.to(device)


def sample_orientation_parameters(sampler: LatentSampler, pattern: Tensor) -> OrientationFieldParameters:
    means, factors = _load_score_distributions(pattern.device)
    scores = means[pattern] + (sampler.sample_normal_tensor(FACTOR_COUNT, 1) * factors[pattern]).sum(1)
    return decode_orientation_parameters(scores, pattern, sampler.sample_normal(0, 1))
