"""The patch discriminator that trains a sensor's texture network."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fpfactory.models.cgan.sensor import CONDITION_DIM
from fpfactory.models.common.image_ops import apply_binomial_blur

_WIDTHS = (24, 48, 64)
_POOLED_HIDDEN_DIM = 64
_DETAIL_GAIN = 3
_HIGH_PASS_GAIN = 10


class DiscriminatorOutput(NamedTuple):
    logits: list[Tensor]  # of two patch heads and one head over the whole crop
    pooled_features: list[Tensor]  # each level's mean over the crop, [N, channels]


class TextureDiscriminator(nn.Module):
    """It is conditioned on each crop's mean appearance only.

    A real crop's own maps describe its local accidents, by which a discriminator would win without learning texture.
    """

    def __init__(self) -> None:
        super().__init__()
        stem = nn.Conv2d(3, _WIDTHS[0], 4, 2, 1)
        self.levels = nn.ModuleList([stem, *(nn.Conv2d(*pair, 3, 2, 1) for pair in itertools.pairwise(_WIDTHS))])
        self.context = nn.Conv2d(_WIDTHS[-1], _WIDTHS[-1], 3, 1, 1)
        self.condition = nn.Linear(CONDITION_DIM, _WIDTHS[1])
        self.patch_heads = nn.ModuleList(nn.Conv2d(_WIDTHS[-1], 1, 1) for _ in range(2))
        self.crop_head = nn.Sequential(
            nn.Linear(sum(_WIDTHS), _POOLED_HIDDEN_DIM), nn.LeakyReLU(0.2), nn.Linear(_POOLED_HIDDEN_DIM, 1)
        )
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor, mean_intensity: Tensor, gain: Tensor, condition: Tensor) -> DiscriminatorOutput:
        """Score `images` [N, H, W].

        Args:
            images: Intensities from -1 to 1.
            mean_intensity: Each crop's expected mean, [N, 1, 1].
            gain: [N, 1, 1], which amplifies the detail of faint crops.
            condition: [N, CONDITION_DIM].
        """
        detail = (images - mean_intensity) * (gain * _DETAIL_GAIN)
        high_pass = (images - apply_binomial_blur(images)) * (gain * _HIGH_PASS_GAIN)
        features = torch.stack([detail, high_pass, images], dim=3).permute(0, 3, 1, 2)
        pooled_features = []
        for index, level in enumerate(self.levels):
            features = level(features)
            if index == 1:
                features = features + self.condition(condition)[..., None, None]
            features = F.leaky_relu(features, 0.2, inplace=True)
            pooled_features.append(features.mean((2, 3)).float())
        context = F.leaky_relu(self.context(features), 0.2, inplace=True)
        logits = [head(inputs) for head, inputs in zip(self.patch_heads, (features, context), strict=True)]
        logits.append(self.crop_head(torch.cat(pooled_features, dim=1)))
        return DiscriminatorOutput([logit.float() for logit in logits], pooled_features)
