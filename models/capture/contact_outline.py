"""The outline of a contact area on a fitted sensor: a rotated ellipse with three harmonics."""

from typing import NamedTuple

import torch
from torch import Tensor

_MAX_RADIUS_CHANGE = 0.4  # relative to the ellipse


class ContactOutline(NamedTuple):
    """Each field is [N, 1, 1]. Lengths are pixels at 500 dpi, from the centre of the frame."""

    x: Tensor
    y: Tensor
    rotation: Tensor  # in radians, clockwise as the image is displayed
    log_half_width: Tensor
    log_half_height: Tensor
    taper: Tensor
    asymmetry: Tensor
    squareness: Tensor

    @classmethod
    def from_parameters(cls, parameters: Tensor) -> ContactOutline:
        """Read the fields from the first columns of `parameters` [N, ...]."""
        return cls(*parameters.T[: len(cls._fields), :, None, None])

    def to_local_coordinates(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Convert frame coordinates to u across the contact area and v along it."""
        return rotate_coordinates(x - self.x, y - self.y, self.rotation)

    def compute_normalized_radius(self, u: Tensor, v: Tensor) -> Tensor:
        """Return 0 at the centre of the contact area and 1 on its outline."""
        u = u / self.log_half_width.exp()
        v = v / self.log_half_height.exp()
        radius = (u.square() + v.square() + 1e-6).sqrt()
        cos = u / radius
        sin = v / radius
        third_harmonic = self.taper * sin * (3 - 4 * sin.square()) + self.asymmetry * cos * (3 - 4 * cos.square())
        change = third_harmonic + self.squareness * (8 * (cos * sin).square() - 1)
        return radius / (1 + torch.clamp(change, -_MAX_RADIUS_CHANGE, _MAX_RADIUS_CHANGE))


def rotate_coordinates(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    return x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
