"""Resampling master prints into the frames of their impressions."""

from typing import NamedTuple

from torch import Tensor

from fpfactory.models.common.fields import CELL_SIZE_PX
from fpfactory.models.common.image_ops import remap_layers, sample_layers
from fpfactory.models.rendering.canvas import Canvas


class FingerPlacement(NamedTuple):
    """The geometry of N impressions, over a canvas's cells."""

    contact: Tensor  # [N, rows, columns], 1 at the centre of the contact area and 0 at its edge
    warp: Tensor  # [N, 2, rows, columns]: x and y on the finger, from its centre
    rotation: Tensor  # [N, 1, 1], in radians clockwise as the image is displayed


class WarpedMasters(NamedTuple):
    """F master prints in the frames of their N = F × I impressions."""

    canvas: Canvas
    placement: FingerPlacement
    relief: Tensor  # [N, H, W] on the canvas's raster
    layers: Tensor  # [F, L, H, W], of which `relief` is a weighted sum
    layer_weights: Tensor | None  # [N, L], or None for the first layer alone

    @property
    def contact(self) -> Tensor:
        return self.placement.contact


def warp_master(layers: Tensor, weights: Tensor | None, warp: Tensor, canvas: Canvas, layer_scale: int = 1) -> Tensor:
    """Resample F master prints to the rasters of their F × I impressions.

    Args:
        layers: [F, L, H, W].
        weights: Each impression's layer weights [F × I, L], or None for the first layer alone.
        warp: As in `FingerPlacement`.
        canvas: The frame.
        layer_scale: The resolution of `layers` divided by 500 dpi.
    """
    if canvas.scale <= 1:
        return remap_layers(layers, weights, warp * layer_scale, CELL_SIZE_PX)
    height, width = layers.shape[2:]
    x = canvas.resample_cells_to_raster(warp[:, 0] * (2 * layer_scale / width))
    y = canvas.resample_cells_to_raster(warp[:, 1] * (2 * layer_scale / height))
    return sample_layers(layers, weights, x, y)
