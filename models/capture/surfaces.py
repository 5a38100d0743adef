"""The cluttered surfaces under latent prints. None contains a fingerprint."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.capture import text_atlas
from fpfactory.models.capture.contact_outline import rotate_coordinates
from fpfactory.models.common.fields import compute_grid_coordinates, sample_noise_texture, sample_smooth_field
from fpfactory.models.common.image_ops import resize_maps, to_sampling_grid
from fpfactory.models.common.random_streams import LatentSampler
from fpfactory.models.common.row_groups import find_rows, group_rows

_REFLECTANCE = (0.6, 0.95)
_SHADING_AMPLITUDE = (0.02, 0.1)
_NOISE_AMPLITUDE = (0.015, 0.06)
_CLUTTER_OPACITY = (0.2, 0.65)
_SECOND_CLUTTER_PROBABILITY = 0.4
_LINE_SPACING_PX = (22, 110)
_LINE_WIDTH_PX = (1, 3)
_GRID_PROBABILITY = 0.4
_THREAD_PERIOD_PX = (5, 16)
_THREAD_PHASE_NOISE = 0.5
_WOOD_ELONGATION = 12
_COARSE_SIGMA_PX = 5.0
_COARSE_STRIDE = 4
_FINE_SIGMA_PX = 1.7

_FONT_SIZE_PX = (35, 90)  # 5 to 13 points
_TEXT_LINE_SPACING = (1.0, 1.6)  # in lines of the atlas
_TEXT_LINE_PERIOD = 64  # the lines of a page repeat after this many

ClutterFunction = Callable[[LatentSampler, Tensor, Tensor], Tensor]  # an opacity from 0 to 1 at x and y [N, H, W]


def _sample_reflected(field: Tensor, x: Tensor, y: Tensor, origin: float = 0) -> Tensor:
    """Sample `field` [N or 1, rows, columns] at pixel coordinates, with reflection at its borders.

    They start at its centre if `origin` is 0, and at its top left corner if it is -1.
    """
    grid = to_sampling_grid(x * (2 / field.shape[2]) + origin, y * (2 / field.shape[1]) + origin)
    grid = grid.reshape(len(field), -1, *grid.shape[2:])
    return F.grid_sample(field[:, None], grid, padding_mode="reflection", align_corners=False).view(x.shape)


def _sample_coarse_noise(sampler: LatentSampler, x: Tensor, y: Tensor, magnification: float) -> Tensor:
    """Sample magnified noise. It is smooth, so it is evaluated on a subgrid and interpolated."""
    coarse_x, coarse_y = (axis[:, ::_COARSE_STRIDE, ::_COARSE_STRIDE] / magnification for axis in (x, y))
    noise = _sample_reflected(sample_noise_texture(sampler, _COARSE_SIGMA_PX, 256), coarse_x, coarse_y)
    return resize_maps(noise, (x.shape[1], x.shape[2]))


def _render_ruled_lines(sampler: LatentSampler, x: Tensor, y: Tensor) -> Tensor:
    spacing = sampler.sample_uniform(*_LINE_SPACING_PX)
    width = sampler.sample_uniform(*_LINE_WIDTH_PX)
    distances = ((axis - (axis / spacing).round_().mul_(spacing)).abs_() for axis in (x, y))
    vertical, horizontal = ((width - distance).clamp_(0, 1) for distance in distances)
    return torch.maximum(horizontal, vertical * sampler.sample_bernoulli(_GRID_PROBABILITY))


def _render_cloth(sampler: LatentSampler, x: Tensor, y: Tensor) -> Tensor:
    frequency = 2 * math.pi / sampler.sample_uniform(*_THREAD_PERIOD_PX)
    phase = _THREAD_PHASE_NOISE * _sample_coarse_noise(sampler, x, y, magnification=2)
    return ((x * frequency + phase).sin() + (y * frequency - phase).sin()) / 5 + 0.4


def _render_wood(sampler: LatentSampler, x: Tensor, y: Tensor) -> Tensor:
    grain = _sample_reflected(sample_noise_texture(sampler, _FINE_SIGMA_PX, 512), x / _WOOD_ELONGATION, y)
    return torch.sigmoid(grain - 0.5)


def _render_stains(sampler: LatentSampler, x: Tensor, y: Tensor) -> Tensor:
    blots = _sample_coarse_noise(sampler, x, y, magnification=3)
    specks = _sample_reflected(sample_noise_texture(sampler, _FINE_SIGMA_PX, 512), x, y)
    return (torch.sigmoid(3 * blots - 2) * 0.6 + (specks - 1.8).clamp(min=0) * 2).clamp(max=1)


def _render_text(sampler: LatentSampler, x: Tensor, y: Tensor) -> Tensor:
    """Render text in one font. Each line is a random line of the atlas, from a random column."""
    font_index = (sampler.sample_uniform() * len(text_atlas.FONT_NAMES)).floor() % len(text_atlas.FONT_NAMES)
    scale = text_atlas.EM_PX / sampler.sample_uniform(*_FONT_SIZE_PX)
    spacing = sampler.sample_uniform(*_TEXT_LINE_SPACING) * text_atlas.LINE_HEIGHT_PX
    line_noise = sample_noise_texture(sampler, 0.0, (2, _TEXT_LINE_PERIOD))
    line_choices, line_shifts = torch.special.ndtr(line_noise).unbind(1)
    atlas_lines = (line_choices * text_atlas.LINES_PER_FONT).floor() % text_atlas.LINES_PER_FONT

    line_position = y * (scale / spacing) + sampler.sample_uniform()
    line_start = line_position.floor()
    line_index = (line_start.long() % _TEXT_LINE_PERIOD).flatten(1)
    atlas_line, line_shift = (values.gather(1, line_index).view_as(y) for values in (atlas_lines, line_shifts))
    line_top = (font_index * text_atlas.LINES_PER_FONT + atlas_line) * text_atlas.LINE_HEIGHT_PX
    row = line_top + ((line_position - line_start) * spacing).clamp(max=text_atlas.LINE_HEIGHT_PX)
    column = (x * scale + line_shift * text_atlas.LINE_WIDTH_PX) % text_atlas.LINE_WIDTH_PX
    return _sample_reflected(text_atlas.get_text_atlas(x.device), column, row, origin=-1)


_CLUTTER_FUNCTIONS: tuple[ClutterFunction, ...] = (
    _render_ruled_lines,
    _render_cloth,
    _render_wood,
    _render_stains,
    _render_text,
)


def _add_clutter(sampler: LatentSampler, reflectance: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Darken each of `reflectance` [N, H, W] in place with a random type of clutter, and return it."""
    function_count = len(_CLUTTER_FUNCTIONS)
    choices = (sampler.sample_uniform() * function_count).long().flatten() % function_count
    for choice, rows in group_rows(choices, function_count).items():
        with sampler.select_rows(rows) as branch:
            coordinates = rotate_coordinates(x, y, branch.sample_uniform(0, 2 * math.pi))
            clutter = _CLUTTER_FUNCTIONS[choice](branch, *coordinates)
            reflectance[rows] *= 1 - branch.sample_uniform(*_CLUTTER_OPACITY) * clutter
    return reflectance


def render_surface(sampler: LatentSampler, shape: tuple[int, int], raster_scale: float = 1.0) -> Tensor:
    """Render the reflectance [N, H, W] of surfaces, from 0 to 1. `raster_scale` is their resolution over 500 dpi."""
    shading = resize_maps(sample_smooth_field(sampler, 4, 32), shape) * sampler.sample_uniform(*_SHADING_AMPLITUDE)
    reflectance = sampler.sample_uniform(*_REFLECTANCE) + shading
    reflectance += sample_noise_texture(sampler, 0.8, shape) * sampler.sample_uniform(*_NOISE_AMPLITUDE)
    x, y = compute_grid_coordinates(shape, shape[0] / raster_scale, reflectance.device)
    second_clutter_rows = find_rows(sampler.sample_bernoulli(_SECOND_CLUTTER_PROBABILITY).flatten())
    reflectance = _add_clutter(sampler, reflectance, x, y)
    if second_clutter_rows is not None:
        with sampler.select_rows(second_clutter_rows) as branch:
            reflectance[second_clutter_rows] = _add_clutter(branch, reflectance[second_clutter_rows], x, y)
    return reflectance.clamp(0, 1)
