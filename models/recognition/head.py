"""The CosFace head (Wang et al., 2018), sharded across ranks and sampled as in Partial FC (An et al., 2022)."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.common import distributed
from fpfactory.models.common.random_streams import create_rng, sample_standard_normal

_INIT_BLOCK_SIZE = 4096  # centres are initialized in seeded blocks, so they do not depend on the world size


class CosFaceStepResult(NamedTuple):
    loss: Tensor  # the mean over all ranks' samples
    accuracy: Tensor
    embedding_gradient: Tensor  # for this rank's samples
    centre_indices: Tensor  # the sampled rows of this rank's `class_centres`
    centre_gradient: Tensor


class CosFaceHead:
    """A classifier in which each rank holds the unit centres of a partition of the classes, and scores all samples.

    Args:
        class_count: The number of classes over all ranks.
        embedding_dim: The length of an embedding.
        scale: The multiplier from cosines to logits.
        margin: The value that is subtracted from the true class's cosine.
        sampled_class_count: The number of classes, over all ranks, that a step samples.
        device: The device of the centres.
    """

    def __init__(
        self,
        class_count: int,
        embedding_dim: int,
        scale: float,
        margin: float,
        sampled_class_count: int,
        device: torch.device,
    ) -> None:
        local_classes = distributed.get_rank_slice(class_count)
        self._first_class = local_classes.start
        self._scale = scale
        self._margin = margin
        self._local_sample_count = -(-sampled_class_count // distributed.get_world_size())
        self.class_centres = torch.empty(local_classes.stop - local_classes.start, embedding_dim, device=device)
        first_block_start = local_classes.start // _INIT_BLOCK_SIZE * _INIT_BLOCK_SIZE
        for block_start in range(first_block_start, local_classes.stop, _INIT_BLOCK_SIZE):
            start = max(block_start, local_classes.start)
            stop = min(block_start + _INIT_BLOCK_SIZE, local_classes.stop)
            block = sample_standard_normal(create_rng("centres", block_start), _INIT_BLOCK_SIZE, embedding_dim)
            centres = F.normalize(block)[start - block_start : stop - block_start]
            self.class_centres[start - self._first_class : stop - self._first_class] = centres

    def _sample_centre_indices(self, required_indices: Tensor, rng: np.random.Generator) -> Tensor:
        """Return sorted rows of `class_centres`: `required_indices`, and a random sample."""
        if self._local_sample_count >= len(self.class_centres):
            return torch.arange(len(self.class_centres), device=required_indices.device)
        random_indices = torch.from_numpy(rng.choice(len(self.class_centres), self._local_sample_count, replace=False))
        return torch.cat([required_indices, random_indices.to(required_indices.device)]).unique()

    @torch.no_grad()
    def step(self, embeddings: Tensor, labels: Tensor, rng: np.random.Generator) -> CosFaceStepResult:
        """Compute the loss and its gradients. Every rank must call this.

        Args:
            embeddings: This rank's unit embeddings, [N, embedding_dim].
            labels: Their classes, [N].
            rng: The RNG that samples the classes.

        Returns:
            The result, which `update` applies to the centres.
        """
        embeddings = distributed.gather_across_ranks(embeddings.detach())
        labels = distributed.gather_across_ranks(labels) - self._first_class
        (local_rows,) = ((labels >= 0) & (labels < len(self.class_centres))).nonzero(as_tuple=True)
        centre_indices = self._sample_centre_indices(labels[local_rows], rng)
        target_indices = (local_rows, torch.searchsorted(centre_indices, labels[local_rows]))
        centres = self.class_centres[centre_indices]

        logits = (embeddings * self._scale) @ centres.T
        target_logits = embeddings.new_zeros(len(labels)).index_put_((local_rows,), logits[target_indices])
        target_logits = distributed.reduce_across_ranks(target_logits)
        max_logits = distributed.reduce_across_ranks(F.pad(logits, (0, 1), value=-self._scale).amax(1), "MAX")
        logits[target_indices] -= self._scale * self._margin
        exponentials = logits.sub_(max_logits[:, None]).clamp_(min=-60).exp_()  # the clamp avoids slow denormals
        normalizers = distributed.reduce_across_ranks(exponentials.sum(1))
        loss = (normalizers.log() + max_logits - target_logits + self._scale * self._margin).mean()
        accuracy = (target_logits >= max_logits).float().mean()

        logit_gradient = exponentials.div_(normalizers[:, None])
        logit_gradient[target_indices] -= 1
        gradient_scale = self._scale / len(labels)
        centre_gradient = logit_gradient.T @ (embeddings * gradient_scale)
        radial_component = (centre_gradient * centres).sum(1, keepdim=True)
        centre_gradient.addcmul_(centres, radial_component, value=-1)  # projects it onto the sphere's tangent plane
        embedding_gradient = distributed.reduce_across_ranks(logit_gradient @ centres * gradient_scale)
        local_gradient = embedding_gradient[distributed.get_rank_slice(len(labels))]
        return CosFaceStepResult(loss, accuracy, local_gradient, centre_indices, centre_gradient)

    def update(self, result: CosFaceStepResult, learning_rate: float, batch_size: int) -> None:
        """Apply plain gradient descent to the centres.

        A class occurs too rarely for momentum to help, so the centres are the only state.

        Args:
            result: The result of `step`.
            learning_rate: The fraction of the distance by which a misclassified sample moves its centre towards it.
            batch_size: The number of samples over all ranks.
        """
        centres = self.class_centres[result.centre_indices]
        centres.sub_(result.centre_gradient, alpha=learning_rate * batch_size / self._scale)
        self.class_centres[result.centre_indices] = F.normalize(centres)


def compute_pairwise_loss(embeddings: Tensor, labels: Tensor, scale: float) -> Tensor:
    """Compute a contrastive loss over all ranks' samples, in which each genuine pair must outscore all impostors.

    It gives a useful gradient from the first step, while the class centres are still random.
    """
    embeddings = distributed.gather_across_ranks(embeddings)
    labels = distributed.gather_across_ranks(labels)
    scores = embeddings @ embeddings.T * scale
    is_same_finger = labels[:, None] == labels
    impostor_scores = scores.masked_fill(is_same_finger, -2 * scale).logsumexp(1, keepdim=True)
    is_genuine = is_same_finger & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    return (F.softplus(impostor_scores - scores) * is_genuine).sum() / is_genuine.sum().clamp(min=1)
