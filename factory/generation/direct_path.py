"""Rendering with a generator that maps latents directly to images, as `stylegan2` does."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from fpfactory.generation.batch_sizing import compute_direct_batch_size
from fpfactory.generation.plan import GenerationPlan
from fpfactory.generation.render_path import RenderedBatch, create_autocast
from fpfactory.models.common.generator import FingerprintGenerator, to_uint8
from fpfactory.models.common.random_streams import compute_finger_id, sample_finger_latents
from fpfactory.runtime.process import MAX_WORKER_CPUS, configure_malloc

# The labels that such a generator leaves empty. Stored datasets of earlier versions lack them, and must grow likewise.
_CONTROL_LABELS = ("pattern", "skin", "kind")
_FIRST_VERSION_WITH_CONTROL_LABELS = 3


class DirectRenderPath:
    """A `RenderPath` with no master print, and therefore no controls and no ground truth.

    On a CPU each thread renders whole batches, since splitting one batch would round differently for each thread count.
    """

    allows_blank_fingers = False

    def __init__(
        self, plan: GenerationPlan, generator_index: int, generator: FingerprintGenerator, device: torch.device
    ) -> None:
        self._plan = plan
        self._generator = generator
        self._device = device
        self._finger_space = plan.finger_spaces[generator_index]
        self._batch_size = compute_direct_batch_size(plan, generator, device)
        self._thread_count = 1
        if device.type == "cpu":
            configure_malloc()
            self._thread_count = min(torch.get_num_threads(), MAX_WORKER_CPUS)
        finger_count = self._batch_size.finger_count
        self.fingers_per_batch = finger_count if finger_count > 1 else self._thread_count

    def _split_inputs(self, identities: list[int]) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return the generator's arguments for each batch, ordered by finger and then by impression."""
        plan = self._plan
        latents = [
            sample_finger_latents(self._finger_space, plan.seed, identity, plan.impressions) for identity in identities
        ]
        z_id, z_app = (torch.stack(tensors).to(self._device) for tensors in zip(*latents, strict=True))
        identity_state = self._generator.generate_identity_state(z_id)
        finger_groups = (tensor.split(self._batch_size.finger_count) for tensor in (identity_state, z_id, z_app))
        return [
            (group_state, group_z_id, batch_z_app)
            for group_state, group_z_id, group_z_app in zip(*finger_groups, strict=True)
            for batch_z_app in group_z_app.split(self._batch_size.impression_count, dim=1)
        ]

    def _run_generator(self, inputs: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        identity_state, z_id, z_app = inputs
        with torch.inference_mode(), create_autocast(self._device, self._plan.precision):  # both are thread-local
            return self._generator(identity_state, z_id, z_app).unflatten(0, z_app.shape[:2])

    def _create_labels(self, identity: int) -> dict[str, str]:
        labels = {"finger_id": compute_finger_id(self._finger_space, self._plan.seed, identity)}
        if self._plan.rendering.version >= _FIRST_VERSION_WITH_CONTROL_LABELS:
            labels |= dict.fromkeys(_CONTROL_LABELS, "")
        return labels

    def render_tensors(self, identities: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
        impression_count = self._plan.impressions
        inputs = self._split_inputs(identities)
        with ThreadPoolExecutor(self._thread_count) as executor:
            outputs = list((executor.map if self._thread_count > 1 else map)(self._run_generator, inputs))
        batches_per_group = math.ceil(impression_count / self._batch_size.impression_count)
        finger_groups = itertools.batched(outputs, batches_per_group, strict=True)
        return torch.cat([torch.cat(group, dim=1) for group in finger_groups]), {}

    def render_batch(self, identities: list[int]) -> RenderedBatch:
        images, _ = self.render_tensors(identities)
        labels = [[self._create_labels(identity)] * self._plan.impressions for identity in identities]
        return RenderedBatch(images, labels, truth_members={})

    def quantize_images(self, images: Tensor) -> Tensor:
        return to_uint8(images)
