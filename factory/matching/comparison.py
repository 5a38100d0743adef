"""One comparison of two fingers: the best pair of their impressions, retries at another scale, and the decision."""

from collections.abc import Mapping
from typing import NamedTuple

from fpfactory.matching.alignment import Alignment, DpiPair, fit_similarity_transform, match_captures
from fpfactory.matching.backend import MatcherBackend
from fpfactory.matching.captures import Capture, require_acquired, select_acquired
from fpfactory.matching.scale_mismatch import (
    ScaleMismatch,
    describe_scale_mismatch,
    find_scale_mismatch,
    rescale_capture,
)
from fpfactory.matching.thresholds import compute_decision_threshold
from fpfactory.runtime.progress import log

# The retries together are decided at the FAR divided by this. It is large because the comparison as given already uses
# the full FAR, and because prints of different fingers score higher once their ridge periods are equal.
_RETRY_FAR_DIVISOR = 20

type Sides = tuple[list[Capture], list[Capture]]


class Comparison(NamedTuple):
    """The result of `Matcher.verify`.

    Attributes:
        score: the best over all pairs of impressions; higher is more similar.
        match: whether `score` reaches `threshold`. None if the matcher carries no threshold.
        threshold: the score that the FAR requires, allowing for several impressions and for retries at another scale.
        comparison_count: the number of pairs of impressions.
        estimated_dpi: None, unless the prints match only at another scale. Then it is the dpi of each print at which
            they match, with None for a template.
        alignment: that of the best pair. None for a template, and for a matcher without descriptors.
    """

    score: float
    match: bool | None
    threshold: float | None
    comparison_count: int
    estimated_dpi: DpiPair | None = None
    alignment: Alignment | None = None


class _ScoredPair(NamedTuple):
    score: float
    captures: tuple[Capture, Capture]
    comparison_count: int  # the pairs of which this is the best


def _find_best_pair(backend: MatcherBackend, sides: Sides) -> _ScoredPair | None:
    """Return the pair with the highest score, or None if a side has no capture with usable ridges."""
    first_captures = select_acquired(sides[0])
    second_captures = select_acquired(sides[1])
    templates = [capture.template for capture in second_captures]
    pairs = (
        _ScoredPair(float(score), (first, second), len(first_captures) * len(second_captures))
        for first in first_captures
        for second, score in zip(second_captures, backend.compare_templates(first.template, templates), strict=True)
    )
    return max(pairs, key=lambda pair: pair.score, default=None)


def _report_failures_to_acquire(sides: Sides) -> None:
    """Apply `require_acquired` to each side that has an image. A template that failed to acquire only scores 0."""
    for captures in sides:
        if any(capture.source for capture in captures):
            require_acquired(captures)


def _rescale_side(backend: MatcherBackend, sides: Sides, side_index: int, scale: float) -> Sides:
    rescaled = [rescale_capture(backend, capture, scale) for capture in sides[side_index]]
    return (sides[0], rescaled) if side_index else (rescaled, sides[1])


def _refine_scale(backend: MatcherBackend, pair: _ScoredPair, side_index: int) -> _ScoredPair:
    """Correct the scale of a matched pair by its correspondences, which measure it better than the ridge periods."""
    first, second = pair.captures
    backbone = backend.descriptor_backbone
    transform = fit_similarity_transform(match_captures(backbone, first, second)) if backbone else None
    if transform is None:
        return pair
    scale = abs(transform.factor) if side_index else 1 / abs(transform.factor)
    refined_pair = _find_best_pair(backend, _rescale_side(backend, ([first], [second]), side_index, scale))
    if refined_pair is None or refined_pair.score < pair.score:
        return pair
    return refined_pair._replace(comparison_count=pair.comparison_count)


def _build_comparison(
    backend: MatcherBackend, pair: _ScoredPair, threshold: float | None, is_rescaled: bool = False
) -> Comparison:
    first, second = pair.captures
    estimated_dpi = (first.dpi, second.dpi) if is_rescaled else None
    alignment = None
    if backend.descriptor_backbone and first.prepared and second.prepared:
        keypoint_match = match_captures(backend.descriptor_backbone, first, second)
        alignment = Alignment(first.prepared, second.prepared, keypoint_match, estimated_dpi)
    is_match = None if threshold is None else pair.score >= threshold
    return Comparison(pair.score, is_match, threshold, pair.comparison_count, estimated_dpi, alignment)


def _retry_at_other_scales(
    backend: MatcherBackend, sides: Sides, mismatch: ScaleMismatch, thresholds: Mapping[float, float], far: float
) -> Comparison | None:
    """Return the first match at one of the mismatch's scales, or None."""
    scales = mismatch.retry_scales
    for scale in scales:
        rescaled_sides = _rescale_side(backend, sides, mismatch.side_index, scale)
        pair = _find_best_pair(backend, rescaled_sides)
        if pair is None:
            continue
        far_divisor = pair.comparison_count * len(scales) * _RETRY_FAR_DIVISOR
        threshold = compute_decision_threshold(thresholds, far, far_divisor)
        if pair.score >= threshold:
            _report_failures_to_acquire(rescaled_sides)
            pair = _refine_scale(backend, pair, mismatch.side_index)
            capture = pair.captures[mismatch.side_index]
            log.warning(
                f"Warning: the prints match only if {capture.name} has about {capture.dpi:g} dpi, "
                f"not {sides[mismatch.side_index][0].dpi:g}. Give the resolutions with --dpi, or dpi= in Python"
            )
            return _build_comparison(backend, pair, threshold, is_rescaled=True)
    return None


def compare_captures(
    backend: MatcherBackend, sides: Sides, thresholds: Mapping[float, float], far: float
) -> Comparison:
    """Compare the impressions of one finger with those of another.

    Args:
        backend: the matcher that extracted the captures.
        sides: each finger's captures; at least one.
        thresholds: the decision thresholds by FAR. If it is empty, there is no decision and no retry.
        far: the fraction of pairs of different fingers that may match.

    Returns:
        The comparison at the given resolutions, unless only a retry at another scale matches.

    Raises:
        FailureToAcquireError: a side has images, and no capture with usable ridges.
    """
    pair = _find_best_pair(backend, sides)
    threshold = None
    if thresholds:
        threshold = compute_decision_threshold(thresholds, far, pair.comparison_count if pair else 1)
    is_match = pair is not None and threshold is not None and pair.score >= threshold
    mismatch = None if is_match else find_scale_mismatch(sides)
    if mismatch and thresholds and (comparison := _retry_at_other_scales(backend, sides, mismatch, thresholds, far)):
        return comparison
    _report_failures_to_acquire(sides)
    if pair is None:
        return Comparison(0.0, None if threshold is None else False, threshold, comparison_count=0)
    if mismatch and mismatch.is_strong:
        log.warning(describe_scale_mismatch(mismatch, sides))
    return _build_comparison(backend, pair, threshold)
