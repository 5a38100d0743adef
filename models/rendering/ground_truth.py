"""The ground truth of each impression, in the pixels of its frame."""

import cmath
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.common.fields import CELL_SIZE_PX
from fpfactory.models.common.image_ops import sample_master_maps, to_sampling_grid
from fpfactory.models.finger.landmarks import FINGER_EDGE_DEPTH, MasterLandmarks
from fpfactory.models.finger.master import MasterPrints
from fpfactory.models.rendering.annotations import Annotations
from fpfactory.models.rendering.canvas import Canvas
from fpfactory.models.rendering.impression import ImpressionBatch
from fpfactory.models.rendering.warping import warp_master

WARP_CELL_SIZE_PX = 8  # of the stored warp, in the frame's pixels
_MIN_VISIBLE_CONTRAST = 0.1  # in intensities from -1 to 1, which is 13 grey levels
_SATURATING_CONTRAST = 0.2
_MASK_WINDOW_CELLS = 5
_CLEAN_SHARPNESS = 2.5
_VISIBILITY_MARGIN_PX = 5  # at 500 dpi; a landmark is listed only if this much around it is visible
_NEWTON_STEP_COUNT = 5
_NEWTON_TOLERANCE_PX = 0.25


class TruthMaps(NamedTuple):
    """The dense ground truth of N impressions. `mask`, `orientation` and `clean` are uint8 [N, height, width]."""

    mask: Tensor
    orientation: Tensor
    clean: Tensor
    warp: Tensor  # [N, height // WARP_CELL_SIZE_PX, width // WARP_CELL_SIZE_PX, 2]


def _sample_cells(maps: Tensor, positions: Tensor) -> Tensor:
    """Sample `maps` [N, C, rows, columns] at `positions` [N, P, 2] in pixels from the top left. Returns [N, P, C]."""
    grid = positions * positions.new_tensor([2 / (CELL_SIZE_PX * side) for side in maps.shape[:1:-1]]) - 1
    return F.grid_sample(maps, grid[:, None], padding_mode="border", align_corners=False)[:, :, 0].transpose(1, 2)


def _compute_jacobian(warp: Tensor) -> Tensor:
    """Return [N, 4, rows, columns]: the derivatives of the finger's x by the frame's x and y, then those of its y."""
    derivative_y, derivative_x = torch.gradient(warp, spacing=CELL_SIZE_PX, dim=(2, 3))
    return torch.stack([derivative_x, derivative_y], dim=2).flatten(1, 2)


def _apply_inverse_jacobian(jacobian: Sequence[Tensor], x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Transform a vector from finger coordinates to frame coordinates."""
    a, b, c, d = jacobian
    determinant = a * d - b * c
    return (d * x - b * y) / determinant, (a * y - c * x) / determinant


def _invert_warp(targets: Tensor, warp: Tensor, jacobian: Tensor, canvas: Canvas) -> tuple[Tensor, Tensor, Tensor]:
    """Locate the finger positions `targets` [N, P, 2] in each frame, by Newton's method.

    Returns:
        The positions [N, P, 2], the length of the last step [N, P], and the Jacobian there [N, P, 4].
    """
    maps = torch.cat([warp, jacobian], dim=1)
    positions = targets.new_tensor(canvas.extent[::-1]).div(2).expand_as(targets)
    last_centres = [CELL_SIZE_PX * (side - 0.5) for side in canvas.grid_shape[::-1]]
    bounds = targets.new_tensor([[CELL_SIZE_PX / 2] * 2, last_centres])
    for _ in range(_NEWTON_STEP_COUNT):
        previous = positions
        sampled = _sample_cells(maps, previous.clamp(*bounds))
        step = _apply_inverse_jacobian(sampled[..., 2:].unbind(2), *(targets - sampled[..., :2]).unbind(2))
        positions = previous.clamp(*bounds) + torch.stack(step, dim=2)
    return positions, (positions - previous).norm(dim=2), sampled[..., 2:]


def _test_visibility(positions: Tensor, visibility: Tensor, canvas: Canvas) -> Tensor:
    """Return whether `visibility` exceeds 0.5, inside the frame, at and around each of `positions` [N, P, 2]."""
    offsets = positions.new_tensor([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)]) * _VISIBILITY_MARGIN_PX
    probes = (positions[:, :, None] + offsets).flatten(1, 2)
    is_in_frame = ((probes > 0) & (probes < positions.new_tensor(canvas.extent[::-1]))).all(2)
    is_visible = is_in_frame & (_sample_cells(visibility[:, None], probes)[..., 0] > 0.5)
    return is_visible.unflatten(1, (-1, len(offsets))).all(2)


def _round_degrees(radians: Tensor) -> Tensor:
    """Convert `radians` to float64 degrees with one decimal."""
    return torch.rad2deg(radians).double().round(decimals=1)


def _locate_landmarks(
    landmarks: MasterLandmarks, impressions: ImpressionBatch, jacobian: Tensor, visibility: Tensor
) -> Annotations:
    """Locate the `landmarks` of F fingers in their impressions. `visibility` exceeds 0.5 in cells with ridges."""
    canvas = impressions.warped_masters.canvas
    placement = impressions.warped_masters.placement
    warp = placement.warp
    impression_count = len(warp) // len(landmarks.minutiae)
    landmarks = MasterLandmarks(*(field.repeat_interleave(impression_count, dim=0) for field in landmarks))
    groups = [landmarks.minutiae, landmarks.singularities, warp.new_zeros(len(warp), 1, 2)]
    group_sizes = [group.shape[1] for group in groups]
    minutia_count = group_sizes[0]
    positions, residuals, point_jacobians = _invert_warp(torch.cat(groups, dim=1), warp, jacobian, canvas)
    is_visible = (residuals < _NEWTON_TOLERANCE_PX) & _test_visibility(positions, visibility, canvas)
    is_minutia_visible, is_singularity_visible, _ = is_visible.split(group_sizes, dim=1)
    is_minutia_visible = is_minutia_visible & landmarks.is_minutia

    is_usable = None
    if impressions.usability is not None:
        usability = _sample_cells(impressions.usability[:, None], positions)[:, :minutia_count, 0]
        is_usable = is_minutia_visible & (usability > 0.5)

    x, y = _apply_inverse_jacobian(point_jacobians[:, :minutia_count].unbind(2), *landmarks.directions.unbind(2))
    pixels = (positions * canvas.scale - 0.5).double().round(decimals=2)
    minutia_pixels, singularity_pixels, centre = pixels.split(group_sizes, dim=1)
    pose_angle = _round_degrees(-placement.rotation.double()) + 0.0  # the sum turns -0.0 into 0.0
    return Annotations(
        minutiae=minutia_pixels,
        angles=(_round_degrees(torch.atan2(-y, x)) % 360).round(decimals=1),
        is_ending=landmarks.is_ending,
        is_visible=is_minutia_visible,
        is_usable=is_usable,
        singularities=singularity_pixels,
        is_core=is_singularity_visible & landmarks.is_core,
        is_delta=is_singularity_visible & landmarks.is_delta,
        pose=torch.cat([centre, pose_angle], dim=2)[:, 0],
    )


def _resample_warp(warp: Tensor, canvas: Canvas) -> Tensor:
    x, y = (
        (torch.arange(side // WARP_CELL_SIZE_PX, device=warp.device) + 0.5) * (WARP_CELL_SIZE_PX / canvas.scale)
        for side in (canvas.rendering.width, canvas.rendering.height)
    )
    positions = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=2)
    return _sample_cells(warp, positions.view(1, -1, 2).expand(len(warp), -1, -1)).reshape(-1, *positions.shape)


def _compute_cell_grid(masters: MasterPrints, warp: Tensor) -> Tensor:
    height, width = masters.ridges.shape[1:]
    return to_sampling_grid(warp[:, 0] * (2 / width), warp[:, 1] * (2 / height))


def _compute_visibility(masters: MasterPrints, impressions: ImpressionBatch, cell_grid: Tensor) -> Tensor:
    """Return maps that exceed 0.5 in the cells with visible ridges."""
    assert impressions.contrast is not None
    contrast = impressions.contrast * (sample_master_maps(masters.edge_falloff, cell_grid) < FINGER_EDGE_DEPTH)
    contrast = contrast.clamp(0, _SATURATING_CONTRAST)[:, None]
    mean_contrast = F.avg_pool2d(contrast, _MASK_WINDOW_CELLS, 1, _MASK_WINDOW_CELLS // 2, count_include_pad=False)
    return mean_contrast[:, 0] / (2 * _MIN_VISIBLE_CONTRAST)


def compute_annotations(masters: MasterPrints, landmarks: MasterLandmarks, impressions: ImpressionBatch) -> Annotations:
    """Return only the annotations of `compute_ground_truth`."""
    warp = impressions.warped_masters.placement.warp
    visibility = _compute_visibility(masters, impressions, _compute_cell_grid(masters, warp))
    return _locate_landmarks(landmarks, impressions, _compute_jacobian(warp), visibility)


def compute_ground_truth(
    masters: MasterPrints, landmarks: MasterLandmarks, impressions: ImpressionBatch
) -> tuple[Annotations, TruthMaps]:
    canvas = impressions.warped_masters.canvas
    warp = impressions.warped_masters.placement.warp
    jacobian = _compute_jacobian(warp)
    cell_grid = _compute_cell_grid(masters, warp)
    visibility = _compute_visibility(masters, impressions, cell_grid)

    cos, sin = (sample_master_maps(function(2 * masters.orientation), cell_grid) for function in (torch.cos, torch.sin))
    angle = torch.atan2(sin, cos) / 2
    phasor = torch.sgn(torch.complex(*_apply_inverse_jacobian(jacobian.unbind(1), angle.cos(), angle.sin()))).square()
    phasor *= -cmath.rect(1, -math.radians(1))  # the angles then start at -0.5°, and need no remainder or rounding

    impression_count = len(warp) // len(masters.ridges)
    batch_size = len(warp) if warp.is_cuda else 1  # one image fits a CPU's cache
    maps = []
    for start in range(0, len(warp), batch_size):
        rows = slice(start, start + batch_size)
        mask = (canvas.resample_cells_to_frame(visibility[rows]) > 0.5).to(torch.uint8)
        doubled_angle = torch.atan2(*map(canvas.resample_cells_to_frame, (phasor.imag[rows], phasor.real[rows])))
        orientation = doubled_angle.mul_(-90 / math.pi).add_(90).clamp_(0, 179).to(torch.uint8)
        fingers = slice(start // impression_count, math.ceil(rows.stop / impression_count))
        ridges = warp_master(masters.ridges[fingers, None], None, warp[rows], canvas)
        intensity = canvas.resample_raster_to_frame(ridges.mul_(-2 * _CLEAN_SHARPNESS).sigmoid_())
        clean = intensity.mul_(255).add_(0.5).clamp_(0, 255).to(torch.uint8)
        maps.append((mask * 255, orientation.mul_(mask), clean.bitwise_or_(mask - 1)))  # 0 - 1 wraps to white

    mask, orientation, clean = map(torch.cat, zip(*maps, strict=True))
    truth_maps = TruthMaps(mask, orientation, clean, _resample_warp(warp, canvas))
    return _locate_landmarks(landmarks, impressions, jacobian, visibility), truth_maps
