"""The interface of every generator, and the conversion of its images to and from uint8."""

import torch
from torch import Tensor, nn


class FingerprintGenerator(nn.Module):
    """A network that generates a finger once from z_id, and then any number of its impressions from z_app.

    Shapes use F for fingers and I for impressions of each.

    Args:
        size: The generator's native frame in pixels: the side of a square, or "WxH".
        dpi: The generator's native resolution.
    """

    def __init__(self, size: int | str = 384, dpi: int = 500) -> None:
        super().__init__()
        if isinstance(size, int):
            self.width = size
            self.height = size
        else:
            self.width, self.height = map(int, size.split("x"))
        self.dpi = dpi
        self.cpu_batch_size = 12  # in impressions; it keeps a batch's tensors in the CPU's cache
        self.memory_bytes_per_image = 64 * self.width * self.height  # an upper bound on working memory

    @property
    def size(self) -> int:
        """The side of the frame, for networks whose frame is square."""
        return self.width

    def generate_identity_state(self, z_id: Tensor) -> Tensor:
        """Compute the state that all impressions of a finger share.

        Args:
            z_id: [F, LATENT_DIM].

        Returns:
            The first argument of `forward`, [F, ...].
        """
        raise NotImplementedError

    def forward(self, identity_state: Tensor, z_id: Tensor, z_app: Tensor) -> Tensor:
        """Generate impressions.

        Args:
            identity_state: The result of `generate_identity_state(z_id)`.
            z_id: [F, LATENT_DIM].
            z_app: [F, I, LATENT_DIM].

        Returns:
            Images [F × I, height, width], from -1 (black) to 1 (white).
        """
        raise NotImplementedError


def to_uint8(images: Tensor) -> Tensor:
    """Convert intensities from -1 to 1 to uint8, with rounding and clamping."""
    return images.float().mul(127.5).add_(128).clamp_(0, 255).to(torch.uint8)


def from_uint8(images: Tensor) -> Tensor:
    """Convert uint8 pixels to float32 intensities from -1 to 1."""
    return images.float() / 127.5 - 1
