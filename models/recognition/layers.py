"""Layers that the built-in backbones share."""

from torch import Tensor, nn
from torch.nn import functional as F


def build_conv_norm_layers(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, dilation: int = 1
) -> list[nn.Module]:
    """Build a convolution that divides the resolution by `stride`, and its batch normalization."""
    padding = kernel_size // 2 * dilation
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, bias=False)
    return [convolution, nn.BatchNorm2d(out_channels)]


class ResidualBlock(nn.Sequential):
    """One 3 × 3 convolution with batch normalization, an identity shortcut and ReLU."""

    def __init__(self, channels: int, dilation: int = 1) -> None:
        super().__init__(*build_conv_norm_layers(channels, channels, dilation=dilation))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(super().forward(x).add_(x), inplace=True)
