"""How a finger meets the sensor: pose, skin distortion and the contact area."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fpfactory.models.capture.capture_types import PlainGeometry, compute_full_frame_mask, list_capture_masks
from fpfactory.models.capture.conditions import CaptureConditions
from fpfactory.models.capture.contact_outline import ContactOutline, rotate_coordinates
from fpfactory.models.capture.degradations import PosePerturbation, sample_pose_perturbation
from fpfactory.models.common import latent_layout
from fpfactory.models.common.random_streams import LatentSampler
from fpfactory.models.rendering.canvas import Canvas
from fpfactory.models.rendering.warping import FingerPlacement

_MODE_COUNT = 4

# The pose in the frame.
_OFFSET_STD_PX = 10
_ROTATION_STD = 0.16  # in radians
_RESIDUAL_ROTATION_FACTOR = 0.5  # the part of the rotation that a fitted outline does not reveal
_CONTACT_HALF_WIDTH_PX = 135  # a frame smaller than this and the next is shifted at random over the finger
_CONTACT_HALF_HEIGHT_PX = 160
_SMALL_FRAME_SHIFT = 0.65

# The procedural contact area is an oval that is rounder at the tip.
_LOG_SCALE_STD = 0.11
_LOG_SCALE_LIMITS = (-0.35, 0.2)
_HALF_WIDTH_PX = (112, 165)
_HALF_HEIGHT_PX = (165, 220)
_BASE_SQUARENESS = (0, 0.9)
_SQUARENESS_TRANSITION_PX = 40
_OUTLINE_NOISE = 0.045
_MIN_CONTACT = -0.5

# The window of a small sensor may clip it.
_UNCLIPPED_PROBABILITY = 0.65
_UNCLIPPED_MARGIN_PX = 400
_WINDOW_HALF_WIDTH_PX = (120, 160)
_WINDOW_HALF_HEIGHT_PX = (140, 195)
_WINDOW_EDGE_PX = 12

# Skin sticks at the centre of the contact area and slips towards its edge (Cappelli, Maio and Maltoni).
_STICKING_RADIUS = (0.4, 0.75)
_SLIP_STEEPNESS = 5
_TORSION_STD = 0.035
_SLIP_U_STD_PX = 4.5
_SLIP_V_STD_PX = 5.5
_ELASTIC_AMPLITUDE_PX = (1, 3.5)
_STRETCH_STD = 0.017

# The finger position at the centre of the contact area: the standard deviations of x and y, and the mean of y.
_PROCEDURAL_TILT_PX = (23, 32, -10)
FITTED_PITCH_MEAN_PX = -40
_FITTED_TILT_PX = (15, 21, FITTED_PITCH_MEAN_PX)  # a fitted outline already contains part of the tilt

# A fitted outline ends where the finger does.
_TIP_DISTANCE_PX = 274
_JOINT_DISTANCE_PX = 232
_FINGER_END_CURVATURE = 0.0008
_FINGER_EDGE_PX = 90


class SensorContact(NamedTuple):
    """How N impressions touch fitted sensors."""

    outline: ContactOutline
    window_distance: Tensor  # [N, rows, columns]: each cell's distance inside the sensor's window, in pixels
    detail_weights: Tensor  # [N, layers]: the weight of each layer of `build_skin_detail_layers`
    magnification: Tensor  # [N, 2], along the frame's x and y


def clip_contact_to_window(contact: Tensor, window_distance: Tensor) -> Tensor:
    return torch.minimum(contact, window_distance / _WINDOW_EDGE_PX).clamp(min=_MIN_CONTACT)


def _sample_pose(
    sampler: LatentSampler,
    conditions: CaptureConditions,
    canvas: Canvas,
    extra_rotation: Tensor,
    sensor_contact: SensorContact | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each cell's coordinates u across the contact area and v along it, and the rotation."""
    centre_x = sampler.sample_normal(0, _OFFSET_STD_PX)
    centre_y = sampler.sample_normal(0, _OFFSET_STD_PX)
    rotation = sampler.sample_heavy_tailed(_ROTATION_STD)
    if sensor_contact:
        is_full_frame = compute_full_frame_mask(conditions, canvas)
        centre_x = torch.where(is_full_frame, centre_x, sensor_contact.outline.x)
        centre_y = torch.where(is_full_frame, centre_y, sensor_contact.outline.y)
        rotation = sensor_contact.outline.rotation + rotation * _RESIDUAL_ROTATION_FACTOR
    rotation = rotation + extra_rotation
    for capture_type, mask in list_capture_masks(conditions, canvas):
        rotation = torch.where(mask, rotation * capture_type.rotation_factor, rotation)

    framing_sampler = LatentSampler(conditions.z_control, *latent_layout.FRAMING_RANGE)
    rotation_fraction = framing_sampler.sample_uniform(-1, 1)
    if canvas.rendering.rotation is not None:
        rotation = rotation_fraction * math.radians(canvas.rendering.rotation)
    height, width = canvas.extent
    shift_x = framing_sampler.sample_uniform(-1, 1) * max(0, _CONTACT_HALF_WIDTH_PX - width / 2) * _SMALL_FRAME_SHIFT
    shift_y = framing_sampler.sample_uniform(-1, 1) * max(0, _CONTACT_HALF_HEIGHT_PX - height / 2) * _SMALL_FRAME_SHIFT
    x, y = canvas.compute_cell_coordinates()
    return *rotate_coordinates(x - centre_x + shift_x, y - centre_y + shift_y, rotation), rotation


def _compute_oval_radius(u: Tensor, v: Tensor, half_width: Tensor, half_height: Tensor, squareness: Tensor) -> Tensor:
    horizontal = (u / half_width).square()
    vertical = (v / half_height).square()
    corner = squareness * torch.sigmoid(v / _SQUARENESS_TRANSITION_PX) * (horizontal * vertical).clamp(max=0.5)
    return (horizontal + vertical - corner).sqrt()


def _sample_window_distance(sampler: LatentSampler, canvas: Canvas) -> Tensor:
    margin = _UNCLIPPED_MARGIN_PX * sampler.sample_bernoulli(_UNCLIPPED_PROBABILITY)
    x, y = canvas.compute_cell_coordinates()
    distance_x = sampler.sample_uniform(*_WINDOW_HALF_WIDTH_PX) - x.abs()
    distance_y = sampler.sample_uniform(*_WINDOW_HALF_HEIGHT_PX) - y.abs()
    return torch.minimum(distance_x, distance_y) + margin


def _sample_distortion(
    sampler: LatentSampler, u: Tensor, v: Tensor, radius: Tensor, perturbation: PosePerturbation, canvas: Canvas
) -> tuple[Tensor, Tensor]:
    """Return the displacements of `u` and `v`."""
    slip = torch.sigmoid((radius - sampler.sample_uniform(*_STICKING_RADIUS)) * _SLIP_STEEPNESS)
    torsion = sampler.sample_heavy_tailed(_TORSION_STD)
    elastic_amplitude = sampler.sample_uniform(*_ELASTIC_AMPLITUDE_PX)
    du = slip * (sampler.sample_heavy_tailed(_SLIP_U_STD_PX) - torsion * v)
    du = du + elastic_amplitude * canvas.sample_smooth_field(sampler, _MODE_COUNT)
    dv = slip * (sampler.sample_heavy_tailed(_SLIP_V_STD_PX) + torsion * u)
    dv = dv + elastic_amplitude * canvas.sample_smooth_field(sampler, _MODE_COUNT)
    return du * (1 + perturbation.distortion_gain), dv * (1 + perturbation.distortion_gain)


def _remove_magnification(u: Tensor, v: Tensor, rotation: Tensor, magnification: Tensor) -> tuple[Tensor, Tensor]:
    """Convert `u` and `v` from the frame's pixels to the finger's. The sensor magnifies along the frame's axes."""
    x, y = rotate_coordinates(u, v, -rotation)
    magnification_x, magnification_y = magnification.T[..., None, None]
    return rotate_coordinates(x / magnification_x, y / magnification_y, rotation)


def _shift_onto_finger(finger_y: Tensor, is_touching: Tensor) -> Tensor:
    """Shift `finger_y` so that the contact area lies between the tip and the joint, or overhangs both equally."""
    tip_excess = torch.where(is_touching, -finger_y, 0).amax((1, 2), keepdim=True) - _TIP_DISTANCE_PX
    joint_excess = torch.where(is_touching, finger_y, 0).amax((1, 2), keepdim=True) - _JOINT_DISTANCE_PX
    shift = tip_excess.clamp(min=0) - joint_excess.clamp(min=0)
    return finger_y + torch.where(tip_excess + joint_excess > 0, (tip_excess - joint_excess) / 2, shift)


def _clip_contact_to_finger(contact: Tensor, warp: Tensor, finger_scale: Tensor) -> Tensor:
    outline_scale = finger_scale.clamp(max=1)
    x, y = warp.unbind(1)
    end_distance = torch.minimum(_TIP_DISTANCE_PX * outline_scale + y, _JOINT_DISTANCE_PX * outline_scale - y)
    return torch.minimum(contact, (end_distance - x.square() * _FINGER_END_CURVATURE) / _FINGER_EDGE_PX)


def sample_placement(
    z_app: Tensor,
    conditions: CaptureConditions,
    finger_scale: Tensor,
    canvas: Canvas,
    sensor_contact: SensorContact | None = None,
) -> FingerPlacement:
    """Sample the geometry of N impressions. `finger_scale` is [N, 1, 1]."""
    sampler = LatentSampler(z_app, *latent_layout.PLACEMENT_RANGE)
    perturbation = sample_pose_perturbation(z_app, canvas.rendering)
    u, v, rotation = _sample_pose(sampler, conditions, canvas, perturbation.rotation, sensor_contact)

    scale = sampler.sample_normal(0, _LOG_SCALE_STD).clamp(*_LOG_SCALE_LIMITS).exp()
    scale = scale * (1 - perturbation.contact_shrinkage) * finger_scale
    half_width = scale * sampler.sample_uniform(*_HALF_WIDTH_PX)
    half_height = scale * sampler.sample_uniform(*_HALF_HEIGHT_PX)
    squareness = sampler.sample_uniform(*_BASE_SQUARENESS)
    if sensor_contact:
        radius = sensor_contact.outline.compute_normalized_radius(u, v)
        radius = radius / ((1 - perturbation.contact_shrinkage) * finger_scale)
    else:
        radius = _compute_oval_radius(u, v, half_width, half_height, squareness)
    contact = 1 - radius * (1 + _OUTLINE_NOISE * canvas.sample_smooth_field(sampler, _MODE_COUNT))
    window_distance = sensor_contact.window_distance if sensor_contact else _sample_window_distance(sampler, canvas)
    contact = clip_contact_to_window(contact, window_distance)

    if sensor_contact:
        u, v = _remove_magnification(u, v, rotation, sensor_contact.magnification)
    du, dv = _sample_distortion(sampler, u, v, radius, perturbation, canvas)
    roll_std, pitch_std, pitch_mean = _FITTED_TILT_PX if sensor_contact else _PROCEDURAL_TILT_PX
    finger_x = u * sampler.sample_normal(1, _STRETCH_STD) + du + sampler.sample_heavy_tailed(roll_std)
    finger_y = v * sampler.sample_normal(1, _STRETCH_STD) + dv + sampler.sample_heavy_tailed(pitch_std) + pitch_mean
    if sensor_contact:
        finger_y = _shift_onto_finger(finger_y, contact > 0)
    warp = torch.stack([finger_x + perturbation.roll, finger_y + perturbation.pitch], dim=1)
    if sensor_contact:
        contact = _clip_contact_to_finger(contact, warp, finger_scale)

    plain = PlainGeometry(contact, warp, u, v, finger_scale)
    for capture_type, mask in list_capture_masks(conditions, canvas):
        type_contact, type_warp = capture_type.compute_geometry(plain, conditions.z_control, canvas)
        contact = torch.where(mask, type_contact, contact)
        warp = torch.where(mask[:, None], type_warp, warp)
    return FingerPlacement(contact.clamp(min=_MIN_CONTACT), warp, rotation)
