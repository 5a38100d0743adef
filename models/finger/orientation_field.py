"""The orientation field that a finger's parameters define. It is differentiable, so that it can be fitted."""

import torch
from torch import Tensor

from fpfactory.models.finger.orientation_parameters import RESIDUAL_KNOT_COUNT, OrientationFieldParameters

_SPIRAL_RADIUS_PX = 75
_MIN_SQUARED_DISTANCE = 1e-6  # avoids a division by 0 at a core

# Slopes are reduced in the lower corners, where ridges would otherwise converge on the poles of the arch field.
_CORNER_START_PX = 205
_CORNER_TRANSITION_PX = 25
_CORNER_HEIGHT_PX = 170
_CORNER_FLATTENING = 0.85

# The residual's knots are evenly spaced in asinh(offset / _KNOT_SCALE_PX): 0, 30, 76 and 161 px from the core.
_KNOT_SCALE_PX = 40
_KNOT_SPACING = 0.7
_RESIDUAL_EXTENT_PX = 160  # plain prints hold no data beyond it
_MAX_EXPONENT = 20  # denormal numbers are slow


def _compute_zero_pole_phasor(z: Tensor, core: Tensor, delta: Tensor, damping: Tensor | float = 0.0) -> Tensor:
    """Return the doubled orientation that a core and a delta induce at `z`, as a unit complex number.

    Their mirror images keep the flow horizontal at the baseline.
    """
    direct = (z - core) * (z - delta).conj() + damping
    mirrored = (z - core.conj()) * (z - delta.conj()).conj() + damping
    return torch.sgn(direct * mirrored)


def _compute_zero_pole_orientation(field: OrientationFieldParameters, is_whorl: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Evaluate a zero-pole field (Sherlock and Monro) on an arch (Huckemann et al.)."""
    height = field.baseline_y - y
    z = torch.complex(x + field.shear * (height - field.baseline_y), (height * field.vertical_scale).clamp(min=0))
    phasor = _compute_zero_pole_phasor(z, field.core, field.delta, field.singularity_damping)
    if is_whorl.any():
        centre_distance = (z - (field.core + field.second_core) / 2).abs()
        spiral_angle = field.spiral_angle * torch.exp(-(centre_distance / _SPIRAL_RADIUS_PX).square())
        second_phasor = _compute_zero_pole_phasor(z, field.second_core, field.second_delta)
        phasor = torch.where(is_whorl, phasor * second_phasor * torch.exp(1j * spiral_angle), phasor)
    limited_z = torch.complex(z.real / (1 + (z.real / field.arch_lateral_limit) ** 6) ** (1 / 6), z.imag)
    arch_phasor = torch.sgn(limited_z.square() - field.arch_half_width.square())
    angle = torch.angle(phasor * arch_phasor.square()) / 2
    core_distance = (z - field.core + field.steepness_offset).abs()
    slope_gain = 1 + field.steepness * torch.exp(-(core_distance / field.steepness_radius).square())
    corner_weight = torch.sigmoid((z.real.abs() - _CORNER_START_PX) / _CORNER_TRANSITION_PX)
    slope_gain = slope_gain * (1 - corner_weight * _CORNER_FLATTENING / (1 + (z.imag / _CORNER_HEIGHT_PX).square()))
    return torch.atan2(-angle.sin() * slope_gain / field.vertical_scale, angle.cos()) + field.tilt


def locate_singularity(field: OrientationFieldParameters, singularity: Tensor) -> tuple[Tensor, Tensor]:
    """Return x and y in pixels of `singularity`, which is a core or a delta of `field`."""
    y = field.baseline_y - singularity.imag / field.vertical_scale
    return singularity.real + field.shear * y, y


def _apply_hairpin(orientation: Tensor, dx: Tensor, dy: Tensor, strength: Tensor, radius: Tensor) -> Tensor:
    """Rotate `orientation` away from the radial direction, at the offsets `dx` and `dy` from a core.

    The parabolas of a zero-pole core become nested hairpins: semicircles above the core and parallel lines below it.
    Radial ridges are fixed points, so the correction follows the loop's axis.
    """
    squared_distance = dx.square() + dy.square() + _MIN_SQUARED_DISTANCE
    doubled = 2 * orientation
    sine = (doubled.sin() * (dx.square() - dy.square()) - doubled.cos() * (2 * dx * dy)) / squared_distance
    return orientation + strength * sine / (1 + squared_distance / radius.square())


def evaluate_knots(offsets: Tensor) -> Tensor:
    """Return the residual's basis [..., RESIDUAL_KNOT_COUNT] along one axis, at `offsets` in pixels from the core."""
    knots = torch.arange(RESIDUAL_KNOT_COUNT, device=offsets.device) - RESIDUAL_KNOT_COUNT // 2
    distances = (torch.asinh(offsets / _KNOT_SCALE_PX) / _KNOT_SPACING)[..., None] - knots
    envelope = 1 / (1 + (offsets[..., None] / _RESIDUAL_EXTENT_PX) ** 4)
    return torch.exp(-distances.square().clamp(max=_MAX_EXPONENT)) * envelope


def compute_orientation(field: OrientationFieldParameters, is_whorl: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return the orientation [N, rows, columns] in radians at `x` and `y`, which broadcast to that shape.

    The hairpins and the residual are continuous corrections, so they neither move nor add a core or a delta.
    """
    orientation = _compute_zero_pole_orientation(field, is_whorl, x, y)
    core_x, core_y = locate_singularity(field, field.core)
    second_x, second_y = locate_singularity(field, field.second_core)
    strength = field.hairpin_strength
    orientation = _apply_hairpin(orientation, x - core_x, y - core_y, strength, field.hairpin_radius)
    orientation = _apply_hairpin(orientation, x - second_x, y - second_y, strength * is_whorl, field.hairpin_radius)
    row_knots = evaluate_knots(y - core_y)
    row_weights = (row_knots.flatten(1, 2) @ field.residual_weights).view_as(row_knots)
    return orientation + (row_weights * evaluate_knots(x - core_x)).sum(3)
