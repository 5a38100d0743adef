"""Error rates from scores. A pair is accepted when its score reaches the threshold."""

import copy
from typing import Self

import numpy as np

_MIN_FALSE_MATCH_COUNT = 3  # by the rule of three, a FAR that allows fewer is indistinguishable from zero


def find_thresholds(scores: np.ndarray, genuine_mask: np.ndarray, fars: tuple[float, ...]) -> dict[float, float]:
    """Find the threshold for each FAR, halfway between the highest rejected impostor score and the next score.

    Args:
        scores: [pairs].
        genuine_mask: [pairs], true for genuine pairs.
        fars: the false accept rates.

    Returns:
        Thresholds by FAR, without the FARs for which there are too few impostor pairs.
    """
    impostor_scores = np.sort(scores[~genuine_mask])[::-1]
    thresholds = {}
    for far in fars:
        false_match_count = int(round(len(impostor_scores) * far, 6))
        if false_match_count < _MIN_FALSE_MATCH_COUNT:
            continue
        rejected_score = impostor_scores[false_match_count]
        higher_scores = scores[scores > rejected_score]
        if len(higher_scores):
            thresholds[far] = float((rejected_score + higher_scores.min()) / 2)
        else:
            thresholds[far] = float(np.nextafter(rejected_score, np.inf))
    return thresholds


class RocCurve:
    """The ROC, with a point for each distinct score, in descending order of threshold.

    Args:
        scores: [pairs].
        genuine_mask: [pairs], true for genuine pairs.

    Attributes:
        false_accept_rates: [points], ascending from 0 to 1.
        true_accept_rates: [points], ascending from 0 to 1.
    """

    def __init__(self, scores: np.ndarray, genuine_mask: np.ndarray) -> None:
        # Only a genuine score can raise TAR, so the impostors between two of them share a point.
        bin_edges = np.unique(-scores[genuine_mask])
        self._bin_indices = np.searchsorted(bin_edges, -scores, "left") + np.searchsorted(bin_edges, -scores, "right")
        self._point_count = 2 * len(bin_edges) + 1
        self._bin_indices += self._point_count * genuine_mask
        self._update_rates(None)

    def _update_rates(self, weights: np.ndarray | None) -> None:
        counts = np.bincount(self._bin_indices, weights, 2 * self._point_count).reshape(2, -1)
        cumulative_counts = np.pad(counts.cumsum(axis=1), ((0, 0), (1, 0)))
        with np.errstate(invalid="ignore"):
            rates = cumulative_counts / counts.sum(axis=1, keepdims=True)
        self.false_accept_rates = rates[0]
        self.true_accept_rates = rates[1]

    def with_weights(self, weights: np.ndarray) -> Self:
        """Return the curve for pairs weighted by `weights`. A rate is NaN if all of its pairs have weight 0."""
        curve = copy.copy(self)
        curve._update_rates(weights)
        return curve

    def compute_eer(self) -> float:
        """Return the rate at which FAR equals FRR, interpolating linearly between points."""
        return float(np.interp(0, self.false_accept_rates + self.true_accept_rates - 1, self.false_accept_rates))

    def compute_tar(self, far: float) -> float:
        """Return the highest TAR of any threshold whose FAR is at most `far`."""
        return float(self.true_accept_rates[np.searchsorted(self.false_accept_rates, far, "right") - 1])
