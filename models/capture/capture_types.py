"""The interface of a capture type, which the `kind` control selects.

To add one, append its name to `CAPTURE_TYPES`, and define `CAPTURE_TYPE` in a module of that name in this package.
"""

import importlib
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fpfactory.models.capture.conditions import CaptureConditions
from fpfactory.models.common.rendering_config import CAPTURE_TYPES, RenderingConfig
from fpfactory.models.rendering.canvas import Canvas
from fpfactory.models.rendering.impression import AppearanceParameters


class PlainGeometry(NamedTuple):
    """The geometry that N impressions would have as plain prints."""

    contact: Tensor  # this and `warp` are as in FingerPlacement
    warp: Tensor
    u: Tensor  # each cell's coordinate across the contact area
    v: Tensor  # and along it
    finger_scale: Tensor  # [N, 1, 1]


class RenderedPrints(NamedTuple):
    """N impressions before postprocessing."""

    images: Tensor  # [N, H, W] on the canvas's raster
    contrast: Tensor  # each cell's ridge contrast
    smear: Tensor  # from `adjust_appearance`
    rotation: Tensor  # as in FingerPlacement


class CaptureType:
    """How a capture differs from a plain print. The defaults change nothing.

    Every method but `postprocess_images` receives a whole batch, and the caller selects the rows of this type.
    """

    min_frame_size: tuple[int, int] | None = None  # the width and height at 500 dpi that cover a whole capture
    rotation_factor = 1.0  # multiplies a plain print's rotation
    is_full_frame = False  # if true, it is centred, is never cut by a card's edge, and enlarges a fitted platen
    uses_platen = True  # if false, it shows neither the platen nor the window of a fitted sensor
    # The labels of `compute_labels`, with their values for the other types. A dataset's samples share one schema.
    default_labels: Mapping[str, bool | int] = {}

    def compute_geometry(self, plain: PlainGeometry, z_control: Tensor, canvas: Canvas) -> tuple[Tensor, Tensor]:
        """Return the contact and the warp."""
        return plain.contact, plain.warp

    def adjust_appearance(
        self, appearance: AppearanceParameters, z_control: Tensor, canvas: Canvas
    ) -> tuple[AppearanceParameters, Tensor | None]:
        """Return the appearance, and optionally the fraction of each cell's contrast that `postprocess` smears."""
        return appearance, None

    def postprocess_images(self, prints: RenderedPrints, z_control: Tensor, canvas: Canvas) -> tuple[Tensor, Tensor]:
        """Return the final raster images, and the mask of the cells in which a visible minutia is usable.

        It is called only if `adjust_appearance` gave a smear.
        """
        return prints.images, torch.ones_like(prints.contrast, dtype=torch.bool)

    def compute_labels(self, z_control: Tensor, usable_minutiae_counts: Tensor) -> dict[str, Tensor]:
        """Return the values [N] of each of `default_labels`."""
        return {}


def get_capture_type(name: str) -> CaptureType:
    return importlib.import_module(f"{__package__}.{name}").CAPTURE_TYPE


def list_capture_types(rendering: RenderingConfig) -> dict[int, CaptureType]:
    """Return the capture types that `rendering` requests, by their index in CAPTURE_TYPES."""
    return {index: get_capture_type(CAPTURE_TYPES[index]) for index, share in enumerate(rendering.kind or ()) if share}


def list_capture_masks(conditions: CaptureConditions, canvas: Canvas) -> list[tuple[CaptureType, Tensor]]:
    """Return each requested capture type with the mask [N, 1, 1] of its impressions."""
    indices = conditions.capture_type.view(-1, 1, 1)
    return [(capture_type, indices == index) for index, capture_type in list_capture_types(canvas.rendering).items()]


def compute_capture_labels(
    conditions: CaptureConditions, rendering: RenderingConfig, usable_minutiae_counts: Tensor
) -> dict[str, Tensor]:
    """Return the values [N] of the labels of all requested capture types."""
    labels: dict[str, Tensor] = {}
    for index, capture_type in list_capture_types(rendering).items():
        for name, values in capture_type.compute_labels(conditions.z_control, usable_minutiae_counts).items():
            other_values = labels.get(name, capture_type.default_labels[name])
            labels[name] = torch.where(conditions.capture_type == index, values, other_values)
    return labels


def has_capture_labels(conditions: CaptureConditions, rendering: RenderingConfig) -> bool:
    """Return whether any impression has a capture type with labels. `conditions` should be on the CPU."""
    capture_types = list_capture_types(rendering).items()
    return any(
        capture_type.default_labels and index in conditions.capture_type for index, capture_type in capture_types
    )


def compute_full_frame_mask(conditions: CaptureConditions, canvas: Canvas) -> Tensor:
    """Return `is_full_frame` for each impression, as [N, 1, 1]."""
    is_full_frame = torch.zeros_like(conditions.capture_type, dtype=torch.bool).view(-1, 1, 1)
    for capture_type, mask in list_capture_masks(conditions, canvas):
        is_full_frame |= mask & capture_type.is_full_frame
    return is_full_frame
