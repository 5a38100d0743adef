"""Coordinate grids, smooth random fields and noise textures."""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.common.image_ops import upsample_maps
from fpfactory.models.common.random_streams import LatentSampler, create_rng, sample_standard_normal

CELL_SIZE_PX = 4  # slowly varying maps have one value for each cell
_TEXTURE_PERIOD = 1024  # also the number of positions of a window along each axis
_TEXTURE_SIDE_MULTIPLE = 512
_FIELD_GAIN = 1.7  # gives a smooth field a standard deviation near 1

GridShape = int | tuple[int, int]  # the side of a square, or (rows, columns)


def _to_rows_and_columns(shape: GridShape) -> tuple[int, int]:
    return (shape, shape) if isinstance(shape, int) else shape


def compute_grid_coordinates(shape: GridShape, height: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return x [1, 1, columns] and y [1, rows, 1] of the centres of square cells whose rows span `height`."""
    rows, columns = _to_rows_and_columns(shape)
    step = height / rows
    x, y = ((torch.arange(count, device=device) + 0.5) * step - count * step / 2 for count in (columns, rows))
    return x.view(1, 1, -1), y.view(1, -1, 1)


def upsample_cells(maps: Tensor) -> Tensor:
    """Resample `maps` [N, rows, columns] from cells to pixels."""
    return upsample_maps(maps, CELL_SIZE_PX)


@functools.lru_cache(64)
@torch.inference_mode(False)  # cached tensors are also used in training
def _get_cosine_basis(mode_count: int, length: int, span: int, device: torch.device) -> Tensor:
    positions = torch.arange(length, device=device) + (0.5 + (span - length) / 2)
    return torch.cos(torch.arange(mode_count, device=device)[:, None] * positions * (math.pi / span))


@functools.cache
@torch.inference_mode(False)
def _get_mode_decay(mode_count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    order = torch.arange(mode_count, device=device)
    decay = 1 / (order[:, None] + order).clamp(min=1) * (order[:, None] + order > 0)
    return decay, _FIELD_GAIN / decay.norm()


def sample_smooth_field(sampler: LatentSampler, mode_count: int, shape: GridShape, span: int | None = None) -> Tensor:
    """Sample a sum of low-frequency cosines [N, rows, columns], with mean 0 and a standard deviation near 1.

    `span` is half the longest wavelength in cells. The default is the side of the grid.
    """
    weights = sampler.sample_normal_tensor(mode_count, mode_count)
    decay, gain = _get_mode_decay(mode_count, weights.device)
    row_basis, column_basis = (
        _get_cosine_basis(mode_count, length, span or length, weights.device) for length in _to_rows_and_columns(shape)
    )
    return row_basis.T @ (weights * decay * gain) @ column_basis


def blur_spectrum(spectrum: Tensor, sigma: float) -> Tensor:
    """Apply a Gaussian blur of `sigma` samples to the `rfft2` spectrum of a square image."""
    side = len(spectrum)
    row_gain, column_gain = (
        torch.exp(-2 * (math.pi * sigma * frequency).square()).clamp(min=1e-9)  # denormal numbers are slow
        for frequency in (torch.fft.fftfreq(side), torch.fft.rfftfreq(side))
    )
    return spectrum * torch.outer(row_gain, column_gain)


@functools.cache
def get_white_noise_spectrum(stream_name: str, side: int) -> Tensor:
    return torch.fft.rfft2(sample_standard_normal(create_rng(stream_name), side, side))


@functools.cache
@torch.inference_mode(False)
def _get_tiled_texture(sigma: float, side: int, device: torch.device) -> Tensor:
    noise = torch.fft.irfft2(blur_spectrum(get_white_noise_spectrum("texture", _TEXTURE_PERIOD), sigma))
    noise = (noise / noise.square().mean().sqrt()).to(device)
    while (padding := min(len(noise), side - len(noise))) > 0:
        noise = F.pad(noise[None], (0, padding, 0, padding), mode="circular")[0]
    return noise


def _sample_window_offsets(sampler: LatentSampler, sigma: float, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return each window's top and left [N, 2], and the texture that they index."""
    offsets = (sampler.sample_uniform_tensor(2) * _TEXTURE_PERIOD).long()
    side = _TEXTURE_PERIOD + math.ceil(max(shape) / _TEXTURE_SIDE_MULTIPLE) * _TEXTURE_SIDE_MULTIPLE
    return offsets, _get_tiled_texture(sigma, side, offsets.device)


def sample_texture_windows(sampler: LatentSampler, sigma: float, shape: GridShape) -> list[Tensor]:
    """Return the result of `sample_noise_texture` as N views [1, rows, columns], without copying."""
    rows, columns = _to_rows_and_columns(shape)
    offsets, texture = _sample_window_offsets(sampler, sigma, (rows, columns))
    return [texture[None, top : top + rows, left : left + columns] for top, left in offsets.tolist()]


def sample_noise_texture(sampler: LatentSampler, sigma: float, shape: GridShape) -> Tensor:
    """Sample unit-variance noise [N, rows, columns] with a Gaussian blur of `sigma`. Do not modify it in place.

    The noise is one of a million windows on a fixed texture. That is much cheaper than new noise, and is the same on
    every device.
    """
    if sampler.is_cuda:
        rows, columns = _to_rows_and_columns(shape)
        offsets, texture = _sample_window_offsets(sampler, sigma, (rows, columns))
        return texture.unfold(0, rows, 1).unfold(1, columns, 1)[offsets[:, 0], offsets[:, 1]]
    windows = sample_texture_windows(sampler, sigma, shape)
    return torch.cat(windows) if len(windows) > 1 else windows[0]
