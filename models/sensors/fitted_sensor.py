"""What the sensors of `ridge` and `cgan` share: a platen, a window, and the distribution of prints' parameters."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fpfactory.models.capture.contact_outline import ContactOutline
from fpfactory.models.common.random_streams import LatentSampler
from fpfactory.models.rendering.canvas import Canvas
from fpfactory.models.rendering.impression import AppearanceParameters
from fpfactory.models.sensors.platen import WINDOW_SIDE_COUNT


class AppearanceStatistics(NamedTuple):
    """The appearance of one print, as statistics that are measured on real prints. Intensities are in [-1, 1]."""

    valley_intensity: Tensor  # of the lighter valleys
    log_intensity_range: Tensor  # from that intensity down to the darker ridges
    ridge_coverage: Tensor  # the position of the mean intensity within that range, from 0 to 1
    relative_contrast: Tensor  # the local contrast, relative to that range
    intensity_std: Tensor  # of the local mean intensity
    contrast_variation: Tensor  # the local contrast's coefficient of variation
    log_noise_level: Tensor
    coherence: Tensor  # of the ridge orientation
    centre_intensity_offset: Tensor  # relative to the whole contact area
    centre_contrast_offset: Tensor
    background_offset: Tensor  # relative to the platen image
    log_background_noise_level: Tensor
    halo_offset: Tensor

    @classmethod
    def from_parameters(cls, print_parameters: Tensor) -> AppearanceStatistics:
        """Read the fields, each [N, 1, 1], from the last columns of `print_parameters` [N, ...]."""
        return cls(*print_parameters.T[-len(cls._fields) :, :, None, None])


class CellFeatures(NamedTuple):
    """The features of each cell of N prints, each [N, rows, columns], or [1, ...] if all prints share it."""

    contact: Tensor
    finger_x: Tensor
    finger_y: Tensor
    platen_intensity: Tensor
    window_distance: Tensor  # inside the sensor's window, in pixels
    platen_x: Tensor  # from -1 at the platen's left edge to 1 at its right
    platen_y: Tensor


# A print's parameters are its `ContactOutline`, which begins with the pose, and then its `AppearanceStatistics`.
POSE_PARAMETER_COUNT = 3
_OUTLINE_PARAMETER_COUNT = len(ContactOutline._fields)
PRINT_PARAMETER_COUNT = _OUTLINE_PARAMETER_COUNT + len(AppearanceStatistics._fields)

# Each parameter's quantile function is piecewise linear in a standard normal score.
_KNOT_COUNT = 13
_MAX_NORMAL_SCORE = 2.0
_MIN_PARAMETER_SCALE = 0.02  # a parameter that varies less than this on a sensor tells the network little
_SHRINKAGE_PRINT_COUNT = 0.2  # the weight of the identity matrix that regularizes the correlations, in prints

# The networks' inputs.
POSITION_FEATURE_COUNT = 8
SMOOTH_FIELD_COUNT = 2
_SMOOTH_FIELD_MODE_COUNT = 5
_FINGER_SCALE_PX = 150
WINDOW_EDGE_PX = 12

# Each range is the minimum, the output of an untrained network, and the maximum.
DETAIL_WEIGHT_RANGES = {
    "roughness": (-1.05, -0.5, 0.8),
    "breaks": (0, 0.1, 0.3),
    "beads": (0, 0.08, 0.8),
    "pores": (0, 0.2, 2.5),
    "specks": (0, 0.3, 3.0),
    "wrinkles": (0, 0.7, 4.0),
}


def map_to_ranges(logits: Tensor, ranges: Iterable[tuple[float, float, float]]) -> Tensor:
    """Map each column of `logits` into its (minimum, default, maximum) range. A logit of 0 gives the default."""
    minimum, default, maximum = logits.new_tensor(list(ranges)).T
    return torch.lerp(minimum, maximum, torch.sigmoid(logits + torch.logit((default - minimum) / (maximum - minimum))))


def create_zero_linear(input_dim: int, output_dim: int) -> nn.Linear:
    layer = nn.Linear(input_dim, output_dim)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class FittedSensor(nn.Module):
    """A sensor whose prints' parameters follow a Gaussian copula: correlated, each with its own quantiles.

    Args:
        width: The width of the sensor's frame, in pixels.
        height: Its height.
    """

    noise_sigmas_cells: tuple[float, ...]  # of the noise textures that the appearance network receives

    platen: Tensor
    window: Tensor
    quantiles: Tensor
    correlation_factor: Tensor

    def __init__(self, width: int, height: int) -> None:
        super().__init__()
        self.register_buffer("platen", torch.ones(height, width))
        self.register_buffer("window", torch.zeros(WINDOW_SIDE_COUNT))
        self.register_buffer("quantiles", torch.zeros(_KNOT_COUNT, PRINT_PARAMETER_COUNT))
        self.register_buffer("correlation_factor", torch.eye(PRINT_PARAMETER_COUNT))
        self.finger_angle = nn.Parameter(torch.zeros(()))  # sin² of it is z_id's fraction of the appearance variance

    def to_copula_variables(self, print_parameters: Tensor) -> Tensor:
        """Return the variables whose quantiles and correlations are modelled. By default they are the parameters."""
        return print_parameters

    def from_copula_variables(self, variables: Tensor) -> Tensor:
        """Invert `to_copula_variables`."""
        return variables

    def fit_parameter_distribution(self, print_parameters: Tensor) -> None:
        """Fit the copula to the `print_parameters` [N, PRINT_PARAMETER_COUNT] of real prints."""
        variables = self.to_copula_variables(print_parameters)
        probabilities = torch.special.ndtr(torch.linspace(-_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE, _KNOT_COUNT))
        self.quantiles.copy_(variables.quantile(probabilities, dim=0))
        ranks = variables.argsort(dim=0, stable=True).argsort(dim=0)
        scores = torch.special.ndtri((ranks + 0.5) / len(print_parameters))
        scatter = scores.T @ scores + _SHRINKAGE_PRINT_COUNT * torch.eye(PRINT_PARAMETER_COUNT)
        self.correlation_factor.copy_(torch.linalg.cholesky(scatter / scatter[0, 0]))

    def blend_latents(self, z_app: Tensor, z_id: Tensor) -> Tensor:
        """Mix both latents into standard normal variables [N, ...]. The first ones, for the pose, are `z_app`'s."""
        blended = z_app * self.finger_angle.cos() + z_id * self.finger_angle.sin()
        return torch.cat([z_app[:, :POSE_PARAMETER_COUNT], blended[:, POSE_PARAMETER_COUNT:]], dim=1)

    def sample_print_parameters(self, sampler: LatentSampler) -> Tensor:
        """Sample parameters [N, PRINT_PARAMETER_COUNT] from the copula."""
        scores = (sampler.sample_normal_tensor(1, PRINT_PARAMETER_COUNT) * self.correlation_factor).sum(2)
        knot_positions = (scores / _MAX_NORMAL_SCORE + 1).clamp(0, 2) * ((_KNOT_COUNT - 1) / 2)
        knot_indices = torch.arange(_KNOT_COUNT, device=scores.device)
        weights = (1 - (knot_positions[:, None] - knot_indices[:, None]).abs()).clamp(min=0)
        return self.from_copula_variables((weights * self.quantiles).sum(1))

    def normalize_parameters(self, print_parameters: Tensor) -> Tensor:
        low, median, high = self.quantiles[[1, _KNOT_COUNT // 2, -2]]
        return (
            (self.to_copula_variables(print_parameters) - median) / ((high - low) / 3 + _MIN_PARAMETER_SCALE)
        ).clamp(-3, 3)

    def encode_positions(self, cells: CellFeatures) -> list[Tensor]:
        return [
            cells.contact * 2,
            (cells.contact * 5).clamp(-1, 1),
            (cells.contact * 16).clamp(-1, 1),
            (cells.finger_x / _FINGER_SCALE_PX).clamp(-1.5, 1.5),
            (cells.finger_y / _FINGER_SCALE_PX).clamp(-1.5, 1.5),
            ((cells.platen_intensity - self.platen[::8, ::8].mean()) * 3).clamp(-1, 1),
            (cells.window_distance / WINDOW_EDGE_PX).clamp(-1, 1) - 1,
            (cells.window_distance / _FINGER_SCALE_PX).clamp(0, 1) * 2 - 1,
        ]

    def sample_noise_maps(
        self, field_sampler: LatentSampler, texture_sampler: LatentSampler, canvas: Canvas
    ) -> list[Tensor]:
        """Sample the appearance network's noise over the cells: smooth fields, then `noise_sigmas_cells`."""
        return [
            *(canvas.sample_smooth_field(field_sampler, _SMOOTH_FIELD_MODE_COUNT) for _ in range(SMOOTH_FIELD_COUNT)),
            *(canvas.sample_noise_texture(texture_sampler, sigma) for sigma in self.noise_sigmas_cells),
        ]

    def sample_magnification(self, z_app: Tensor) -> Tensor:
        """Sample how much the sensor magnifies each of N impressions along x and y, as [N, 2]."""
        return z_app.new_ones(len(z_app), 2)

    def compute_detail_weights(self, print_parameters: Tensor) -> Tensor:
        """Return the weight [N, layers] of each layer of `build_skin_detail_layers`. The relief's is 1."""
        raise NotImplementedError

    def predict_appearance(
        self, print_parameters: Tensor, cells: CellFeatures, noise_maps: list[Tensor]
    ) -> AppearanceParameters:
        """Predict the appearance of N prints on this sensor.

        Args:
            print_parameters: Measured or sampled parameters [N, PRINT_PARAMETER_COUNT].
            cells: The features of each cell.
            noise_maps: The result of `sample_noise_maps`.

        Returns:
            The appearance, without the platen's fixed-pattern noise. An untrained network gives a plain print of the
            measured intensities on the measured platen.
        """
        raise NotImplementedError
