"""Locating a master print's minutiae, cores and deltas."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.common.fields import CELL_SIZE_PX, upsample_cells
from fpfactory.models.common.image_ops import sample_master_maps
from fpfactory.models.common.padding import compact_rows, pad_groups
from fpfactory.models.finger.master import MasterPrints

FINGER_EDGE_DEPTH = 1.0  # the finger ends where `edge_falloff` reaches this

_FIRST = slice(None, -1)
_SECOND = slice(1, None)
# The four corners of every 2 × 2 block of a map, clockwise as the image is displayed.
_CORNERS = ((..., _FIRST, _FIRST), (..., _FIRST, _SECOND), (..., _SECOND, _SECOND), (..., _SECOND, _FIRST))
_SPIRAL_MERGE_RADIUS_PX = 8.0  # closer spirals are one minutia, or cancel as those of a dot do
_SINGULARITY_MERGE_RADIUS_PX = 12.0
_TYPE_PROBE_PERIODS = 0.6  # the distance along a minutia's direction at which its type is read
_MAX_GROOVE_DEPTH = 1.5  # a deeper crease or scar removes a minutia


class MasterLandmarks(NamedTuple):
    """The M minutiae and S singularities of each of F fingers, padded. Positions are x and y from a finger's centre."""

    minutiae: Tensor  # [F, M, 2]; a minutia's index is its id
    directions: Tensor  # [F, M, 2], unit vectors along the ridge that ends, or along the valley between the branches
    is_ending: Tensor  # [F, M]
    is_minutia: Tensor  # [F, M], false for padding
    singularities: Tensor  # [F, S, 2]
    is_core: Tensor  # [F, S]; padding is neither a core nor a delta
    is_delta: Tensor


def _compute_winding_number(angles: Tensor) -> Tensor:
    """Count the full rotations of `angles` [4, ...] around a closed loop."""
    steps = torch.remainder(angles.roll(-1, 0) - angles + math.pi, 2 * math.pi) - math.pi
    return (steps.sum(0) / (2 * math.pi)).round()


def _has_zero_crossing(corner_values: list[Tensor]) -> Tensor:
    minimum = functools.reduce(torch.minimum, corner_values)
    return minimum.mul_(functools.reduce(torch.maximum, corner_values)) <= 0


def find_phase_spirals(ridges: Tensor, orientation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Find where the phase of `ridges` [F, H, W] rotates fully, as around a minutia (Larkin and Fletcher, 2007).

    Returns:
        x and y [F, S, 2] from the top left corner, unit vectors [F, S, 2] towards the side with one more ridge, and
        the mask [F, S] that is false for padding.
    """
    gradient_y = ridges[:, 2:, 1:-1] - ridges[:, :-2, 1:-1]
    gradient_x = ridges[:, 1:-1, 2:] - ridges[:, 1:-1, :-2]
    # A block uses one orientation for its four corners, because orientation is defined modulo pi.
    cos = orientation.cos()[:, 1:-2, 1:-2]
    sin = orientation.sin()[:, 1:-2, 1:-2]
    heights = [ridges[:, 1:-1, 1:-1][corner] for corner in _CORNERS]
    slopes = [(gradient_y[corner] * cos).addcmul_(gradient_x[corner], sin, value=-1) for corner in _CORNERS]
    candidates = (_has_zero_crossing(heights) & _has_zero_crossing(slopes)).nonzero().unbind(1)
    phases = [torch.atan2(slope[candidates], height[candidates]) for height, slope in zip(heights, slopes, strict=True)]
    winding = _compute_winding_number(torch.stack(phases))
    finger_indices, rows, columns = candidates
    spirals = torch.stack([columns + 2.0, rows + 2.0, cos[candidates] * -winding, sin[candidates] * -winding], dim=1)
    spiral_indices = winding.nonzero()[:, 0]
    spirals, is_spiral = pad_groups(spirals[spiral_indices], finger_indices[spiral_indices], len(ridges))
    return spirals[..., :2], spirals[..., 2:], is_spiral


def _merge_clusters(
    positions: Tensor, charges: Tensor, is_valid: Tensor, radius: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Merge the `positions` [F, S, 2] where `is_valid` [F, S] that are within `radius` of each other.

    Returns:
        Each point's cluster centroid and unit net charge, and the mask of the first point of each cluster whose
        `charges` [F, S, K] do not cancel.
    """
    is_neighbor = ((positions[:, :, None] - positions[:, None]).norm(dim=3) <= radius) & is_valid[:, None]
    weights = is_neighbor.float()
    net_charges = weights @ charges
    is_retained = is_valid & ~is_neighbor.tril(-1).any(2) & (net_charges.norm(dim=2) > 0.7)
    centroids = weights @ positions / weights.sum(2, keepdim=True).clamp(min=1)
    return centroids, F.normalize(net_charges, dim=2), is_retained


def _find_minutiae(masters: MasterPrints, centre: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the first four fields of `MasterLandmarks`."""

    def sample_map(maps: Tensor, positions: Tensor) -> Tensor:
        if not positions.numel():
            return positions[..., 0]
        return sample_master_maps(maps, (positions / centre)[:, None])[:, 0]

    def select_points(positions: Tensor, directions: Tensor, is_selected: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        points, is_valid = compact_rows(torch.cat([positions, directions], dim=2), is_selected)
        return points[..., :2].contiguous(), points[..., 2:].contiguous(), is_valid

    cos, sin = (upsample_cells(function(2 * masters.orientation)) for function in (torch.cos, torch.sin))
    positions, directions, is_valid = find_phase_spirals(masters.ridges, torch.atan2(sin, cos) / 2)
    positions = positions - centre
    is_on_finger = sample_map(masters.edge_falloff, positions) < FINGER_EDGE_DEPTH
    spirals = select_points(positions, directions, is_valid & is_on_finger)
    positions, directions, is_valid = _merge_clusters(*spirals, _SPIRAL_MERGE_RADIUS_PX)
    is_intact = sample_map(masters.groove_depth, positions) < _MAX_GROOVE_DEPTH
    positions, directions, is_valid = select_points(positions, directions, is_valid & is_intact)
    type_probes = positions + directions * (_TYPE_PROBE_PERIODS * sample_map(masters.period, positions))[..., None]
    is_ending = sample_map(masters.ridges, type_probes) > 0
    # Stored angles derive from directions that are normalized in float64.
    return positions, F.normalize(directions.double(), dim=2).float(), is_ending, is_valid


def _find_singularities(orientation: Tensor, centre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the last three fields of `MasterLandmarks`."""
    poincare_index = _compute_winding_number(torch.stack([2 * orientation[corner] for corner in _CORNERS]))
    cells = poincare_index.nonzero()
    positions = (cells[:, 1:].flip(1) + 1.0) * CELL_SIZE_PX - centre
    points = torch.cat([positions, poincare_index[cells.unbind(1)][:, None]], dim=1)
    points, is_valid = pad_groups(points, cells[:, 0], len(orientation))
    positions, signs, is_valid = _merge_clusters(
        points[..., :2], points[..., 2:], is_valid, _SINGULARITY_MERGE_RADIUS_PX
    )
    return positions, is_valid & (signs[..., 0] > 0), is_valid & (signs[..., 0] < 0)


def find_landmarks(masters: MasterPrints) -> MasterLandmarks:
    """Locate the landmarks of all `masters`, in a number of operations that does not depend on their count."""
    centre = masters.ridges.new_tensor(masters.ridges.shape[:0:-1]) / 2
    return MasterLandmarks(*_find_minutiae(masters, centre), *_find_singularities(masters.orientation, centre))
