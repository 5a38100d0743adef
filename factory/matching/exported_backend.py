"""The backend for an ONNX file that `export` wrote."""

from typing import Any

import numpy as np

from fpfactory.core.errors import FactoryError
from fpfactory.matching.network_backend import NetworkBackend
from fpfactory.matching.onnx_model import OnnxModel, create_inference_session
from fpfactory.matching.thresholds import parse_threshold_metrics
from fpfactory.models.recognition.matching import match_keypoints
from fpfactory.registry.onnx_format import BACKBONE_KEY, EMBEDDINGS_OUTPUT, KEYPOINT_OUTPUTS, PIXELS_INPUT


def _check_backbone_support(uri: str, backbone: str) -> None:
    try:
        match_keypoints(backbone, b"", b"")
    except KeyError:
        raise FactoryError(f"{uri} has the unknown backbone {backbone}: upgrade fpfactory") from None


class ExportedBackend(NetworkBackend):
    """Runs an exported recognizer with onnxruntime.

    Args:
        uri: the model's location, for error messages.
        model: the model's files.
        session: an inference session of `model`; by default a new one.

    Raises:
        FactoryError: the outputs or the metadata are not those that `export` writes.
    """

    requires_raw_prints = True  # the graph's enhancer, if it has one, cannot be bypassed

    def __init__(self, uri: str, model: OnnxModel, session: Any = None) -> None:
        self._uri = uri
        self._model = model
        self._session = session or create_inference_session(uri, model)
        self._output_names = [output.name for output in self._session.get_outputs()]
        metadata = self._session.get_modelmeta().custom_metadata_map
        has_descriptors = len(self._output_names) > 1
        required_names = {EMBEDDINGS_OUTPUT, *(KEYPOINT_OUTPUTS[:-1] if has_descriptors else ())}
        if missing_names := sorted(required_names.difference(self._output_names)):
            raise FactoryError(f"{uri} lacks the outputs {', '.join(missing_names)}: export it again")
        if has_descriptors:
            _check_backbone_support(uri, metadata[BACKBONE_KEY])
        super().__init__(model.hash, metadata[BACKBONE_KEY] if has_descriptors else None)
        try:
            self.thresholds = parse_threshold_metrics(metadata)
        except ValueError as error:
            raise FactoryError(f"{uri} has an invalid threshold in its metadata ({error}): export it again") from None

    def __reduce__(self) -> tuple[type, tuple[str, OnnxModel]]:
        """Pickle the model's files, since an inference session is not picklable."""
        return ExportedBackend, (self._uri, self._model)

    def _run_network(self, batch: np.ndarray, dpi: float, enhanced: bool) -> dict[str, np.ndarray]:
        try:
            outputs = self._session.run(None, {PIXELS_INPUT: batch})
        except Exception as error:  # onnxruntime's exceptions have no common base class
            raise FactoryError(f"{self._uri} fails on an input of shape {list(batch.shape)}: {error}") from None
        return dict(zip(self._output_names, outputs, strict=True))
