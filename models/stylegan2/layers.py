"""StyleGAN2's layers (Karras et al., 2020), all with an equalized learning rate."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ACTIVATION_GAIN = math.sqrt(2)


def apply_scaled_leaky_relu(x: Tensor) -> Tensor:
    return F.leaky_relu(x, 0.2) * ACTIVATION_GAIN


class EqualizedLinear(nn.Module):
    """A linear layer.

    Args:
        in_features: The length of each input.
        out_features: The length of each output.
        bias: The initial bias.
        rate: The learning rate multiplier.
    """

    def __init__(self, in_features: int, out_features: int, bias: float = 0.0, rate: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(out_features, in_features) / rate)
        self.bias = nn.Parameter(torch.full((out_features,), bias / rate))
        self.lr_multiplier = rate
        self.weight_gain = rate / math.sqrt(in_features)

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight.T, beta=self.lr_multiplier, alpha=self.weight_gain)


class EqualizedConv2d(nn.Module):
    """A convolution followed by leaky ReLU. The default `padding` divides the resolution by `stride`."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, padding: int | None = None
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(out_channels, in_channels, kernel_size, kernel_size))
        self.bias = nn.Parameter(torch.zeros(out_channels))
        self.weight_gain = ACTIVATION_GAIN / math.sqrt(in_channels * kernel_size**2)
        self.stride = stride
        self.padding = (kernel_size - stride + 1) // 2 if padding is None else padding

    def compute_scaled_kernel(self) -> Tensor:
        return (self.weight * self.weight_gain).contiguous(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        x = F.conv2d(x, self.compute_scaled_kernel(), self.bias, self.stride, self.padding)
        return F.leaky_relu(x, 0.2, inplace=True)


class MappingNetwork(nn.Module):
    """A perceptron that maps z to w for one latent group.

    Args:
        latent_dim: The length of z.
        width: The length of w and of each hidden layer.
        depth: The layer count.
        rate: The learning rate multiplier.
    """

    def __init__(self, latent_dim: int, width: int, depth: int, rate: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            EqualizedLinear(width if index else latent_dim, width, rate=rate) for index in range(depth)
        )

    def forward(self, z: Tensor) -> Tensor:
        w = z * torch.rsqrt(z.square().mean(1, keepdim=True) + 1e-8)
        for layer in self.layers:
            w = apply_scaled_leaky_relu(layer(w))
        return w


class ModulatedConv2d(nn.Module):
    """The base of modulated convolutions. They scale activations, which is far cheaper than per-sample weights."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, style_dim: int, is_upsampling: bool = False
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(out_channels, in_channels, kernel_size, kernel_size))
        self.style = EqualizedLinear(style_dim, in_channels, bias=1.0)
        self.weight_gain = 1 / math.sqrt(in_channels * kernel_size**2)
        self.is_upsampling = is_upsampling
        self._cache: dict[str, tuple[tuple[int, int], Any]] = {}

    def get_or_compute_cached[Value](self, key: str, compute_value: Callable[[], Value]) -> Value:
        """Return `compute_value()`, which inference mode caches under `key` until `weight` changes.

        Preprocessing a kernel with many channels takes longer than convolving a small image with it.
        """
        if not torch.is_inference_mode_enabled() or self.weight.is_inference():
            return compute_value()
        weight_version = (self.weight.data_ptr(), self.weight._version)
        if key not in self._cache or self._cache[key][0] != weight_version:
            self._cache[key] = (weight_version, compute_value())
        return self._cache[key][1]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cache": {}}  # its entries are valid only for this `weight` tensor

    def _prepare_kernel(self) -> tuple[Tensor, Tensor]:
        """Return the kernel in the convolution's layout, and its squared norms [in_channels, out_channels]."""
        kernel = self.weight.transpose(0, 1) if self.is_upsampling else self.weight
        return kernel.contiguous(memory_format=torch.channels_last), self.weight.square().sum((2, 3)).T

    def compute_modulation(self, w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the operands of the convolution for the styles `w` [N, style_dim].

        Returns:
            The kernel, the input scales [N, in_channels, 1, 1] and the demodulation scales [N, out_channels, 1, 1].
        """
        kernel, squared_norms = self.get_or_compute_cached("kernel", self._prepare_kernel)
        with torch.autocast(w.device.type, enabled=False):
            style = self.style(w.float()) * self.weight_gain
            demodulation = torch.rsqrt(style.square() @ squared_norms + 1e-8)
        return kernel, style[..., None, None], demodulation[..., None, None]


class ModulatedProjection(ModulatedConv2d):
    """A modulated 1 × 1 convolution without demodulation, which projects features to output maps."""

    def __init__(self, in_channels: int, out_channels: int, style_dim: int) -> None:
        super().__init__(in_channels, out_channels, 1, style_dim)
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        weight = self.weight.flatten(1) * (self.style(w) * self.weight_gain)[:, None]  # [N, out_channels, in_channels]
        # The first form keeps the gradient channels-last, without which the previous layer is several times slower.
        maps = (x.flatten(2).mT @ weight.mT).mT if x.requires_grad else weight @ x.flatten(2)
        return maps.unflatten(2, x.shape[2:]).float() + self.bias[:, None, None]


def append_minibatch_stddev(x: Tensor, group_size: int = 4) -> Tensor:
    """Append a channel to `x` with the standard deviation within each group of adjacent samples.

    `group_size` is reduced to a divisor of the batch size, which may therefore have any value.
    """
    group_size = math.gcd(group_size, len(x))
    stddev = (x.float().unflatten(0, (-1, group_size)).var(1, correction=0) + 1e-8).sqrt().mean((1, 2, 3))
    channel = stddev.repeat_interleave(group_size).view(-1, 1, 1, 1).expand(-1, 1, *x.shape[2:])
    return torch.cat([x, channel.to(x.dtype)], dim=1)
