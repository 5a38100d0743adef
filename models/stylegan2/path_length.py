"""StyleGAN2's path length regularizer (Karras et al., 2020, equation 4)."""

import torch
from torch import Tensor, nn

from fpfactory.models.common import distributed

_RUNNING_MEAN_RATE = 0.01  # the weight of each batch in the running mean


class PathLengthRegularizer(nn.Module):
    """A penalty that makes a fixed step in w change every image by the same amount."""

    mean: Tensor  # the running mean of the path length

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, images: Tensor, styles: Tensor, directions: Tensor) -> Tensor:
        """Compute the penalty and update the running mean.

        Args:
            images: [N, S, S], synthesized from `styles`.
            styles: [N, layer count, length of w].
            directions: Standard normal values, [N, S, S].

        Returns:
            The mean penalty over all ranks.
        """
        (gradient,) = torch.autograd.grad((images * directions).sum() / images.shape[-1], styles, create_graph=True)
        lengths = distributed.gather_across_ranks(gradient.square().sum(2).mean(1).sqrt())
        mean = self.mean.clone().lerp(lengths.mean(), _RUNNING_MEAN_RATE)
        self.mean.copy_(mean.detach())
        return (lengths - mean).square().mean()
