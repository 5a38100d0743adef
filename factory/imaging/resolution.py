"""The rule that determines a print's dpi, shared by every command and class."""

from typing import NamedTuple

from fpfactory.core.errors import FactoryError
from fpfactory.imaging.ridge_period import estimate_ridge_period
from fpfactory.imaging.types import Uint8Image
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.runtime.progress import log

type DpiTag = tuple[float, float]  # horizontal and vertical

MIN_DPI = 100
MAX_DPI = 4000
# Ridge periods in pixels at 500 dpi. Real adult prints measure from about 7 to 14.
TYPICAL_PERIOD_PX = 9.5
_MIN_PERIOD_PX = 6.0
_MAX_PERIOD_PX = 15.5
_MIN_SCANNER_DPI = 350  # image editors write lower tags by default, so those need the ridge period's confirmation
_AMBIGUOUS_DPI = 300  # a common placeholder, and so close to 500 that one ridge period can fit both
_MIN_DISTINGUISHABLE_RATIO = 1.8  # between two dpi values; below it, fingers differ as much as the resolutions
_MAX_LOGGED_WARNINGS = 20


class Resolution(NamedTuple):
    """The dpi to use for an image, and how reliable it is."""

    dpi: float
    is_assumed: bool = False  # neither the caller nor a usable tag gave `dpi`
    is_tag_contradicted: bool = False  # by the ridge period; a placeholder tag does not count
    warning: str | None = None  # callers must report it
    period_px: float | None = None  # in the image's own pixels; None if `dpi` was given, or if it cannot be measured


def _is_plausible_dpi(dpi: float, period_px: float) -> bool:
    return _MIN_PERIOD_PX <= period_px * REFERENCE_DPI / dpi <= _MAX_PERIOD_PX


def _estimate_dpi(period_px: float) -> float:
    return REFERENCE_DPI * period_px / TYPICAL_PERIOD_PX


def _compute_ratio(first_dpi: float, second_dpi: float) -> float:
    return max(first_dpi / second_dpi, second_dpi / first_dpi)


def _describe_period(period_px: float | None) -> str:
    if period_px is None:
        return "its ridge period cannot be measured"
    return f"its ridge period of {period_px:.1f} px suggests about {round(_estimate_dpi(period_px), -1):.0f} dpi"


def _resolve_tag(tag_dpi: int, period_px: float | None) -> Resolution:
    """Return `tag_dpi` or the assumed 500 dpi, according to the measured ridge period."""
    evidence = f"its tag says {tag_dpi} dpi, and {_describe_period(period_px)}"
    assumed = Resolution(REFERENCE_DPI, is_assumed=True, warning=evidence)
    if not MIN_DPI <= tag_dpi <= MAX_DPI:
        return assumed
    if period_px is None:
        if tag_dpi == _AMBIGUOUS_DPI:
            return assumed
        return Resolution(tag_dpi, warning=evidence if tag_dpi < _MIN_SCANNER_DPI else None)
    fits_default = _is_plausible_dpi(REFERENCE_DPI, period_px)
    estimated_dpi = _estimate_dpi(period_px)
    is_tag_closer = _compute_ratio(estimated_dpi, tag_dpi) < _compute_ratio(estimated_dpi, REFERENCE_DPI)
    if tag_dpi == _AMBIGUOUS_DPI and fits_default:
        return Resolution(tag_dpi, warning=evidence) if is_tag_closer else assumed
    if _is_plausible_dpi(tag_dpi, period_px):
        is_doubtful = not is_tag_closer and _compute_ratio(tag_dpi, REFERENCE_DPI) >= _MIN_DISTINGUISHABLE_RATIO
        return Resolution(tag_dpi, warning=evidence if is_doubtful else None)
    warning = f"its tag says {tag_dpi} dpi, but {_describe_period(period_px)}"
    if fits_default or (tag_dpi < _MIN_SCANNER_DPI and period_px > _MAX_PERIOD_PX):
        return Resolution(REFERENCE_DPI, is_assumed=True, is_tag_contradicted=True, warning=warning)
    return Resolution(tag_dpi, is_tag_contradicted=True, warning=warning)


def _infer_resolution(tag: DpiTag | None, period_px: float | None) -> Resolution:
    if tag is None:
        if period_px is None or _is_plausible_dpi(REFERENCE_DPI, period_px):
            return Resolution(REFERENCE_DPI, is_assumed=True)
        return Resolution(
            REFERENCE_DPI, is_assumed=True, warning=f"it has no dpi tag, and {_describe_period(period_px)}"
        )
    if abs(tag[0] - tag[1]) >= 1:
        warning = f"its tag says {tag[0]:.0f} × {tag[1]:.0f} dpi, but only square pixels are supported"
        return Resolution(REFERENCE_DPI, is_assumed=True, warning=warning)
    return _resolve_tag(round(tag[0]), period_px)


def resolve_dpi(pixels: Uint8Image, dpi: float | None, tag: DpiTag | None) -> Resolution:
    """Decide the resolution of a print.

    Args:
        pixels: The grey image.
        dpi: The resolution that the caller gave. It overrides the tag and the ridge period.
        tag: The resolution in the image's metadata.

    Returns:
        `dpi` if given; otherwise the tag, unless the ridge period favours 500 dpi over it; otherwise 500 dpi.

    Raises:
        FactoryError: `dpi` is out of range.
    """
    if dpi is not None:
        if not MIN_DPI <= dpi <= MAX_DPI:
            raise FactoryError(f"the dpi is {dpi}: give one from {MIN_DPI} to {MAX_DPI:,}")
        return Resolution(dpi)
    period_px = estimate_ridge_period(pixels)
    return _infer_resolution(tag, period_px)._replace(period_px=period_px)


def log_resolution_warnings(resolutions: dict[str, Resolution]) -> None:
    """Log the warnings of `resolutions`, whose keys name the images."""
    names = sorted(name for name, resolution in resolutions.items() if resolution.warning)
    for name in names[:_MAX_LOGGED_WARNINGS]:
        resolution = resolutions[name]
        log.warning(f"Warning: {name}: {resolution.warning}. Using {resolution.dpi:g} dpi; give its dpi to override")
    if len(names) > _MAX_LOGGED_WARNINGS:
        log.warning(f"Warning: the dpi of {len(names) - _MAX_LOGGED_WARNINGS:,} more images is doubtful")
