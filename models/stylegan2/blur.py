"""StyleGAN2's [1, 3, 3, 1] low-pass filter."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


@functools.cache
def _build_blur_kernel(channel_count: int, gain: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Build the depthwise kernel. It is cached because a copy to a GPU waits for all work that is queued there."""
    with torch.inference_mode(False):
        taps = torch.tensor([1.0, 3.0, 3.0, 1.0], dtype=dtype, device=device)
        return (torch.outer(taps, taps) * (gain / 64)).repeat(channel_count, 1, 1, 1)


def _get_blur_kernel(x: Tensor, gain: float) -> Tensor:
    return _build_blur_kernel(x.shape[1], gain, x.dtype, x.device)


class _BlurFunction(torch.autograd.Function):
    """A blur whose gradient is another blur. Autograd's second derivative of a depthwise convolution is very slow."""

    @staticmethod
    def forward(context: Any, x: Tensor, padding: int) -> Tensor:
        context.padding = padding
        x = x.contiguous(memory_format=torch.channels_last)
        return F.conv2d(x, _get_blur_kernel(x, 1), padding=padding, groups=x.shape[1])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _BlurFunction.apply(gradient, 3 - context.padding), None


def blur_feature_maps(x: Tensor, padding: int) -> Tensor:
    """Blur each channel of `x` [N, C, H, W]. H and W change by 2 × `padding` − 3."""
    return _BlurFunction.apply(x, padding)


def should_fold_blur(x: Tensor) -> bool:
    """Return whether to blur a strided convolution's kernel instead of its activations `x`. The result is the same.

    That takes four times the arithmetic and saves a pass over memory, which is faster in half precision on a GPU.
    """
    return x.is_cuda and torch.is_autocast_enabled("cuda")


def fuse_blur_into_kernel(kernel: Tensor) -> Tensor:
    """Blur a 3 × 3 `kernel` into a 6 × 6 one, which requires a padding of 2."""
    with torch.autocast(kernel.device.type, enabled=False):
        return blur_feature_maps(kernel, 3)


def upsample_image(image: Tensor) -> Tensor:
    """Double the height and width of `image` [N, 1, H, W]."""
    with torch.autocast(image.device.type, enabled=False):
        return F.conv_transpose2d(image, _get_blur_kernel(image, 4), stride=2, padding=1)
