"""The backend for NIST's classical matcher: MINDTCT detects minutiae, and BOZORTH3 compares them."""

import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fpfactory.core.errors import import_extra
from fpfactory.formats.png import encode_png
from fpfactory.imaging.resampling import resample_image
from fpfactory.imaging.types import Uint8Image
from fpfactory.matching.backend import EMPTY_EMBEDDING, NBIS_MATCHER_NAME, MatcherBackend, Template
from fpfactory.models.common.rendering_config import REFERENCE_DPI

MAX_MINUTIA_COUNT = 150  # nbis-py discards any further minutiae during extraction
_MIN_TRIMMED_SIDE_PX = 128  # MINDTCT needs a margin around a small print
_PARSED_TEMPLATE_CACHE_SIZE = 4096
_NBIS_LOCK = threading.Lock()  # NBIS stores its state in globals


def _trim_padding(pixels: Uint8Image) -> Uint8Image:
    """Remove uniform padding. NBIS ignores ridges that end at the image's edge, but not at the padding's edge."""
    rows = np.flatnonzero(np.ptp(pixels, axis=1))
    columns = np.flatnonzero(np.ptp(pixels, axis=0))
    if min(len(rows), len(columns)) < _MIN_TRIMMED_SIDE_PX:
        return pixels
    return pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]


def _encode_input(pixels: Uint8Image, dpi: float) -> bytes:
    """Encode `pixels` as a trimmed PNG at 500 dpi, the only resolution that NBIS supports."""
    return encode_png(_trim_padding(resample_image(pixels, REFERENCE_DPI / dpi)), REFERENCE_DPI)


class NbisBackend(MatcherBackend):
    """A template's `local_features` is an ISO 19794-2 record, which holds everything that BOZORTH3 uses.

    Raises:
        FactoryError: the `nbis` extra is not installed.
    """

    hash = NBIS_MATCHER_NAME
    has_local_features = True

    def __init__(self) -> None:
        self._library = import_extra("nbis", "nbis")
        self._extractor = self._create_extractor(compute_nfiq2=False)
        self._parse_record = functools.lru_cache(_PARSED_TEMPLATE_CACHE_SIZE)(self._extractor.load_iso_19794_2_2005)

    def _create_extractor(self, compute_nfiq2: bool) -> Any:
        settings = self._library.NbisExtractorSettings(
            min_quality=0.0, get_center=False, check_fingerprint=False, compute_nfiq2=compute_nfiq2, ppi=None
        )
        return self._library.new_nbis_extractor(settings)

    @functools.cached_property
    def _nfiq2_extractor(self) -> Any:
        return self._create_extractor(compute_nfiq2=True)

    def _run_extractor(self, extractor: Any, pixels: Uint8Image, dpi: float) -> tuple[Template, Any]:
        """Return the template, and nbis-py's own result."""
        content = _encode_input(pixels, dpi)
        with _NBIS_LOCK:
            minutiae = extractor.extract_minutiae(content)
        record = bytes(minutiae.to_iso_19794_2_2005()) if minutiae.get() else b""
        return Template(EMPTY_EMBEDDING, record), minutiae

    def extract_templates(self, images: Iterable[Uint8Image], dpi: float, enhanced: bool = False) -> Iterator[Template]:
        return (self._run_extractor(self._extractor, pixels, dpi)[0] for pixels in images)

    def extract_template_and_quality(self, pixels: Uint8Image, dpi: float) -> tuple[Template, float]:
        """Extract a template and measure the print's quality.

        Args:
            pixels: a grey print with dark ridges.
            dpi: its resolution.

        Returns:
            The template and the NFIQ2 score. The score is NaN if NFIQ2 rejects the print as too small or too faint.
        """
        try:
            template, minutiae = self._run_extractor(self._nfiq2_extractor, pixels, dpi)
        except self._library.NbisError:
            return self.extract_template(pixels, dpi), np.nan
        return template, minutiae.quality().score

    def count_minutiae(self, template: Template) -> int:
        """Return the template's minutia count. `MAX_MINUTIA_COUNT` is a lower bound of what MINDTCT detected."""
        return len(self._parse_record(bytes(template.local_features)).get()) if template.local_features else 0

    def _score_records(self, first: bytes, second: bytes) -> int:
        with _NBIS_LOCK:
            return self._parse_record(first).compare(self._parse_record(second)) if first and second else 0

    def compare_templates(self, template: Template, others: Sequence[Template]) -> np.ndarray:
        record = bytes(template.local_features)
        return np.array([self._score_records(record, bytes(other.local_features)) for other in others], np.float64)
