"""Finger-UNet: one encoder, and decoders for the clean print, its minutiae and its orientation field."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fpfactory.models.common.batch_norm_fusion import fuse_batch_norms
from fpfactory.models.common.filters import normalize_local_contrast
from fpfactory.models.enhancement.wavelets import (
    WaveletBands,
    apply_wavelet_attention,
    compute_dwt,
    compute_inverse_dwt,
)

UNET_VERSION = 2  # 1 is release 0.2.1's network, which works at full resolution and has no presence maps

_CONTRAST_CELL_PX = 8
_VARIANCE_FLOOR_BY_VERSION = {1: 1e-3, 2: 1e-4}
_MIN_SIDE_MULTIPLE = 16
_PRESENCE_LEVEL = 2  # counted from the highest resolution; its cells are 8 px

# Thresholds on probabilities, and the width of the linear ramp around each.
_PRESENCE_THRESHOLD = 0.45
_CONFIDENCE_THRESHOLD = 0.75
_THRESHOLD_WIDTH = 0.2

_CONFIDENCE_RADIUS_CELLS = 4
_SMOOTHING_RADIUS_CELLS = 3
_GATE_EXPONENT = 6


class EnhancerOutput(NamedTuple):
    """The decoders' outputs for images [N, 1, H, W]."""

    ridges: Tensor  # [N, 1, H, W], from -1 on ridges to 1 in valleys
    presence_logits: Tensor | None  # [N, 2, H / 8, W / 8]: that ridges are present, and that `ridges` is correct
    minutiae: Tensor | None = None  # [N, 1, h, w]: the logits of minutia markers
    orientation: Tensor | None = None  # [N, 2, h, w]: cos 2θ and sin 2θ


def _build_conv_stack(widths: Sequence[int], kernel_size: int, separable: bool) -> nn.Sequential:
    layers: list[nn.Module] = []
    padding = kernel_size // 2
    for in_channels, out_channels in itertools.pairwise(widths):
        if separable:
            layers.append(
                nn.Conv2d(in_channels, in_channels, kernel_size, padding=padding, groups=in_channels, bias=False)
            )
            layers.append(nn.Conv2d(in_channels, out_channels, 1, bias=False))
        else:
            layers.append(nn.Conv2d(in_channels, out_channels, kernel_size, padding=padding, bias=False))
        layers += [nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class _SkipConnection(NamedTuple):
    features: Tensor
    bands: WaveletBands | None


class _UNetDecoder(nn.Module):
    """A decoder. `widths` start at the lowest resolution, and `depths` are the convolution counts of later levels."""

    def __init__(self, widths: Sequence[int], depths: Sequence[int], out_channels: int, separable: bool) -> None:
        super().__init__()
        self.narrow = nn.ModuleList(nn.Conv2d(*pair, 1) for pair in itertools.pairwise(widths))
        self.levels = nn.ModuleList(
            _build_conv_stack([2 * width] + [width] * depth, 3, separable)
            for width, depth in zip(widths[1:], depths, strict=True)
        )
        self.output = nn.Conv2d(widths[-1], out_channels, 1)

    def forward(self, x: Tensor, skips: list[_SkipConnection]) -> tuple[Tensor, list[Tensor]]:
        """Return the output, and each level's features from the highest resolution to the lowest."""
        level_features = [x]
        for projection, level, skip in zip(self.narrow, self.levels, reversed(skips), strict=False):
            x = projection(x)
            x = compute_inverse_dwt((x, *skip.bands[1:])) if skip.bands else F.interpolate(x, scale_factor=2)
            x = level(torch.cat([x, skip.features], dim=1))
            level_features.insert(0, x)
        return self.output(x).float(), level_features


def _apply_box_blur(cells: Tensor, side: int) -> Tensor:
    return F.avg_pool2d(cells, side, 1, side // 2, count_include_pad=False)


def _apply_edge_fade(images: Tensor) -> Tensor:
    """Fade `images` towards the print's edge. Stored models of version 1 need this to reproduce their output."""
    darkness = 1 - images
    foreground = ((_apply_box_blur(F.avg_pool2d(darkness, 4), 3) - 0.3) * 8 + 0.5).clamp(0, 1)
    foreground = F.interpolate(_apply_box_blur(_apply_box_blur(foreground, 5), 3), scale_factor=4, mode="bilinear")
    return 1 - darkness * (2 * foreground - 1).clamp(min=0) ** 3


def _apply_soft_threshold(probabilities: Tensor, threshold: float) -> Tensor:
    return ((probabilities - threshold) / _THRESHOLD_WIDTH + 0.5).clamp(0, 1)


def _compute_ridge_gate(presence_logits: Tensor, shape: torch.Size) -> Tensor:
    """Return each pixel's ridge opacity, from 0 to 1. It is 1 where ridges are present and near a confident cell.

    The map is smoothed, because matchers find a row of false minutiae where ridges end abruptly.
    """
    presence, confidence = presence_logits.sigmoid().split(1, dim=1)
    confident_mask = _apply_soft_threshold(presence * confidence, _CONFIDENCE_THRESHOLD)
    confident_mask = F.max_pool2d(confident_mask, 2 * _CONFIDENCE_RADIUS_CELLS + 1, 1, _CONFIDENCE_RADIUS_CELLS)
    gate = _apply_soft_threshold(presence, _PRESENCE_THRESHOLD) * confident_mask
    gate = F.pad(gate, [_SMOOTHING_RADIUS_CELLS] * 4, mode="replicate")
    for _ in range(2 * _SMOOTHING_RADIUS_CELLS):
        gate = F.avg_pool2d(gate, 2, 1)
    return F.interpolate(gate, shape, mode="bilinear") ** _GATE_EXPONENT


class FingerUNet(nn.Module):
    """The enhancement network.

    Args:
        widths: The channel count of each level, from the highest resolution to the lowest.
        wavelets: Whether to resample with the wavelet transform, instead of max pooling and nearest neighbours.
        separable: Whether convolutions are depthwise separable.
        multitask: Whether to add the minutiae and orientation decoders.
        version: 1 or 2. Version 2 packs each 2 × 2 pixels into four channels, so its first level is at half resolution.
    """

    def __init__(
        self, widths: Sequence[int], wavelets: bool, separable: bool, multitask: bool, version: int = 1
    ) -> None:
        super().__init__()
        self.wavelets = wavelets
        self.version = version
        level_count = len(widths) - 1
        self._shuffle_factor = 1 if version == 1 else 2
        self._side_multiple = max(_MIN_SIDE_MULTIPLE, self._shuffle_factor * 2**level_count)
        base_depth = 2 if version == 1 else 3
        encoder_depths = [base_depth] * (level_count - 1) + [base_depth + 1]
        decoder_depths = [base_depth] * (level_count - 1) + [base_depth - 1]
        decoder_widths = list(reversed(widths))

        stem = _build_conv_stack([2 * self._shuffle_factor**2, widths[0]], 5 if version == 1 else 3, separable=False)
        self.encoder = nn.ModuleList([stem])
        for (in_channels, out_channels), depth in zip(itertools.pairwise(widths), encoder_depths, strict=True):
            self.encoder.append(_build_conv_stack([in_channels] + [out_channels] * depth, 3, separable))
        self.image = _UNetDecoder(decoder_widths, decoder_depths, self._shuffle_factor**2, separable)
        # The auxiliary decoders serve only training, so they are shallow and omit the last level.
        self.guides = nn.ModuleList(
            _UNetDecoder(decoder_widths[:-1], [1] * (level_count - 1), out_channels, separable)
            for out_channels in ((1, 2) if multitask else ())
        )
        self.presence = nn.Conv2d(widths[_PRESENCE_LEVEL], 2, 3, padding=1) if version > 1 else None
        self.to(memory_format=torch.channels_last)

    def fuse_batch_norms(self) -> Self:
        """Fold each batch normalization into the preceding convolution.

        Returns:
            A copy for inference only. Version 1 returns itself, since fusing would change the rounding of the
            datasets that it has generated.
        """
        return self if self.version == 1 else fuse_batch_norms(self)

    def _encode_images(self, images: Tensor) -> tuple[Tensor, list[_SkipConnection]]:
        normalized = normalize_local_contrast(images, _CONTRAST_CELL_PX, _VARIANCE_FLOOR_BY_VERSION[self.version])
        x = F.pixel_unshuffle(torch.cat([images, normalized], dim=1), self._shuffle_factor)
        x = self.encoder[0](x.contiguous(memory_format=torch.channels_last))
        skips = []
        for level in self.encoder[1:]:
            bands = compute_dwt(x) if self.wavelets else None
            skips.append(_SkipConnection(x, bands))
            x = level(apply_wavelet_attention(bands) if bands else F.max_pool2d(x, 2))
        return x, skips

    def predict_maps(self, images: Tensor, include_auxiliary: bool = True) -> EnhancerOutput:
        """Run the encoder and the decoders, without padding or gating.

        Args:
            images: [N, 1, H, W], from -1 to 1, with sides that every level can halve.
            include_auxiliary: Whether to run the minutiae and orientation decoders, if the network has them.

        Returns:
            The raw outputs, which the losses take.
        """
        bottleneck, skips = self._encode_images(images)
        ridges, level_features = self.image(bottleneck, skips)
        presence_logits = self.presence(level_features[_PRESENCE_LEVEL]).float() if self.presence else None
        auxiliary_maps = [decoder(bottleneck, skips)[0] for decoder in self.guides] if include_auxiliary else []
        return EnhancerOutput(F.pixel_shuffle(ridges, self._shuffle_factor), presence_logits, *auxiliary_maps)

    def forward(self, images: Tensor) -> Tensor:
        """Enhance prints.

        Args:
            images: [N, 1, H, W] of any size, at 500 dpi, from -1 to 1.

        Returns:
            Images of the same shape and range. Areas without ridges are 1.
        """
        height, width = images.shape[2:]
        multiple = self._side_multiple
        right_padding = (width + multiple - 1) // multiple * multiple - width
        bottom_padding = (height + multiple - 1) // multiple * multiple - height
        padded = F.pad(images, (0, right_padding, 0, bottom_padding), mode="replicate")
        output = self.predict_maps(padded, include_auxiliary=False)
        ridges = output.ridges.clamp(-1, 1)
        if output.presence_logits is None:
            return _apply_edge_fade(ridges)[..., :height, :width]
        return (1 - (1 - ridges) * _compute_ridge_gate(output.presence_logits, ridges.shape[2:]))[..., :height, :width]
