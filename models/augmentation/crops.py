"""Random crops of prints with their ground truth.

They are translated, rotated, flipped and sheared as in Finger-UNet's paper, and also zoomed and elastically distorted.
The y axis points down.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.common.fields import (
    CELL_SIZE_PX,
    compute_grid_coordinates,
    sample_noise_texture,
    sample_smooth_field,
)
from fpfactory.models.common.generator import from_uint8
from fpfactory.models.common.random_streams import LatentSampler

CROP_TRUTH_KEYS = ("clean", "mask", "orientation", "warp", "minutiae")

# The crops of one group share their flip and most of their zoom.
_LOG_ZOOM_MEAN = 0.02
_LOG_ZOOM_STD = 0.16  # real ridge periods range from 5 to 16 px
_LOG_ZOOM_STD_IN_GROUP = 0.025
_LOG_STRETCH_STD = 0.03
_SHEAR_STD = 0.045
_AXIS_ALIGNED_PROBABILITY = 0.25  # a sensor's artifacts follow its rows and columns
_CENTRE_STD_FRACTION = 0.11  # of the crop's side
_ELASTIC_MODE_COUNT = 4
_ELASTIC_SPAN_PX = 192
_MAX_ELASTIC_AMPLITUDE_PX = 7
# Jitter displaces the image but not its ground truth, because the edges of real ridges are irregular.
_JITTER_GRAIN_PX = 1.7
_MAX_JITTER_PX = 0.7
_WARP_CELL_SIZE_PX = 8
_COVERAGE_WINDOW_CELLS = 13
_COVERAGE_PRIORITY = 3.0  # favours centres that ridges surround
_OFF_PRINT_PENALTY_PX = 30
_FAR_DISTANCE_PX = 1e4  # the position of a padding row of the minutiae
_ENDING_TYPE = 1


class NearestMinutiae(NamedTuple):
    """The minutia that is nearest to the centre of each cell."""

    offset: Tensor  # [N, 2, rows, columns]: from the cell's centre, in pixels
    direction: Tensor  # [N, 2, rows, columns]: a unit vector
    is_ending: Tensor  # [N, 1, rows, columns]: 1 for a ridge ending, and 0 for a bifurcation

    def compute_heatmap(self, std_px: float) -> Tensor:
        """Return [N, 1, rows, columns]: a Gaussian with a peak of 1 at each minutia."""
        return (self.offset.square().sum(1, keepdim=True) / std_px**2).clamp(max=40).mul(-0.5).exp()


class TrainingCrops(NamedTuple):
    """N square crops. Pixel maps are [N, S, S], and cell maps are [N, C, S / 4, S / 4]."""

    image: Tensor  # from -1 (black) to 1 (white)
    clean: Tensor
    mask: Tensor  # 1 where ridges are visible
    frame_mask: Tensor  # 1 within the print's frame
    orientation: Tensor  # a cell map of cos 2θ and sin 2θ, so that θ and θ + π are equal
    finger_position: Tensor  # a cell map of x and y on the finger
    minutiae: NearestMinutiae
    group: Tensor  # [N]: equal for the crops that show one area of one finger


def sample_crop_coordinates(
    sampler: LatentSampler, side: int, device: torch.device, leader_rows: Tensor | slice = slice(None)
) -> tuple[Tensor, Tensor]:
    """Return x and y [N, side, side] from each crop's centre, after a random flip, shear, zoom and rotation.

    Each crop takes its flip and most of its zoom from the crop at its entry of `leader_rows`.
    """
    x, y = compute_grid_coordinates(side, side, device)
    quarter_turns = sampler.sample_uniform(0, 4)
    is_axis_aligned = sampler.sample_bernoulli(_AXIS_ALIGNED_PROBABILITY)
    angle = torch.lerp(quarter_turns, quarter_turns.floor(), is_axis_aligned) * (math.pi / 2)
    log_zoom = sampler.sample_normal(_LOG_ZOOM_MEAN, _LOG_ZOOM_STD)[leader_rows]
    log_zoom = log_zoom + sampler.sample_normal(0, _LOG_ZOOM_STD_IN_GROUP)
    log_stretch = sampler.sample_heavy_tailed(_LOG_STRETCH_STD)
    flip = 1 - 2 * sampler.sample_bernoulli(0.5)[leader_rows]
    shear = sampler.sample_heavy_tailed(_SHEAR_STD)
    x = (x * flip + y * shear * (1 - is_axis_aligned)) * (log_stretch - log_zoom).exp()
    y = y * (-log_stretch - log_zoom).exp()
    return x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()


def _sample_maps(maps: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros") -> Tensor:
    """Sample `maps` [P, C, H, W] at `grid` [P × crops of each, S, S, 2], as [N, C, S, S]."""
    stacked_grid = grid.reshape(len(maps), -1, *grid.shape[2:])
    stacked_crops = F.grid_sample(maps, stacked_grid, mode, padding_mode, align_corners=False)
    return stacked_crops.unflatten(2, (len(grid) // len(maps), -1)).transpose(1, 2).flatten(0, 1)


def _find_leader_rows(labels: Tensor, crops_per_print: int) -> Tensor:
    """Return for each crop the row of the same crop of the first print with its label."""
    first_prints = (labels[:, None] == labels).byte().argmax(1)
    return (first_prints[:, None] * crops_per_print + torch.arange(crops_per_print, device=labels.device)).flatten()


def _sample_centres(batch: Mapping[str, Tensor], leader_rows: Tensor, sampler: LatentSampler) -> tuple[Tensor, Tensor]:
    """Return x and y [N, 1, 1] from the frame's top left: a visible point of each leader, located in every print."""
    _, rows, columns, _ = batch["warp"].shape
    crops_per_print = len(leader_rows) // len(batch["warp"])
    cell_centres = slice(_WARP_CELL_SIZE_PX // 2, None, _WARP_CELL_SIZE_PX)
    mask = batch["mask"][:, 0, cell_centres, cell_centres][:, :rows, :columns] / 255
    coverage = F.avg_pool2d(mask, _COVERAGE_WINDOW_CELLS, 1, _COVERAGE_WINDOW_CELLS // 2)
    is_hidden = (mask == 0).flatten(1).repeat_interleave(crops_per_print, 0)
    warp = batch["warp"].flatten(1, 2).repeat_interleave(crops_per_print, 0)
    priorities = sample_noise_texture(sampler, 0.0, (rows, columns)).flatten(1) - 10 * is_hidden
    priorities = priorities + _COVERAGE_PRIORITY * coverage.flatten(1).repeat_interleave(crops_per_print, 0)
    targets = warp.take_along_dim(priorities.argmax(1)[:, None, None], 1)[leader_rows]
    cell_indices = ((warp - targets).norm(dim=2) + _OFF_PRINT_PENALTY_PX * is_hidden).argmin(1)[:, None, None]
    return (cell_indices % columns + 0.5) * _WARP_CELL_SIZE_PX, (cell_indices // columns + 0.5) * _WARP_CELL_SIZE_PX


def _to_crop_vectors(vector_x: Tensor, vector_y: Tensor, cell_positions: Tensor) -> Tensor:
    """Transform vectors of the print into the crop whose cells lie at `cell_positions` [N, 2, rows, columns]."""
    by_row, by_column = torch.gradient(cell_positions, spacing=CELL_SIZE_PX, dim=(2, 3))
    determinant = by_column[:, 0] * by_row[:, 1] - by_row[:, 0] * by_column[:, 1]
    x = by_row[:, 1] * vector_x - by_row[:, 0] * vector_y
    y = by_column[:, 0] * vector_y - by_column[:, 1] * vector_x
    return torch.stack([x, y], dim=1) / determinant[:, None]


def _find_nearest_minutiae(minutiae: Tensor, cell_positions: Tensor) -> NearestMinutiae:
    """`minutiae` is [N, M, 5] as `ShardStream` gives it, and `cell_positions` are from the frame's top left."""
    minutiae = minutiae[:, : max(1, int((minutiae[..., 0] >= 0).sum(1).max()))]
    positions = torch.where(minutiae[..., :1] >= 0, minutiae[..., 1:3] + 0.5, _FAR_DISTANCE_PX)
    # This is the squared distance, less a term that is equal for all minutiae.
    distances = torch.baddbmm(positions.square().sum(2)[:, None], cell_positions.flatten(2).mT, positions.mT, alpha=-2)
    nearest = torch.cat([positions, minutiae[..., 3:]], 2).take_along_dim(distances.argmin(2)[..., None], 1)
    x, y, degrees, type_codes = nearest.mT.unflatten(2, cell_positions.shape[2:]).unbind(1)
    return NearestMinutiae(
        offset=_to_crop_vectors(x - cell_positions[:, 0], y - cell_positions[:, 1], cell_positions),
        direction=F.normalize(_to_crop_vectors(degrees.deg2rad().cos(), -degrees.deg2rad().sin(), cell_positions)),
        is_ending=(type_codes == _ENDING_TYPE).float()[:, None],
    )


def sample_training_crops(
    batch: Mapping[str, Tensor], side: int, scale: float, crops_per_print: int, sampler: LatentSampler
) -> TrainingCrops:
    """Sample crops at 500 dpi. The crops with one index, of the prints with one label, show the same area of skin.

    Args:
        batch: A batch from `ShardStream(truth=True)` or `Synthesizer.render_batch`.
        side: The side of a crop, in pixels.
        scale: The resolution of `batch` divided by 500 dpi.
        crops_per_print: The number of crops of each print.
        sampler: A sampler with one row for each crop.

    Returns:
        The crops, with those of one print adjacent.
    """
    images = from_uint8(batch["image"])
    height, width = images.shape[2:]
    leader_rows = _find_leader_rows(batch["label"], crops_per_print)
    x, y = sample_crop_coordinates(sampler, side, images.device, leader_rows)
    centre_x, centre_y = _sample_centres(batch, leader_rows, sampler)
    elastic_amplitude = sampler.sample_uniform(0, _MAX_ELASTIC_AMPLITUDE_PX)
    jitter_amplitude = sampler.sample_uniform(0, _MAX_JITTER_PX)

    def warp_axis(coordinates: Tensor, centre: Tensor) -> Tensor:
        displacement = elastic_amplitude * sample_smooth_field(sampler, _ELASTIC_MODE_COUNT, side, _ELASTIC_SPAN_PX)
        return (coordinates + displacement + sampler.sample_normal(0, _CENTRE_STD_FRACTION * side)) * scale + centre

    def to_grid(positions: Tensor, extent: tuple[int, int] = (width, height)) -> Tensor:
        return torch.stack([positions[:, axis] * (2 / extent[axis]) - 1 for axis in range(2)], dim=3)

    positions = torch.stack([warp_axis(x, centre_x), warp_axis(y, centre_y)], dim=1)
    jitter = torch.stack([sample_noise_texture(sampler, _JITTER_GRAIN_PX, side) for _ in range(2)], dim=1)
    jittered_positions = torch.addcmul(positions, jitter, jitter_amplitude[:, None] * scale)
    image = _sample_maps(images, to_grid(jittered_positions), "bicubic")[:, 0].clamp(-1, 1)
    clean_darkness = 1 - from_uint8(batch["clean"])  # so that the zero padding becomes white
    truth_maps = torch.cat([clean_darkness, batch["mask"] / 255, torch.ones_like(images)], dim=1)
    clean_darkness, mask, frame_mask = _sample_maps(truth_maps, to_grid(positions)).unbind(1)

    cell_positions = F.avg_pool2d(positions, CELL_SIZE_PX)
    angle = _sample_maps(batch["orientation"].float(), to_grid(cell_positions), "nearest")[:, 0].deg2rad()
    cos, sin = F.normalize(_to_crop_vectors(angle.cos(), -angle.sin(), cell_positions)).unbind(1)
    warp = batch["warp"].permute(0, 3, 1, 2)
    warp_extent = (warp.shape[3] * _WARP_CELL_SIZE_PX, warp.shape[2] * _WARP_CELL_SIZE_PX)
    return TrainingCrops(
        image=image,
        clean=1 - clean_darkness,
        mask=mask,
        frame_mask=frame_mask,
        orientation=torch.stack([cos.square() - sin.square(), 2 * cos * sin], dim=1),
        finger_position=_sample_maps(warp, to_grid(cell_positions, warp_extent), padding_mode="border"),
        minutiae=_find_nearest_minutiae(batch["minutiae"].repeat_interleave(crops_per_print, 0), cell_positions),
        group=leader_rows,
    )
