"""The corresponding points of two prints."""

import dataclasses
from typing import NamedTuple

import numpy as np
from PIL import Image

from fpfactory.matching.alignment_plot import draw_alignment
from fpfactory.matching.captures import Capture
from fpfactory.matching.preprocessing import PreparedImage
from fpfactory.models.recognition.keypoints import KeypointMatch
from fpfactory.models.recognition.matching import match_keypoints
from fpfactory.runtime.process import use_single_blas_thread

type DpiPair = tuple[float | None, float | None]


class SimilarityTransform(NamedTuple):
    """The map `factor * position + shift`, on positions x + iy."""

    factor: complex
    shift: complex


def fit_similarity_transform(match: KeypointMatch) -> SimilarityTransform | None:
    """Fit the map from the first print's positions to the second's. Return None if they do not determine one."""
    if len(match.similarities) < 2:
        return None
    first_centre = match.first_positions.mean()
    second_centre = match.second_positions.mean()
    first_offsets = match.first_positions - first_centre
    second_offsets = match.second_positions - second_centre
    covariance = np.vdot(first_offsets, second_offsets)
    if not covariance:
        return None
    # Unlike the least-squares scale, the ratio of the norms is inverted exactly by swapping the prints.
    scale = np.linalg.norm(second_offsets) / np.linalg.norm(first_offsets)
    factor = complex(scale * covariance / abs(covariance))
    return SimilarityTransform(factor, complex(second_centre - factor * first_centre))


def match_captures(backbone: str, first: Capture, second: Capture) -> KeypointMatch:
    """Return the corresponding keypoints of two captures from a recognizer with the backbone `backbone`."""
    with use_single_blas_thread():
        return match_keypoints(backbone, first.template.local_features, second.template.local_features)


@dataclasses.dataclass(frozen=True, eq=False)
class Alignment:
    """The K pairs of corresponding points of two prints. Prints of different fingers also have a few, by chance.

    Args:
        first: the first print, as the recognizer saw it.
        second: the second print.
        keypoint_match: the correspondences, in the pixels of `first` and `second`.
        estimated_dpi: as in `Comparison`.
    """

    first: PreparedImage = dataclasses.field(repr=False)
    second: PreparedImage = dataclasses.field(repr=False)
    keypoint_match: KeypointMatch
    estimated_dpi: DpiPair | None

    @property
    def score(self) -> float:
        """The score that `Matcher.compare` gives."""
        return self.keypoint_match.score

    @property
    def first_points(self) -> np.ndarray:
        """[K, 2]: x and y in the first image as it was given. The centre of its top left pixel is (0, 0)."""
        return self.first.to_source_points(self.keypoint_match.first_positions)

    @property
    def second_points(self) -> np.ndarray:
        """[K, 2]: the same points of the finger in the second image."""
        return self.second.to_source_points(self.keypoint_match.second_positions)

    @property
    def similarities(self) -> np.ndarray:
        """[K]: the similarity of each pair's descriptors, up to about 1."""
        return self.keypoint_match.similarities

    @property
    def rotation(self) -> float | None:
        """The counter-clockwise angle from the first print to the second, from -180 to 180 degrees; None if K < 2."""
        transform = fit_similarity_transform(self.keypoint_match)
        return None if transform is None else -float(np.angle(transform.factor, deg=True))  # y points down

    def draw(self) -> Image.Image:
        """Draw the correspondences.

        Returns:
            An RGB image at 500 dpi of the first print, the second aligned with it, and their overlay.
        """
        factor, shift = fit_similarity_transform(self.keypoint_match) or (1, 0)
        if self.rotation is not None:  # both prints are at 500 dpi, so remove the scale about the points' centre
            shift += (factor - factor / abs(factor)) * complex(self.keypoint_match.first_positions.mean())
            factor /= abs(factor)
        return draw_alignment(self.first.pixels, self.second.pixels, self.keypoint_match, factor, shift)
