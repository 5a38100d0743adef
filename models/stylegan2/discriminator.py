"""StyleGAN2's residual discriminator, with adaptive augmentation (Karras et al., 2020)."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fpfactory.models.common import distributed
from fpfactory.models.stylegan2.blur import blur_feature_maps, fuse_blur_into_kernel, should_fold_blur
from fpfactory.models.stylegan2.generator import list_level_resolutions
from fpfactory.models.stylegan2.layers import (
    EqualizedConv2d,
    EqualizedLinear,
    append_minibatch_stddev,
    apply_scaled_leaky_relu,
)

_PATCH_OUTPUT_DEPTH = 2  # the number of blocks before the patch output


class _DiscriminatorBlock(nn.Module):
    """A residual block that halves the resolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = EqualizedConv2d(in_channels, in_channels)
        self.second = EqualizedConv2d(in_channels, out_channels, 3, 2, padding=0)
        self.skip = nn.Parameter(torch.randn(out_channels, in_channels, 1, 1))

    def _downsample_features(self, x: Tensor) -> Tensor:
        if should_fold_blur(x):
            kernel = fuse_blur_into_kernel(self.second.compute_scaled_kernel())
            return F.leaky_relu(F.conv2d(x, kernel, self.second.bias, 2, 2), 0.2)
        return self.second(blur_feature_maps(x, 2))

    def forward(self, x: Tensor) -> Tensor:
        skip = F.conv2d(F.avg_pool2d(x, 2), self.skip / math.sqrt(2 * x.shape[1]))
        return skip.add_(self._downsample_features(self.first(x)), alpha=math.sqrt(0.5))


def apply_adaptive_augmentation(images: Tensor, uniforms: Tensor, probability: Tensor) -> Tensor:
    """Apply a differentiable flip, translation, rotation, zoom, brightness change and contrast change.

    Args:
        images: [N, 1, S, S].
        uniforms: [N, 13], from 0 to 1. The first six select the augmentations, and the others set their magnitudes.
        probability: The probability of each augmentation.

    Returns:
        The augmented images, [N, 1, S, S].
    """
    is_selected = (uniforms[:, :6] < probability).float().T
    is_flipped, is_translated, is_rotated, is_zoomed, changes_brightness, changes_contrast = is_selected.unbind()
    magnitudes = 2 * uniforms[:, 6:].T - 1
    side = images.shape[-1]
    angle = is_rotated * magnitudes[0] * math.pi
    scale = 2 ** (is_zoomed * magnitudes[1] * 0.3)
    flip = 1 - 2 * is_flipped * (magnitudes[2] > 0)
    shift_px = (is_translated * magnitudes[3:5] * side / 8).round()  # an integer shift causes no blur
    shift_x, shift_y = (shift_px * 2 / side).unbind()
    cos = scale * angle.cos()
    sin = scale * angle.sin()
    matrix = torch.stack([flip * cos, -sin, shift_x, flip * sin, cos, shift_y], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrix, list(images.shape), align_corners=False)
    images = F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    brightness = (changes_brightness * magnitudes[5] * 0.3).view(-1, 1, 1, 1)
    contrast = 2 ** (changes_contrast * magnitudes[6]).view(-1, 1, 1, 1)
    return (images + brightness) * contrast


class StyleGAN2Discriminator(nn.Module):
    """The discriminator, with its augmentation probability as a buffer.

    Args:
        size: The side of the images, in pixels.
        channels: The channel count of each level, from the lowest resolution to the highest.
        patches: Whether to add an output that scores local patches.
    """

    UNIFORMS_PER_IMAGE = 13  # the columns of `uniforms` in `create_augmented_views`
    probability: Tensor  # of each augmentation

    def __init__(self, size: int, channels: Sequence[int], patches: bool) -> None:
        super().__init__()
        widths = list(reversed(channels))
        self.entry = EqualizedConv2d(1, widths[0], 1)
        self.blocks = nn.ModuleList(_DiscriminatorBlock(*pair) for pair in itertools.pairwise(widths))
        patch_width = widths[_PATCH_OUTPUT_DEPTH]
        self.patch_hidden = EqualizedConv2d(patch_width, patch_width) if patches else None
        self.patch_score = EqualizedLinear(patch_width, 1) if patches else None
        self.last = EqualizedConv2d(widths[-1] + 1, widths[-1])
        self.hidden = EqualizedLinear(widths[-1] * list_level_resolutions(size)[0] ** 2, widths[-1])
        self.score = EqualizedLinear(widths[-1], 1)
        self.register_buffer("probability", torch.zeros(()))

    def create_augmented_views(self, images: Tensor, uniforms: Tensor) -> list[Tensor]:
        """Return the input of `forward` for `images` [N, S, S] and `uniforms` [N, UNIFORMS_PER_IMAGE]."""
        return [apply_adaptive_augmentation(images[:, None], uniforms, self.probability)]

    def update_augmentation_probability(self, real_logits: Tensor, target: float, step_size: float) -> None:
        """Raise `probability` by `step_size` if the mean sign of `real_logits` exceeds `target`, or else lower it."""
        mean_sign = distributed.average_across_ranks(real_logits.sign().mean())
        self.probability.add_((mean_sign - target).sign() * step_size).clamp_(0, 1)

    def forward(self, views: list[Tensor]) -> list[Tensor]:
        """Return the logits of each image [N, 1] and, with `patches`, those of its patches [N, patch count]."""
        x = self.entry(views[0])
        patch_logits = []
        for depth, block in enumerate(self.blocks, 1):
            x = block(x)
            if depth == _PATCH_OUTPUT_DEPTH and self.patch_hidden and self.patch_score:
                patch_features = self.patch_hidden(x).permute(0, 2, 3, 1).flatten(0, 2)
                patch_logits.append(self.patch_score(patch_features).view(len(x), -1).float())
        features = self.last(append_minibatch_stddev(x)).flatten(1)
        image_logits = self.score(apply_scaled_leaky_relu(self.hidden(features))).float()
        return [image_logits, *patch_logits]
