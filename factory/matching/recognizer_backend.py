"""The backend for recognizers from `train-recognizer`."""

import numpy as np
import torch

from fpfactory.matching.network_backend import NetworkBackend
from fpfactory.models.common.batch_norm_fusion import fuse_batch_norms
from fpfactory.models.recognition.recognizer import Recognizer
from fpfactory.models.recognition.steered_designs import DENSE_BACKBONE
from fpfactory.registry.recognizer_graph import compute_recognizer_outputs

_GPU_PIXEL_BUDGET = 128 * 384**2


class RecognizerBackend(NetworkBackend):
    """Runs a recognizer with torch.

    Args:
        network: the recognizer, in evaluation mode and on its device.
        model_hash: identifies it in reports.
    """

    def __init__(self, network: Recognizer, model_hash: str = "") -> None:
        super().__init__(model_hash, network.backbone_name if network.has_descriptors else None)
        self._network = fuse_batch_norms(network) if network.backbone_name == DENSE_BACKBONE else network
        self._device = next(network.parameters()).device
        # Descriptors depend on the resampling filter, so they get the one that `Matcher` and an exported graph get.
        self._accepts_any_dpi = not network.has_descriptors

    def _get_pixel_budget(self) -> int:
        return _GPU_PIXEL_BUDGET if self._device.type == "cuda" else super()._get_pixel_budget()

    @torch.inference_mode()
    def _run_network(self, batch: np.ndarray, dpi: float, enhanced: bool) -> dict[str, np.ndarray]:
        outputs = compute_recognizer_outputs(self._network, torch.from_numpy(batch).to(self._device), dpi, enhanced)
        return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}
