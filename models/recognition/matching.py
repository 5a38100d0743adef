"""The scoring function of each backbone with descriptors. It needs only NumPy."""

from collections.abc import Callable

import numpy as np

from fpfactory.models.recognition.dense_matching import match_dense_keypoints
from fpfactory.models.recognition.keypoints import KEYPOINT_DTYPE, KeypointMatch
from fpfactory.models.recognition.steered_matching import match_steered_keypoints

# Among thousands of pairs with similar embeddings, two prints that reach this score are of the same finger.
CONFIDENT_MATCH_SCORE = 0.35

_MATCH_FUNCTIONS: dict[str, Callable[[np.ndarray, np.ndarray], KeypointMatch]] = {
    "steered": match_steered_keypoints,
    "dense": match_dense_keypoints,
}


def match_keypoints(backbone: str, first: bytes, second: bytes) -> KeypointMatch:
    """Compare two prints' keypoints. The score does not depend on the order of the prints.

    Args:
        backbone: The backbone that extracted both.
        first: The bytes of an array of `KEYPOINT_DTYPE`.
        second: Those of another.

    Returns:
        The score, from 0 to about 1, and the corresponding keypoints.
    """
    if bytes(first[: KEYPOINT_DTYPE.itemsize]) > bytes(second[: KEYPOINT_DTYPE.itemsize]):
        return match_keypoints(backbone, second, first).swap_prints()
    return _MATCH_FUNCTIONS[backbone](np.frombuffer(first, KEYPOINT_DTYPE), np.frombuffer(second, KEYPOINT_DTYPE))
