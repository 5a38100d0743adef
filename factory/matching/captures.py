"""Reading the prints that `Matcher` is given, and extracting their templates."""

import dataclasses
import functools
from collections.abc import Iterable

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.sample import Sample
from fpfactory.imaging.decoding import UnusableImageError
from fpfactory.imaging.resolution import Resolution, log_resolution_warnings
from fpfactory.imaging.ridge_period import estimate_ridge_period
from fpfactory.imaging.types import Uint8Image
from fpfactory.matching.acquisition import FailureToAcquireError
from fpfactory.matching.backend import MatcherBackend, Template
from fpfactory.matching.inputs import ImageInput, describe_input, load_print
from fpfactory.matching.preprocessing import PreparedImage, prepare_image
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.runtime.progress import log

type PrintInput = ImageInput | Template


@dataclasses.dataclass(frozen=True, eq=False)
class SourceImage:
    """An image as the caller gave it.

    Args:
        pixels: the grey image.
        resolution: the dpi that its template is extracted at.
        is_dpi_given: whether the caller or a dataset stated that dpi, as opposed to a tag or the default.
    """

    pixels: Uint8Image
    resolution: Resolution
    is_dpi_given: bool

    @functools.cached_property
    def period_px(self) -> float | None:
        """The ridge period after resampling to 500 dpi, or None if it cannot be measured."""
        period_px = estimate_ridge_period(self.pixels) if self.is_dpi_given else self.resolution.period_px
        return None if period_px is None else period_px * REFERENCE_DPI / self.resolution.dpi


@dataclasses.dataclass(frozen=True, eq=False)
class Capture:
    """One impression in a comparison.

    Args:
        name: its name in messages.
        template: its template, with no extra impressions.
        source: its image, or None if the caller gave a template.
        prepared: the input of the backend, or None if the caller gave a template.
    """

    name: str
    template: Template
    source: SourceImage | None = None
    prepared: PreparedImage | None = None

    @property
    def dpi(self) -> float | None:
        """The resolution of `source`, or None if there is none."""
        return self.source.resolution.dpi if self.source else None

    def describe_failure(self) -> str:
        """Return the message for a template with `failure_to_acquire`."""
        return f"{self.name} has no usable ridges" + (f" at {self.dpi:g} dpi" if self.dpi else "")


def extract_capture(backend: MatcherBackend, name: str, source: SourceImage) -> Capture:
    """Extract the template of `source`."""
    prepared = prepare_image(source.pixels, source.resolution.dpi, backend.has_local_features)
    return Capture(name, next(backend.acquire_templates([prepared.pixels])), source, prepared)


def load_captures(backend: MatcherBackend, image: PrintInput, dpi: float | None, default_name: str) -> list[Capture]:
    """Return the capture of an image, or one for each impression of a template.

    Raises:
        FactoryError: `image` cannot be read, or `dpi` is out of range.
    """
    if isinstance(image, Template):
        return [Capture(default_name, template) for template in image.impressions]
    name = describe_input(image, default_name)
    try:
        pixels, resolution = load_print(image, dpi)
    except UnusableImageError as error:
        raise FactoryError(f"{name} cannot be compared: {error}") from None
    log_resolution_warnings({name: resolution})
    is_dpi_given = dpi is not None or (isinstance(image, Sample) and image.dpi is not None)
    return [extract_capture(backend, name, SourceImage(pixels, resolution, is_dpi_given))]


def select_acquired(captures: Iterable[Capture]) -> list[Capture]:
    """Return the captures that have usable ridges."""
    return [capture for capture in captures if not capture.template.failure_to_acquire]


def require_acquired(captures: list[Capture]) -> list[Capture]:
    """Return `select_acquired(captures)`, and log a warning for each other capture.

    Raises:
        FailureToAcquireError: no capture has usable ridges.
    """
    acquired_captures = select_acquired(captures)
    if not acquired_captures:
        cause = captures[0].describe_failure()
        if len(captures) > 1:
            cause = f"none of the {len(captures):,} impressions can be enrolled; {cause}"
        raise FailureToAcquireError(f"failure to acquire: {cause}: capture the finger again, or give the correct dpi")
    for capture in captures:
        if capture.template.failure_to_acquire:
            log.warning(f"Failure to acquire: {capture.describe_failure()}, and is not enrolled")
    return acquired_captures
