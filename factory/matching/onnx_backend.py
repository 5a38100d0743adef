"""The backend for a user's ONNX network, which maps prints at 500 dpi to embeddings."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fpfactory.core.errors import FactoryError
from fpfactory.core.frame import FrameSize
from fpfactory.imaging.resampling import resample_image
from fpfactory.imaging.types import Uint8Image
from fpfactory.matching.backend import MatcherBackend, Template, iter_image_batches
from fpfactory.matching.onnx_model import OnnxModel, create_inference_session
from fpfactory.matching.preprocessing import fit_to_frame
from fpfactory.models.common.rendering_config import REFERENCE_DPI

_BATCH_PIXEL_BUDGET = 4 * 384**2
_INPUT_DTYPES = {"tensor(uint8)": np.uint8, "tensor(float)": np.float32, "tensor(float16)": np.float16}
_SUPPORTED_INPUT = "one input, uint8 or float, of [batch, height, width] or [batch, 1 or 3, height, width]"


def _parse_input_shape(uri: str, inputs: list[Any]) -> list[int | None]:
    """Return the shape of the only input, with None for a dynamic axis. Raise `FactoryError` if it is unsupported."""
    shape = [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape] if inputs else []
    is_image_shape = len(shape) >= 3 and shape[1:-2] in ([], [1], [3])
    if len(inputs) != 1 or inputs[0].type not in _INPUT_DTYPES or not is_image_shape:
        signature = ", ".join(f"{node.type} {node.shape}" for node in inputs) or "nothing"
        raise FactoryError(f"{uri} takes {signature}: export it with {_SUPPORTED_INPUT}")
    return shape


class OnnxBackend(MatcherBackend):
    """Scores prints by the cosine of the network's first output.

    Args:
        uri: the model's location, for error messages.
        model: the model's files.
        session: an inference session of `model`; by default a new one.

    Raises:
        FactoryError: the model is invalid, its input is unsupported, or the `onnx` extra is not installed.
    """

    def __init__(self, uri: str, model: OnnxModel, session: Any = None) -> None:
        self._uri = uri
        self._model = model
        self.hash = model.hash
        self._session = session or create_inference_session(uri, model)
        inputs = self._session.get_inputs()
        self._batch_size, *self._channel_shape, self._height, self._width = _parse_input_shape(uri, inputs)
        self._input = inputs[0]

    def __reduce__(self) -> tuple[type, tuple[str, OnnxModel]]:
        """Pickle the model's files, since an inference session is not picklable."""
        return OnnxBackend, (self._uri, self._model)

    def _fit_to_input(self, pixels: Uint8Image, dpi: float) -> Uint8Image:
        pixels = resample_image(pixels, REFERENCE_DPI / dpi)
        frame = FrameSize(self._width or pixels.shape[1], self._height or pixels.shape[0])
        return fit_to_frame(pixels, REFERENCE_DPI, frame)

    def _convert_batch(self, batch: np.ndarray) -> np.ndarray:
        """Convert uint8 [N, H, W] to the input's shape and dtype. Floats range from 0 for black to 1 for white."""
        dtype = _INPUT_DTYPES[self._input.type]
        values = np.resize(batch, (self._batch_size or len(batch), *batch.shape[1:]))
        values = values if dtype is np.uint8 else (values / 255).astype(dtype)
        return values[:, None].repeat(self._channel_shape[0] or 1, 1) if self._channel_shape else values

    def _compute_embeddings(self, batch: np.ndarray) -> np.ndarray:
        values = self._convert_batch(batch)
        try:
            embeddings = np.float32(self._session.run(None, {self._input.name: values})[0]).reshape(len(values), -1)
        except Exception as error:
            raise FactoryError(f"{self._uri} fails on an input of shape {list(values.shape)}: {error}") from None
        if embeddings.shape[1] < 2 or not np.isfinite(embeddings).all():
            raise FactoryError(f"the first output of {self._uri} is not a finite embedding for each image")
        return (embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True).clip(1e-12))[: len(batch)]

    def extract_templates(self, images: Iterable[Uint8Image], dpi: float, enhanced: bool = False) -> Iterator[Template]:
        fitted_images = (self._fit_to_input(pixels, dpi) for pixels in images)
        for batch in iter_image_batches(fitted_images, _BATCH_PIXEL_BUDGET):
            batch_size = self._batch_size or len(batch)
            for start in range(0, len(batch), batch_size):
                yield from map(Template, self._compute_embeddings(batch[start : start + batch_size]))
