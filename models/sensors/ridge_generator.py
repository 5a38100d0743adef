"""The `ridge` generator: a master print on fitted sensors, with only element-wise operations at full resolution.

Its network predicts the appearance that `render_impression` gives the warped master, so real ridges have no path into
an image.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fpfactory.models.finger.skin_detail import SKIN_DETAIL_LAYERS
from fpfactory.models.rendering.impression import AppearanceParameters
from fpfactory.models.sensors.fitted_generator import FittedSensorGenerator
from fpfactory.models.sensors.fitted_sensor import (
    DETAIL_WEIGHT_RANGES,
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

# The network's inputs.
_NOISE_SIGMAS_CELLS = (0.0, 1.0, 2.5, 5.0)
_NOISE_FEATURE_COUNT = SMOOTH_FIELD_COUNT + len(_NOISE_SIGMAS_CELLS)
_FEATURE_COUNT = POSITION_FEATURE_COUNT + _NOISE_FEATURE_COUNT

# Its layers.
_HIDDEN_DIM = 32
_STYLE_DIM = 64
_SMOOTH_UNIT_COUNT = 14  # hidden units without noise texture inputs; only these feed the edge and background maps

# Its outputs.
_MAP_COUNT = 7
_EDGE_MAP_INDEX = 0
_BACKGROUND_MAP_INDEX = 4
_MAX_EDGE_SHIFT = 0.3
_NO_CONTACT_PRESSURE = -1.6
_PRESSURE_PER_COVERAGE = 2.2
_INTENSITY_MAP_GAIN = 0.3
_MIN_SHARPNESS = 1.2
_MAX_SHARPNESS = 16

# Each range is the minimum, the output of an untrained network, and the maximum.
_SCALAR_RANGES = {
    "speckle": (0, 0.08, 0.8),
    "blotch": (0, 0.06, 0.8),
    "mottle": (0, 0.05, 0.6),
    "blur": (-0.5, 0.5, 1.4),
    "softening": (-1.5, 0, 1.2),
    "shading": (-0.1, 0.05, 0.6),
    "edge_steepness": (2, 8, 20),  # of the contact area; the others are fields of `AppearanceParameters`
}


class AppearanceNetwork(nn.Module):
    """A per-cell perceptron, modulated by a print's parameters. No ridge is an input, so it cannot output one."""

    def __init__(self) -> None:
        super().__init__()
        self.style = nn.Sequential(nn.Linear(PRINT_PARAMETER_COUNT, _STYLE_DIM), nn.SiLU())
        self.first = nn.Linear(_FEATURE_COUNT, _HIDDEN_DIM)
        self.last = nn.Parameter(torch.randn(_HIDDEN_DIM, _MAP_COUNT) * 0.03)
        noise_weights = torch.randn(_NOISE_FEATURE_COUNT, _MAP_COUNT) * 0.04
        self.direct = nn.Parameter(F.pad(noise_weights, (0, 0, POSITION_FEATURE_COUNT, 0)))
        self._head_dims = [_HIDDEN_DIM, _HIDDEN_DIM, _FEATURE_COUNT, _MAP_COUNT, len(_SCALAR_RANGES)]
        self.heads = create_zero_linear(_STYLE_DIM + PRINT_PARAMETER_COUNT, sum(self._head_dims))
        self.wear = create_zero_linear(_STYLE_DIM + PRINT_PARAMETER_COUNT, len(SKIN_DETAIL_LAYERS))

    def _compute_style(self, print_parameters: Tensor) -> Tensor:
        return torch.cat([self.style(print_parameters), print_parameters], dim=1)

    def predict_detail_weights(self, print_parameters: Tensor) -> Tensor:
        """Return the weight [N, layers] of each of `SKIN_DETAIL_LAYERS`, from standardized `print_parameters`."""
        logits = self.wear(self._compute_style(print_parameters))
        return map_to_ranges(logits, (DETAIL_WEIGHT_RANGES[name] for name in SKIN_DETAIL_LAYERS))

    def forward(self, print_parameters: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Predict the appearance of N prints.

        Args:
            print_parameters: Standardized parameters [N, PRINT_PARAMETER_COUNT].
            features: The position features and then the noise maps, [N, features, cells].

        Returns:
            The maps [N, _MAP_COUNT, cells], and the scalars [N, ...] in the order of `_SCALAR_RANGES`.
        """
        styles = self.heads(self._compute_style(print_parameters)) * 0.5
        shift, scale, gain, offset, scalar_logits = styles[..., None].split(self._head_dims, dim=1)
        gain = 1 + 0.5 * gain.mT
        input_weight = self.first.weight.clone()
        output_weight = self.last.clone()
        skip_weight = self.direct.clone()
        texture_features = slice(-len(_NOISE_SIGMAS_CELLS), None)
        input_weight[:_SMOOTH_UNIT_COUNT, texture_features] = 0
        output_weight[_SMOOTH_UNIT_COUNT:, _EDGE_MAP_INDEX] = 0
        output_weight[_SMOOTH_UNIT_COUNT:, _BACKGROUND_MAP_INDEX] = 0
        skip_weight[texture_features, _EDGE_MAP_INDEX] = 0
        hidden = torch.baddbmm(shift + self.first.bias[:, None], input_weight * gain, features).relu_()
        maps = torch.baddbmm(offset, output_weight.T * (1 + scale.mT), hidden).baddbmm_(skip_weight.T * gain, features)
        return maps, map_to_ranges(scalar_logits[..., 0] * 2, _SCALAR_RANGES.values())


class RidgeSensor(FittedSensor):
    noise_sigmas_cells = _NOISE_SIGMAS_CELLS

    def __init__(self, width: int, height: int) -> None:
        super().__init__(width, height)
        self.network = AppearanceNetwork()

    def compute_detail_weights(self, print_parameters: Tensor) -> Tensor:
        weights = self.network.predict_detail_weights(self.normalize_parameters(print_parameters))
        return F.pad(weights, (1, 0), value=1)

    def predict_appearance(
        self, print_parameters: Tensor, cells: CellFeatures, noise_maps: list[Tensor]
    ) -> AppearanceParameters:
        statistics = AppearanceStatistics.from_parameters(print_parameters)
        features = torch.stack(torch.broadcast_tensors(*self.encode_positions(cells), *noise_maps), dim=1).flatten(2)
        maps, scalar_values = self.network(self.normalize_parameters(print_parameters), features)
        scalars = dict(zip(_SCALAR_RANGES, scalar_values.T[..., None, None], strict=True))
        edge_steepness = scalars.pop("edge_steepness")
        edge_shift, pressure_offset, sharpness, ridge_offset, background_offset, background_noise, sensor_noise = (
            maps.unflatten(2, cells.contact.shape[1:]).unbind(1)
        )

        window_mask = (cells.window_distance / WINDOW_EDGE_PX * 2 + 0.5).clamp(0, 1)
        shifted_contact = cells.contact + _MAX_EDGE_SHIFT * torch.tanh(edge_shift)
        contact_mask = (shifted_contact * edge_steepness + 0.5).clamp(0, 1) * window_mask
        platen_intensity = torch.addcmul(cells.platen_intensity, statistics.background_offset, window_mask)
        intensity_range = statistics.log_intensity_range.exp()
        background = torch.lerp(platen_intensity, statistics.valley_intensity, contact_mask).addcmul(
            background_offset, window_mask, value=_INTENSITY_MAP_GAIN
        )
        ridge_intensity = torch.addcmul(
            statistics.valley_intensity - intensity_range, ridge_offset, intensity_range, value=_INTENSITY_MAP_GAIN
        )
        contact_pressure = _PRESSURE_PER_COVERAGE * (statistics.ridge_coverage - 0.5)
        pressure = torch.lerp(contact_pressure.new_full((), _NO_CONTACT_PRESSURE), contact_pressure, contact_mask)
        log_noise_level = statistics.log_background_noise_level
        return AppearanceParameters(
            pressure=pressure.add(pressure_offset, alpha=0.6),
            sharpness=_MIN_SHARPNESS + (_MAX_SHARPNESS - _MIN_SHARPNESS) * torch.sigmoid(sharpness - 1.5),
            foreground_intensity=background.addcmul(
                F.softplus(background - ridge_intensity, beta=20), window_mask, value=-1
            ),
            background_intensity=background,
            sensor_noise=0.3 * torch.sigmoid(sensor_noise + (log_noise_level + math.log(3))),
            relief_weight=contact_mask,
            background_noise=0.5 * torch.sigmoid(background_noise + (log_noise_level + math.log(2))),
            **scalars,
        )


class RidgeGenerator(FittedSensorGenerator):
    sensor_class = RidgeSensor
