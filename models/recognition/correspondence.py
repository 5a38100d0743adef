"""Targets and losses for local features: one position on a finger should have one descriptor in all impressions."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.augmentation.degrade import DegradedCrops
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.models.recognition.augment import AugmentedViews
from fpfactory.models.recognition.steered import (
    FEATURE_STRIDE,
    SteeredDesign,
    SteeredFeatures,
    compute_descriptor_similarity,
    sample_at_points,
)

REQUIRED_TRUTH_KEYS = ("mask", "orientation", "minutiae", "warp")

_TRUTH_MAP_STRIDE_PX = 4  # between the samples of a ground-truth mask or orientation map
_MAX_MINUTIA_COUNT = 256
_HEATMAP_STD_PX = 7
_HEATMAP_PEAK = 2.0
_CROP_HEATMAP_STD_PX = 6
_CROP_HEATMAP_PEAK = 4.0
_RIDGE_WEIGHT = 4.0
_ANCHORS_PER_IMAGE = 48
_TEMPERATURE = 0.08


class LocalFeatureTargets(NamedTuple):
    """The targets for each cell of the network's feature maps."""

    mask: Tensor  # [N, rows, columns], from 0 to 1
    orientation: Tensor  # [N, 2, rows, columns]: unit vectors of the doubled angle
    minutiae: Tensor  # as in `SteeredFeatures`
    warp: Tensor | None  # [N, 2, rows, columns]: each cell's position on the finger, or None if it is unknown
    teacher_descriptors: Tensor | None = None  # without `warp`: at the network's keypoints, to find correspondences
    ridges: Tensor | None = None  # as in `SteeredFeatures`


def _render_minutia_heatmaps(positions: Tensor, minutiae: Tensor, rotation: Tensor) -> Tensor:
    """Evaluate the heatmaps at `positions` [N, rows, columns, 2] in the stored image.

    Each row of `minutiae` [N, M, ...] starts with an id, x, y and an angle in degrees.
    """
    distances = torch.cdist(positions.flatten(1, 2), minutiae[..., 1:3])
    gaussians = (distances / _HEATMAP_STD_PX).square().clamp(max=40).mul(-0.5).exp() * (minutiae[:, None, :, 0] >= 0)
    angle = -(minutiae[..., 3].deg2rad() + rotation[:, 0])
    heatmaps = gaussians @ torch.stack([torch.ones_like(angle), angle.cos(), angle.sin()], 2)
    return _HEATMAP_PEAK * heatmaps.mT.unflatten(2, positions.shape[1:3])


def build_ground_truth_targets(views: AugmentedViews, truth: dict[str, Tensor], dpi: float) -> LocalFeatureTargets:
    """Transform ground truth into the frame of augmented prints.

    Args:
        views: The augmented prints.
        truth: A batch from `ShardStream` that contains `REQUIRED_TRUTH_KEYS`.
        dpi: The resolution of the stored prints.

    Returns:
        The targets, including `warp`.
    """
    grid = views.grid[:, ::FEATURE_STRIDE, ::FEATURE_STRIDE]
    height, width = truth["mask"].shape[2:]

    def sample_at_cells(maps: Tensor) -> Tensor:
        return F.grid_sample(maps, grid, padding_mode="border", align_corners=False)

    centres = slice(_TRUTH_MAP_STRIDE_PX // 2, None, _TRUTH_MAP_STRIDE_PX)
    mask = truth["mask"][:, 0, centres, centres].float()
    degrees = truth["orientation"][:, 0, centres, centres].float()
    doubled_angle = -2 * (degrees.deg2rad() + views.rotation)
    maps = sample_at_cells(torch.stack([mask, doubled_angle.cos() * mask, doubled_angle.sin() * mask], 1) / 255)
    positions = torch.stack([(grid[..., 0] + 1) * width - 1, (grid[..., 1] + 1) * height - 1], 3) / 2
    minutiae = truth["minutiae"][:, :_MAX_MINUTIA_COUNT]
    minutiae = torch.cat([minutiae[..., :1], minutiae[..., 1:3] * (REFERENCE_DPI / dpi), minutiae[..., 3:]], 2)
    return LocalFeatureTargets(
        mask=maps[:, 0] * views.visibility_mask[:, ::FEATURE_STRIDE, ::FEATURE_STRIDE],
        orientation=F.normalize(maps[:, 1:], dim=1),
        minutiae=_render_minutia_heatmaps(positions * (REFERENCE_DPI / dpi), minutiae, views.rotation),
        warp=sample_at_cells(truth["warp"].permute(0, 3, 1, 2)),
    )


def build_crop_targets(crops: DegradedCrops) -> LocalFeatureTargets:
    """Return the targets of a network that works at the resolution of `crops`."""
    minutiae = crops.truth.minutiae
    heatmap = _CROP_HEATMAP_PEAK * minutiae.compute_heatmap(_CROP_HEATMAP_STD_PX)
    return LocalFeatureTargets(
        mask=F.avg_pool2d(crops.visibility_mask, FEATURE_STRIDE)[:, 0],
        orientation=crops.truth.orientation,
        minutiae=torch.cat([heatmap, heatmap * minutiae.direction], 1),
        warp=crops.truth.finger_position,
        ridges=F.pixel_unshuffle(crops.truth.clean[:, None], FEATURE_STRIDE),
    )


def build_teacher_targets(teacher: SteeredFeatures) -> LocalFeatureTargets:
    """Build targets for prints without ground truth, from a trained network's output at the same keypoints."""
    return LocalFeatureTargets(
        teacher.mask_logits.sigmoid(),
        F.normalize(teacher.orientation, dim=1),
        teacher.minutiae,
        None,
        teacher.descriptors,
    )


class _PointCorrespondences(NamedTuple):
    """Points of each image, and the corresponding points of its partner image. Each field is [N, anchors]."""

    anchor_indices: Tensor
    partner_indices: Tensor
    is_valid: Tensor


def _find_partner_rows(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return for each image the row of the next image with the same label, and whether there is one."""
    row_count = len(labels)
    rows = torch.arange(row_count, device=labels.device)
    offsets = ((rows - rows[:, None] - 1) % row_count).masked_fill(labels[:, None] != labels, row_count)
    partner_rows = offsets.argmin(1)
    return partner_rows, partner_rows != rows


@torch.no_grad()
def _find_correspondences(
    features: SteeredFeatures,
    targets: LocalFeatureTargets,
    max_distance_px: float,
    finger_positions: Tensor | None,
    partner_rows: Tensor,
    noise_generator: torch.Generator,
) -> _PointCorrespondences:
    """Select random true correspondences or, without `finger_positions`, the most similar mutual best matches."""
    is_visible = sample_at_points(targets.mask[:, None], features.points)[..., 0] > 0.5
    if finger_positions is None:
        assert targets.teacher_descriptors is not None
        affinity = compute_descriptor_similarity(targets.teacher_descriptors, targets.teacher_descriptors[partner_rows])
    else:
        affinity = -torch.cdist(finger_positions, finger_positions[partner_rows])
    affinity.masked_fill_(~(is_visible[:, :, None] & is_visible[partner_rows, None]), -torch.inf)
    best_affinity, best_indices = affinity.max(2)
    point_count = best_indices.shape[1]
    if finger_positions is None:
        is_mutual = affinity.argmax(1).gather(1, best_indices) == torch.arange(point_count, device=affinity.device)
        is_valid = is_mutual & best_affinity.isfinite()
        priority = best_affinity
    else:
        is_valid = best_affinity > -max_distance_px
        priority = torch.rand(best_affinity.shape, generator=noise_generator, device=affinity.device)
    anchor_indices = priority.masked_fill(~is_valid, -torch.inf).topk(min(_ANCHORS_PER_IMAGE, point_count), 1).indices
    return _PointCorrespondences(
        anchor_indices, best_indices.gather(1, anchor_indices), is_valid.gather(1, anchor_indices)
    )


def _gather_points(values: Tensor, point_indices: Tensor) -> Tensor:
    """Gather `values` [N, P, C] at `point_indices` [N, anchors], as [N × anchors, C]."""
    return values.take_along_dim(point_indices[..., None], 1).flatten(0, 1)


def _compute_descriptor_losses(
    features: SteeredFeatures,
    targets: LocalFeatureTargets,
    design: SteeredDesign,
    labels: Tensor,
    groups: Tensor,
    noise_generator: torch.Generator,
) -> tuple[dict[str, Tensor], Tensor]:
    """Return InfoNCE (van den Oord et al., 2018) over all anchors and any statistics loss, and the top-1 accuracy."""
    partner_rows, has_partner = _find_partner_rows(groups)
    finger_positions = None if targets.warp is None else sample_at_points(targets.warp, features.points)
    pairs = _find_correspondences(
        features, targets, design.max_positive_distance_px, finger_positions, partner_rows, noise_generator
    )
    is_valid = (pairs.is_valid & has_partner[:, None]).flatten()
    anchor_labels = labels.repeat_interleave(pairs.anchor_indices.shape[1])
    anchors = _gather_points(features.descriptors, pairs.anchor_indices)
    positives = _gather_points(features.descriptors[partner_rows], pairs.partner_indices)
    is_ignored = anchor_labels[:, None] == anchor_labels
    if finger_positions is not None:
        anchor_positions = _gather_points(finger_positions, pairs.anchor_indices)
        is_ignored &= torch.cdist(anchor_positions, anchor_positions) < design.min_negative_distance_px
    is_ignored = (is_ignored | ~is_valid).fill_diagonal_(True)
    positive_logits = compute_descriptor_similarity(anchors[:, None], positives[:, None]).flatten() / _TEMPERATURE
    negative_logits = compute_descriptor_similarity(anchors / _TEMPERATURE, positives)
    negative_logits = negative_logits.masked_fill(is_ignored, -1 / _TEMPERATURE)
    negative_mass = negative_logits.logsumexp(1)
    weights = is_valid / is_valid.sum().clamp(min=1)
    losses = {"descriptors": F.softplus(negative_mass - positive_logits) @ weights}
    if features.statistics is not None:
        chance_logits = negative_mass - is_valid.sum().clamp(min=1).log()
        observed = torch.stack([positive_logits, chance_logits], 1).detach() * _TEMPERATURE
        errors = _gather_points(features.statistics, pairs.anchor_indices) - observed
        losses["statistics"] = errors.square().sum(1) @ weights
    return losses, (positive_logits > negative_logits.amax(1)).float() @ weights


def compute_local_feature_losses(
    features: SteeredFeatures,
    targets: LocalFeatureTargets,
    design: SteeredDesign,
    labels: Tensor,
    groups: Tensor,
    noise_generator: torch.Generator,
    mask_weight: float = 1,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Compute the descriptor, mask, orientation and minutiae losses.

    Args:
        features: The network's output for N images.
        targets: The targets for the same images.
        design: The network's design.
        labels: The finger of each image, [N].
        groups: [N], equal for the images between which correspondences are sought.
        noise_generator: The RNG that selects the anchors.
        mask_weight: A multiplier of the mask loss.

    Returns:
        The total loss, and the metrics: each term, and the descriptors' top-1 accuracy as "descriptor_accuracy".
    """
    losses, accuracy = _compute_descriptor_losses(features, targets, design, labels, groups, noise_generator)
    cell_weights = targets.mask / targets.mask.sum().clamp(min=1)
    losses |= {
        "mask": mask_weight * F.binary_cross_entropy_with_logits(features.mask_logits, targets.mask),
        "orientation": ((features.orientation - targets.orientation).square().sum(1) * cell_weights).sum(),
        "minutiae": ((features.minutiae - targets.minutiae).square().sum(1) * cell_weights).sum(),
    }
    if targets.ridges is not None:
        losses["ridges"] = _RIDGE_WEIGHT * ((features.ridges - targets.ridges).square().mean(1) * cell_weights).sum()
    return torch.stack(list(losses.values())).sum(), losses | {"descriptor_accuracy": accuracy}
