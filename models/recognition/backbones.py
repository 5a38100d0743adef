"""Networks that map a greyscale image to pooled features."""

from typing import Any

from torch import Tensor, nn

from fpfactory.models.recognition.layers import ResidualBlock, build_conv_norm_layers
from fpfactory.models.recognition.steered import SteeredBackbone
from fpfactory.models.recognition.steered_designs import STEERED_DESIGNS

NARROW_BACKBONE = "narrow"
_NARROW_FEATURE_DIM = 768
_TIMM_FAMILIES = ("resnet", "mobilenet", "efficientnet")


class _GlobalAveragePool(nn.Module):
    """Global average pooling. Dividing after the sum avoids a slow copy in the backward pass."""

    def forward(self, x: Tensor) -> Tensor:
        return x.sum((2, 3)) / (x.shape[2] * x.shape[3])


def _build_narrow_backbone() -> nn.Module:
    """Build a network that takes about 0.3 GFLOP for a print at 167 dpi, so that it trains on a CPU."""
    layers = [*build_conv_norm_layers(1, 32, 7, 2), nn.ReLU(inplace=True)]
    for in_channels, out_channels, block_count in ((32, 48, 1), (48, 96, 2), (96, 192, 2)):
        layers += [
            *build_conv_norm_layers(in_channels, out_channels, 3, 2),
            nn.ReLU(inplace=True),
            *(ResidualBlock(out_channels) for _ in range(block_count)),
        ]
    layers += [*build_conv_norm_layers(192, _NARROW_FEATURE_DIM, 1), nn.ReLU(inplace=True), _GlobalAveragePool()]
    return nn.Sequential(*layers)


def list_backbone_names() -> list[str]:
    """List the names that `build_backbone` accepts."""
    import timm  # slow to import, and the built-in backbones do not need it

    timm_names = [name for family in _TIMM_FAMILIES for name in timm.list_models(f"{family}*") if "v5" not in name]
    return [NARROW_BACKBONE, *STEERED_DESIGNS, *timm_names]


def build_backbone(name: str, first_subsampling: bool) -> tuple[nn.Module, int]:
    """Build an untrained backbone.

    Args:
        name: One of `list_backbone_names()`.
        first_subsampling: Whether a timm network keeps its first subsampling. FPGAN-Control removes it, because it
            discards ridge detail: a ResNet loses its max pooling, and the others' first convolution gets stride 1.

    Returns:
        The network and the length of its feature vector.
    """
    if name == NARROW_BACKBONE:
        return _build_narrow_backbone(), _NARROW_FEATURE_DIM
    if design := STEERED_DESIGNS.get(name):
        return SteeredBackbone(design), design.pooled_feature_dim
    import timm

    network: Any = timm.create_model(name, in_chans=1, num_classes=0)
    if not first_subsampling:
        if name.startswith("resnetv2"):
            network.stem.pool = nn.Identity()
        elif name.startswith("resnet"):
            network.maxpool = nn.Identity()
        else:
            network.conv_stem.stride = (1, 1)
    return network, network.head_hidden_size
