"""The templates and scores of a recognizer, whether torch or onnxruntime runs its network. It needs only NumPy."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fpfactory.core.errors import FactoryError
from fpfactory.imaging.resampling import resample_image
from fpfactory.imaging.types import Uint8Image
from fpfactory.matching.backend import MatcherBackend, Template, iter_image_batches
from fpfactory.matching.preprocessing import pad_to_network_input
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.models.recognition.keypoints import KEYPOINT_DTYPE, pack_keypoints
from fpfactory.models.recognition.matching import match_keypoints
from fpfactory.registry.onnx_format import EMBEDDINGS_OUTPUT, KEYPOINT_OUTPUTS
from fpfactory.runtime.process import use_single_blas_thread

# Pixels in a batch, counted at 500 dpi, or at the images' resolution if that is higher.
_CPU_PIXEL_BUDGET = 16 * 384**2
_CPU_DESCRIPTOR_PIXEL_BUDGET = 384**2  # a network with descriptors is fastest if its feature maps fit the CPU cache

_MIN_POINT_COUNT = 10  # with fewer descriptors, a print cannot reach the default threshold even against itself


def _serialize_keypoints(outputs: dict[str, np.ndarray], index: int) -> bytes:
    """Return the keypoints of the print at `index` of a batch as `KEYPOINT_DTYPE` records."""
    *required_names, statistics_name = KEYPOINT_OUTPUTS
    positions, directions, descriptors, weights = (outputs[name][index] for name in required_names)
    statistics = outputs[statistics_name][index] if statistics_name in outputs else None
    return pack_keypoints(positions, directions, descriptors, weights, statistics).tobytes()


class NetworkBackend(MatcherBackend):
    """Scores prints by their local descriptors, or by their embeddings if the network has no descriptors.

    Args:
        model_hash: identifies the recognizer in reports.
        descriptor_backbone: the name of its backbone, or None if it has no descriptors.
    """

    _accepts_any_dpi = False  # whether `_run_network` resamples its input

    def __init__(self, model_hash: str, descriptor_backbone: str | None) -> None:
        self.hash = model_hash
        self.descriptor_backbone = descriptor_backbone
        self.has_local_features = descriptor_backbone is not None

    @abstractmethod
    def _run_network(self, batch: np.ndarray, dpi: float, enhanced: bool) -> dict[str, np.ndarray]:
        """Return the outputs that `registry.onnx_format` names, for uint8 `batch` [N, H, W]."""

    def _get_pixel_budget(self) -> int:
        return _CPU_DESCRIPTOR_PIXEL_BUDGET if self.has_local_features else _CPU_PIXEL_BUDGET

    def extract_templates(self, images: Iterable[Uint8Image], dpi: float, enhanced: bool = False) -> Iterator[Template]:
        if not self._accepts_any_dpi:
            scale = REFERENCE_DPI / dpi
            images = (pad_to_network_input(resample_image(pixels, scale)) for pixels in images)
            dpi = REFERENCE_DPI
        for batch in iter_image_batches(images, self._get_pixel_budget() * min(1, dpi / REFERENCE_DPI) ** 2):
            outputs = self._run_network(batch, dpi, enhanced)
            if not np.isfinite(outputs[EMBEDDINGS_OUTPUT]).all():
                raise FactoryError("the recognizer produced NaN: its training diverged, so lower the learning_rate")
            for index, embedding in enumerate(outputs[EMBEDDINGS_OUTPUT]):
                # Copy, since a small array retained from each batch would pin the large blocks freed around it.
                yield Template(
                    embedding.copy(), _serialize_keypoints(outputs, index) if self.has_local_features else b""
                )

    def has_usable_ridges(self, template: Template, pixels: Uint8Image, dpi: float) -> bool:
        if not self.has_local_features:
            return super().has_usable_ridges(template, pixels, dpi)
        return len(template.local_features) >= _MIN_POINT_COUNT * KEYPOINT_DTYPE.itemsize

    def compare_templates(self, template: Template, others: Sequence[Template]) -> np.ndarray:
        backbone = self.descriptor_backbone
        if backbone is None:
            return super().compare_templates(template, others)
        with use_single_blas_thread():
            matches = (match_keypoints(backbone, template.local_features, other.local_features) for other in others)
            return np.array([match.score for match in matches])
