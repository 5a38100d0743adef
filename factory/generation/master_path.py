"""Rendering with a generator that takes its ridges from the procedural master print."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpfactory.dataset.sample import REVERSED_LABEL, TRUTH_MEMBERS
from fpfactory.generation.batch_sizing import compute_master_batch_size
from fpfactory.generation.plan import GenerationPlan
from fpfactory.generation.render_path import RenderedBatch, create_autocast
from fpfactory.generation.truth_tensors import create_truth_tensors
from fpfactory.models.capture.capture_types import compute_capture_labels, has_capture_labels
from fpfactory.models.capture.conditions import CaptureConditions, FingerParameters, sample_finger_parameters
from fpfactory.models.common.image_ops import quantize_images
from fpfactory.models.common.rendering_config import CAPTURE_TYPES, REFERENCE_DPI, SKIN_CONDITIONS
from fpfactory.models.finger.landmarks import find_landmarks
from fpfactory.models.finger.master import generate_master_prints
from fpfactory.models.rendering.annotations import Annotations
from fpfactory.models.rendering.ground_truth import TruthMaps, compute_annotations, compute_ground_truth
from fpfactory.models.sensors.master_generator import MasterPrintGenerator

_MIN_NONBLANK_SIDE_PX = 256  # at 500 dpi; a smaller frame may miss a small contact area altogether
_ANNOTATIONS_MEMBER = TRUTH_MEMBERS[0]
_MAP_MEMBERS = TRUTH_MEMBERS[1:]


class _Outputs(NamedTuple):
    """The results for N = F × I impressions. Every tensor is [N, ...]."""

    images: Tensor
    skins: Tensor  # indices into SKIN_CONDITIONS
    sensors: Tensor  # indices into the generator's sensors
    annotations: Annotations | None
    maps: TruthMaps | None


def _concatenate_chunks(chunks: list[Any], finger_count: int) -> Any:
    """Join `chunks` of each finger's impressions. A chunk is a tensor [F × I, ...], None, or a named tuple of those."""
    first = chunks[0]
    if first is None or len(chunks) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat([chunk.unflatten(0, (finger_count, -1)) for chunk in chunks], dim=1).flatten(0, 1)
    return first._make(_concatenate_chunks(list(column), finger_count) for column in zip(*chunks, strict=True))


class MasterRenderPath:
    """A `RenderPath` that generates each finger's master print once, and renders its impressions from it."""

    def __init__(
        self, plan: GenerationPlan, generator_index: int, generator: MasterPrintGenerator, device: torch.device
    ) -> None:
        self._plan = plan
        self._generator = generator
        self._device = device
        self._finger_space = plan.finger_spaces[generator_index]
        self._rendering = plan.get_rendering_config(generator_index)
        self._batch_size = compute_master_batch_size(plan, device)
        self.fingers_per_batch = self._batch_size.finger_count
        self.allows_blank_fingers = min(plan.frame) * REFERENCE_DPI < _MIN_NONBLANK_SIDE_PX * plan.rendering.dpi

    def _sample_fingers(self, identities: list[int]) -> FingerParameters:
        plan = self._plan
        return sample_finger_parameters(self._rendering, self._finger_space, plan.seed, identities, plan.impressions)

    def _render_fingers(self, fingers: FingerParameters, annotate: bool) -> tuple[_Outputs, dict[str, Tensor]]:
        """Return the outputs and the capture types' labels [N]. Without `annotate`, no minutia counts as usable."""
        rendering = self._rendering
        _, z_id, z_app, traits, conditions = fingers.move_to(self._device)
        masters = generate_master_prints(z_id, traits)
        landmarks = find_landmarks(masters) if annotate else None

        chunks = []
        input_chunks = (tensor.split(self._batch_size.impression_count, dim=1) for tensor in (z_app, *conditions))
        for chunk_z_app, *condition_fields in zip(*input_chunks, strict=True):
            chunk_conditions = CaptureConditions(*condition_fields)
            with create_autocast(self._device, self._plan.precision):
                impressions = self._generator.generate_impressions(
                    masters, z_id, chunk_z_app, chunk_conditions, rendering
                )
            sensors = self._generator.select_sensor_indices(
                chunk_z_app.flatten(0, 1), chunk_conditions.flatten_impressions()
            )
            annotations = None
            maps = None
            if landmarks and rendering.truth:
                annotations, maps = compute_ground_truth(masters, landmarks, impressions)
            elif landmarks:
                annotations = compute_annotations(masters, landmarks, impressions)
            chunks.append(_Outputs(impressions.images, impressions.skin, sensors, annotations, maps))

        outputs: _Outputs = _concatenate_chunks(chunks, len(z_id))
        is_usable = outputs.annotations.is_usable if outputs.annotations else None
        usable_counts = torch.zeros_like(outputs.skins) if is_usable is None else is_usable.sum(1)
        return outputs, compute_capture_labels(conditions.flatten_impressions(), rendering, usable_counts)

    def _create_labels(
        self, fingers: FingerParameters, outputs: _Outputs, capture_labels: dict[str, Tensor]
    ) -> list[list[dict[str, Any]]]:
        """Return each impression's labels, as [F][I]."""
        capture_types = fingers.conditions.capture_type.flatten()
        columns = {
            "skin": [SKIN_CONDITIONS[index] for index in outputs.skins.tolist()],
            "kind": [CAPTURE_TYPES[index] for index in capture_types.tolist()],
            "sensor": [self._generator.sensor_names[index] for index in outputs.sensors.tolist()],
            **{name: values.tolist() for name, values in capture_labels.items()},
        }
        rows = self._group_by_finger(
            [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        )
        return [
            [finger_labels | labels for labels in row] for finger_labels, row in zip(fingers.labels, rows, strict=True)
        ]

    def _group_by_finger[Value](self, values: list[Value]) -> list[tuple[Value, ...]]:
        return list(itertools.batched(values, self._plan.impressions, strict=True))

    def render_batch(self, identities: list[int]) -> RenderedBatch:
        rendering = self._rendering
        fingers = self._sample_fingers(identities)
        annotate = rendering.truth or has_capture_labels(fingers.conditions, rendering)
        outputs, capture_labels = self._render_fingers(fingers, annotate)
        shape = (len(identities), self._plan.impressions)
        truth_members: dict[str, Any] = {}
        if outputs.annotations and outputs.maps:
            truth_members = {
                name: maps.unflatten(0, shape) for name, maps in zip(_MAP_MEMBERS, outputs.maps, strict=True)
            }
            truth_members[_ANNOTATIONS_MEMBER] = self._group_by_finger(outputs.annotations.to_records())
        labels = self._create_labels(fingers, outputs, capture_labels)
        return RenderedBatch(outputs.images.unflatten(0, shape), labels, truth_members)

    def render_tensors(self, identities: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
        outputs, capture_labels = self._render_fingers(self._sample_fingers(identities), self._rendering.truth)
        tensors = {name: values for name, values in capture_labels.items() if name == REVERSED_LABEL}
        if outputs.annotations and outputs.maps:
            tensors |= create_truth_tensors(outputs.annotations, outputs.maps)
        return outputs.images.unflatten(0, (len(identities), -1)), tensors

    def quantize_images(self, images: Tensor) -> Tensor:
        return quantize_images(images)
