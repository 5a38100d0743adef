"""The backend interface that `evaluate`, the audit and `Matcher` use to compare prints."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fpfactory.imaging.ridge_detection import detect_ridge_cells
from fpfactory.imaging.types import Uint8Image
from fpfactory.matching.thresholds import parse_threshold_metrics
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.registry.catalog import StoredModel, open_model
from fpfactory.registry.onnx_format import BACKBONE_KEY

NBIS_MATCHER_NAME = "nbis"
LOCAL_FEATURE_IMPOSTOR_PAIR_COUNT = 100_000  # 10 false matches at FAR 0.01%
EMBEDDING_IMPOSTOR_PAIR_COUNT = 2_000_000  # 200 false matches at FAR 0.01%
EMPTY_EMBEDDING = np.empty(0, np.float32)
_MIN_RIDGE_AREA_MM2 = 3


class Template(NamedTuple):
    """The features that a matcher extracts from one print, or from several impressions of one finger.

    Attributes:
        embedding: a unit vector, for search. It is empty for NBIS.
        local_features: bytes or a buffer of local descriptors or minutiae, for verification.
        failure_to_acquire: whether the image has no usable ridges. Only `MatcherBackend.acquire_templates` sets it.
        extra_impressions: the templates of an enrolled finger's other impressions, which have none of their own.
            `Matcher` scores all of them, and a backend only the fields above.
    """

    embedding: np.ndarray
    local_features: Any = b""
    failure_to_acquire: bool = False
    extra_impressions: tuple[Template, ...] = ()

    @property
    def impressions(self) -> tuple[Template, ...]:
        """One template for each impression."""
        return self._replace(extra_impressions=()), *self.extra_impressions


class MatcherBackend(ABC):
    """Extracts and compares templates. Templates from different backends are not comparable.

    Attributes:
        hash: identifies the backend in reports.
        has_local_features: whether scores come from `Template.local_features` instead of the embeddings' cosine.
        descriptor_backbone: the backbone whose keypoints `Template.local_features` holds, or None if it holds none.
        thresholds: the decision thresholds by FAR; empty if the matcher carries none.
        requires_raw_prints: whether the backend would score enhanced prints incorrectly.
    """

    hash: str
    has_local_features = False
    descriptor_backbone: str | None = None
    thresholds: Mapping[float, float] = {}
    requires_raw_prints = False

    @abstractmethod
    def extract_templates(self, images: Iterable[Uint8Image], dpi: float, enhanced: bool = False) -> Iterator[Template]:
        """Extract templates lazily, reading at most one batch ahead.

        Args:
            images: grey prints with dark ridges.
            dpi: the resolution of `images`.
            enhanced: whether `images` have already passed through an enhancer.

        Returns:
            One template for each image, in order.
        """

    def extract_template(self, pixels: Uint8Image, dpi: float, enhanced: bool = False) -> Template:
        """Extract the template of one image, as `extract_templates` does."""
        return next(self.extract_templates([pixels], dpi, enhanced))

    def has_usable_ridges(self, template: Template, pixels: Uint8Image, dpi: float) -> bool:
        """Return whether `pixels`, from which `template` was extracted, has enough ridges to compare."""
        if self.has_local_features and not template.local_features:
            return False
        return detect_ridge_cells(pixels, dpi).clear_area_mm2 >= _MIN_RIDGE_AREA_MM2

    def acquire_templates(
        self, images: Iterable[Uint8Image], dpi: float = REFERENCE_DPI, enhanced: bool = False
    ) -> Iterator[Template]:
        """Yield the templates of `extract_templates`, with `failure_to_acquire` set."""
        inputs, buffered_inputs = itertools.tee(images)
        for template, pixels in zip(self.extract_templates(inputs, dpi, enhanced), buffered_inputs, strict=True):
            yield template._replace(failure_to_acquire=not self.has_usable_ridges(template, pixels, dpi))

    def compare_templates(self, template: Template, others: Sequence[Template]) -> np.ndarray:
        """Score one template against several.

        Args:
            template: the probe.
            others: N templates from this backend.

        Returns:
            [N] similarity scores; by default the cosines of the embeddings.
        """
        embeddings = np.array([other.embedding for other in others]).reshape(len(others), len(template.embedding))
        return np.vecdot(embeddings, template.embedding).astype(np.float64)

    @property
    def default_impostor_pair_count(self) -> int:
        """The default size of an evaluation. Comparing local features is far slower than computing a cosine."""
        return LOCAL_FEATURE_IMPOSTOR_PAIR_COUNT if self.has_local_features else EMBEDDING_IMPOSTOR_PAIR_COUNT


def iter_image_batches(images: Iterable[Uint8Image], pixel_budget: float) -> Iterator[np.ndarray]:
    """Stack consecutive images of one shape into batches of at most `pixel_budget` pixels, or of one image."""
    for (height, width), group in itertools.groupby(images, np.shape):
        batch_size = max(1, int(pixel_budget // (height * width)))
        yield from map(np.stack, itertools.batched(group, batch_size, strict=False))


def is_recognizer_model(name: str) -> bool:
    """Return whether `name` refers to a stored recognizer, and not to NBIS or an ONNX file."""
    return name != NBIS_MATCHER_NAME and not name.lower().endswith(".onnx")


def create_recognizer_backend(model: StoredModel, device: str) -> MatcherBackend:
    """Load the recognizer `model` onto `device` and wrap it in a backend."""
    from fpfactory.matching.recognizer_backend import RecognizerBackend

    backend = RecognizerBackend(model.load_network().to(device), model.hash)
    backend.thresholds = parse_threshold_metrics(model.card.metrics)
    return backend


def _open_onnx_backend(uri: str) -> MatcherBackend:
    from fpfactory.matching.exported_backend import ExportedBackend
    from fpfactory.matching.onnx_backend import OnnxBackend
    from fpfactory.matching.onnx_model import create_inference_session, read_onnx_model

    model = read_onnx_model(uri)
    session = create_inference_session(uri, model)
    is_exported = BACKBONE_KEY in session.get_modelmeta().custom_metadata_map
    return ExportedBackend(uri, model, session) if is_exported else OnnxBackend(uri, model, session)


def open_matcher_backend(name: str, device: str = "cpu") -> MatcherBackend:
    """Open a backend, importing only the libraries that it needs.

    Args:
        name: `nbis`, an ONNX file, or a recognizer's bundled name or URI.
        device: the torch device of a recognizer. The other backends run on the CPU.

    Returns:
        The backend.

    Raises:
        FactoryError: the model is missing or invalid, or the backend's optional dependency is not installed.
    """
    if is_recognizer_model(name):
        return create_recognizer_backend(open_model(name, "recognizer"), device)
    if name == NBIS_MATCHER_NAME:
        from fpfactory.matching.nbis import NbisBackend

        return NbisBackend()
    return _open_onnx_backend(name)
