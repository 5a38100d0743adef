"""The Python API for synthetic samples, which needs neither Ray nor storage."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.batching import to_tensor_dict
from fpfactory.dataset.partition import Partition, get_worker_position
from fpfactory.dataset.progress import IterationPosition, IterationTracker
from fpfactory.dataset.sample import Sample
from fpfactory.enhancement.enhancer import Enhancer
from fpfactory.generation.plan import GenerationPlan, resolve_generation_plan
from fpfactory.generation.recipe import SynthesisConfig
from fpfactory.generation.renderer import Renderer
from fpfactory.models.common.share_assignment import assign_interleaved
from fpfactory.runtime.process import prepare_cuda, use_single_torch_thread

_IDENTITIES_PER_EPOCH = 10**12  # the offset between the first identities of consecutive passes


class Synthesizer(torch.utils.data.IterableDataset):
    """Renders the samples that `generate` would store.

    It is also an endless torch `IterableDataset`, which yields dicts like those of `ShardStream`. No two
    DataLoader workers, ranks or passes get the same finger.

    Args:
        device: where to render, such as "cuda".
        settings: any of `generate`'s keys that define the data, such as `seed`, `truth`, `generators` or `pattern`.

    Raises:
        FactoryError: if a setting is unknown or invalid, or a model is missing.
    """

    def __init__(self, *, device: str = "cpu", **settings: Any) -> None:
        recipe = SynthesisConfig.from_file_and_flags(None, settings)
        self._initialize_state(resolve_generation_plan(recipe), device)

    @classmethod
    def from_plan(cls, plan: GenerationPlan, device: str) -> Self:
        """Create a synthesizer that renders an already resolved `plan` on `device`."""
        synthesizer = cls.__new__(cls)
        synthesizer._initialize_state(plan, device)
        return synthesizer

    def _initialize_state(self, plan: GenerationPlan, device: str) -> None:
        self.plan = plan
        self._device = torch.device(device)
        self._progress = IterationTracker(plan.to_stored_recipe())
        self._renderers: list[Renderer] = []

    def __getstate__(self) -> dict[str, Any]:
        """Omit the networks, which each DataLoader worker loads for itself."""
        return self.__dict__ | {"_renderers": []}

    def _load_renderers(self) -> list[Renderer]:
        """Return a renderer for each generator. The first call loads the networks."""
        if not self._renderers:
            plan = self.plan
            if self._device.type == "cuda":
                prepare_cuda(str(self._device))
            enhancer = Enhancer(plan.enhancer.load_network(), self._device) if plan.enhancer else None
            self._renderers = [Renderer(plan, index, self._device, enhancer) for index in range(len(plan.generators))]
        return self._renderers

    def _group_by_generator(self, identities: Iterable[int]) -> dict[int, list[int]]:
        """Return the distinct `identities` by the index of the generator that each one's number selects."""
        identities_by_generator = defaultdict(list)
        for identity in dict.fromkeys(map(int, identities)):
            if identity < 0:
                raise FactoryError(f"fingers are numbered from 0, so there is no finger {identity}")
            identities_by_generator[assign_interleaved(self.plan.generator_shares, identity)].append(identity)
        return identities_by_generator

    def _render_samples(self, identities: Iterable[int]) -> dict[int, list[Sample]]:
        identities_by_generator = self._group_by_generator(identities)
        samples: dict[int, list[Sample]] = {}
        with use_single_torch_thread():  # rounding depends on the thread count
            for generator_index, generator_identities in identities_by_generator.items():
                samples |= self._renderers[generator_index].render_fingers(generator_identities)
        return samples

    def fingers(self, numbers: Iterable[int]) -> Iterator[Sample]:
        """Render several fingers lazily. A GPU renders many in one batch.

        Args:
            numbers: the fingers' identities, from 0.

        Returns:
            An iterator over the impressions of each finger, in order.

        Raises:
            FactoryError: if a number is negative, or a model produces NaN or blank images.
        """
        batch_size = min(renderer.fingers_per_batch for renderer in self._load_renderers())
        for identities in itertools.batched(numbers, batch_size, strict=False):
            samples = self._render_samples(identities)
            for identity in identities:
                yield from samples[identity]

    def finger(self, number: int) -> list[Sample]:
        """Render one finger.

        Args:
            number: the finger's identity, from 0.

        Returns:
            Its impressions, in order.

        Raises:
            FactoryError: if `number` is negative, or a model produces NaN or blank images.
        """
        return list(self.fingers([number]))

    def render_batch(self, numbers: Sequence[int]) -> dict[str, Tensor]:
        """Render every impression of some fingers as one batch of tensors, which stay on the synthesizer's device.

        Args:
            numbers: the fingers' identities, from 0.

        Returns:
            "image", "label" (the finger's number), "reversed" and, with `truth`, the ground truth, as a DataLoader
            would collate them. The rows are ordered by finger, as in `numbers`, and then by impression.

        Raises:
            FactoryError: if `numbers` is empty or has a negative number, or a model produces NaN or blank images.
        """
        identities = [int(number) for number in numbers]
        if not identities:
            raise FactoryError("render_batch needs at least one finger, but `numbers` is empty")
        renderers = self._load_renderers()
        batches = []
        finger_indices: dict[int, int] = {}
        # Neither the caller's thread count nor its autocast may change the rounding.
        with use_single_torch_thread(), torch.autocast(self._device.type, enabled=False):
            for generator_index, generator_identities in self._group_by_generator(identities).items():
                renderer = renderers[generator_index]
                for group in itertools.batched(generator_identities, renderer.fingers_per_batch, strict=False):
                    batches.append(renderer.render_tensors(list(group)))
                finger_indices.update(zip(generator_identities, itertools.count(len(finger_indices))))
        # The concatenation also turns inference tensors into ones that autograd can save.
        tensors = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
        if list(finger_indices) == identities:
            return tensors
        order = torch.tensor([finger_indices[identity] for identity in identities], device=self._device)
        return {
            name: values.unflatten(0, (len(finger_indices), -1))[order].flatten(0, 1)
            for name, values in tensors.items()
        }

    def state_dict(self) -> dict[str, Any]:
        """Return this process's position, as torchdata's `StatefulDataLoader` requires."""
        return self._progress.get_state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass continue from a saved position, without rendering the earlier fingers.

        Args:
            state_dict: the result of `state_dict` on any rank.

        Raises:
            FactoryError: if it was saved with other settings. The next pass checks the rank and worker counts.
        """
        self._progress.load_state(state_dict)

    def _read_rows(self, partition: Partition, position: IterationPosition) -> Iterator[dict[str, Any]]:
        worker_index, worker_count = get_worker_position()
        finger_count, impression_count = divmod(position.sample_count, self.plan.impressions)
        stride = worker_count * partition.world_size
        first_identity = position.epoch * _IDENTITIES_PER_EPOCH + worker_index * partition.world_size + partition.rank
        samples = self.fingers(itertools.count(first_identity + finger_count * stride, stride))
        for sample in itertools.islice(samples, impression_count, None):
            position.sample_count += 1
            yield to_tensor_dict(sample, sample.identity, self.plan.rendering.truth)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self._progress.begin_pass(self._read_rows)
