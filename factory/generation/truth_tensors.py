"""Conversion of batched ground truth to the tensors that `to_tensor_dict` gives for each sample."""

import torch
from torch import Tensor

from fpfactory.dataset.batching import BIFURCATION_TYPE, ENDING_TYPE, MAX_MINUTIAE, MAX_SINGULARITIES
from fpfactory.models.common.padding import pack_rows
from fpfactory.models.rendering.annotations import Annotations
from fpfactory.models.rendering.ground_truth import TruthMaps

_PADDING_VALUE = -1


def create_truth_tensors(annotations: Annotations, maps: TruthMaps) -> dict[str, Tensor]:
    """Return the ground truth of N impressions as tensors [N, ...], without synchronizing with their device."""
    angles = annotations.angles.float()
    ids = torch.arange(angles.shape[1], device=angles.device).float().expand_as(angles)
    type_codes = torch.where(annotations.is_ending, ENDING_TYPE, BIFURCATION_TYPE).float()
    minutiae = torch.stack([ids, *annotations.minutiae.float().unbind(2), angles, type_codes], dim=2)
    singularities = annotations.singularities.float()
    return {
        "mask": maps.mask[:, None],
        "orientation": maps.orientation[:, None],
        "clean": maps.clean[:, None],
        "warp": maps.warp,
        "minutiae": pack_rows(minutiae, annotations.is_visible, MAX_MINUTIAE, _PADDING_VALUE),
        "minutiae_count": annotations.is_visible.sum(1).clamp(max=MAX_MINUTIAE),
        "cores": pack_rows(singularities, annotations.is_core, MAX_SINGULARITIES, _PADDING_VALUE),
        "deltas": pack_rows(singularities, annotations.is_delta, MAX_SINGULARITIES, _PADDING_VALUE),
        "pose": annotations.pose.float(),
    }
