"""Converting a warped master print and its appearance parameters to grey levels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpfactory.models.common import latent_layout
from fpfactory.models.common.fields import sample_noise_texture, sample_texture_windows
from fpfactory.models.common.image_ops import blend_with_blur
from fpfactory.models.common.random_streams import LatentSampler
from fpfactory.models.common.row_groups import Rows
from fpfactory.models.rendering.canvas import Canvas
from fpfactory.models.rendering.warping import WarpedMasters

_RIDGE_AMPLITUDE = 0.85  # the typical height of a crest and depth of a valley
_MAX_SHADED_HEIGHT = 2.0  # the foreground gets no darker above this height
_NOISE_SIGMAS_PX = (0.8, 1.7, 1.0, 0.5)  # of speckle, blotch, mottle and sensor noise


class AppearanceParameters(NamedTuple):
    """The appearance of N impressions. Intensities run from -1 (black) to 1 (white)."""

    # Maps over a canvas's cells.
    pressure: Tensor  # added to the relief: more gives thicker ridges, and much less gives none
    sharpness: Tensor  # of the transition from valley to ridge
    foreground_intensity: Tensor  # where skin touches the sensor
    background_intensity: Tensor

    # Scalars [N, 1, 1].
    speckle: Tensor  # the amplitude of fine noise in the relief, as from dry skin
    blotch: Tensor  # the amplitude of coarser noise in the relief
    mottle: Tensor  # the amplitude of fine noise in the foreground intensity
    blur: Tensor  # 0 is none, and 1 is a 3 × 3 binomial filter
    sensor_noise: Tensor  # a map for a fitted sensor

    # Only a fitted sensor has these.
    relief_weight: Tensor | None = None  # a map that is 0 outside the contact area
    background_noise: Tensor | None = None  # a map of the amplitude of fine noise in the background intensity
    softening: Tensor | None = None  # a scalar second blur, after the noise; a negative value sharpens
    shading: Tensor | None = None  # a scalar: how much darker the foreground is for each unit of height
    coherence: Tensor | None = None  # for `cgan`, a map of how clean the ridges are
    texture_style: Tensor | None = None  # for `cgan`, statistics [N, ...] of the whole print
    # Images on the raster, which are added last: [N, H, W], or N views [1, H, W], which spare a CPU the copy.
    fixed_pattern_noise: Tensor | Sequence[Tensor] | None = None

    def select_rows(self, rows: Rows) -> AppearanceParameters:
        """Return the appearance of the impressions `rows`."""
        appearance = self
        if isinstance(rows, Tensor):
            appearance = self._replace(fixed_pattern_noise=self.concatenate_fixed_patterns())
        fields: list[Any] = [*appearance]
        return AppearanceParameters._make(None if field is None else field[rows] for field in fields)

    def concatenate_fixed_patterns(self) -> Tensor | None:
        """Return `fixed_pattern_noise` as one tensor [N, H, W]."""
        patterns = self.fixed_pattern_noise
        if patterns is None or isinstance(patterns, Tensor):
            return patterns
        return torch.cat([*patterns]) if len(patterns) > 1 else patterns[0]

    def compute_intensity(self, relief: float) -> Tensor:
        """Return each cell's noise-free intensity for a constant `relief`."""
        height = self.pressure + (relief if self.relief_weight is None else relief * self.relief_weight)
        foreground = self.foreground_intensity
        if self.shading is not None:
            foreground = foreground - self.shading * height.clamp(0, _MAX_SHADED_HEIGHT)
        return torch.lerp(self.background_intensity, foreground, torch.sigmoid(height * self.sharpness)).clamp(-1, 1)

    def compute_ridge_contrast(self) -> Tensor:
        """Return each cell's valley intensity minus its ridge intensity, after saturation."""
        return self.compute_intensity(-_RIDGE_AMPLITUDE) - self.compute_intensity(_RIDGE_AMPLITUDE)


class ImpressionBatch(NamedTuple):
    images: Tensor  # [N, height, width], from -1 (black) to 1 (white)
    skin: Tensor  # [N], an index into SKIN_CONDITIONS
    warped_masters: WarpedMasters
    contrast: Tensor | None  # each cell's ridge contrast; None unless there is ground truth or postprocessing
    usability: Tensor | None  # 1 in cells where a visible minutia is usable, else 0; None without postprocessing


def _compose_image(
    relief: Tensor,
    appearance: AppearanceParameters,
    noise_images: Sequence[Tensor],
    canvas: Canvas,
    out: Tensor | None = None,
) -> Tensor:
    """Memory bandwidth limits this function, so it works in place and upsamples each map just before its use."""
    speckle, blotch, mottle, sensor_noise = noise_images
    to_raster = canvas.resample_cells_to_raster
    height = to_raster(appearance.pressure)
    if appearance.relief_weight is None:
        height = height.add_(relief)
    else:
        height = height.addcmul_(relief, to_raster(appearance.relief_weight))
    height = height.addcmul_(speckle, appearance.speckle).addcmul_(blotch, appearance.blotch)
    coverage = to_raster(appearance.sharpness).mul_(height).sigmoid_()

    foreground = to_raster(appearance.foreground_intensity)
    if appearance.shading is not None:
        foreground = foreground.addcmul_(height.clamp(0, _MAX_SHADED_HEIGHT), appearance.shading, value=-1)
    foreground = foreground.addcmul_(mottle, appearance.mottle)
    background = to_raster(appearance.background_intensity)
    if appearance.background_noise is not None:
        background = background.addcmul_(mottle, to_raster(appearance.background_noise))
    image = blend_with_blur(background.lerp_(foreground, coverage), appearance.blur)

    patterns = appearance.concatenate_fixed_patterns()
    if appearance.softening is None or patterns is None:
        return torch.addcmul(image, sensor_noise, appearance.sensor_noise, out=out)
    image = blend_with_blur(image.addcmul_(sensor_noise, to_raster(appearance.sensor_noise)), appearance.softening)
    return torch.add(image, patterns, out=out)


def render_impression(relief: Tensor, appearance: AppearanceParameters, z_app: Tensor, canvas: Canvas) -> Tensor:
    """Render unclamped images from `relief`. Both are [N, H, W] on the canvas's raster."""
    sampler = LatentSampler(z_app, *latent_layout.PIXEL_NOISE_RANGE)
    shape = (relief.shape[1], relief.shape[2])
    sigmas = [sigma * max(canvas.scale, 1.0) for sigma in _NOISE_SIGMAS_PX]
    if relief.is_cuda or torch.is_grad_enabled():
        noise_images = [sample_noise_texture(sampler, sigma, shape) for sigma in sigmas]
        return _compose_image(relief, appearance, noise_images, canvas)
    noise_windows = zip(*(sample_texture_windows(sampler, sigma, shape) for sigma in sigmas), strict=True)
    images = torch.empty_like(relief)
    for index, windows in enumerate(noise_windows):  # one image fits a CPU's cache
        rows = slice(index, index + 1)
        _compose_image(relief[rows], appearance.select_rows(rows), windows, canvas, images[rows])
    return images
