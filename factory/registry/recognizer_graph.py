"""A recognizer as a function from pixels to the named tensors that templates are made from."""

from torch import Tensor, nn

from fpfactory.models.common.generator import from_uint8
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.models.recognition.recognizer import Recognizer
from fpfactory.models.recognition.steered import FEATURE_STRIDE
from fpfactory.registry.onnx_format import EMBEDDINGS_OUTPUT, KEYPOINT_OUTPUTS


def compute_recognizer_outputs(
    network: Recognizer, pixels: Tensor, dpi: float = REFERENCE_DPI, enhanced: bool = False
) -> dict[str, Tensor]:
    """Run a recognizer and its preprocessing.

    Args:
        network: The recognizer.
        pixels: uint8 [N, H, W].
        dpi: The resolution of `pixels`.
        enhanced: Whether `pixels` are already enhanced.

    Returns:
        `EMBEDDINGS_OUTPUT`, then those of `KEYPOINT_OUTPUTS` that `network` has. Positions are in pixels at 500 dpi.
    """
    images = network.preprocess_images(from_uint8(pixels[:, None]), dpi, enhanced)
    embeddings, features = network.extract_features(images)
    outputs = {EMBEDDINGS_OUTPUT: embeddings}
    if features is not None:
        positions = features.points * (FEATURE_STRIDE * network.reduction)
        tensors = (positions, features.directions, features.descriptors, features.weights, features.statistics)
        outputs |= {name: tensor for name, tensor in zip(KEYPOINT_OUTPUTS, tensors, strict=True) if tensor is not None}
    return outputs


class RecognizerGraph(nn.Module):
    """The module that `export` traces.

    Args:
        network: The recognizer.
    """

    def __init__(self, network: Recognizer) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return the outputs of `compute_recognizer_outputs` for raw uint8 `pixels` [N, H, W] at 500 dpi."""
        return compute_recognizer_outputs(self.network, pixels)
