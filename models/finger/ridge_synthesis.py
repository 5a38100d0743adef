"""Ridges as a wave whose phase is relaxed on a coarse grid of nodes.

Each node holds a plane wave with the flow's orientation and period. Neighbouring nodes synchronize their phases. Where
they cannot, the phase keeps a spiral, which is a minutia (Larkin and Fletcher, 2007).
"""

import itertools
import math

import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.finger.ridge_flow import RidgeFlow
from fpfactory.models.finger.ridge_fragments import add_ridge_fragments

NODE_SPACING_PX = 8
_ITERATION_COUNT = 11  # fewer iterations leave more minutiae
_ANISOTROPY = 0.75  # the coupling is this much stronger along a ridge, and this much weaker across it
_SELF_COUPLING = 1.1  # with less, alternate nodes oscillate and leave kinks
_MAX_GAIN = 1.6  # for nodes around a minutia, whose waves partly cancel


def _unfold_neighbors(maps: Tensor) -> Tensor:
    """View `maps` [N, C, rows, columns] as [N, C, 3, 3, rows, columns], with zeros beyond the border."""
    return F.pad(maps, (1, 1, 1, 1)).unfold(2, maps.shape[2], 1).unfold(3, maps.shape[3], 1)


def _compute_couplings(wave_vectors: Tensor) -> Tensor:
    """Return weighted rotations [N, 2, 2, 3, 3, rows, columns] that propagate each neighbour's phasor to a node."""
    steps = torch.arange(-1.0, 2.0, device=wave_vectors.device)
    dx = steps.view(1, 3, 1, 1)
    dy = steps.view(3, 1, 1, 1)
    x, y = wave_vectors[:, :, None, None].unbind(1)
    neighbor_x, neighbor_y = _unfold_neighbors(wave_vectors).contiguous().unbind(1)
    squared_norm = x.square() + y.square()
    squared_distance = (dx.square() + dy.square()).clamp(min=1)
    alignment = (x * neighbor_x + y * neighbor_y) / squared_norm
    sign = alignment.sign()  # opposite wave vectors give the same ridges
    projection = x * dx + y * dy
    phase_step = (projection + sign * (neighbor_x * dx + neighbor_y * dy)) * (-NODE_SPACING_PX / 2)
    directional_weight = 1 + _ANISOTROPY - projection.square() * (2 * _ANISOTROPY) / (squared_norm * squared_distance)
    weight = alignment.square() * directional_weight / squared_distance
    weight[:, 1, 1] = _SELF_COUPLING
    weight = weight / weight.sum((1, 2), keepdim=True)
    cos = weight * phase_step.cos()
    sin = weight * phase_step.sin()
    return torch.stack([cos, -sin * sign, sin, cos * sign], dim=1).unflatten(1, (2, 2))


def _relax_phases(wave_vectors: Tensor, phasors: Tensor) -> Tensor:
    """Return each node's phasor [N, 2, rows, columns]. Its magnitude is the coherence of the node's neighbours."""
    couplings = _compute_couplings(wave_vectors)
    for _ in range(_ITERATION_COUNT):
        unit_phasors = phasors * (phasors.square().sum(1, keepdim=True) + 1e-9).rsqrt()
        phasors = (couplings * _unfold_neighbors(unit_phasors)[:, None]).flatten(2, 4).sum(2)
    return phasors


def synthesize_ridges(flow: RidgeFlow, initial_phasors: Tensor) -> Tensor:
    """Return ridges [N, H, W] between the nodes [N, H / 8 + 1, W / 8 + 1] of `flow`, from noise [N, 2, ...].

    A pixel blends the waves of its four nodes. Each wave is separated into horizontal and vertical factors, which
    needs far fewer cosines.
    """
    normals = torch.stack([-flow.orientation.sin(), flow.orientation.cos()], dim=1)
    wave_vectors = normals * (2 * math.pi / flow.period[:, None])
    phasors = _relax_phases(wave_vectors, initial_phasors)
    cos, sin = phasors.split(1, dim=1)
    pixel_offsets = torch.arange(0.5 - NODE_SPACING_PX, NODE_SPACING_PX, device=cos.device).view(-1, 1, 1)
    phase_x = torch.atan2(sin, cos) + wave_vectors[:, :1] * pixel_offsets
    phase_y = wave_vectors[:, 1:] * pixel_offsets
    window = 1 - pixel_offsets.abs() / NODE_SPACING_PX
    gain = (cos.square() + sin.square()).rsqrt().clamp(max=_MAX_GAIN) * window
    rows, columns = (side - 1 for side in cos.shape[2:])
    ridges = cos.new_zeros(len(cos), NODE_SPACING_PX, NODE_SPACING_PX, rows, columns)
    halves = (slice(NODE_SPACING_PX, None), slice(NODE_SPACING_PX))
    terms = ((phase_x.cos() * gain, phase_y.cos() * window), (phase_x.sin() * gain, phase_y.sin() * -window))
    for horizontal, vertical in terms:
        for top, left in itertools.product((0, 1), repeat=2):
            nodes = (slice(top, top + rows), slice(left, left + columns))
            ridges.addcmul_(horizontal[:, None, halves[left], *nodes], vertical[:, halves[top], None, *nodes])
    ridges = ridges.permute(0, 3, 1, 4, 2).reshape(len(cos), rows * NODE_SPACING_PX, columns * NODE_SPACING_PX)
    waves = torch.cat([wave_vectors, phasors], dim=1)
    return add_ridge_fragments(ridges, waves, initial_phasors[:, 0], NODE_SPACING_PX)
