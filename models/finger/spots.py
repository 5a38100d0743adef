"""Rasterizing many small round spots at once. A pore is one spot, and a crease is a chain of them."""

import math

import torch
from torch import Tensor


def _compute_taps(centres: Tensor, radius: Tensor | float, tap_count: int, length: int) -> tuple[Tensor, Tensor]:
    """Return the indices and weights [N, tap_count, S] along an axis of `length` samples. Weights outside it are 0."""
    centres = centres + (length - 1) / 2
    positions = (centres - tap_count / 2).ceil() + torch.arange(tap_count, device=centres.device)[:, None]
    indices = positions.clamp(0, length - 1)
    weights = (1 - ((positions - centres) / radius).square_()).clamp_(min=0).square_()
    return indices.long(), weights.mul_(indices == positions)


def render_spots(spots: Tensor, radius: Tensor | float, max_radius: float, shape: tuple[int, int]) -> Tensor:
    """Return the maximum [N, rows, columns] of bell-shaped spots. Unlike a sum, it is reproducible on a GPU.

    Args:
        spots: [N, 3, S]: x and y in samples from the centre of the map, and a non-negative amplitude.
        radius: The distance in samples at which a spot falls to 0, as a number or as [N, 1, S]. It is also about the
            spot's full width at half maximum.
        max_radius: An upper bound on `radius`.
        shape: The rows and columns of the map.
    """
    rows, columns = shape
    x, y, amplitude = spots.split(1, dim=1)
    tap_count = math.ceil(2 * max_radius)
    row_indices, row_weights = _compute_taps(y, radius, tap_count, rows)
    column_indices, column_weights = _compute_taps(x, radius, tap_count, columns)
    indices = (row_indices * columns)[:, :, None] + column_indices[:, None]
    values = (row_weights * amplitude)[:, :, None] * column_weights[:, None]
    maps = spots.new_zeros(len(spots), rows * columns)
    return maps.scatter_reduce_(1, indices.flatten(1), values.flatten(1), "amax").view(-1, rows, columns)
