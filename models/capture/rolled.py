"""A rolled print: an uneven outline from nail to nail, recorded as a sequence of vertical strips."""

import math

import torch
from torch import Tensor

from fpfactory.models.capture.capture_types import CaptureType, PlainGeometry
from fpfactory.models.common import latent_layout
from fpfactory.models.common.random_streams import LatentSampler
from fpfactory.models.rendering.canvas import Canvas
from fpfactory.models.rendering.impression import AppearanceParameters

# The outline is a superellipse. Its two sides are sampled separately, because a roll starts and stops unevenly.
_SIDE_DISTANCE_PX = (255, 310)
_TIP_DISTANCE_PX = (215, 275)
_JOINT_DISTANCE_PX = (205, 255)
_TIP_EXPONENT = (1.9, 4.2)
_JOINT_EXPONENT = (2.4, 5.0)
_INCOMPLETE_ROLL_PROBABILITY = 0.15  # for each side
_MIN_INCOMPLETE_ROLL_SEVERITY = 0.4
_INCOMPLETE_ROLL_PX = 90  # how much earlier the roll stops, at severity 1
_TAPER = (0.04, 0.1)  # this and the next are (mean, standard deviation); a positive taper narrows the tip
_SLANT = (0.0, 0.07)  # the finger moves up or down as it rolls
_TAPER_REFERENCE_PX = 250
_MAX_TAPER = 0.5
_OUTLINE_NOISE = 0.025
_STRIP_END_SIGMA_CELLS = 5.0  # each strip ends at its own height
_STRIP_END_NOISE = (0.01, 0.045)
_RAGGED_EDGE_SIGMA_CELLS = 2.5
_RAGGED_EDGE_NOISE = (0.004, 0.02)
_RAGGED_EDGE_EXPONENT = 4  # confines the noise to the edge
_EDGE_STEEPNESS = (1.7, 3.5)
_MAX_CONTACT = 0.8
_FINGER_JOINT_Y_PX = 232  # the master print has no ridges beyond this
_FINGER_EDGE_PX = 70

# Skin near the joint spreads at both ends of a roll, which flattens the ridges that converge there on the finger.
_FLARE = (0.05, 0.1)  # the relative displacement at _FLARE_REFERENCE_PX from the axis
_FLARE_REFERENCE_PX = 300
_FLARE_TRANSITION_PX = 70
_MAX_FLARE_GAIN = 1.5  # keeps the warp invertible in a large frame

_OFFSET_STD_PX = 5
_STRIP_WAVELENGTHS_PX = (900, 450, 260)  # over which the rolling speed and the slip vary
_STRIP_STRETCH_STDS_PX = (5, 2.2, 0.9)
_STRIP_SLIP_STDS_PX = (6, 2.5, 1.0)
_CURVATURE = (0.00012, 0.00006)  # mean and standard deviation; a finger tapers, so its roll curves towards the tip
_STRIP_PRESSURE_STD = 0.1
_STRIP_SIGMA_CELLS = 5.0
_PRESSURE_KNEE = 0.3  # the operator reduces any pressure above this
_PRESSURE_REDUCTION = 0.6


def _sample_contact(sampler: LatentSampler, u: Tensor, v: Tensor, canvas: Canvas) -> Tensor:
    """Return the contact at `u` across and `v` along a finger of average size."""
    is_left = u < 0

    def sample_each_side(value_range: tuple[float, float]) -> Tensor:
        return torch.where(is_left, sampler.sample_uniform(*value_range), sampler.sample_uniform(*value_range))

    left_severity, right_severity = [
        sampler.sample_severity(_INCOMPLETE_ROLL_PROBABILITY, _MIN_INCOMPLETE_ROLL_SEVERITY) for _ in range(2)
    ]
    severity = torch.where(is_left, left_severity, right_severity)
    side_distance = sample_each_side(_SIDE_DISTANCE_PX) - _INCOMPLETE_ROLL_PX * severity
    taper = (sampler.sample_normal(*_TAPER) * v / _TAPER_REFERENCE_PX).clamp(-_MAX_TAPER, _MAX_TAPER)
    horizontal = u.abs() / (side_distance * (1 + taper))

    v = v + sampler.sample_normal(*_SLANT) * u
    is_tip = v < 0
    end_distance = torch.where(
        is_tip, sampler.sample_uniform(*_TIP_DISTANCE_PX), sampler.sample_uniform(*_JOINT_DISTANCE_PX)
    )
    strip_noise = canvas.sample_noise_texture(sampler, _STRIP_END_SIGMA_CELLS)
    strip_noise = torch.where(is_tip, strip_noise[:, :1], strip_noise[:, -1:])
    vertical = v.abs() / end_distance * (1 + strip_noise * sampler.sample_uniform(*_STRIP_END_NOISE))

    exponent = torch.where(is_tip, sample_each_side(_TIP_EXPONENT), sample_each_side(_JOINT_EXPONENT))
    radius = (horizontal**exponent + vertical**exponent) ** (1 / exponent)
    radius = radius * (1 + _OUTLINE_NOISE * canvas.sample_smooth_field(sampler, 4))
    edge_noise = canvas.sample_noise_texture(sampler, _RAGGED_EDGE_SIGMA_CELLS)
    edge_noise = edge_noise * sampler.sample_uniform(*_RAGGED_EDGE_NOISE)
    radius = radius + edge_noise * radius.clamp(max=1) ** _RAGGED_EDGE_EXPONENT
    return torch.tanh((1 - radius) * sampler.sample_uniform(*_EDGE_STEEPNESS)) * _MAX_CONTACT


class RolledCapture(CaptureType):
    min_frame_size = (640, 576)
    rotation_factor = 0.22
    is_full_frame = True

    def compute_geometry(self, plain: PlainGeometry, z_control: Tensor, canvas: Canvas) -> tuple[Tensor, Tensor]:
        sampler = LatentSampler(z_control, *latent_layout.CAPTURE_GEOMETRY_RANGE)
        u = plain.u
        v = plain.v
        outline_scale = plain.finger_scale.clamp(max=1)
        contact = _sample_contact(sampler, u / outline_scale, v / outline_scale, canvas)

        def sample_displacement(stds: tuple[float, ...]) -> Tensor:
            waves = [
                torch.sin(u * (2 * math.pi / wavelength) + sampler.sample_uniform(0, 2 * math.pi))
                for wavelength in _STRIP_WAVELENGTHS_PX
            ]
            return sum((sampler.sample_normal(0, std) * wave for std, wave in zip(stds, waves, strict=True)), u * 0)

        curvature = sampler.sample_normal(*_CURVATURE)
        flare = (u / _FLARE_REFERENCE_PX).square().clamp(max=_MAX_FLARE_GAIN) * torch.sigmoid(v / _FLARE_TRANSITION_PX)
        flare = flare * sampler.sample_uniform(*_FLARE)
        finger_x = u * (1 - curvature * v - flare) + sample_displacement(_STRIP_STRETCH_STDS_PX)
        finger_x += sampler.sample_normal(0, _OFFSET_STD_PX)
        finger_y = v + curvature * u.square() / 2 + sample_displacement(_STRIP_SLIP_STDS_PX)
        finger_y += sampler.sample_normal(0, _OFFSET_STD_PX)
        contact = torch.minimum(contact, (_FINGER_JOINT_Y_PX * outline_scale - finger_y) / _FINGER_EDGE_PX)
        return contact, torch.stack([finger_x, finger_y], dim=1)

    def adjust_appearance(
        self, appearance: AppearanceParameters, z_control: Tensor, canvas: Canvas
    ) -> tuple[AppearanceParameters, None]:
        sampler = LatentSampler(z_control, *latent_layout.CAPTURE_APPEARANCE_RANGE)
        strip_pressure = canvas.sample_noise_texture(sampler, _STRIP_SIGMA_CELLS)[:, :1] * _STRIP_PRESSURE_STD
        reduction = _PRESSURE_REDUCTION * (appearance.pressure - _PRESSURE_KNEE).clamp(min=0)
        return appearance._replace(pressure=appearance.pressure + (strip_pressure - reduction)), None


CAPTURE_TYPE = RolledCapture()
