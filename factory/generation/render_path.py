"""The interface of the two ways to render fingers: from a master print, and directly from latents."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fpfactory.generation.recipe import Precision


class RenderedBatch(NamedTuple):
    """F fingers × I impressions."""

    images: Tensor  # [F, I, ...], before quantization
    labels: list[list[dict[str, Any]]]  # [F][I]
    truth_members: dict[str, Any]  # by member name: a tensor [F, I, ...] or nested lists [F][I]


class RenderPath(Protocol):
    """Runs one generator on one device."""

    fingers_per_batch: int  # the number of identities that `render_batch` handles most efficiently
    allows_blank_fingers: bool  # whether a working generator may leave all impressions of a finger blank

    def render_batch(self, identities: list[int]) -> RenderedBatch:
        """Render every impression of each of `identities`."""

    def render_tensors(self, identities: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
        """Render like `render_batch`, but copy nothing to the host.

        Returns:
            The images [F, I, ...] before quantization, and the tensors [F × I, ...] of the ground truth and of the
            label "reversed", under their keys in `to_tensor_dict`. The label is omitted if no impression can have it.
        """

    def quantize_images(self, images: Tensor) -> Tensor:
        """Convert the `images` of a batch to uint8."""


def create_autocast(device: torch.device, precision: Precision) -> torch.autocast:
    return torch.autocast(device.type, getattr(torch, precision), enabled=precision != "float32")
