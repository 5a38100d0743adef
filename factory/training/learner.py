"""The interface between the training loop and a model, and the helpers that all learners share."""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.sample import REVERSED_LABEL
from fpfactory.dataset.stream import ShardStream
from fpfactory.imaging.types import Uint8Image
from fpfactory.models.common import distributed
from fpfactory.training.generated_prints import GeneratedPrints
from fpfactory.training.recipe import StreamingRecipe, TrainRecipe

NamedTensors = dict[str, Tensor]
_MIN_BFLOAT16_CAPABILITY = (8, 0)  # earlier GPUs only emulate bfloat16
_CPU_BFLOAT16_CAPABILITIES = ("avx512_bf16", "amx_bf16", "bf16")  # the last is Arm's
_DEFAULT_GPU_LOADER_COUNT = 4
_EMA_RAMP_UP = 0.05  # the maximum half-life of a moving average, as a fraction of the steps taken


@dataclass
class SnapshotEvaluation:
    """The evaluation of a model at one step."""

    metrics: dict[str, float] = field(default_factory=dict)
    image_grid: Uint8Image | None = None
    selection_error: float | None = None  # the snapshot with the lowest is exported; without one, the last


def _collate_samples(keys: Sequence[str], samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Stack with NumPy. Torch would start a second OpenMP team in the reader thread, which slows the training step."""
    return {key: torch.from_numpy(np.stack([np.asarray(sample[key]) for sample in samples])) for key in keys}


def _prefetch_batches(batches: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Decode the next batch in a thread while the caller uses the current one."""
    executor = ThreadPoolExecutor(1)
    future = executor.submit(next, batches)
    while True:
        batch = future.result()
        future = executor.submit(next, batches)
        yield batch


def _has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= _MIN_BFLOAT16_CAPABILITY
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in _CPU_BFLOAT16_CAPABILITIES)


class Learner(ABC):
    """One worker's networks, optimizers and data.

    All randomness in a step derives from the seed and the step number, so resuming does not change the result.

    Args:
        recipe: The training settings.
        device: This worker's torch device.

    Attributes:
        checkpoint_components: The state that is replicated on all workers, by its name in a checkpoint.
        export_model: The network whose weights become the model.
        prefers_cpu_bfloat16: Whether the precision `auto` uses a CPU's bfloat16 instructions.
    """

    checkpoint_components: dict[str, nn.Module | torch.optim.Optimizer]
    export_model: nn.Module
    prefers_cpu_bfloat16 = False

    def __init__(self, recipe: TrainRecipe, device: str) -> None:
        self.device = torch.device(device)
        if recipe.precision == "auto":
            is_eligible = self.device.type == "cuda" or self.prefers_cpu_bfloat16
            self._uses_bfloat16 = is_eligible and _has_native_bfloat16(self.device)
        else:
            self._uses_bfloat16 = recipe.precision == "bfloat16"
        torch.manual_seed(recipe.seed)  # every worker starts from the same weights

    def autocast(self) -> torch.autocast:
        """Return a context in which operations run at the recipe's precision."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self._uses_bfloat16)

    def iter_batches(
        self,
        recipe: StreamingRecipe,
        datasets: list[Dataset],
        start: int,
        together: int = 1,
        truth: Sequence[str] = (),
        labels: Sequence[str] = (),
    ) -> Iterator[dict[str, Any]]:
        """Stream this worker's slice of each batch, without end.

        Args:
            recipe: The batch size, the seed and the reader settings.
            datasets: The datasets to shuffle together.
            start: The number of batches to skip.
            together: The number of a finger's impressions that stay adjacent, as in `ShardStream`.
            truth: The ground-truth members to include.
            labels: The numeric or Boolean labels to include.

        Returns:
            An iterator of dicts with the tensors "image", "label" and each of `truth` and `labels`.
        """
        batch_size = recipe.batch // distributed.get_world_size()
        is_cuda = self.device.type == "cuda"
        stream = ShardStream(
            datasets,
            batch_size=batch_size,
            truth=bool(truth),
            labels=labels,
            epochs=None,
            start=start,
            seed=recipe.seed,
            window=recipe.window,
            together=together,
            cache=recipe.cache,
            cache_bytes=int(recipe.cache_gb * 1e9),
        )
        default_loader_count = _DEFAULT_GPU_LOADER_COUNT if is_cuda else 0
        loader: DataLoader[Any] = DataLoader(
            stream,
            batch_size,
            num_workers=default_loader_count if recipe.loaders is None else recipe.loaders,
            pin_memory=is_cuda,
            collate_fn=functools.partial(_collate_samples, ["image", "label", *truth, *labels]),
        )
        return _prefetch_batches(iter(loader))

    def iter_prints(
        self,
        recipe: StreamingRecipe,
        source: list[Dataset] | GeneratedPrints,
        print_count: int,
        start: int,
        together: int,
        truth: Sequence[str],
    ) -> Iterator[NamedTensors]:
        """Yield `print_count` prints for each step on this worker's device, with "reversed" beside their label.

        The other arguments are those of `iter_batches`.
        """
        if isinstance(source, GeneratedPrints):
            yield from source.iter_batches(print_count, start, self.device, recipe.loaders or 0)
        else:
            recipe = recipe.model_copy(update={"batch": print_count * distributed.get_world_size()})
            for batch in self.iter_batches(recipe, source, start, together, truth, [REVERSED_LABEL]):
                yield {name: values.to(self.device, non_blocking=True) for name, values in batch.items()}

    def get_sharded_state(self) -> NamedTensors:
        """Return the tensors of which each worker holds the rows of `get_rank_slice`. They are restored in place."""
        return {}

    def seek_data_loader(self, step: int) -> None:  # noqa: B027 (only learners that stream datasets override it)
        """Seek the data loader to `step`, counted from 0."""

    @abstractmethod
    def step(self, step: int) -> NamedTensors:
        """Take the training step `step`, counted from 0, and return its losses by name."""

    @abstractmethod
    def evaluate_snapshot(self) -> SnapshotEvaluation:
        """Evaluate `export_model`. Only rank 0 calls this."""


def create_ema_model(network: nn.Module) -> Any:
    """Return a frozen copy of `network`, for `update_ema_model`."""
    return copy.deepcopy(network).eval().requires_grad_(False)


@torch.no_grad()
def update_ema_model(ema_model: nn.Module, network: nn.Module, step: int, half_life: float) -> None:
    """Move `ema_model` towards `network` in place. `half_life` is in steps, and is shortened while `step` is low."""
    weight = 1 - 0.5 ** (1 / min(half_life, _EMA_RAMP_UP * (step + 1)))
    for average, current in zip(ema_model.state_dict().values(), network.state_dict().values(), strict=True):
        if average.is_floating_point():
            average.lerp_(current, weight)
        else:
            average.copy_(current)
