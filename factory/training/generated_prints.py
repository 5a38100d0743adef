"""Training data that is rendered during training, on each worker's own device, and never stored."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fpfactory.generation.generator_cards import is_master_based
from fpfactory.generation.plan import GenerationPlan, resolve_generation_plan
from fpfactory.generation.recipe import ControlsConfig, SynthesisConfig
from fpfactory.generation.synthesizer import Synthesizer
from fpfactory.models.common import distributed
from fpfactory.models.common.random_streams import create_rng
from fpfactory.models.common.rendering_config import REFERENCE_DPI, SKIN_CONDITIONS
from fpfactory.registry.lineage import Lineage
from fpfactory.training.recipe import PrintSourceRecipe

_FIRST_FINGER_SEED = 2**62 + 2**32  # far from the seeds that users choose for datasets
_GPU_BLOCK_PIXELS = 1024 * 384**2  # a GPU renders the prints of several steps at once
_DEFAULT_CONTROLS = {
    "size": 384,
    "dpi": REFERENCE_DPI,
    "skin": {name: 9 if name == "normal" else 1 for name in SKIN_CONDITIONS},
    "kind": {"plain": 9, "rolled": 3, "latent": 1},
}


def resolve_training_plan(settings: dict[str, Any]) -> GenerationPlan:
    """Resolve the `Synthesizer` `settings`. If all generators have truth, the defaults cover every skin and kind."""
    plan = resolve_generation_plan(SynthesisConfig.from_file_and_flags(None, settings))
    if not all(map(is_master_based, plan.generators)):
        return plan
    settings = _DEFAULT_CONTROLS | settings | {"truth": True}
    return resolve_generation_plan(SynthesisConfig.from_file_and_flags(None, settings))


@dataclass(frozen=True)
class GeneratedPrints:
    """An endless, seekable sequence of batches. It is picklable.

    Attributes:
        plan: Defines the fingers and their impressions.
        identity_count: The number of distinct fingers, or None if no finger comes twice.
    """

    plan: GenerationPlan
    identity_count: int | None

    @classmethod
    def from_recipe(cls, recipe: PrintSourceRecipe, impression_count: int) -> Self:
        """Resolve the generators and controls of `recipe`, for `impression_count` impressions of each finger."""
        settings = recipe.model_dump(include={"generators", *ControlsConfig.model_fields}, exclude_none=True)
        settings |= {"seed": _FIRST_FINGER_SEED + recipe.seed, "impressions": impression_count}
        return cls(resolve_training_plan(settings), recipe.identities)

    def get_resume_settings(self) -> dict[str, Any]:
        """Return the entries of the model card that define the prints, including their seed."""
        return {"synthesis": self.plan.to_stored_recipe(), "identities": self.identity_count}

    @property
    def lineage(self) -> Lineage:
        """The generators and the seed of the fingers."""
        seeds = Lineage(fingers=[f"{space}/{self.plan.seed}" for space in self.plan.finger_spaces])
        return Lineage.merge([seeds, *(model.lineage for model in self.plan.generators)])

    def get_identity(self, position: int) -> int:
        """Return the finger at `position` of the sequence. Each pass has another affine permutation of the fingers."""
        if self.identity_count is None:
            return position
        epoch, index = divmod(position, self.identity_count)
        multiplier, offset = create_rng("finger order", epoch).integers(self.identity_count, size=2).tolist()
        while math.gcd(multiplier, self.identity_count) != 1:
            multiplier += 1
        return (multiplier * index + offset) % self.identity_count

    def iter_batches(
        self, print_count: int, start: int, device: torch.device, loader_count: int = 0
    ) -> Iterator[dict[str, Tensor]]:
        """Render this worker's slice of each batch.

        Args:
            print_count: The number of prints that this worker takes in a step.
            start: The number of batches to skip. They are not rendered.
            device: Where the prints are rendered, and stay.
            loader_count: The number of processes that render ahead for a CPU. It does not change the batches.

        Returns:
            An iterator over dicts like those of `Synthesizer.render_batch`.
        """
        finger_count = math.ceil(print_count / self.plan.impressions)
        step_row_count = finger_count * self.plan.impressions
        steps_per_block = 1
        if device.type == "cuda":
            steps_per_block = max(1, int(_GPU_BLOCK_PIXELS / (step_row_count * self.plan.raster_pixel_count)))
            loader_count = 0
        first_block, skipped_step_count = divmod(start, steps_per_block)

        def list_identities(block_index: int) -> list[int]:
            steps = block_index * steps_per_block + np.arange(steps_per_block)
            first_positions = (steps * distributed.get_world_size() + distributed.get_rank()) * finger_count
            return list(map(self.get_identity, (first_positions[:, None] + np.arange(finger_count)).ravel().tolist()))

        renderer = _BlockRenderer(Synthesizer.from_plan(self.plan, str(device)))
        identity_lists = map(list_identities, itertools.count(first_block))
        blocks = DataLoader(renderer, None, sampler=identity_lists, num_workers=loader_count)
        batches = (
            {name: values[first_row : first_row + print_count] for name, values in block.items()}
            for block in blocks
            for first_row in range(0, steps_per_block * step_row_count, step_row_count)
        )
        return itertools.islice(batches, skipped_step_count, None)


class _BlockRenderer(torch.utils.data.Dataset):
    """A map-style dataset whose keys are lists of identities."""

    def __init__(self, synthesizer: Synthesizer) -> None:
        self._synthesizer = synthesizer

    def __getitem__(self, identities: list[int]) -> dict[str, Tensor]:
        return self._synthesizer.render_batch(identities)
