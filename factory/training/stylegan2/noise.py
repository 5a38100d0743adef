"""Noise for `stylegan2`'s training steps."""

import numpy as np
import torch
from torch import Tensor

from fpfactory.models.common import distributed
from fpfactory.models.stylegan2.generator import StyleGAN2


def sample_training_noise(generator: StyleGAN2, z_id: Tensor, rng: np.random.Generator) -> Tensor:
    """Return this worker's rows of the noise maps for the global batch `z_id`. Equal latents get equal maps.

    A finger's deterministic maps are computed on the host, which is too slow to feed a GPU. Training needs only
    their distribution, so on a GPU they are sampled on the device.
    """
    local_rows = distributed.get_rank_slice(len(z_id))
    if not z_id.is_cuda:
        return generator.generate_identity_state(z_id[local_rows])
    device_rng = torch.Generator(z_id.device).manual_seed(int(rng.integers(2**63)))
    noise_maps = torch.randn(len(z_id), generator.noise_length, generator=device_rng, device=z_id.device)
    first_equal_rows = (z_id[local_rows, None] == z_id).all(-1).byte().argmax(1)
    return noise_maps[first_equal_rows]
