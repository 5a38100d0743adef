"""A rotation-invariant backbone, which describes each point of a print in the frame of the local ridge orientation.

Convolutions predict a mask, the ridge orientation and a few features for every cell. Some features are scalars, and
others are vectors, which rotate with the print. Around each point they are sampled on rings that are aligned with the
ridges. A ridge has two directions, so each descriptor has an even half, which is the same for both, and an odd half,
which changes its sign. The y axis points down.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fpfactory.models.recognition.keypoints import DESCRIPTOR_HALF_DIM

FEATURE_STRIDE = 4  # the side of a cell, in the network's input pixels

_HIDDEN_DIM = 256
_STATISTICS_HIDDEN_DIM = 64

_SEED_WINDOW_CELLS = 13
_MIN_SEED_LOGIT = 1.5  # the mean mask logit in such a window
_SEED_REACH_CELLS = 20
_SMALL_IMAGE_CELL_COUNT = 44**2
_SMALL_IMAGE_LOGIT = 4.0

_SCALAR_COUNT = 10
_VECTOR_COUNT = 5
_AXIS_COUNT = 2  # an axis is a vector that rotates by twice the print's angle, as an orientation does
# The feature channels: the scalars, the vectors' x and y, and the axes' x and y.
_FEATURE_SPLIT = (_SCALAR_COUNT, _VECTOR_COUNT, _VECTOR_COUNT, _AXIS_COUNT, _AXIS_COUNT)
MAP_COUNT = 1 + sum(_FEATURE_SPLIT)  # a trunk's output channels: the mask logit, then the features


class SteeredDesign(NamedTuple):
    """What distinguishes one steered backbone from another. Stored models depend on these values."""

    build_trunk: Callable[[], nn.Module]  # from images to `MAP_COUNT` maps, and then any of `SteeredFeatures.ridges`
    lattice_spacing: Fraction  # between keypoints, in cells
    rings: tuple[tuple[float, int], ...]  # the radius in cells, and the samples on each half ring
    pooled_feature_dim: int  # 0 if the embedding is a sketch of the descriptors, which needs their statistics
    training_point_fraction: float  # about the fraction of a training image's lattice points that lie on a print
    requires_mask_seed: bool  # whether inference drops the keypoints that are far from confident ridges
    # Distances on the finger, at 500 dpi. Training ignores the pairs of points between these two.
    max_positive_distance_px: float
    min_negative_distance_px: float


class SteeredFeatures(NamedTuple):
    """The local features of N prints, with P keypoints each."""

    mask_logits: Tensor  # [N, rows, columns]: the logit that a cell shows ridges
    orientation: Tensor  # [N, 2, rows, columns]: the doubled ridge angle, as a vector
    minutiae: Tensor  # [N, 3, rows, columns]: a heatmap of minutiae, and its products with their direction vectors
    points: Tensor  # [N, P, 2]: x and y, in cells
    weights: Tensor  # [N, P], from 0 to 1; 0 outside the print
    directions: Tensor  # [N, P, 2]: unit vectors along the ridges
    descriptors: Tensor  # [N, P, 2 × DESCRIPTOR_HALF_DIM], of unit length: the even half, then the odd half
    pooled_features: Tensor | None  # [N, pooled_feature_dim]
    # [N, P, 2]: each descriptor's expected similarity to its true match, and the similarity that chance reaches.
    statistics: Tensor | None
    ridges: Tensor  # [N, 16 or 0, rows, columns]: the clean pixels of each cell, which only guide the training


def compute_descriptor_similarity(first: Tensor, second: Tensor) -> Tensor:
    """Return the similarities [..., A, B] of descriptors [..., A, D] and [..., B, D], for either ridge direction."""
    even_products = first[..., :DESCRIPTOR_HALF_DIM] @ second[..., :DESCRIPTOR_HALF_DIM].mT
    odd_products = first[..., DESCRIPTOR_HALF_DIM:] @ second[..., DESCRIPTOR_HALF_DIM:].mT
    return even_products + odd_products.abs()


def _build_half_ring_offsets(rings: tuple[tuple[float, int], ...]) -> Tensor:
    offsets = []
    for ring_index, (radius, sample_count) in enumerate(rings):
        for sample_index in range(sample_count):
            angle = math.pi * (sample_index + ring_index % 2 / 2) / sample_count
            offsets.append([radius * math.cos(angle), radius * math.sin(angle)])
    return torch.tensor(offsets)


def _rotate_vectors(x: Tensor, y: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return torch.addcmul(x * cos, y, sin, value=-1), torch.addcmul(x * sin, y, cos)


def _sample_maps(maps: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Sample `maps` [N, C, rows, columns] at `x` and `y` [N, A, B], in cells, as [N, C, A, B]."""
    rows, columns = maps.shape[2:]
    return F.grid_sample(maps, torch.stack([(2 * x + 1) / columns, (2 * y + 1) / rows], 3) - 1, align_corners=False)


def _build_keypoint_lattice(maps: Tensor, spacing: Fraction) -> Tensor:
    """Return the candidate keypoints of `maps` in row-major order, [N, points, 2]."""
    rows, columns = maps.shape[2:]
    y = torch.arange((rows - 1) * spacing.denominator // spacing.numerator + 1, device=maps.device)
    x = torch.arange((columns - 1) * spacing.denominator // spacing.numerator + 1, device=maps.device)
    lattice = torch.stack(torch.meshgrid(x, y, indexing="xy"), 2).flatten(0, 1) * float(spacing)
    return lattice.expand(maps.shape[0], -1, -1)


def _refine_mask_logits(mask_logits: Tensor) -> Tensor:
    """Reject the cells that are far from any area of confident ridges, since text gives only scattered responses.

    A small image gets a higher prior, because a small sensor's capture is nearly all finger.
    """
    cell_count = torch.ones_like(mask_logits[:1]).sum()
    mask_logits = mask_logits + _SMALL_IMAGE_LOGIT * (1 - cell_count / _SMALL_IMAGE_CELL_COUNT).relu()
    means = F.avg_pool2d(mask_logits, _SEED_WINDOW_CELLS, 1, _SEED_WINDOW_CELLS // 2, count_include_pad=False)
    for window in ((1, 2 * _SEED_REACH_CELLS + 1), (2 * _SEED_REACH_CELLS + 1, 1)):
        means = F.max_pool2d(means, window, 1, (window[0] // 2, window[1] // 2))
    return torch.where(means > _MIN_SEED_LOGIT, mask_logits, mask_logits.clamp(max=-1))


def sample_at_points(maps: Tensor, points: Tensor) -> Tensor:
    """Sample `maps` [N, C, rows, columns] at `points` [N, P, 2], in cells, as [N, P, C]."""
    return _sample_maps(maps, *points[:, None].unbind(3))[:, :, 0].mT


def _rotate_to_ridge_frame(samples: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the vectors and axes of ring samples [N, C, samples, P] by `cos` and `sin` [N, 1, 1, P]."""
    scalars, vector_x, vector_y, axis_x, axis_y = samples.split(_FEATURE_SPLIT, 1)
    vectors = _rotate_vectors(vector_x, vector_y, cos, sin)
    axes = _rotate_vectors(axis_x, axis_y, *_rotate_vectors(cos, sin, cos, sin))
    return torch.cat([scalars, *vectors, *axes], 1)


class SteeredBackbone(nn.Module):
    """The `steered` and `dense` backbones. The entry point is `extract_features`."""

    half_rings: Tensor
    parities: Tensor  # of each feature channel: -1 for vectors, because reversing the ridge direction negates them

    def __init__(self, design: SteeredDesign) -> None:
        super().__init__()
        self.design = design
        self.trunk = design.build_trunk()
        self.register_buffer("half_rings", _build_half_ring_offsets(design.rings), persistent=False)
        parities = torch.tensor([1.0, -1, -1, 1, 1]).repeat_interleave(torch.tensor(_FEATURE_SPLIT))
        self.register_buffer("parities", parities.view(-1, 1, 1), persistent=False)
        ring_feature_dim = len(self.half_rings) * sum(_FEATURE_SPLIT)
        self.even = nn.Linear(ring_feature_dim, _HIDDEN_DIM)
        self.odd = nn.Linear(ring_feature_dim, _HIDDEN_DIM, bias=False)
        self.norm = nn.BatchNorm1d(_HIDDEN_DIM)
        self.mix = nn.Linear(_HIDDEN_DIM, _HIDDEN_DIM)
        self.narrow = nn.Linear(_HIDDEN_DIM, 2 * DESCRIPTOR_HALF_DIM, bias=False)
        # Without this normalization, all descriptors collapse into one early in training.
        self.spread = nn.BatchNorm1d(2 * DESCRIPTOR_HALF_DIM, affine=False)
        self.widen = None
        self.statistics = None
        if design.pooled_feature_dim:
            self.widen = nn.Linear(_HIDDEN_DIM, design.pooled_feature_dim)
        else:
            self.statistics = nn.Sequential(
                nn.Linear(_HIDDEN_DIM, _STATISTICS_HIDDEN_DIM), nn.ReLU(), nn.Linear(_STATISTICS_HIDDEN_DIM, 2)
            )

    def _sample_rings(self, features: Tensor, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the even and odd components [N, P, D] of `features` around `points`, in their ridge frames."""
        cos, sin = directions.mT[:, :, None].unbind(1)
        x, y = points.mT[:, :, None].unbind(1)
        rings = torch.cat([self.half_rings, -self.half_rings])
        dx, dy = _rotate_vectors(rings[:, :1], rings[:, 1:], cos, sin)
        samples = _rotate_to_ridge_frame(_sample_maps(features, x + dx, y + dy), cos[:, None], -sin[:, None])
        first_half, second_half = samples.chunk(2, dim=2)
        even, odd = (torch.addcmul(first_half, second_half, self.parities, value=sign) for sign in (1, -1))
        return even.flatten(1, 2).mT, odd.flatten(1, 2).mT

    def _select_keypoints(
        self, mask_logits: Tensor, orientation: Tensor, points: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the `points`, `weights` and `directions` of `SteeredFeatures`."""
        maps = torch.cat([mask_logits[:, None], orientation], 1).detach()
        lattice = _build_keypoint_lattice(maps, self.design.lattice_spacing) if points is None else points
        keypoints = torch.cat([lattice, sample_at_points(maps, lattice)], 2)  # x, y, mask logit, cos 2θ, sin 2θ
        if points is None and not torch.compiler.is_exporting():
            if self.training:
                point_count = int(keypoints.shape[1] * self.design.training_point_fraction)
            else:
                point_count = int((keypoints[..., 2] > 0).sum(1).max())
            keypoints = keypoints.take_along_dim(keypoints[..., 2:3].topk(max(1, point_count), dim=1).indices, 1)
        angle = keypoints[..., 4].atan2(keypoints[..., 3]) / 2
        return keypoints[..., :2], keypoints[..., 2].tanh().relu(), torch.stack([angle.cos(), angle.sin()], 2)

    def extract_features(self, images: Tensor, points: Tensor | None = None) -> SteeredFeatures:
        """Compute the dense maps, the keypoints and the global features.

        Args:
            images: [N, 1, H, W], with normalized local contrast.
            points: The keypoints [N, P, 2] to describe, in place of the network's own.

        Returns:
            The features of the keypoints with the highest mask logits, in descending order. An exported graph
            returns every lattice point instead.
        """
        maps = self.trunk(images).float().contiguous()
        mask_logits = maps[:, 0]
        features = maps[:, 1:MAP_COUNT]
        orientation = features[:, -1 - _AXIS_COUNT :: _AXIS_COUNT]
        if self.design.requires_mask_seed and not self.training and points is None:
            mask_logits = _refine_mask_logits(mask_logits[:, None])[:, 0]
        points, weights, directions = self._select_keypoints(mask_logits, orientation, points)

        even, odd = self._sample_rings(features, points, directions)
        even = self.even(even)
        odd = self.odd(odd)
        hidden = self.norm(torch.stack([even + odd, even - odd]).flatten(0, 2)).relu()  # both ridge directions
        hidden = hidden + self.mix(hidden).relu()
        forwards, backwards = self.spread(self.narrow(hidden)).float().view(2, *weights.shape, -1)
        even_half = (forwards + backwards)[..., :DESCRIPTOR_HALF_DIM]
        odd_half = (forwards - backwards)[..., DESCRIPTOR_HALF_DIM:]
        descriptors = F.normalize(torch.cat([even_half, odd_half], 2), dim=2)

        undirected = hidden.view(2, *weights.shape, -1).sum(0)
        pooled = None
        if self.widen:
            pooling_weights = weights / (weights.sum(1, keepdim=True) + 1e-3)
            pooled = (pooling_weights[:, None] @ self.widen(undirected).relu())[:, 0]
        statistics = self.statistics(undirected.detach()).float().sigmoid() if self.statistics else None
        minutia_channels = (0, _SCALAR_COUNT, _SCALAR_COUNT + _VECTOR_COUNT)  # the first scalar and the first vector
        minutiae = torch.stack([features[:, channel] for channel in minutia_channels], 1)
        return SteeredFeatures(
            mask_logits,
            orientation,
            minutiae,
            points,
            weights,
            directions,
            descriptors,
            pooled,
            statistics,
            maps[:, MAP_COUNT:],
        )
