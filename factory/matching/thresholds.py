"""Decision thresholds, which a recognizer's model card stores among its metrics."""

import math
from collections.abc import Mapping

import numpy as np

from fpfactory.core.errors import FactoryError

DEFAULT_FAR = 0.001
MODEL_CARD_FARS = (0.1, 0.01, 0.001)
_MIN_FAR = 1e-6
_SEARCH_SLOPE_MARGIN = 1.1
_METRIC_PREFIX = "threshold_at_far_"


def to_threshold_metrics(thresholds: dict[float, float]) -> dict[str, float]:
    """Convert thresholds by FAR to model card metrics."""
    return {f"{_METRIC_PREFIX}{far}": score for far, score in thresholds.items()}


def parse_threshold_metrics(metrics: Mapping[str, float | str]) -> dict[float, float]:
    """Return the thresholds in `metrics` by FAR, or none if there is only one, which cannot be interpolated."""
    thresholds = {
        float(name.removeprefix(_METRIC_PREFIX)): float(value)
        for name, value in metrics.items()
        if name.startswith(_METRIC_PREFIX)
    }
    return thresholds if len(thresholds) > 1 else {}


def check_far(far: float) -> None:
    """Raise `FactoryError` if `far` is outside the supported range."""
    if not _MIN_FAR <= far <= max(MODEL_CARD_FARS):
        raise FactoryError(f"the FAR is {far:g}: give a fraction from {_MIN_FAR:g} to {max(MODEL_CARD_FARS)}")


def _interpolate_threshold(thresholds: Mapping[float, float], far: float, is_conservative: bool) -> float:
    decades, scores = np.array(sorted((-math.log10(rate), score) for rate, score in thresholds.items())).T
    slopes = np.diff(scores) / np.diff(decades)
    tail_slope = _SEARCH_SLOPE_MARGIN * slopes.max() if is_conservative else slopes[-1]
    decade = -math.log10(far)
    return float(np.interp(decade, decades, scores) + max(0, decade - decades[-1]) * tail_slope)


def interpolate_threshold(thresholds: Mapping[float, float], far: float) -> float:
    """Interpolate `thresholds` linearly in log FAR. Extending the last segment models an exponential tail."""
    check_far(far)
    return _interpolate_threshold(thresholds, far, is_conservative=False)


def compute_search_threshold(thresholds: Mapping[float, float], far: float, comparison_count: int) -> float:
    """Return the score that any of `comparison_count` impostors reaches with a probability of at most `far`.

    Each comparison gets `far / comparison_count` (Bonferroni), which also holds for the correlated impressions of one
    finger. That rate lies decades past the measured ones, so the tail takes the steepest measured slope and a margin.
    """
    check_far(far)
    return _interpolate_threshold(thresholds, far / comparison_count, is_conservative=True)


def compute_decision_threshold(thresholds: Mapping[float, float], far: float, comparison_count: int) -> float:
    """Return the threshold for the best score of `comparison_count` comparisons."""
    if comparison_count == 1:
        return interpolate_threshold(thresholds, far)
    return compute_search_threshold(thresholds, far, comparison_count)
