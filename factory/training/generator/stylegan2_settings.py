"""The settings of `train-generator` for `arch: stylegan2`."""

import operator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fpfactory.config.recipes import ConfigModel

# These override the recipe's defaults, which are those of `ridge`.
STYLEGAN2_DEFAULTS = {
    "steps": 400_000,
    "batch": 16,
    "learning_rate": 0.002,
    "w_id": 0.6,  # as the name of the authors' released model suggests
    "r1": 2.0,
    "r1_every": 16,
    "average_images": 10_000,
    "snapshot_every": 5000,
    "checkpoint_every": 1000,
}


def _is_one(factor: float) -> bool:
    return factor == 1


# A run resumes only if its stored recipe is unchanged, so keys that release 0.2.1 lacked are stored only when set.
class StyleGAN2Settings(ConfigModel):
    plain: bool = False
    """The baseline: one latent and no contrastive loss. Its impressions of a finger are all one image."""
    reduction: Literal[1, 2, 3, 4] = 1
    """Train at 1 / reduction of the data's resolution."""
    size: int | None = Field(None, ge=12, le=512)
    """The side, 2ⁿ or 3·2ⁿ, cropped from the centre of the reduced prints; by default their full size."""
    channels: list[Annotated[int, Field(ge=1, le=2048)]] | None = None
    """The channel count at each resolution, from 3 or 4 px up; by default the paper's."""
    mapping_depth: int | None = Field(None, ge=1, le=16, exclude_if=operator.not_)
    """The layers of each mapping network; by default the paper's 8."""
    distillation_steps: int = Field(0, ge=0, le=10**9, exclude_if=operator.not_)
    """The initial steps that distil a procedural teacher, which makes ridges form far sooner. The paper has none."""
    warmup_steps: int = Field(0, ge=0, le=10**9, exclude_if=operator.not_)
    """The steps over which the generator's learning rate rises from 0, so that a new discriminator learns first."""
    synthesis_rate: float = Field(1.0, ge=0, exclude_if=_is_one)
    """A factor on the synthesis network's learning rate. A small one keeps the ridges that it has learnt."""
    mapping_rate: float = Field(1.0, ge=0, exclude_if=_is_one)
    """A factor on the mapping networks' learning rate. A large one lets a short run disentangle the latents."""
    patch_critic: bool = False
    """Whether the discriminator also scores small patches. The paper has none."""
    style_mixing: float = Field(0.0, ge=0, le=1, exclude_if=operator.not_)
    """The fraction of batches whose later layers take a second latent's style. It needs `plain`."""
    path_length: float = Field(2.0, ge=0)
    """The weight of the path length regulariser, which applies every fourth step."""
    augmentation_target: float = Field(0.6, ge=0, le=1)
    """Augmentation grows while the mean sign of the logits of real prints is above this."""
    augmentation_images: int = Field(500_000, ge=1)
    """The number of images over which the augmentation probability can rise from 0 to 1."""

    @model_validator(mode="after")
    def _check_style_mixing(self) -> Self:
        if self.style_mixing and not self.plain:
            raise ValueError("style_mixing would break up the pairs of the contrastive losses: use it with plain: true")
        return self
