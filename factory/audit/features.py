"""Extracts the audit's features of a print: an embedding for the search, and local features for the verifier."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from fpfactory.audit.calibration import VerifierName
from fpfactory.core.frame import FrameSize
from fpfactory.dataset.manifest import Manifest
from fpfactory.imaging.geometry import estimate_background_level
from fpfactory.imaging.resampling import resample_image
from fpfactory.imaging.types import Uint8Image
from fpfactory.matching.backend import MatcherBackend, Template, create_recognizer_backend
from fpfactory.matching.nbis import NbisBackend
from fpfactory.matching.preprocessing import extract_finger_region, fit_to_frame, prepare_for_matching
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.models.recognition.keypoints import KEYPOINT_DTYPE
from fpfactory.registry.catalog import StoredModel

if TYPE_CHECKING:
    from fpfactory.enhancement.enhancer import Enhancer

_ROTATION_COUNT = 8  # for embeddings that are not rotation-invariant, so that a rotated copy is shortlisted

# With fewer features than these, the verifier cannot confirm a match.
_MIN_MINUTIA_COUNT = 10
_MIN_KEYPOINT_COUNT = 24


@dataclass
class AuditFeatureExtractor:
    """Processes every print at 500 dpi, and enhances it if the audited dataset is enhanced. Networks load lazily.

    Args:
        frame: The audited dataset's frame size, in pixels at `dpi`.
        dpi: The audited dataset's resolution.
        recognizer: The source of the embeddings.
        verifier_name: The matcher that confirms candidates.
        enhancer: The audited dataset's enhancer, or else the bundled one.
        is_enhanced: Whether the audited dataset is enhanced.
        device: The torch device of the networks.
        overlap_recognizer: `recognizer-fast`, for which `score_overlap` is calibrated.
    """

    frame: FrameSize
    dpi: int
    recognizer: StoredModel | MatcherBackend
    verifier_name: VerifierName
    enhancer: StoredModel
    is_enhanced: bool
    device: str
    overlap_recognizer: StoredModel

    @functools.cached_property
    def _embedding_backend(self) -> MatcherBackend:
        if isinstance(self.recognizer, MatcherBackend):
            return self.recognizer
        return create_recognizer_backend(self.recognizer, self.device)

    @functools.cached_property
    def _overlap_backend(self) -> MatcherBackend:
        return create_recognizer_backend(self.overlap_recognizer, self.device)

    @functools.cached_property
    def _loaded_enhancer(self) -> Enhancer:
        from fpfactory.enhancement.enhancer import Enhancer

        return Enhancer(self.enhancer.load_network(), self.device)

    @functools.cached_property
    def nbis(self) -> NbisBackend:
        """The NBIS backend."""
        return NbisBackend()

    @property
    def verifier(self) -> MatcherBackend:
        """The backend that `verifier_name` selects."""
        return self.nbis if self.verifier_name == "nbis" else self._embedding_backend

    def _enhance_if_needed(self, pixels: Uint8Image, source_manifest: Manifest) -> Uint8Image:
        if self.is_enhanced and not source_manifest.enhancer:
            return self._loaded_enhancer.enhance_image(pixels, REFERENCE_DPI)
        return pixels

    def prepare_full_image(self, pixels: Uint8Image, source_manifest: Manifest) -> Uint8Image:
        """Return the entire finger region, at 500 dpi, of an image from the dataset of `source_manifest`."""
        return self._enhance_if_needed(extract_finger_region(pixels, source_manifest.dpi), source_manifest)

    def is_lossy_for(self, source_manifest: Manifest) -> bool:
        """Return whether the audited dataset's frame or resolution loses part of an image of `source_manifest`."""
        return self.dpi < min(source_manifest.dpi, REFERENCE_DPI) or any(
            side / self.dpi < source_side / source_manifest.dpi
            for side, source_side in zip(self.frame, source_manifest.frame, strict=True)
        )

    def simulate_leaked_image(self, pixels: Uint8Image, source_manifest: Manifest) -> Uint8Image:
        """Reduce an image to the audited dataset's frame and resolution, then prepare it like `prepare_full_image`."""
        if not self.is_lossy_for(source_manifest):
            return self.prepare_full_image(pixels, source_manifest)
        framed_pixels = fit_to_frame(resample_image(pixels, self.dpi / source_manifest.dpi), self.dpi, self.frame)
        return self._enhance_if_needed(extract_finger_region(framed_pixels, self.dpi), source_manifest)

    def embed_images(self, images: Sequence[Uint8Image]) -> list[Template]:
        """Return the recognizer's template of each prepared image."""
        backend = self._embedding_backend
        crops = (prepare_for_matching(pixels, REFERENCE_DPI, backend.has_local_features) for pixels in images)
        return list(backend.extract_templates(crops, REFERENCE_DPI, self.is_enhanced))

    def extract_overlap_templates(self, images: Sequence[Uint8Image]) -> list[Template]:
        """Return the templates that `score_overlap` compares, whichever recognizer and verifier the audit uses."""
        crops = (prepare_for_matching(pixels, REFERENCE_DPI, keep_full_region=True) for pixels in images)
        return list(self._overlap_backend.extract_templates(crops, REFERENCE_DPI, self.is_enhanced))

    def extract_minutiae_template(self, pixels: Uint8Image) -> Template:
        """Return the NBIS template of the enhanced image, since enhancement lets NBIS match far more poor prints."""
        enhanced_pixels = pixels if self.is_enhanced else self._loaded_enhancer.enhance_image(pixels, REFERENCE_DPI)
        return self.nbis.extract_template(enhanced_pixels, REFERENCE_DPI)

    def to_verifier_template(self, pixels: Uint8Image, recognizer_template: Template) -> Template:
        """Combine the embedding of `recognizer_template` with the verifier's local features of `pixels`."""
        if self.verifier_name != "nbis":
            return recognizer_template
        return Template(recognizer_template.embedding, self.extract_minutiae_template(pixels).local_features)

    def extract_template(self, pixels: Uint8Image) -> Template:
        """Return the embedding and the verifier's local features of a prepared image."""
        return self.to_verifier_template(pixels, self.embed_images([pixels])[0])

    def has_enough_features(self, template: Template) -> bool:
        """Return whether `template` has enough local features for the verifier to confirm a match."""
        if self.verifier_name == "nbis":
            return self.nbis.count_minutiae(template) >= _MIN_MINUTIA_COUNT
        return len(template.local_features) >= _MIN_KEYPOINT_COUNT * KEYPOINT_DTYPE.itemsize

    def embed_rotations(self, pixels: Uint8Image, upright_template: Template) -> np.ndarray:
        """Return the embeddings [angles, D] of `pixels`. A recognizer with descriptors needs only the upright one."""
        if self._embedding_backend.has_local_features:
            return upright_template.embedding[None]
        image = Image.fromarray(prepare_for_matching(pixels, REFERENCE_DPI, keep_full_region=False))
        background_level = estimate_background_level(pixels)
        rotated_images = [
            np.array(image.rotate(360 * index / _ROTATION_COUNT, Image.Resampling.BILINEAR, fillcolor=background_level))
            for index in range(1, _ROTATION_COUNT)
        ]
        return np.array([template.embedding for template in (upright_template, *self.embed_images(rotated_images))])
