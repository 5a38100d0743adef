"""The two steered backbones: `steered`, which works at 250 dpi, and `dense`, which works at 500 dpi."""

from fractions import Fraction

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fpfactory.models.common.quadrature_stem import QuadratureStem
from fpfactory.models.recognition.dense_matching import LATTICE_SPACING_PX
from fpfactory.models.recognition.layers import ResidualBlock, build_conv_norm_layers
from fpfactory.models.recognition.steered import FEATURE_STRIDE, MAP_COUNT, SteeredDesign

STEERED_BACKBONE = "steered"
DENSE_BACKBONE = "dense"

_STEM_CHANNELS = 32
_FINE_CHANNELS = 48
_COARSE_CHANNELS = 96
_OUTPUT_INIT_GAIN = 0.2
_INNER_RINGS = ((0.7, 2), (1.8, 4), (3.1, 5), (4.6, 6), (6.3, 7))


def _build_flat_trunk() -> nn.Module:
    return nn.Sequential(
        *build_conv_norm_layers(1, _STEM_CHANNELS, 7, 2),
        nn.ReLU(inplace=True),
        *build_conv_norm_layers(_STEM_CHANNELS, _FINE_CHANNELS, 3, 2),
        nn.ReLU(inplace=True),
        *(ResidualBlock(_FINE_CHANNELS, dilation) for dilation in (1, 1, 2, 2, 1)),
        nn.Conv2d(_FINE_CHANNELS, MAP_COUNT, 1),
    )


class _PyramidTrunk(nn.Module):
    """Reads single ridges with a stride of 4 px, and their surroundings with a stride of 8 px."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            QuadratureStem(),
            nn.BatchNorm2d(_FINE_CHANNELS),
            ResidualBlock(_FINE_CHANNELS),
        )
        self.coarse = nn.Sequential(
            *build_conv_norm_layers(_FINE_CHANNELS, _COARSE_CHANNELS, 3, 2),
            nn.ReLU(inplace=True),
            *(ResidualBlock(_COARSE_CHANNELS, dilation) for dilation in (1, 2, 1)),
            nn.Conv2d(_COARSE_CHANNELS, 4 * _FINE_CHANNELS, 1),
        )
        self.output = nn.Sequential(
            ResidualBlock(_FINE_CHANNELS), nn.Conv2d(_FINE_CHANNELS, MAP_COUNT + FEATURE_STRIDE**2, 1)
        )
        with torch.no_grad():
            self.output.get_parameter("1.weight").mul_(_OUTPUT_INIT_GAIN)

    def forward(self, images: Tensor) -> Tensor:
        fine = self.fine(images)
        context = F.pixel_shuffle(self.coarse(fine), 2)
        return self.output((fine + context[:, :, : fine.shape[2], : fine.shape[3]]).relu_())


STEERED_DESIGNS = {
    STEERED_BACKBONE: SteeredDesign(
        build_trunk=_build_flat_trunk,
        lattice_spacing=Fraction(5, 2),
        rings=_INNER_RINGS,
        pooled_feature_dim=768,
        training_point_fraction=0.55,
        requires_mask_seed=False,
        max_positive_distance_px=11,
        min_negative_distance_px=24,
    ),
    DENSE_BACKBONE: SteeredDesign(
        build_trunk=_PyramidTrunk,
        lattice_spacing=Fraction(LATTICE_SPACING_PX, FEATURE_STRIDE),
        rings=(*_INNER_RINGS, (8.5, 8)),
        pooled_feature_dim=0,
        training_point_fraction=0.7,
        requires_mask_seed=True,
        max_positive_distance_px=7.5,
        min_negative_distance_px=16,
    ),
}
