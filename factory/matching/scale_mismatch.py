"""Detecting from their ridge periods that the dpi of one of two prints may be wrong."""

import dataclasses
import math
import statistics
from typing import NamedTuple

from fpfactory.imaging.resolution import MAX_DPI, MIN_DPI, TYPICAL_PERIOD_PX
from fpfactory.matching.backend import MatcherBackend
from fpfactory.matching.captures import Capture, extract_capture

# Ratios of two ridge periods. That of two real impressions of one finger is 1.04 at the median, and under 1.2 for 99%.
_MIN_RETRY_RATIO = 1.1  # descriptors tolerate a smaller error of scale
_MIN_TYPICAL_RETRY_RATIO = 1.3  # against the typical period, from which fingers differ more
_MIN_WIDE_RETRY_RATIO = 1.4  # few pairs of different fingers reach it, so these pairs can afford more retries
_MIN_WARNING_RATIO = 1.5
_SCALE_STEP = 1.12  # between retries


class ScaleMismatch(NamedTuple):
    """A difference between the ridge periods of the two sides of a comparison."""

    side_index: int  # of the side whose dpi is the more doubtful: 0 or 1
    period_px: float  # of that side, at 500 dpi
    reference_period_px: float | None  # of the other side; None for a template or an unmeasurable period

    @property
    def scale(self) -> float:
        """The factor of the doubtful side's dpi that makes the periods equal."""
        return self.period_px / (self.reference_period_px or TYPICAL_PERIOD_PX)

    @property
    def ratio(self) -> float:
        """The longer period divided by the shorter."""
        return max(self.scale, 1 / self.scale)

    @property
    def is_strong(self) -> bool:
        """Whether different fingers are an unlikely explanation."""
        return self.ratio >= _MIN_WARNING_RATIO

    @property
    def retry_scales(self) -> tuple[float, ...]:
        """The factors of the doubtful side's dpi to try, in descending order of probability."""
        if self.reference_period_px and self.ratio < _MIN_WIDE_RETRY_RATIO:
            return (self.scale,) if self.ratio >= _MIN_RETRY_RATIO else ()
        if self.ratio < _MIN_TYPICAL_RETRY_RATIO:
            return ()
        return self.scale, self.scale / _SCALE_STEP, self.scale * _SCALE_STEP


def _measure_period(captures: list[Capture]) -> float | None:
    periods = [capture.source.period_px for capture in captures if capture.source and capture.source.period_px]
    return statistics.median(periods) if periods else None


def _can_rescale(captures: list[Capture]) -> bool:
    return all(capture.source and not capture.source.is_dpi_given for capture in captures)


def find_scale_mismatch(sides: tuple[list[Capture], list[Capture]]) -> ScaleMismatch | None:
    """Compare the periods of two sides. Return None if no side has both a period and a dpi that may be changed."""
    periods = {
        index: period for index in (0, 1) if _can_rescale(sides[index]) and (period := _measure_period(sides[index]))
    }
    if not periods:
        return None

    def rank_doubt(index: int) -> tuple[bool, float]:
        is_assumed = all(capture.source and capture.source.resolution.is_assumed for capture in sides[index])
        return is_assumed, abs(math.log(periods[index] / TYPICAL_PERIOD_PX))

    side_index = max(periods, key=rank_doubt)
    return ScaleMismatch(side_index, periods[side_index], _measure_period(sides[1 - side_index]))


def scale_dpi(dpi: float, scale: float) -> float:
    """Return `dpi` times `scale`, rounded to 10 dpi and clamped to the supported range."""
    return float(min(max(round(dpi * scale, -1), MIN_DPI), MAX_DPI))


def rescale_capture(backend: MatcherBackend, capture: Capture, scale: float) -> Capture:
    """Extract the template of `capture`, which must have a source, again with its dpi multiplied by `scale`."""
    source = capture.source
    assert source is not None
    resolution = source.resolution._replace(dpi=scale_dpi(source.resolution.dpi, scale))
    return extract_capture(backend, capture.name, dataclasses.replace(source, resolution=resolution))


def describe_scale_mismatch(mismatch: ScaleMismatch, sides: tuple[list[Capture], list[Capture]]) -> str:
    """Return the warning for a strong mismatch that no retry resolved."""
    capture = sides[mismatch.side_index][0]
    assert capture.dpi is not None
    reference = sides[1 - mismatch.side_index][0].name if mismatch.reference_period_px else "a typical finger"
    return (
        f"Warning: the ridge period of {capture.name} is {mismatch.scale:.2f} times that of {reference}, as if it had "
        f"about {scale_dpi(capture.dpi, mismatch.scale):g} dpi and not {capture.dpi:g}. "
        "If the resolutions differ, give them with --dpi, or dpi= in Python"
    )
