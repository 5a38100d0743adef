"""The grids on which a frame of any size and resolution is rendered."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.common.fields import CELL_SIZE_PX, sample_noise_texture, sample_smooth_field, upsample_cells
from fpfactory.models.common.image_ops import interpolate_images
from fpfactory.models.common.random_streams import LatentSampler
from fpfactory.models.common.rendering_config import REFERENCE_DPI, RenderingConfig

_FIELD_SPAN_CELLS = 96  # distortion and shading have the same wavelength in a frame of any size


@dataclass(frozen=True)
class Canvas:
    """The cell grid and the raster of a frame.

    Cells of CELL_SIZE_PX pixels at 500 dpi cover the frame from its top left, and may overhang it. The raster has the
    frame's resolution, or 500 dpi if that is higher, so that ridges never alias.
    """

    rendering: RenderingConfig
    device: torch.device

    @property
    def scale(self) -> float:
        """The frame's resolution divided by 500 dpi."""
        return self.rendering.dpi / REFERENCE_DPI

    @property
    def extent(self) -> tuple[float, float]:
        """The frame's height and width at 500 dpi."""
        return self.rendering.height / self.scale, self.rendering.width / self.scale

    @property
    def grid_shape(self) -> tuple[int, int]:
        height, width = self.extent
        return math.ceil(height / CELL_SIZE_PX), math.ceil(width / CELL_SIZE_PX)

    def compute_cell_coordinates(self) -> tuple[Tensor, Tensor]:
        """Return x [1, 1, columns] and y [1, rows, 1] of the cells, from the centre of the frame."""
        y, x = (
            (torch.arange(count, device=self.device) + 0.5) * CELL_SIZE_PX - side / 2
            for count, side in zip(self.grid_shape, self.extent, strict=True)
        )
        return x.view(1, 1, -1), y.view(1, -1, 1)

    def sample_smooth_field(self, sampler: LatentSampler, mode_count: int) -> Tensor:
        return sample_smooth_field(sampler, mode_count, self.grid_shape, _FIELD_SPAN_CELLS)

    def sample_noise_texture(self, sampler: LatentSampler, sigma_cells: float) -> Tensor:
        return sample_noise_texture(sampler, sigma_cells, self.grid_shape)

    def _rescale_to_frame(self, maps: Tensor, factor: float, mode: str) -> Tensor:
        factor *= 1 + 1e-9  # rounding must not drop the last pixel
        if factor < 1:
            rescaled = F.interpolate(maps[:, None], scale_factor=factor, mode=mode, antialias=True)
        else:
            rescaled = interpolate_images(maps[:, None], factor=factor, mode=mode)
        return self._crop_to_frame(rescaled[:, 0])

    def _crop_to_frame(self, maps: Tensor) -> Tensor:
        return maps[:, : self.rendering.height, : self.rendering.width]

    def resample_cells_to_frame(self, maps: Tensor) -> Tensor:
        if self.scale == 1:
            return self._crop_to_frame(upsample_cells(maps))
        return self._rescale_to_frame(maps, CELL_SIZE_PX * self.scale, "bilinear")

    def resample_cells_to_raster(self, maps: Tensor) -> Tensor:
        return self.resample_cells_to_frame(maps) if self.scale > 1 else upsample_cells(maps)

    def resample_pixels_to_raster(self, images: Tensor) -> Tensor:
        """Resample `images` from 500 dpi."""
        return self._rescale_to_frame(images, self.scale, "bilinear") if self.scale > 1 else images

    def resample_raster_to_frame(self, images: Tensor) -> Tensor:
        return self._rescale_to_frame(images, self.scale, "bicubic") if self.scale < 1 else self._crop_to_frame(images)
