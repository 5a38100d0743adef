"""The network that samples a print's low-frequency appearance maps."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fpfactory.models.cgan.appearance_maps import AppearanceMaps
from fpfactory.models.sensors.fitted_sensor import create_zero_linear

_HIDDEN_DIM = 32
_MAP_COUNT = len(AppearanceMaps._fields)
_PLATEN_FEATURE_SHAPE = (4, 12, 12)  # channels, rows and columns over the whole platen
_PLATEN_FEATURE_GAIN = 3.0


class AppearanceMapNetwork(nn.Module):
    """A per-cell perceptron, modulated by a print's statistics. Its only spatial weights are shared by all prints.

    Args:
        position_dim: The number of features that locate a cell on the contact area, the finger and the window.
        noise_dim: The number of noise maps.
        style_dim: The number of statistics.
    """

    def __init__(self, position_dim: int, noise_dim: int, style_dim: int) -> None:
        super().__init__()
        feature_dim = position_dim + 2 + _PLATEN_FEATURE_SHAPE[0] + noise_dim
        self.platen_features = nn.Parameter(torch.zeros(1, *_PLATEN_FEATURE_SHAPE))
        self.input = nn.Linear(feature_dim, _HIDDEN_DIM)
        self.hidden = nn.Linear(_HIDDEN_DIM, _HIDDEN_DIM)
        self.output = nn.Linear(_HIDDEN_DIM, _MAP_COUNT)
        self.skip = nn.Linear(feature_dim, _MAP_COUNT, bias=False)
        self._style_dims = [_HIDDEN_DIM, _HIDDEN_DIM, _HIDDEN_DIM, _MAP_COUNT, noise_dim]
        self.style = create_zero_linear(style_dim, sum(self._style_dims))
        with torch.no_grad():
            self.output.weight *= 0.2
            self.skip.weight *= 0.3

    def forward(self, style: Tensor, positions: Tensor, platen_grid: Tensor, noise: Tensor) -> Tensor:
        """Predict residual maps [N, 5, rows, columns].

        Args:
            style: Standardized statistics [N, style_dim].
            positions: [N, rows, columns, position_dim].
            platen_grid: Each cell's x and y on the platen [N, rows, columns, 2], from -1 to 1.
            noise: [N, rows, columns, noise_dim].
        """
        modulation = self.style(style)[:, None, None] * 0.5
        input_bias, hidden_gain, hidden_bias, output_bias, noise_gain = modulation.split(self._style_dims, dim=3)
        platen_features = F.grid_sample(
            self.platen_features * _PLATEN_FEATURE_GAIN,
            platen_grid.flatten(0, 1)[None],
            padding_mode="border",
            align_corners=False,
        )
        platen_features = platen_features[0].permute(1, 2, 0).unflatten(0, platen_grid.shape[:2])
        features = torch.cat([positions, platen_grid, platen_features, noise * (0.5 + 0.25 * noise_gain)], dim=3)
        hidden = F.relu(self.input(features) + input_bias)
        hidden = hidden + F.relu(self.hidden(hidden * (1 + hidden_gain)) + hidden_bias)
        return (self.output(hidden) + 0.5 * (self.skip(features) + output_bias)).permute(0, 3, 1, 2)
