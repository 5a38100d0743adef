"""Resampling and filtering of maps [N, H, W]. This is the only module that chooses between OpenCV and torch.

OpenCV is two to five times as fast on a CPU. Torch handles GPU tensors and tensors that require gradients.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.common.generator import to_uint8

_BINOMIAL_KERNEL = np.outer([1, 2, 1], [1, 2, 1]).astype(np.float32) / 16
_IDENTITY_KERNEL = np.pad(np.ones((1, 1), np.float32), 1)


def _can_use_opencv(*tensors: Tensor | None) -> bool:
    return all(
        tensor is None or (tensor.is_cpu and tensor.dtype == torch.float32 and not tensor.requires_grad)
        for tensor in tensors
    )


@contextlib.contextmanager
def _limit_opencv_threads() -> Iterator[None]:
    """Run OpenCV on one thread: its pool would take other workers' cores, and deadlock a forked process."""
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(thread_count)


def stack_channels_last(images: Sequence[Tensor]) -> Tensor:
    """Stack C `images` [N, H, W] into [N, C, H, W], in the channels-last memory format."""
    if not _can_use_opencv(*images):
        return torch.stack([*images], dim=1).contiguous(memory_format=torch.channels_last)
    with _limit_opencv_threads():
        interleaved = cv2.merge([image.flatten(0, 1).numpy() for image in images])
    return torch.from_numpy(interleaved).view(*images[0].shape, -1).permute(0, 3, 1, 2)


def crop_windows(images: Tensor, corners: Tensor, shape: tuple[int, int]) -> Tensor:
    """Return windows [N, *shape] of `images` [N or 1, H, W], at the tops and lefts `corners` [N, 2].

    The result may be a view, so do not modify it in place.
    """
    rows, columns = shape
    if images.is_cpu and len(corners) == 1:
        top, left = corners[0].tolist()
        return images[:, top : top + rows, left : left + columns]
    image_indices = torch.arange(len(images), device=images.device)
    return images.unfold(1, rows, 1).unfold(2, columns, 1)[image_indices, corners[:, 0], corners[:, 1]]


def interpolate_images(
    images: Tensor, shape: tuple[int, int] | None = None, factor: float | None = None, mode: str = "bilinear"
) -> Tensor:
    """Resample `images` [N, C, H, W] with torch, to `shape` or by `factor`. `mode` is "bilinear" or "bicubic".

    In deterministic mode `F.interpolate` replaces CUDA's kernel with dozens of operations, for the sake of the backward
    pass. The kernel's forward pass is deterministic, so it is called directly unless `images` requires gradients.
    """
    if images.requires_grad:
        return F.interpolate(images, shape, factor, mode)
    kernel = getattr(torch._C._nn, f"upsample_{mode}2d")
    return kernel(images, shape, False, None if factor is None else [factor, factor])


def resize_maps(maps: Tensor, shape: tuple[int, int]) -> Tensor:
    """Resample `maps` bilinearly to `shape`, which is (rows, columns)."""
    if not _can_use_opencv(maps):
        return interpolate_images(maps[:, None], shape)[:, 0]
    resized = np.empty((len(maps), *shape), np.float32)
    with _limit_opencv_threads():
        for source, target in zip(maps.numpy(), resized, strict=True):
            cv2.resize(source, shape[::-1], target)
    return torch.from_numpy(resized)


def upsample_maps(maps: Tensor, factor: int) -> Tensor:
    """Resample `maps` bilinearly to `factor` times their height and width."""
    rows, columns = maps.shape[1:]
    if not maps.requires_grad:
        return resize_maps(maps, (rows * factor, columns * factor))
    # The backward pass of two matrix products is many times as fast as that of `interpolate`.
    row_weights, column_weights = (
        F.interpolate(torch.eye(count, device=maps.device)[None], count * factor, mode="linear")[0]
        for count in (rows, columns)
    )
    return row_weights.T @ (maps @ column_weights)


class _BinomialBlur(torch.autograd.Function):
    """A 3 × 3 binomial filter. It is self-adjoint, which spares autograd a copy for every slice."""

    @staticmethod
    def forward(_: Any, images: Tensor) -> Tensor:
        for axis in (1, 2):
            length = images.shape[axis] - 1
            blurred = images * 2
            for offset in (0, 1):
                blurred.narrow(axis, offset, length).add_(images.narrow(axis, 1 - offset, length))
                blurred.select(axis, -offset).add_(images.select(axis, -offset))
            images = blurred
        return images.mul_(1 / 16)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return _BinomialBlur.apply(gradient)


def apply_binomial_blur(images: Tensor) -> Tensor:
    return _BinomialBlur.apply(images)


def blend_with_blur(images: Tensor, amounts: Tensor) -> Tensor:
    """Blend `images` with their 3 × 3 binomial blur by `amounts` [N, 1, 1]."""
    if not _can_use_opencv(images, amounts):
        return torch.lerp(images, apply_binomial_blur(images), amounts)
    blended = images.new_empty(images.shape)
    with _limit_opencv_threads():
        for source, amount, target in zip(images.numpy(), amounts.flatten().tolist(), blended.numpy(), strict=True):
            kernel = _IDENTITY_KERNEL + amount * (_BINOMIAL_KERNEL - _IDENTITY_KERNEL)
            cv2.filter2D(source, -1, kernel, target, borderType=cv2.BORDER_REPLICATE)
    return blended


def apply_separable_filter(images: Tensor, taps_x: Tensor, taps_y: Tensor) -> Tensor:
    """Correlate `images` with an odd number of taps along each axis, replicating their borders."""
    if not _can_use_opencv(images, taps_x, taps_y):
        count = len(images)
        padded = F.pad(images[None], [len(taps_x) // 2] * 2 + [len(taps_y) // 2] * 2, mode="replicate")
        filtered = F.conv2d(padded, taps_x.expand(count, 1, 1, -1), groups=count)
        return F.conv2d(filtered, taps_y[:, None].expand(count, 1, -1, 1), groups=count)[0]
    filtered = images.new_empty(images.shape)
    with _limit_opencv_threads():
        for source, target in zip(images.numpy(), filtered.numpy(), strict=True):
            cv2.sepFilter2D(source, -1, taps_x.numpy(), taps_y.numpy(), target, borderType=cv2.BORDER_REPLICATE)
    return filtered


def to_sampling_grid(x: Tensor, y: Tensor) -> Tensor:
    """Interleave `x` and `y` in a last dimension, as `grid_sample` requires."""
    return torch.view_as_real(torch.complex(x, y))


def sample_master_maps(maps: Tensor, grid: Tensor) -> Tensor:
    """Sample F maps at the points `grid` [F × I, rows, columns, 2] of their impressions, from -1 to 1."""
    finger_grids = grid.reshape(len(maps), -1, *grid.shape[2:])
    return F.grid_sample(maps[:, None], finger_grids, padding_mode="border", align_corners=False).view(grid.shape[:3])


def sample_layers(layers: Tensor, weights: Tensor | None, x: Tensor, y: Tensor) -> Tensor:
    """Sample a weighted sum of `layers` [F, L, H, W] at `x` and `y` [F × I, rows, columns], from -1 to 1.

    `weights` is [F × I, L]. None selects the first layer.
    """
    maps = layers[:, 0]
    if weights is not None:
        maps = (weights.unflatten(0, (len(layers), -1)) @ layers.flatten(2)).view(-1, *layers.shape[2:])
    return sample_master_maps(maps, to_sampling_grid(x, y))


def remap_layers(layers: Tensor, weights: Tensor | None, warp: Tensor, factor: int) -> Tensor:
    """Apply `sample_layers` at `warp` [F × I, 2, rows, columns], upsampled by `factor`.

    `warp` holds x and y in pixels from the centre of `layers`.
    """
    height, width = layers.shape[2:]
    if not _can_use_opencv(layers, weights, warp):
        x = upsample_maps(warp[:, 0] * (2 / width), factor)
        y = upsample_maps(warp[:, 1] * (2 / height), factor)
        return sample_layers(layers, weights, x, y)
    size = (warp.shape[3] * factor, warp.shape[2] * factor)
    coordinates = (warp + warp.new_tensor([width - 1, height - 1]).view(2, 1, 1) / 2).numpy()
    row_ranges = np.nan_to_num([coordinates[:, 1].min((1, 2)), coordinates[:, 1].max((1, 2))]).clip(0, height - 1)
    remapped = layers.new_empty(len(warp), *size[::-1])
    impression_count = len(warp) // len(layers)
    with _limit_opencv_threads():
        for index, (top, bottom) in enumerate(row_ranges.astype(int).T.tolist()):
            # Summing only the rows in use, just before they are read, keeps them in the CPU's cache.
            strip = layers[index // impression_count, :, top : bottom + 2]
            source = strip[0] if weights is None else (weights[index] @ strip.flatten(1)).view(-1, width)
            map_x = cv2.resize(coordinates[index, 0], size)
            map_y = cv2.resize(coordinates[index, 1] - np.float32(top), size)
            cv2.remap(source.numpy(), map_x, map_y, cv2.INTER_LINEAR, remapped[index].numpy(), cv2.BORDER_REPLICATE)
    return remapped


def quantize_images(images: Tensor) -> Tensor:
    """Convert intensities from -1 to 1, of any shape, to uint8. A tie may round differently from `to_uint8`."""
    if not _can_use_opencv(images):
        return to_uint8(images)
    rows = images.reshape(-1, images.shape[-1]).numpy()
    with _limit_opencv_threads():
        return torch.from_numpy(cv2.addWeighted(rows, 127.5, rows, 0, 127.5, dtype=cv2.CV_8U)).view(images.shape)
