"""The joint's crease, secondary creases and scars. Depths are in units of the ridges' amplitude."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fpfactory.models.common.fields import compute_grid_coordinates, sample_noise_texture
from fpfactory.models.common.random_streams import LatentSampler
from fpfactory.models.finger.spots import render_spots

_SAMPLE_SPACING_PX = 2  # of the depth map
_SPOTS_PER_GROOVE = 64
_CURVATURE_STD = 0.0012
_JITTER_SIGMA = 3.0
_JITTER_STD_PX = 0.7
_DEPTH_VARIATION = 0.2  # the relative standard deviation along a groove

_JOINT_DEPTH = 3
_JOINT_WIDTH_PX = (4, 10)

_MAX_CREASE_COUNT = 48
_COORDINATES_PER_CREASE = 9
_WEAR_EXPONENT = 2.5  # a higher exponent makes heavily creased fingers rarer
_CREASE_X_STD_PX = 110
_MAX_JOINT_DISTANCE_PX = 380
_JOINT_DISTANCE_EXPONENT = 1.4  # a higher exponent concentrates the creases at the joint
_CREASE_ANGLE_STD = 0.22
_VERTICAL_CREASE_PROBABILITY = 0.15
_CREASE_LENGTH_PX = (40, 200)  # this and the next two are the values at size 0 and at size 1
_CREASE_WIDTH_PX = (2.8, 4)
_CREASE_DEPTH = (1.2, 2.6)
_CREASE_SIZE_EXPONENT = 2  # a higher exponent makes large creases rarer
_SIZE_NOISE_WEIGHT = 0.4  # how much of a crease's width and depth is independent of its length

_SCAR_PROBABILITY = 0.15
_SCAR_X_PX = (0, 70)  # this and the next are (mean, standard deviation)
_SCAR_Y_PX = (30, 95)
_SCAR_LENGTH_PX = (40, 160)
_SCAR_WIDTH_PX = (4, 10)
_SCAR_DEPTH = 4


class _Grooves(NamedTuple):
    """G slightly curved grooves on each of N fingers. Each field is [N × G, 1, 1], with lengths in pixels."""

    x: Tensor
    y: Tensor
    angle: Tensor
    curvature: Tensor
    length: Tensor
    width: Tensor  # at half the depth
    depth: Tensor


def _sample_creases(sampler: LatentSampler, crease_y: Tensor) -> _Grooves:
    """Sample `_MAX_CREASE_COUNT` creases for each finger. Those beyond the finger's own count have a depth of 0."""
    crease_count = _MAX_CREASE_COUNT * sampler.sample_uniform() ** _WEAR_EXPONENT
    presence = (crease_count - torch.arange(_MAX_CREASE_COUNT, device=crease_y.device)).clamp(0, 1).view(-1, 1, 1)
    latents = sample_noise_texture(sampler, 0.0, (_MAX_CREASE_COUNT, _COORDINATES_PER_CREASE))
    crease_sampler = LatentSampler(latents.flatten(0, 1))  # one row for each crease
    size = crease_sampler.sample_uniform() ** _CREASE_SIZE_EXPONENT

    def sample_by_size(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.lerp(size, crease_sampler.sample_uniform(), _SIZE_NOISE_WEIGHT)

    joint_distance = _MAX_JOINT_DISTANCE_PX * crease_sampler.sample_uniform() ** _JOINT_DISTANCE_EXPONENT
    is_vertical = crease_sampler.sample_bernoulli(_VERTICAL_CREASE_PROBABILITY)
    return _Grooves(
        x=crease_sampler.sample_normal(0, _CREASE_X_STD_PX),
        y=crease_y.repeat_interleave(_MAX_CREASE_COUNT, dim=0) - joint_distance,
        angle=crease_sampler.sample_normal(0, _CREASE_ANGLE_STD) + is_vertical * (math.pi / 2),
        curvature=crease_sampler.sample_normal(0, _CURVATURE_STD),
        length=_CREASE_LENGTH_PX[0] + size * (_CREASE_LENGTH_PX[1] - _CREASE_LENGTH_PX[0]),
        width=sample_by_size(*_CREASE_WIDTH_PX),
        depth=sample_by_size(*_CREASE_DEPTH) * presence,
    )


def _sample_scar(sampler: LatentSampler) -> _Grooves:
    return _Grooves(
        x=sampler.sample_normal(*_SCAR_X_PX),
        y=sampler.sample_normal(*_SCAR_Y_PX),
        angle=sampler.sample_uniform(0, math.pi),
        curvature=sampler.sample_normal(0, _CURVATURE_STD),
        length=sampler.sample_uniform(*_SCAR_LENGTH_PX),
        width=sampler.sample_uniform(*_SCAR_WIDTH_PX),
        depth=sampler.sample_bernoulli(_SCAR_PROBABILITY) * _SCAR_DEPTH,
    )


def _render_grooves(
    sampler: LatentSampler, grooves: _Grooves, groove_count: int, max_width: float, shape: tuple[int, int]
) -> Tensor:
    """Return the depth [N, rows, columns] of `groove_count` grooves a finger. Each is irregular, and tapers."""
    noise = sample_noise_texture(sampler, _JITTER_SIGMA, (groove_count, 2 * _SPOTS_PER_GROOVE))
    jitter, depth_noise = noise.flatten(0, 1)[:, None].chunk(2, dim=2)
    position = torch.linspace(-1, 1, _SPOTS_PER_GROOVE, device=noise.device)
    along = position * grooves.length / 2
    across = grooves.curvature * along.square() + jitter * _JITTER_STD_PX
    x = grooves.x + along * grooves.angle.cos() - across * grooves.angle.sin()
    y = grooves.y + along * grooves.angle.sin() + across * grooves.angle.cos()
    depth = grooves.depth * (1 - position.square()) * (1 + _DEPTH_VARIATION * depth_noise).clamp(min=0)
    columns = [x / _SAMPLE_SPACING_PX, y / _SAMPLE_SPACING_PX, depth, grooves.width.expand_as(x) / _SAMPLE_SPACING_PX]
    spots = torch.stack([column.reshape(len(noise), -1) for column in columns], dim=1)
    return render_spots(spots[:, :3], spots[:, 3:], max_width / _SAMPLE_SPACING_PX, shape)


def sample_groove_depth(sampler: LatentSampler, crease_y: Tensor, master_shape: tuple[int, int]) -> Tensor:
    """Return the summed depth [N, H / 2, W / 2] of the joint's crease at `crease_y`, the other creases and a scar."""
    height, width = master_shape
    shape = (height // _SAMPLE_SPACING_PX, width // _SAMPLE_SPACING_PX)
    _, y = compute_grid_coordinates(shape, height, crease_y.device)
    joint_offset = torch.add(y - crease_y, sample_noise_texture(sampler, _JITTER_SIGMA, shape), alpha=_JITTER_STD_PX)
    depth = _JOINT_DEPTH * (1 - joint_offset.div_(sampler.sample_uniform(*_JOINT_WIDTH_PX)).square_()).clamp_(min=0)
    depth += _render_grooves(sampler, _sample_creases(sampler, crease_y), _MAX_CREASE_COUNT, _CREASE_WIDTH_PX[1], shape)
    return depth.add_(_render_grooves(sampler, _sample_scar(sampler), 1, _SCAR_WIDTH_PX[1], shape))
