"""Finger-UNet's training targets and losses."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.augmentation.degrade import DegradedCrops
from fpfactory.models.enhancement.unet import EnhancerOutput

# These three weights are the paper's.
_IMAGE_WEIGHT = 0.8
_MINUTIAE_WEIGHT = 0.1
_ORIENTATION_WEIGHT = 0.1

_MINUTIA_STD_PX = 3.0

_PRESENCE_WEIGHT = 0.2
_CONFIDENCE_WEIGHT = 0.05
# Mean absolute errors in a neighbourhood. A uniform grey prediction would have 0.8.
_FULL_CONFIDENCE_ERROR = 0.35
_ZERO_CONFIDENCE_ERROR = 0.65


def render_target_image(crops: DegradedCrops) -> Tensor:
    """Return the visible clean ridges on a white background, [N, 1, S, S]."""
    return 1 - (1 - crops.truth.clean[:, None]) * crops.visibility_mask


def _downsample_like(values: Tensor, reference: Tensor) -> Tensor:
    return F.avg_pool2d(values, values.shape[-1] // reference.shape[-1])


def _compute_presence_losses(ridges: Tensor, logits: Tensor, crops: DegradedCrops) -> dict[str, Tensor]:
    """Return the losses for predicting whether ridges are present, and whether the predicted `ridges` are correct."""
    presence_logits, confidence_logits = logits.split(1, dim=1)
    visibility = _downsample_like(crops.visibility_mask, logits)
    cell_errors = _downsample_like((ridges.detach() - crops.truth.clean[:, None]).abs() * crops.visibility_mask, logits)
    local_error = F.avg_pool2d(cell_errors, 3, 1, 1) / F.avg_pool2d(visibility, 3, 1, 1).clamp(min=1e-3)
    error_range = _ZERO_CONFIDENCE_ERROR - _FULL_CONFIDENCE_ERROR
    target_confidence = ((_ZERO_CONFIDENCE_ERROR - local_error) / error_range).clamp(0, 1)
    presence_loss = F.binary_cross_entropy_with_logits(presence_logits, visibility)
    confidence_loss = F.binary_cross_entropy_with_logits(confidence_logits, target_confidence, visibility)
    return {"presence": _PRESENCE_WEIGHT * presence_loss, "confidence": _CONFIDENCE_WEIGHT * confidence_loss}


def _compute_guide_losses(minutiae: Tensor, orientation: Tensor, crops: DegradedCrops) -> dict[str, Tensor]:
    """Return the losses of the minutiae and orientation decoders."""
    visibility = _downsample_like(crops.visibility_mask, minutiae)
    markers = F.interpolate(crops.truth.minutiae.compute_heatmap(_MINUTIA_STD_PX), minutiae.shape[2:]) * visibility
    target_orientation = F.interpolate(crops.truth.orientation, orientation.shape[2:]) * visibility
    return {
        "minutiae": _MINUTIAE_WEIGHT * F.binary_cross_entropy_with_logits(minutiae, markers),
        "orientation": _ORIENTATION_WEIGHT * F.mse_loss(orientation, target_orientation),
    }


def compute_enhancement_losses(output: EnhancerOutput, crops: DegradedCrops, squared: bool) -> dict[str, Tensor]:
    """Compute the terms of the paper's equation 5, and the presence losses if `output` has presence logits.

    Args:
        output: The network's output. With presence logits, its ridges are unconstrained outside `supervision_mask`.
        crops: The network's inputs, with their ground truth.
        squared: Whether the image loss is L2 instead of L1.

    Returns:
        The weighted terms by name. Their sum is the loss.
    """
    distance = torch.square if squared else torch.abs
    if output.presence_logits is None:
        losses = {"image": _IMAGE_WEIGHT * distance(output.ridges - render_target_image(crops)).mean()}
    else:
        errors = distance(output.ridges - crops.truth.clean[:, None]) * crops.supervision_mask
        losses = {"image": _IMAGE_WEIGHT * errors.mean()}
        losses |= _compute_presence_losses(output.ridges, output.presence_logits, crops)
    if output.minutiae is not None and output.orientation is not None:
        losses |= _compute_guide_losses(output.minutiae, output.orientation, crops)
    return losses
