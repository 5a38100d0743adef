"""The weighted contrastive terms of FPGAN-Control's equation 1, over the batch of all workers."""

from torch import Tensor

from fpfactory.models.common import contrastive_losses, distributed
from fpfactory.training.generator.recipe import GeneratorRecipe


def compute_appearance_loss(recipe: GeneratorRecipe, images: Tensor, z_app: Tensor) -> Tensor:
    """Return the appearance term, from this worker's `images` [N, H, W] and the whole batch's `z_app`."""
    vectors = distributed.gather_across_ranks(contrastive_losses.compute_appearance_vectors(images))
    d_app = contrastive_losses.compute_appearance_distances(vectors)
    margins = recipe.appearance_margins
    return recipe.w_app[0] * contrastive_losses.compute_contrastive_loss(d_app, z_app, margins.same, margins.other)


def compute_identity_loss(recipe: GeneratorRecipe, embeddings: Tensor, z_id: Tensor) -> Tensor:
    """Return the identity term, from this worker's unit `embeddings` [N, D] and the whole batch's `z_id`."""
    embeddings = distributed.gather_across_ranks(embeddings)
    d_id = 1 - embeddings @ embeddings.T
    margins = recipe.identity_margins
    return recipe.w_id * contrastive_losses.compute_contrastive_loss(d_id, z_id, margins.same, margins.other)
