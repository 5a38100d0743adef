"""Rendering identities into samples with one generator of a plan. It uses neither Ray nor storage."""

import torch
from torch import Tensor
from torch.utils.data import default_collate

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.batching import to_tensor_dict
from fpfactory.dataset.sample import REVERSED_LABEL, Sample
from fpfactory.enhancement.enhancer import Enhancer
from fpfactory.generation.direct_path import DirectRenderPath
from fpfactory.generation.master_path import MasterRenderPath
from fpfactory.generation.output_validation import find_output_defect
from fpfactory.generation.plan import GenerationPlan
from fpfactory.generation.render_path import RenderPath
from fpfactory.generation.sample_assembly import SampleAssembler
from fpfactory.models.sensors.master_generator import MasterPrintGenerator


class Renderer:
    """Runs the stages for one generator: rendering, validation and sample assembly.

    Args:
        plan: defines the samples.
        generator_index: an index into `plan.generators`.
        device: where the generator runs.
        enhancer: the loaded `plan.enhancer`, which the plan's renderers share.
    """

    def __init__(
        self, plan: GenerationPlan, generator_index: int, device: torch.device, enhancer: Enhancer | None
    ) -> None:
        model = plan.generators[generator_index]
        generator = model.load_network().to(device)
        path_class = MasterRenderPath if isinstance(generator, MasterPrintGenerator) else DirectRenderPath
        self._path: RenderPath = path_class(plan, generator_index, generator, device)
        self._plan = plan
        self._device = device
        self._generator_name = model.name
        self._assembler = SampleAssembler(plan, model.name, enhancer)
        self.fingers_per_batch = self._path.fingers_per_batch

    def _validate_and_quantize(self, images: Tensor, first_identity: int) -> Tensor:
        """Quantize `images` to uint8, and raise if they show that the generator is broken."""
        pixels = self._path.quantize_images(images)
        if defect := find_output_defect(images, pixels, self._path.allows_blank_fingers):
            raise FactoryError(
                f"generator {self._generator_name} produced {defect} in the batch that starts at identity "
                f"{first_identity}: the model is broken, so use another"
            )
        return pixels

    @torch.inference_mode()
    def render_fingers(self, identities: list[int]) -> dict[int, list[Sample]]:
        """Render every impression of `identities`.

        Args:
            identities: distinct finger numbers, at most `fingers_per_batch` of them.

        Returns:
            The samples of each identity. Their members are not encoded yet.

        Raises:
            FactoryError: if the generator produces NaN or blank images, or the enhancer produces NaN.
        """
        batch = self._path.render_batch(identities)
        pixels = self._validate_and_quantize(batch.images, identities[0])
        return self._assembler.create_samples(identities, batch, pixels)

    def _collate_samples(self, identities: list[int]) -> dict[str, Tensor]:
        """Return `render_tensors` from samples, since the host restricts the ground truth of enhanced images."""
        rows = [
            to_tensor_dict(sample, identity, self._plan.rendering.truth, [REVERSED_LABEL])
            for identity, samples in self.render_fingers(identities).items()
            for sample in samples
        ]
        columns = default_collate(rows).items()
        return {name: values.to(self._device) for name, values in columns if isinstance(values, Tensor)}

    @torch.inference_mode()
    def render_tensors(self, identities: list[int]) -> dict[str, Tensor]:
        """Render like `render_fingers`, but return the tensors of `Synthesizer.render_batch`, as inference tensors."""
        if self._plan.enhancer:
            return self._collate_samples(identities)
        labels = torch.tensor(identities, device=self._device).repeat_interleave(self._plan.impressions)
        images, tensors = self._path.render_tensors(identities)
        return {
            "image": self._validate_and_quantize(images, identities[0]).flatten(0, 1)[:, None],
            REVERSED_LABEL: torch.zeros_like(labels, dtype=torch.bool),
            "label": labels,
            **tensors,
        }
