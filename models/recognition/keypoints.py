"""The stored form of a print's local descriptors, and the result of comparing two prints' descriptors."""

from typing import NamedTuple

import numpy as np

DESCRIPTOR_HALF_DIM = 32  # the length of each half of a descriptor
DESCRIPTOR_QUANTIZATION_SCALE = 127  # the norm of a stored descriptor
_MIN_RELIABILITY = 0.07  # the genuine less the chance similarity; it is near 0 on texture that the mask lets through
MAX_KEYPOINT_COUNT = 3072  # for one print; a complete rolled print has up to 2,500
# Complex numbers are x + iy. Positions are in pixels at 500 dpi. The similarities are what the network expects of the
# descriptor: with its true match, and with the best of other fingers. They are 0 if it does not predict them.
KEYPOINT_DTYPE = np.dtype(
    [
        ("even", "i1", DESCRIPTOR_HALF_DIM),
        ("odd", "i1", DESCRIPTOR_HALF_DIM),
        ("position", "<c8"),
        ("direction", "<c8"),
        ("genuine_similarity", "<f4"),
        ("chance_similarity", "<f4"),
    ]
)


class KeypointMatch(NamedTuple):
    """The comparison of two prints. The arrays have one entry for each pair of corresponding keypoints."""

    score: float
    first_positions: np.ndarray  # complex
    second_positions: np.ndarray
    similarities: np.ndarray

    def swap_prints(self) -> KeypointMatch:
        return self._replace(first_positions=self.second_positions, second_positions=self.first_positions)


NO_MATCH = KeypointMatch(0.0, np.empty(0, np.complex64), np.empty(0, np.complex64), np.empty(0, np.float32))


def pack_keypoints(
    positions: np.ndarray,
    directions: np.ndarray,
    descriptors: np.ndarray,
    weights: np.ndarray,
    statistics: np.ndarray | None,
) -> np.ndarray:
    """Convert one print's P keypoints from the network's outputs to `KEYPOINT_DTYPE`.

    Args:
        positions: [P, 2], in pixels at 500 dpi.
        directions: [P, 2].
        descriptors: [P, 2 × DESCRIPTOR_HALF_DIM].
        weights: [P]. Keypoints with a weight of 0 are dropped.
        statistics: [P, 2], or None. Keypoints that expect no more of a true match than of chance are dropped.

    Returns:
        The keypoints in row-major order, so that every k-th of them is an even sample of the print.
    """
    if statistics is not None:
        weights = weights * (statistics[:, 0] - statistics[:, 1] >= _MIN_RELIABILITY)
    indices = np.argsort(-weights, kind="stable")[: min(np.count_nonzero(weights), MAX_KEYPOINT_COUNT)]
    indices = indices[np.lexsort(positions[indices].T)]
    keypoints = np.zeros(len(indices), KEYPOINT_DTYPE)
    keypoints["even"], keypoints["odd"] = np.hsplit(np.rint(descriptors[indices] * DESCRIPTOR_QUANTIZATION_SCALE), 2)
    keypoints["position"] = positions[indices] @ [1, 1j]
    keypoints["direction"] = directions[indices] @ [1, 1j]
    if statistics is not None:
        keypoints["genuine_similarity"], keypoints["chance_similarity"] = statistics[indices].T
    return keypoints


def compute_descriptor_products(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the inner products [A, B] of the even halves and of the odd halves of two arrays of keypoints."""
    scale = np.float32(DESCRIPTOR_QUANTIZATION_SCALE**-2)
    even, odd = ((first[half] * scale) @ second[half].astype(np.float32).T for half in ("even", "odd"))
    return even, odd
