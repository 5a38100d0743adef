"""The properties of a finger that a recipe can override."""

from typing import NamedTuple

from torch import Tensor

from fpfactory.models.common import latent_layout
from fpfactory.models.common.random_streams import LatentSampler

PATTERN_PROBABILITIES = (0.037, 0.029, 0.338, 0.317, 0.279)  # SFinGe's, in the order of PATTERN_CLASSES


class FingerTraits(NamedTuple):
    pattern: Tensor  # [F], an index into PATTERN_CLASSES
    finger_scale: Tensor  # [F], 1 for a finger of average size


def sample_pattern(z_id: Tensor, probabilities: tuple[float, ...] = PATTERN_PROBABILITIES) -> Tensor:
    return LatentSampler(z_id, *latent_layout.RIDGE_FLOW_RANGE).sample_categorical(probabilities)


def sample_default_traits(z_id: Tensor) -> FingerTraits:
    return FingerTraits(sample_pattern(z_id), z_id.new_ones(len(z_id)))
