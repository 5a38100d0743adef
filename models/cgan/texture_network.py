"""The convolutional network that gives a warped master print a sensor's texture."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_FINE_CHANNELS = 16  # at half resolution
_COARSE_CHANNELS = 32  # at a quarter, which is a canvas's cells
_LEAKY_SLOPE = 0.2


class TextureOutput(NamedTuple):
    # Images [N, H, W].
    relief_offset: Tensor
    intensity_offset: Tensor  # relative to the local intensity range
    noise_gain: Tensor

    # Maps over the cells, which adjust `AppearanceParameters`.
    log_sharpness_gain: Tensor
    log_sensor_noise_gain: Tensor
    foreground_offset: Tensor
    background_offset: Tensor


_IMAGE_OUTPUT_COUNT = 3
_MAP_OUTPUT_COUNT = len(TextureOutput._fields) - _IMAGE_OUTPUT_COUNT


def _apply_convolution(convolution: nn.Conv2d, features: Tensor) -> Tensor:
    """Convolve channels-last `features` [N, H, W, C] without a copy."""
    return convolution(features.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _apply_activation(features: Tensor) -> Tensor:
    return F.leaky_relu(features, _LEAKY_SLOPE, inplace=True)


class TextureNetwork(nn.Module):
    """A two-level U-Net with a receptive field of 24 px, which is too small to generate a ridge flow.

    Args:
        condition_dim: The number of conditioning maps.
    """

    def __init__(self, condition_dim: int) -> None:
        super().__init__()
        self.condition = nn.Linear(condition_dim, _COARSE_CHANNELS)
        self.modulation = nn.Linear(_COARSE_CHANNELS, 2 * _COARSE_CHANNELS + _MAP_OUTPUT_COUNT)
        self.fine_encoder = nn.Conv2d(3, _FINE_CHANNELS, 4, 2, 1)
        self.coarse_encoder = nn.Conv2d(_FINE_CHANNELS, _COARSE_CHANNELS, 3, 2, 1)
        self.coarse_block = nn.Conv2d(_COARSE_CHANNELS, _COARSE_CHANNELS, 3, 1, 1)
        self.upsampler = nn.Linear(_COARSE_CHANNELS, 4 * _FINE_CHANNELS, bias=False)
        self.fine_block = nn.Conv2d(_FINE_CHANNELS, _FINE_CHANNELS, 3, 1, 1)
        self.output = nn.Linear(_FINE_CHANNELS, 4 * _IMAGE_OUTPUT_COUNT, bias=False)
        for convolution in (self.fine_encoder, self.coarse_encoder, self.coarse_block, self.fine_block):
            nn.init.kaiming_normal_(convolution.weight, a=0.4)
        with torch.no_grad():  # the four subpixels start equal, which avoids a checkerboard (Aitken et al., 2017)
            self.upsampler.weight.copy_(self.upsampler.weight[:_FINE_CHANNELS].repeat(4, 1) * 1.2)
            self.output.weight.copy_(self.output.weight[:_IMAGE_OUTPUT_COUNT].repeat_interleave(4, dim=0) * 0.5)
            self.modulation.weight *= 0.3
        self.to(memory_format=torch.channels_last)

    def forward(self, inputs: Tensor, condition: Tensor) -> TextureOutput:
        """Predict the texture of N impressions.

        Args:
            inputs: The relief, the finger's fixed noise and the impression's white noise, [N, 3, H, W].
            condition: [N, H / 4, W / 4, condition_dim].
        """
        count, rows, columns, _ = condition.shape
        embedding = F.relu(self.condition(condition), inplace=True)
        # Three products give contiguous results, which the elementwise operations below read faster than slices.
        weights = self.modulation.weight.split(_COARSE_CHANNELS)
        biases = self.modulation.bias.split(_COARSE_CHANNELS)
        gain, bias, maps = (F.linear(embedding, *pair) for pair in zip(weights, biases, strict=True))

        fine = _apply_activation(self.fine_encoder(inputs).permute(0, 2, 3, 1))
        coarse = _apply_activation(_apply_convolution(self.coarse_encoder, fine).add_(bias))
        block = _apply_convolution(self.coarse_block, coarse)
        coarse = _apply_activation(torch.addcmul(block, block, gain).add_(bias)) + coarse
        subpixels = self.upsampler(coarse).view(count, rows, columns, 2, -1).transpose(2, 3)
        fine = (fine.reshape(subpixels.shape) + subpixels).reshape(fine.shape)
        fine = _apply_activation(_apply_convolution(self.fine_block, _apply_activation(fine)))

        planes = (self.output.weight @ fine.flatten(0, 2).T).view(-1, 2, 2, count, 2 * rows, 2 * columns)
        image_rows = torch.view_as_real(torch.complex(planes[:, :, 0].float(), planes[:, :, 1].float()))
        images = image_rows.permute(0, 2, 3, 1, 4, 5).reshape(-1, count, 4 * rows, 4 * columns)
        return TextureOutput(*images, *maps.float().unbind(3))
