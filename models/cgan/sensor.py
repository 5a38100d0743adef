"""One sensor of a `cgan` generator."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fpfactory.models.cgan.appearance_maps import (
    MAP_CELL_RATIO,
    AppearanceMaps,
    clamp_appearance_maps,
    compute_platen_detail,
    expand_to_canvas_cells,
    reduce_to_map_cells,
)
from fpfactory.models.cgan.appearance_network import AppearanceMapNetwork
from fpfactory.models.cgan.texture_network import TextureNetwork
from fpfactory.models.common import latent_layout
from fpfactory.models.common.fields import CELL_SIZE_PX, sample_noise_texture, upsample_cells
from fpfactory.models.common.image_ops import apply_separable_filter, stack_channels_last
from fpfactory.models.common.random_streams import LatentSampler
from fpfactory.models.rendering.canvas import Canvas
from fpfactory.models.rendering.impression import AppearanceParameters, render_impression
from fpfactory.models.sensors.fitted_sensor import (
    DETAIL_WEIGHT_RANGES,
    POSE_PARAMETER_COUNT,
    POSITION_FEATURE_COUNT,
    PRINT_PARAMETER_COUNT,
    SMOOTH_FIELD_COUNT,
    WINDOW_EDGE_PX,
    AppearanceStatistics,
    CellFeatures,
    FittedSensor,
    create_zero_linear,
    map_to_ranges,
)

TEXTURE_STYLE_DIM = 4
CONDITION_DIM = len(AppearanceMaps._fields) + TEXTURE_STYLE_DIM

_VALLEY_COLUMN = AppearanceStatistics._fields.index("valley_intensity") - len(AppearanceStatistics._fields)
_RANGE_COLUMN = AppearanceStatistics._fields.index("log_intensity_range") - len(AppearanceStatistics._fields)
_MIN_PRINT_RANGE = 0.08

# The maps of an untrained network.
_MAX_EDGE_SHIFT = 0.15
_EDGE_STEEPNESS = 7
_BACKGROUND_RANGE_PER_NOISE = 5
_BACKGROUND_COVERAGE = 0.4
_BACKGROUND_COHERENCE = 0.3

_PRESSURE_PER_COVERAGE = 2.6
_MIN_RELIEF = -2.0  # deeper grooves look the same
_INPUT_NOISE_GAIN = 0.7
_FILTER_RADIUS_PX = 6
_FILTER_GAIN = 0.25  # on its parameters, which slows their updates

# Each range is the minimum, the output of an untrained network, and the maximum.
_SCALAR_RANGES = {
    "sharpness": (1.5, 4, 12),
    "sensor_noise": (0, 0.02, 0.2),  # relative to the local intensity range
    "speckle": (0, 0.05, 0.8),
    "blur": (-0.5, 0.5, 1.4),
    "softening": (-1.5, 0, 1.2),
}


def encode_condition(appearance: AppearanceParameters) -> Tensor:
    """Return the standardized conditioning [N, rows, columns, CONDITION_DIM], within the range seen in training."""
    assert appearance.relief_weight is not None and appearance.coherence is not None
    assert appearance.texture_style is not None
    intensity_range = appearance.background_intensity - appearance.foreground_intensity
    channels = [
        appearance.background_intensity.clamp(-1, 1) * 2 - 1,
        (intensity_range.clamp(0, 2) + 0.05).log() + 0.7,
        appearance.pressure.clamp(-_PRESSURE_PER_COVERAGE / 2, _PRESSURE_PER_COVERAGE / 2) * 1.5,
        appearance.relief_weight * 2 - 1,
        appearance.coherence * 4 - 2.5,
        *appearance.texture_style.T[..., None, None] * 0.5,
    ]
    return torch.stack(torch.broadcast_tensors(*channels), dim=3)


class _TransferFilter(nn.Module):
    """The sensor's frequency response. It is symmetric, so it moves no minutia."""

    def __init__(self) -> None:
        super().__init__()
        self.half_taps = nn.Parameter(torch.zeros(2, _FILTER_RADIUS_PX))

    def forward(self, images: Tensor) -> Tensor:
        half_taps = self.half_taps * _FILTER_GAIN
        taps = torch.cat([half_taps.flip(1), 1 - 2 * half_taps.sum(1, keepdim=True), half_taps], dim=1)
        return apply_separable_filter(images, *taps)


class CganSensor(FittedSensor):
    """A fitted sensor with a network for its low frequencies and one for its texture."""

    noise_sigmas_cells = (1.2, 1.2, 1.2, 2.4, 2.4, 5.0, 10.0)

    intensity_limits: Tensor  # at which the sensor saturates
    log_scale_mean: Tensor  # of the magnification along x and y
    log_scale_std: Tensor  # between impressions

    def __init__(self, width: int, height: int) -> None:
        super().__init__(width, height)
        self.register_buffer("intensity_limits", torch.tensor([-1.0, 1.0]))
        self.register_buffer("log_scale_mean", torch.zeros(2))
        self.register_buffer("log_scale_std", torch.zeros(2))
        self.appearance_network = AppearanceMapNetwork(
            POSITION_FEATURE_COUNT,
            SMOOTH_FIELD_COUNT + len(self.noise_sigmas_cells),
            PRINT_PARAMETER_COUNT - POSE_PARAMETER_COUNT,
        )
        self.texture_network = TextureNetwork(CONDITION_DIM)
        self.transfer_filter = _TransferFilter()
        self.scalar_head = create_zero_linear(TEXTURE_STYLE_DIM, len(_SCALAR_RANGES))
        self.detail_head = create_zero_linear(TEXTURE_STYLE_DIM, len(DETAIL_WEIGHT_RANGES))

    def to_copula_variables(self, print_parameters: Tensor) -> Tensor:
        """Model the ridges' intensity in place of the log range, so that ridges that always saturate still do."""
        variables = print_parameters.clone()
        variables[:, _RANGE_COLUMN] = print_parameters[:, _VALLEY_COLUMN] - print_parameters[:, _RANGE_COLUMN].exp()
        return variables

    def from_copula_variables(self, variables: Tensor) -> Tensor:
        parameters = variables.clone()
        intensity_range = variables[:, _VALLEY_COLUMN] - variables[:, _RANGE_COLUMN]
        parameters[:, _RANGE_COLUMN] = intensity_range.clamp(min=_MIN_PRINT_RANGE).log()
        return parameters

    def _compute_texture_style(self, print_parameters: Tensor) -> Tensor:
        statistics = AppearanceStatistics.from_parameters(self.normalize_parameters(print_parameters))
        style = [
            statistics.log_intensity_range,
            statistics.ridge_coverage,
            statistics.log_noise_level,
            statistics.coherence,
        ]
        return torch.cat(style, dim=1)[..., 0]

    def sample_magnification(self, z_app: Tensor) -> Tensor:
        scores = LatentSampler(z_app, *latent_layout.SENSOR_SCALE_RANGE).sample_normal_tensor(2).clamp(-2.5, 2.5)
        return (self.log_scale_mean + self.log_scale_std * scores).exp()

    def compute_detail_weights(self, print_parameters: Tensor) -> Tensor:
        logits = self.detail_head(self._compute_texture_style(print_parameters) * 0.3) * 3
        return F.pad(map_to_ranges(logits, DETAIL_WEIGHT_RANGES.values()), (1, 0), value=1)

    def predict_maps(self, print_parameters: Tensor, cells: CellFeatures, noise_maps: list[Tensor]) -> Tensor:
        """Return unclamped `AppearanceMaps` [N, 5, ...], from `cells` and `noise_maps` over a canvas's cells."""
        statistics = AppearanceStatistics.from_parameters(print_parameters)
        platen_intensity = reduce_to_map_cells(cells.platen_intensity[:, None], CELL_SIZE_PX)[:, 0]
        cells = CellFeatures(*(F.avg_pool2d(field, MAP_CELL_RATIO, ceil_mode=True) for field in cells))
        cells = CellFeatures(*torch.broadcast_tensors(*cells._replace(platen_intensity=platen_intensity)))
        residuals = self.appearance_network(
            self.normalize_parameters(print_parameters)[:, POSE_PARAMETER_COUNT:],
            torch.stack(self.encode_positions(cells), dim=3),
            torch.stack([cells.platen_x, cells.platen_y], dim=3),
            torch.stack([noise[:, ::MAP_CELL_RATIO, ::MAP_CELL_RATIO] for noise in noise_maps], dim=3),
        )
        residual = AppearanceMaps(*residuals.unbind(1))
        window_mask = (cells.window_distance * (2 / WINDOW_EDGE_PX) + 0.5).clamp(0, 1)
        shifted_contact = cells.contact + _MAX_EDGE_SHIFT * torch.tanh(residual.contact)
        contact = (shifted_contact * _EDGE_STEEPNESS + 0.5).clamp(0, 1) * window_mask

        def blend_by_contact(outside: Tensor | float, inside: Tensor) -> Tensor:
            return outside + contact * (inside - outside)

        background = platen_intensity + statistics.background_offset
        background_range = statistics.log_background_noise_level.exp() * _BACKGROUND_RANGE_PER_NOISE
        maps = AppearanceMaps(
            blend_by_contact(background, statistics.valley_intensity + 0.05) + 0.3 * residual.valley_intensity,
            blend_by_contact(background_range, statistics.log_intensity_range.exp()) + 0.4 * residual.intensity_range,
            blend_by_contact(_BACKGROUND_COVERAGE, statistics.ridge_coverage) + 0.2 * residual.ridge_coverage,
            contact,
            blend_by_contact(_BACKGROUND_COHERENCE, statistics.coherence) + 0.2 * residual.coherence,
        )
        return torch.stack(maps, dim=1)

    def build_appearance(
        self, print_parameters: Tensor, cell_maps: Tensor, platen_detail: Tensor
    ) -> AppearanceParameters:
        """Convert sampled or measured `AppearanceMaps` over a canvas's cells to the form that the controls modify."""
        maps = AppearanceMaps(*cell_maps.unbind(1))
        style = self._compute_texture_style(print_parameters)
        values = map_to_ranges(self.scalar_head(style * 0.3) * 3, _SCALAR_RANGES.values())
        scalars = dict(zip(_SCALAR_RANGES, values.T[..., None, None], strict=True))
        background = maps.valley_intensity + platen_detail
        return AppearanceParameters(
            pressure=_PRESSURE_PER_COVERAGE * (maps.ridge_coverage - 0.5),
            sharpness=scalars.pop("sharpness").expand_as(background),
            foreground_intensity=background - maps.intensity_range,
            background_intensity=background,
            blotch=torch.zeros_like(scalars["speckle"]),
            mottle=torch.zeros_like(scalars["speckle"]),
            sensor_noise=scalars.pop("sensor_noise") * maps.intensity_range,
            relief_weight=maps.contact,
            coherence=maps.coherence,
            texture_style=style,
            **scalars,
        )

    def predict_appearance(
        self, print_parameters: Tensor, cells: CellFeatures, noise_maps: list[Tensor]
    ) -> AppearanceParameters:
        maps = clamp_appearance_maps(self.predict_maps(print_parameters, cells, noise_maps))
        cell_maps = expand_to_canvas_cells(maps, cells.contact.shape[1:])
        return self.build_appearance(print_parameters, cell_maps, compute_platen_detail(cells.platen_intensity))

    def render_texture(
        self,
        relief: Tensor,
        skin_noise: Tensor,
        appearance: AppearanceParameters,
        z_app: Tensor,
        canvas: Canvas,
        raster_relief: Tensor | None = None,
    ) -> Tensor:
        """Render N impressions.

        Args:
            relief: The warped master prints [N, H, W] at 500 dpi, over the whole cells of `canvas`.
            skin_noise: Noise that is fixed on each finger, warped in the same way.
            appearance: The result of `build_appearance`, with fixed-pattern noise and after any control.
            z_app: [N, LATENT_DIM].
            canvas: The frame.
            raster_relief: The warped master prints on the canvas's raster, if that is finer than 500 dpi.

        Returns:
            Images on the canvas's raster, before the sensor saturates.
        """
        fixed_patterns = appearance.concatenate_fixed_patterns()
        assert appearance.relief_weight is not None and fixed_patterns is not None
        contact = upsample_cells(appearance.relief_weight)
        relief = (relief * contact).clamp_(min=_MIN_RELIEF)
        sampler = LatentSampler(z_app, *latent_layout.TEXTURE_NOISE_RANGE)
        white_noise = sample_noise_texture(sampler, 0.0, (relief.shape[1], relief.shape[2]))
        inputs = [relief, (skin_noise * contact).mul_(_INPUT_NOISE_GAIN), white_noise * _INPUT_NOISE_GAIN]
        texture = self.texture_network(stack_channels_last(inputs), encode_condition(appearance))

        with torch.autocast(relief.device.type, enabled=False):
            to_raster = canvas.resample_pixels_to_raster
            if raster_relief is not None:
                relief = (raster_relief * to_raster(contact)).clamp_(min=_MIN_RELIEF)
            intensity_range = appearance.background_intensity - appearance.foreground_intensity
            relative_offset = torch.addcmul(texture.intensity_offset, texture.noise_gain, white_noise, value=0.3)
            intensity_offset = to_raster(upsample_cells(intensity_range * 0.15) * relative_offset)
            appearance = appearance._replace(
                sharpness=appearance.sharpness * texture.log_sharpness_gain.tanh().exp(),
                foreground_intensity=appearance.foreground_intensity
                + 0.3 * intensity_range * texture.foreground_offset,
                background_intensity=appearance.background_intensity
                + 0.3 * intensity_range * texture.background_offset,
                sensor_noise=appearance.sensor_noise * (2 * texture.log_sensor_noise_gain.tanh()).exp(),
                relief_weight=None,
                fixed_pattern_noise=intensity_offset + fixed_patterns,
            )
            relief = relief.add(to_raster(texture.relief_offset), alpha=0.5)
            images = render_impression(relief, appearance, z_app, canvas)
            return self.transfer_filter(images) if raster_relief is None else images  # it was fitted at 500 dpi

    def apply_saturation(self, images: Tensor) -> Tensor:
        return images.clamp(*self.intensity_limits.tolist())
