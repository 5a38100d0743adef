"""Short ridges, lakes and dots. Each is a dipole: two opposite phase spirals around one more ridge period."""

import math

import torch
from torch import Tensor

_TILE_NODES = 14  # each tile of this many nodes squared holds at most one dipole, so patches never overlap
_PATCH_RADIUS_PX = 24
_TAPER_WIDTH_PX = 8
_DIPOLE_PROBABILITY = (0.25, 0.95)  # for each tile; it is uniform over fingers
_DOT_FRACTION = 0.25
_LAKE_FRACTION = 0.25  # the remainder are short ridges
_DOT_LENGTH_PERIODS = 0.5
_FRAGMENT_LENGTH_PX = (17, 30)  # of short ridges and lakes
_MIN_COHERENCE = 0.9  # excludes the nodes at minutiae, cores and deltas
_VARIABLE_COUNT = 5  # random variables for each tile


def _interpolate_range(limits: tuple[float, float], fractions: Tensor) -> Tensor:
    return limits[0] + (limits[1] - limits[0]) * fractions


def _sample_tile_nodes(fractions: Tensor, node_count: int, axis: int, node_spacing_px: int) -> Tensor:
    """Map uniform `fractions` [N, tile rows, tile columns] to node indices along `axis`, within the tiles."""
    margin = _PATCH_RADIUS_PX // node_spacing_px
    tile_count = fractions.shape[axis]
    starts = (
        torch.arange(tile_count, device=fractions.device) * _TILE_NODES + (node_count - tile_count * _TILE_NODES) // 2
    )
    jitter = (fractions * (_TILE_NODES - 2 * margin)).long()
    return (starts.view(-1, *[1] * (2 - axis)) + margin + jitter).flatten(1)


def add_ridge_fragments(ridges: Tensor, waves: Tensor, noise: Tensor, node_spacing_px: int) -> Tensor:
    """Add dipoles to contiguous `ridges` [N, H, W] in place, and return it.

    Args:
        ridges: The cosine of the ridge phase.
        waves: [N, 4, rows, columns]: each node's wave vector (x, y) and relaxed phasor (cosine, sine).
        noise: Independent standard normal values [N, rows, columns].
        node_spacing_px: The distance between nodes. The first node is at the top left corner of `ridges`.
    """
    row_count, column_count = waves.shape[2:]
    tile_shape = ((row_count - 1) // _TILE_NODES, (column_count - 1) // _TILE_NODES)
    uniform = torch.special.ndtr(noise.flatten(1)[:, : 1 + _VARIABLE_COUNT * math.prod(tile_shape)])
    variables = uniform[:, 1:].unflatten(1, (_VARIABLE_COUNT, *tile_shape))
    rows = _sample_tile_nodes(variables[:, 0], row_count, 1, node_spacing_px)
    columns = _sample_tile_nodes(variables[:, 1], column_count, 2, node_spacing_px)
    presence, kind, length_fraction = variables[:, 2:].flatten(2)[..., None, None].unbind(1)
    node_indices = (rows * column_count + columns)[:, None].expand(-1, waves.shape[1], -1)
    wave_x, wave_y, cos, sin = waves.flatten(2).gather(2, node_indices)[..., None, None].unbind(1)

    wavenumber = torch.hypot(wave_x, wave_y)
    probability = _interpolate_range(_DIPOLE_PROBABILITY, uniform[:, :1, None, None])
    is_present = (presence < probability) & (torch.hypot(cos, sin) > _MIN_COHERENCE)
    dot_length = _DOT_LENGTH_PERIODS * 2 * math.pi / wavenumber
    length = torch.where(kind < _DOT_FRACTION, dot_length, _interpolate_range(_FRAGMENT_LENGTH_PX, length_fraction))
    length *= is_present
    polarity = torch.where(kind > 1 - _LAKE_FRACTION, 1.0, -1.0)  # a lake opens in a ridge, and the others in a valley
    centre_offset = -torch.atan2(sin * polarity, cos * polarity) / wavenumber

    steps = torch.arange(-_PATCH_RADIUS_PX, _PATCH_RADIUS_PX, device=ridges.device)
    width = ridges.shape[2]
    indices = ((rows * width + columns) * node_spacing_px)[..., None, None] + (steps[:, None] * width + steps)
    patches = ridges.flatten(1).gather(1, indices.flatten(1)).view(indices.shape)

    x = steps[1:-1] + 0.5
    y = x[:, None]
    normal_x = wave_x / wavenumber
    normal_y = wave_y / wavenumber
    across = (x * normal_x - centre_offset) + y * normal_y
    along = x * normal_y - y * normal_x
    window = ((_PATCH_RADIUS_PX - 1 - torch.hypot(x, y)) / _TAPER_WIDTH_PX).clamp(0, 1)
    dipole_phase = torch.atan2(across * length, along.square() + across.square() - length.square() / 4)
    dipole_phase *= window

    # cos(phase - dipole_phase) needs sin(phase), which is the negated slope across the ridges.
    gain = -0.5 / (wave_x * wave_x.sin() + wave_y * wave_y.sin())
    quadrature = (patches[..., 1:-1, 2:] - patches[..., 1:-1, :-2]) * (wave_x * gain)
    quadrature.addcmul_(patches[..., 2:, 1:-1] - patches[..., :-2, 1:-1], wave_y * gain)
    patches[..., 1:-1, 1:-1].mul_(dipole_phase.cos()).addcmul_(quadrature, dipole_phase.sin())
    ridges.flatten(1).scatter_(1, indices.flatten(1), patches.flatten(1))
    return ridges
