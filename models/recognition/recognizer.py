"""The recognizer network, which maps a print to a unit embedding and, with a steered backbone, local descriptors."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fpfactory.models.common.filters import downsample_images, normalize_local_contrast
from fpfactory.models.common.generator import from_uint8
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.models.enhancement.unet import FingerUNet
from fpfactory.models.recognition.backbones import build_backbone
from fpfactory.models.recognition.descriptor_sketch import DescriptorSketch
from fpfactory.models.recognition.steered import SteeredBackbone, SteeredFeatures

_CONTRAST_CELL_PX = 12  # at 500 dpi; contrast is normalized over 3 × 3 cells
_SKETCH_SHARE = 0.45  # of the cosine of two embeddings that have a shortlist part


class Recognizer(nn.Module):
    """A backbone with its preprocessing and its embedding layer.

    Args:
        backbone: One of `list_backbone_names()`.
        reduction: The network works at 500 / `reduction` dpi.
        embedding: The length of an embedding.
        first_subsampling: As in `build_backbone`.
        enhancer: The `FingerUNet` arguments of a network that was trained on enhanced prints, and so contains one.
        shortlist: The arguments of a frozen recognizer, whose embedding is appended to the `dense` backbone's.
    """

    def __init__(
        self,
        backbone: str,
        reduction: int,
        embedding: int,
        first_subsampling: bool,
        enhancer: dict[str, Any] | None = None,
        shortlist: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.enhancer = FingerUNet(**enhancer).eval().requires_grad_(False) if enhancer else None
        self.shortlist = Recognizer(**shortlist).eval().requires_grad_(False) if shortlist else None
        self.backbone_name = backbone
        self.reduction = reduction
        self.backbone, feature_dim = build_backbone(backbone, first_subsampling)
        self.neck: nn.Module
        if feature_dim:
            self.neck = nn.Sequential(
                nn.Linear(feature_dim, embedding, bias=False), nn.BatchNorm1d(embedding, affine=False)
            )
        else:
            self.neck = DescriptorSketch(embedding)
        self.to(memory_format=torch.channels_last)

    @property
    def has_descriptors(self) -> bool:
        """Whether `extract_features` returns local features."""
        return isinstance(self.backbone, SteeredBackbone)

    @property
    def learns_embedding(self) -> bool:
        """Whether the embedding needs a loss of its own. Otherwise it follows from the descriptors."""
        return not isinstance(self.neck, DescriptorSketch)

    def _project_features(self, *features: Tensor) -> Tensor:
        with torch.autocast(features[0].device.type, enabled=False):
            return F.normalize(self.neck(*(tensor.float() for tensor in features)))

    def extract_features(self, images: Tensor, points: Tensor | None = None) -> tuple[Tensor, SteeredFeatures | None]:
        """Run the network.

        Args:
            images: [N, 1, H, W], from -1 to 1, at 500 / `reduction` dpi.
            points: As in `SteeredBackbone.extract_features`.

        Returns:
            Unit embeddings [N, D], and the local features if the network has them. In training mode, a
            network without `learns_embedding` returns embeddings of length 0.
        """
        normalized = normalize_local_contrast(images, _CONTRAST_CELL_PX // self.reduction)
        normalized = normalized.contiguous(memory_format=torch.channels_last)
        if not isinstance(self.backbone, SteeredBackbone):
            return self._project_features(self.backbone(normalized)), None
        features = self.backbone.extract_features(normalized, points)
        if features.pooled_features is not None:
            return self._project_features(features.pooled_features), features
        assert isinstance(self.neck, DescriptorSketch) and features.statistics is not None
        if self.training:  # no loss reads a sketch
            with torch.autocast(images.device.type, enabled=False):
                self.neck.update_whitening(features.descriptors.float(), features.weights)
            return images.new_empty(len(images), 0), features
        embeddings = self._project_features(features.descriptors, features.weights, features.statistics)
        if self.shortlist:
            appended = self.shortlist.compute_embeddings(images, REFERENCE_DPI)
            embeddings = torch.cat([embeddings * _SKETCH_SHARE**0.5, appended * (1 - _SKETCH_SHARE) ** 0.5], 1)
        return embeddings, features

    def preprocess_images(self, images: Tensor, dpi: float, enhanced: bool = False) -> Tensor:
        """Apply the network's enhancer, if it has one, and resample to the network's resolution.

        Args:
            images: [N, 1, H, W], from -1 to 1.
            dpi: The resolution of `images`.
            enhanced: Whether `images` are already enhanced.

        Returns:
            The input of `extract_features`.
        """
        if self.enhancer and not enhanced:
            if dpi != REFERENCE_DPI:
                images = F.interpolate(images, scale_factor=REFERENCE_DPI / dpi, mode="bicubic", antialias=True)
                dpi = REFERENCE_DPI
            images = self.enhancer(images)
        factor = self.reduction * dpi / REFERENCE_DPI
        if abs(factor / max(round(factor), 1) - 1) < 0.01:
            return downsample_images(images, round(factor))
        return F.interpolate(images, scale_factor=1 / factor, mode="bicubic", antialias=True)

    def compute_embeddings(self, images: Tensor, dpi: float, enhanced: bool = False) -> Tensor:
        """Return unit embeddings [N, D], for the arguments of `preprocess_images`."""
        return self.extract_features(self.preprocess_images(images, dpi, enhanced))[0]

    def forward(self, pixels: Tensor) -> Tensor:
        """Return unit embeddings [N, D] for uint8 `pixels` [N, H, W] at 500 dpi."""
        return self.compute_embeddings(from_uint8(pixels[:, None]), REFERENCE_DPI)
