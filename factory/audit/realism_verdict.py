"""Describes in words how a generator's prints differ from the real prints."""

import math

import numpy as np

from fpfactory.audit.report import RealismReport

_VERDICT_BY_MAX_DISTANCE = {
    0.15: "Its prints look like the real ones",
    0.6: "Its prints look somewhat like the real ones",
}
_DISSIMILAR_VERDICT = "Its prints look unlike the real ones"
_MIN_IMAGE_COUNT = 30  # with fewer, sampling noise alone gives a large appearance distance

# A difference of means is reported if it exceeds both of these.
_MIN_STANDARD_ERROR_COUNT = 3
_MIN_RELATIVE_DIFFERENCE = 0.12

_DIFFERENCE_PHRASES = {  # for a lower mean, and for a higher one
    "nfiq2": ("lower quality", "higher quality"),
    "minutiae": ("fewer minutiae", "more minutiae"),
    "ridge_period_mm": ("finer ridges", "coarser ridges"),
    "foreground_mm2": ("a smaller area", "a larger area"),
    "nbis_genuine": ("impressions that match less well", "impressions that match better"),
}


def _describe_difference(metric_name: str, group: RealismReport, real_group: RealismReport) -> str | None:
    """Return a phrase for the difference between the groups' means, or None if it is not significant."""
    synthetic = group.measures[metric_name]
    real = real_group.measures[metric_name]
    if synthetic.mean is None or real.mean is None or min(synthetic.count, real.count) < 2:
        return None
    summaries = (synthetic, real)
    standard_error = math.sqrt(sum(float(np.var(summary.percentiles)) / summary.count for summary in summaries))
    min_difference = max(_MIN_STANDARD_ERROR_COUNT * standard_error, _MIN_RELATIVE_DIFFERENCE * real.mean)
    if abs(synthetic.mean - real.mean) <= min_difference:
        return None
    is_higher = synthetic.mean > real.mean
    if (real if is_higher else synthetic).censored:  # the smaller mean is only a lower bound
        return None
    means = " against ".join(f"{'at least ' if summary.censored else ''}{summary.mean:.3g}" for summary in summaries)
    return f"{_DIFFERENCE_PHRASES[metric_name][is_higher]} ({means})"


def assign_realism_verdict(
    group: RealismReport, features: np.ndarray, real_group: RealismReport, real_features: np.ndarray
) -> None:
    """Set `group.look_distance` and `group.verdict` in place.

    Args:
        group: The measurements of one generator's sample.
        features: That sample's appearance features [N, D].
        real_group: The measurements of the real sample.
        real_features: The real sample's appearance features [M, D].
    """
    if min(len(features), len(real_features)) < _MIN_IMAGE_COUNT:
        group.verdict = f"A verdict needs {_MIN_IMAGE_COUNT} images of it, and as many real ones."
        return
    import torch

    from fpfactory.models.common.appearance_features import compute_feature_distance

    real_tensor = torch.from_numpy(real_features)
    distance = compute_feature_distance(real_tensor, torch.from_numpy(features), real_tensor.var(0).sum())
    appearance_verdict = next(
        (verdict for max_distance, verdict in _VERDICT_BY_MAX_DISTANCE.items() if distance < max_distance),
        _DISSIMILAR_VERDICT,
    )
    differences = [_describe_difference(metric_name, group, real_group) for metric_name in _DIFFERENCE_PHRASES]
    difference_text = ", ".join(filter(None, differences))
    metric_verdict = f"They have {difference_text}." if difference_text else "No measure differs clearly."
    group.look_distance = distance
    group.verdict = f"{appearance_verdict} (look distance {distance:z.2f}). {metric_verdict}"
