"""Turning a rendered batch into samples: enhancement, the copy to the host, and the labels."""

from typing import Any

import torch
from torch import Tensor

from fpfactory.dataset.enhanced_truth import restrict_truth
from fpfactory.dataset.sample import IMAGE_MEMBER, RAW_IMAGE_MEMBER, REVERSED_LABEL, Sample, create_sample_labels
from fpfactory.enhancement.enhancer import Enhancer
from fpfactory.generation.plan import GenerationPlan
from fpfactory.generation.render_path import RenderedBatch, create_autocast


def _copy_to_numpy(values: Tensor) -> Any:
    if values.is_cuda:
        values = torch.empty(values.shape, dtype=values.dtype, pin_memory=True).copy_(values)
    return values.numpy()


def _normalize_polarity(batch: RenderedBatch, pixels: Tensor) -> Tensor:
    """Invert the reversed images, whose valleys an enhancer would otherwise draw as ridges."""
    is_reversed = [[labels.get(REVERSED_LABEL, False) for labels in row] for row in batch.labels]
    if not any(map(any, is_reversed)):
        return pixels
    return torch.where(torch.tensor(is_reversed, device=pixels.device)[..., None, None], 255 - pixels, pixels)


class SampleAssembler:
    """Builds the samples of one generator."""

    def __init__(self, plan: GenerationPlan, generator_name: str, enhancer: Enhancer | None) -> None:
        self._plan = plan
        self._generator_name = generator_name
        self._enhancer = enhancer

    def _collect_members(self, batch: RenderedBatch, pixels: Tensor) -> dict[str, Any]:
        """Return each member's values on the host, indexed by finger and then by impression."""
        members = {IMAGE_MEMBER: pixels, **batch.truth_members}
        if self._enhancer:
            with create_autocast(pixels.device, self._plan.precision):
                enhanced = self._enhancer.enhance_batch(_normalize_polarity(batch, pixels).flatten(0, 1))
            members[IMAGE_MEMBER] = enhanced.unflatten(0, pixels.shape[:2])
            if self._plan.keep_raw:
                members[RAW_IMAGE_MEMBER] = pixels
        return {
            name: _copy_to_numpy(values) if isinstance(values, Tensor) else values for name, values in members.items()
        }

    def _create_sample(
        self, identity: int, impression: int, labels: dict[str, Any], contents: dict[str, Any]
    ) -> Sample:
        dpi = self._plan.rendering.dpi
        if self._enhancer:
            labels = labels | self._enhancer.compute_labels(contents[IMAGE_MEMBER])
        sample_labels = create_sample_labels(identity, impression, generator=self._generator_name, **labels)
        sample = Sample(sample_labels, contents, dpi)
        return restrict_truth(sample, dpi) if self._plan.truth_restricted else sample

    def create_samples(self, identities: list[int], batch: RenderedBatch, pixels: Tensor) -> dict[int, list[Sample]]:
        """Build the samples of a batch.

        Args:
            identities: the identity of each row of `batch`.
            batch: the labels and the ground truth.
            pixels: the batch's images as uint8 [F, I, H, W].

        Returns:
            The samples of each identity, in the order of their impressions. Their members are not encoded yet.
        """
        members = self._collect_members(batch, pixels)
        samples: dict[int, list[Sample]] = {identity: [] for identity in identities}
        for row, identity in enumerate(identities):
            for impression, labels in enumerate(batch.labels[row]):
                contents = {name: values[row][impression] for name, values in members.items()}
                samples[identity].append(self._create_sample(identity, impression, labels, contents))
        return samples
