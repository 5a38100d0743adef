"""Inference for the `ridge` generator of release 0.2.1, in which a convolutional network predicts the appearance."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fpfactory.models.capture.conditions import CaptureConditions
from fpfactory.models.common import latent_layout
from fpfactory.models.common.fields import CELL_SIZE_PX, sample_noise_texture
from fpfactory.models.common.image_ops import resize_maps
from fpfactory.models.common.random_streams import LATENT_DIM, LatentSampler
from fpfactory.models.rendering.impression import AppearanceParameters, ImpressionBatch
from fpfactory.models.rendering.warping import WarpedMasters
from fpfactory.models.sensors.master_generator import MasterPrintGenerator
from fpfactory.models.stylegan2.layers import (
    ACTIVATION_GAIN,
    EqualizedConv2d,
    EqualizedLinear,
    MappingNetwork,
    ModulatedConv2d,
    ModulatedProjection,
)

_STRIDE_PX = 64  # of the coarsest level; a frame is padded to a multiple of this
_STYLE_DIM = 128
_CHANNEL_COUNTS = (64, 64, 48, 24, 16)  # at 1/64 of the frame's side, doubling to 1/4
_MAP_COUNT = 4  # the per-cell fields of `AppearanceParameters`
_SCALAR_LIMITS = (0.7, 0.5, 0.4, 1.0, 0.12)  # the maximum of each per-image field


class _HintedConv2d(ModulatedConv2d):
    """A modulated convolution that adds a projection of four hint maps: two of the contact area, two of noise."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, _STYLE_DIM)
        self.hints = nn.Parameter(torch.randn(out_channels, 4, 1, 1) * 0.15)
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def forward(self, x: Tensor, w: Tensor, hints: Tensor) -> Tensor:
        """Convolve `x` with the style `w`. Modifies `x` in place."""
        kernel, style, demodulation = self.compute_modulation(w)
        output = F.conv2d(hints, self.hints, self.bias)
        convolved = F.conv2d(x.mul_(style.to(x.dtype)), kernel, padding=1)
        output.addcmul_(convolved, (demodulation * ACTIVATION_GAIN).to(output.dtype))
        return F.leaky_relu(output, 0.2, inplace=True)


def _upsample_2x(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2, mode="bilinear")


class LegacyRidgeGenerator(MasterPrintGenerator):
    """The network of a `ridge` model card that lists no sensors.

    Args:
        size: The side of the training frame in pixels, a multiple of 64.
        dpi: The resolution of that frame.
    """

    def __init__(self, size: int = 384, dpi: int = 500) -> None:
        super().__init__(size, dpi)
        self.identity = MappingNetwork(LATENT_DIM, _STYLE_DIM // 2, 2, rate=0.1)
        self.appearance = MappingNetwork(LATENT_DIM, _STYLE_DIM // 2, 2, rate=0.1)
        self.start = nn.Parameter(torch.randn(1, _CHANNEL_COUNTS[0], size // _STRIDE_PX, size // _STRIDE_PX))
        self.layers = nn.ModuleList(_HintedConv2d(*channels) for channels in itertools.pairwise(_CHANNEL_COUNTS))
        self.skin = EqualizedConv2d(1, _CHANNEL_COUNTS[-1], CELL_SIZE_PX, CELL_SIZE_PX)
        self.last = _HintedConv2d(_CHANNEL_COUNTS[-1], _CHANNEL_COUNTS[-1])
        self.maps = nn.ModuleList(
            ModulatedProjection(channels, _MAP_COUNT, _STYLE_DIM) for channels in _CHANNEL_COUNTS[1:]
        )
        self.numbers = EqualizedLinear(_STYLE_DIM, len(_SCALAR_LIMITS))

    def _predict_maps(self, warped: WarpedMasters, w: Tensor, sampler: LatentSampler) -> Tensor:
        """Return maps [N, _MAP_COUNT, rows, columns]. The learned constant is stretched over the padded frame."""
        row_count, column_count = warped.canvas.grid_shape
        extra_rows, extra_columns = (-count % (_STRIDE_PX // CELL_SIZE_PX) for count in (row_count, column_count))
        top = extra_rows // 2
        left = extra_columns // 2
        contact = warped.contact[:, None]
        relief = warped.relief
        if warped.canvas.scale > 1:
            relief = resize_maps(relief, (row_count * CELL_SIZE_PX, column_count * CELL_SIZE_PX))
        relief = relief[:, None].clamp(min=-1.5)
        if extra_rows or extra_columns:
            padding = (left, extra_columns - left, top, extra_rows - top)
            contact = F.pad(contact, padding, mode="replicate")
            relief = F.pad(relief, [cell_count * CELL_SIZE_PX for cell_count in padding], mode="replicate")
        outline = torch.cat([contact * 2, torch.tanh(contact * 8)], dim=1)
        constant = F.interpolate(self.start, [side // _STRIDE_PX for side in relief.shape[2:]], mode="bilinear")
        x = constant.expand(len(w), -1, -1, -1).contiguous(memory_format=torch.channels_last)
        maps = None
        for layer, projection in zip(self.layers, self.maps, strict=True):
            x = _upsample_2x(x)
            shape = (x.shape[2], x.shape[3])
            noise = torch.stack([sample_noise_texture(sampler, grain, shape) for grain in (0.0, 1.0)], 1)
            hints = torch.cat([F.avg_pool2d(outline, outline.shape[-1] // x.shape[-1]), noise], dim=1)
            hints = hints.contiguous(memory_format=torch.channels_last)
            x = layer(x, w, hints)
            if layer is self.layers[-1]:
                skin = self.skin(relief)
                x = self.last(x.addcmul(skin, (contact * 3).clamp(0, 0.3).to(skin.dtype)), w, hints)
            maps = projection(x, w) if maps is None else projection(x, w) + _upsample_2x(maps)
        assert maps is not None
        return maps[..., top : top + row_count, left : left + column_count]

    def compute_appearance(
        self, warped: WarpedMasters, z_id: Tensor, z_app: Tensor, conditions: CaptureConditions
    ) -> AppearanceParameters:
        """Predict the appearance of the impressions [F, I]. As in the paper, both latents modulate every layer."""
        w_id = self.identity(z_id).repeat_interleave(z_app.shape[1], dim=0)
        z_app = z_app.flatten(0, 1)
        w = torch.cat([w_id, self.appearance(z_app)], dim=1)
        maps = self._predict_maps(warped, w, LatentSampler(z_app, *latent_layout.APPEARANCE_RANGE))

        # Maps of 0 give a plain print: dark ridges on a light background, fading at the edge of the contact area.
        pressure, sharpness, foreground, background = (maps * 0.4).unbind(1)
        edge_falloff = (1 - warped.contact * 7).clamp(0, 3.5).square()
        background = 1.75 * torch.sigmoid(background + 1.8) - 0.6
        scalars = torch.sigmoid(self.numbers(w).float() * 0.5 - 1) * background.new_tensor(_SCALAR_LIMITS)
        return AppearanceParameters(
            1.5 * torch.tanh(pressure * 0.4) + 0.15 - edge_falloff,
            1 + 7 * torch.sigmoid(sharpness - 0.7),
            (background + 1.1) * torch.sigmoid(foreground - 0.6) - 1.1,
            background,
            *scalars.T[..., None, None],
        )

    def render_impressions(
        self, warped: WarpedMasters, z_id: Tensor, z_app: Tensor, conditions: CaptureConditions
    ) -> ImpressionBatch:
        """Render the impressions [F, I], with intensities clamped to [-1, 1] as a sensor saturates."""
        impressions = super().render_impressions(warped, z_id, z_app, conditions)
        impressions.images.clamp_(-1, 1)
        return impressions
