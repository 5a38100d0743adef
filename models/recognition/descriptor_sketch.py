"""An embedding that is computed from a print's descriptors, with no loss of its own."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fpfactory.models.common.random_streams import create_rng, sample_standard_normal
from fpfactory.models.recognition.keypoints import DESCRIPTOR_HALF_DIM

_MOMENTUM = 0.03
_EIGENVALUE_FLOOR = 0.1  # relative to the mean eigenvalue
_RELIABILITY_EXPONENT = 0.6


class DescriptorSketch(nn.Module):
    """For each of many fixed random directions, the highest similarity of any whitened descriptor to it.

    As in MinHash, the same point of a finger wins a direction in each print that shows it. The cosine of two sketches
    therefore grows with the fraction of skin that they share.

    Args:
        direction_count: The length of a sketch.
    """

    directions: Tensor
    mean: Tensor
    covariances: Tensor
    whitening: Tensor

    def __init__(self, direction_count: int) -> None:
        super().__init__()
        directions = sample_standard_normal(create_rng("sketch"), direction_count, 2 * DESCRIPTOR_HALF_DIM)
        identities = torch.eye(DESCRIPTOR_HALF_DIM).repeat(2, 1, 1)
        self.register_buffer("directions", F.normalize(directions))
        self.register_buffer("mean", torch.zeros(2, DESCRIPTOR_HALF_DIM))  # the odd half's stays 0, by its symmetry
        self.register_buffer("covariances", identities / (2 * DESCRIPTOR_HALF_DIM))
        self.register_buffer("whitening", identities)

    @torch.no_grad()
    def update_whitening(self, descriptors: Tensor, weights: Tensor) -> None:
        """Update the running statistics of each half from a training batch, with the arguments of `forward`."""
        halves = descriptors.reshape(-1, 2, DESCRIPTOR_HALF_DIM)
        weights = weights.flatten() / weights.sum().clamp(min=1)
        self.mean[0].lerp_(weights @ halves[:, 0], _MOMENTUM)
        deviations = (halves - self.mean).transpose(0, 1)
        self.covariances.lerp_(deviations.mT @ (deviations * weights[:, None]), _MOMENTUM)
        eigenvalues, eigenvectors = torch.linalg.eigh(self.covariances)
        gains = (eigenvalues + _EIGENVALUE_FLOOR * eigenvalues.mean(1, keepdim=True)).rsqrt()
        self.whitening.copy_(eigenvectors * gains[:, None] @ eigenvectors.mT)

    def forward(self, descriptors: Tensor, weights: Tensor, statistics: Tensor) -> Tensor:
        """Return sketches [N, direction_count] with a mean of 0, from these fields of `SteeredFeatures`."""
        halves = zip(descriptors.chunk(2, 2), self.mean, self.whitening, strict=True)
        whitened = F.normalize(torch.cat([(half - mean) @ whitening for half, mean, whitening in halves], 2), dim=2)
        reliability = (statistics[..., 0] - statistics[..., 1]).detach().clamp(min=0) ** _RELIABILITY_EXPONENT
        even, odd = (whitened * (reliability * (weights > 0))[..., None]).chunk(2, 2)
        even_directions, odd_directions = self.directions.chunk(2, 1)
        maxima = (even @ even_directions.T + (odd @ odd_directions.T).abs()).amax(1).clamp(min=0)
        return maxima - maxima.mean(1, keepdim=True)
