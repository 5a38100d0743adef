"""Checkpoints: safetensors files in checkpoints/STEP/, which load on any number of workers."""

import functools
import hashlib
import re
from collections.abc import Callable

import safetensors.torch
import torch
from torch import nn

from fpfactory.core.errors import CorruptFileError, MissingFileError
from fpfactory.models.common import distributed
from fpfactory.runtime.progress import log
from fpfactory.storage import Store
from fpfactory.storage.records import JsonRecord
from fpfactory.training.learner import Learner, NamedTensors
from fpfactory.training.migrations import migrate_checkpoint_state

_RETAINED_CHECKPOINT_COUNT = 2
_METADATA_KEY = "checkpoint.json"
_REPLICATED_STATE_KEY = "shared.safetensors"
_SHARDED_STATE_KEY = "rows-{rank}.safetensors"
_CHECKPOINT_KEY_PATTERN = re.compile(r"checkpoints/(\d{9,})/(?:checkpoint\.json|(?:shared|rows-\d+)\.safetensors)")


class BestSnapshot(JsonRecord):
    """The snapshot that a run would export now."""

    step: int
    error: float | None
    metrics: dict[str, float]


class CheckpointMetadata(JsonRecord):
    """checkpoint.json. It is written last, and a checkpoint without it is ignored."""

    step: int
    sha256: dict[str, str]  # by file name
    rows: list[int]  # the number of rows of the sharded state in each worker's file
    best: BestSnapshot | None


def serialize_tensors(tensors: NamedTensors) -> bytes:
    """Encode `tensors` in the safetensors format."""
    return safetensors.torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})


def select_component(component_name: str, state: NamedTensors) -> NamedTensors:
    """Return the tensors of `state` whose names start with `component_name` and a dot, without that prefix."""
    prefix = f"{component_name}."
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def collect_replicated_state(learner: Learner) -> NamedTensors:
    """Return the tensors of all `learner.checkpoint_components`, each prefixed with its component's name."""
    state: NamedTensors = {}
    for name, component in learner.checkpoint_components.items():
        if isinstance(component, nn.Module):
            state |= {f"{name}.{key}": tensor for key, tensor in component.state_dict().items()}
        else:
            for index, moments in component.state_dict()["state"].items():
                state |= {f"{name}.{index}.{key}": tensor for key, tensor in moments.items()}
    return state


def load_replicated_state(learner: Learner, state: NamedTensors) -> None:
    """Load a `state` from `collect_replicated_state` into `learner`."""
    for name, component in learner.checkpoint_components.items():
        component_state = select_component(name, state)
        if isinstance(component, nn.Module):
            component.load_state_dict(component_state)
        else:
            indices = {key.partition(".")[0] for key in component_state}
            moments = {int(index): select_component(index, component_state) for index in indices}
            component.load_state_dict(component.state_dict() | {"state": moments})


def _get_checkpoint_store(store: Store, step: int) -> Store:
    return store.get_substore(f"checkpoints/{step:09d}")


def _list_checkpoint_files(store: Store) -> dict[str, int]:
    """Return the step of each file that `save_checkpoint` wrote, by key in sorted order. Other files are omitted."""
    matches = map(_CHECKPOINT_KEY_PATTERN.fullmatch, sorted(store.list_file_sizes("checkpoints")))
    return {match[0]: int(match[1]) for match in matches if match}


def list_checkpoint_steps(store: Store) -> list[int]:
    """Return the steps of the complete checkpoints in `store`, in ascending order."""
    return sorted(step for key, step in _list_checkpoint_files(store).items() if key.endswith(_METADATA_KEY))


def get_last_checkpoint_step(store: Store) -> int:
    """Return the step of the newest complete checkpoint in `store`, or 0 if it has none."""
    return max(list_checkpoint_steps(store), default=0)


def _save_sharded_state(checkpoint_store: Store, learner: Learner) -> tuple[dict[str, str], list[int]]:
    """Write this worker's rows. Return the SHA-256 of every worker's file by name, and each file's row count."""
    state = learner.get_sharded_state()
    if not state:
        return {}, []
    content = serialize_tensors(state)
    checkpoint_store.write(_SHARDED_STATE_KEY.format(rank=distributed.get_rank()), content)
    local_row_count = len(next(iter(state.values())))
    summary = torch.tensor([[local_row_count, *hashlib.sha256(content).digest()]], device=learner.device)
    hashes = {}
    row_counts = []
    for rank, (row_count, *digest) in enumerate(distributed.gather_across_ranks(summary).tolist()):
        hashes[_SHARDED_STATE_KEY.format(rank=rank)] = bytes(digest).hex()
        row_counts.append(row_count)
    return hashes, row_counts


def _prune_checkpoints(store: Store, current_step: int) -> None:
    steps = [step for step in list_checkpoint_steps(store) if step <= current_step]
    oldest_retained_step = steps[-_RETAINED_CHECKPOINT_COUNT:][0]
    for key, step in _list_checkpoint_files(store).items():  # the metadata sorts first, so it is deleted first
        if step < oldest_retained_step:
            store.delete_file(key)


def save_checkpoint(
    store: Store, learner: Learner, step: int, best: BestSnapshot | None, best_weights: NamedTensors
) -> Store:
    """Write a checkpoint, and delete all but the newest two. Every worker must call this.

    Args:
        store: The run's output.
        learner: The state to save.
        step: The number of steps taken.
        best: The best snapshot so far, if any.
        best_weights: Its weights.

    Returns:
        The checkpoint's directory.
    """
    checkpoint_store = _get_checkpoint_store(store, step)
    hashes, row_counts = _save_sharded_state(checkpoint_store, learner)
    if distributed.get_rank() == 0:
        best_state = {f"best.{name}": tensor for name, tensor in best_weights.items()}
        content = serialize_tensors(collect_replicated_state(learner) | best_state)
        checkpoint_store.write(_REPLICATED_STATE_KEY, content)
        hashes[_REPLICATED_STATE_KEY] = hashlib.sha256(content).hexdigest()
        metadata = CheckpointMetadata(step=step, sha256=hashes, rows=row_counts, best=best)
        checkpoint_store.write(_METADATA_KEY, metadata.encode())
        _prune_checkpoints(store, step)
    return checkpoint_store


def _read_tensors(checkpoint_store: Store, metadata: CheckpointMetadata, key: str) -> NamedTensors:
    content = checkpoint_store.read(key)
    if hashlib.sha256(content).hexdigest() != metadata.sha256[key]:
        raise CorruptFileError(f"{checkpoint_store}/{key} is truncated or altered")
    return safetensors.torch.load(content)


def read_replicated_state(store: Store, step: int) -> tuple[CheckpointMetadata, NamedTensors]:
    """Read the metadata and the replicated tensors, under their current names, of the checkpoint of `step`.

    Raises:
        MissingFileError: A file of the checkpoint does not exist.
        CorruptFileError: A file is invalid or does not match its hash.
    """
    checkpoint_store = _get_checkpoint_store(store, step)
    metadata = CheckpointMetadata.load(checkpoint_store, _METADATA_KEY)
    return metadata, migrate_checkpoint_state(_read_tensors(checkpoint_store, metadata, _REPLICATED_STATE_KEY))


def _load_checkpoint(store: Store, learner: Learner, step: int) -> tuple[BestSnapshot | None, NamedTensors]:
    metadata, state = read_replicated_state(store, step)
    load_replicated_state(learner, state)
    local_rows = distributed.get_rank_slice(sum(metadata.rows))
    file_start = 0
    for rank, row_count in enumerate(metadata.rows):
        start = max(local_rows.start, file_start)
        stop = min(local_rows.stop, file_start + row_count)
        if start < stop:
            stored = _read_tensors(_get_checkpoint_store(store, step), metadata, _SHARDED_STATE_KEY.format(rank=rank))
            source_rows = slice(start - file_start, stop - file_start)
            target_rows = slice(start - local_rows.start, stop - local_rows.start)
            for name, tensor in learner.get_sharded_state().items():
                tensor[target_rows] = stored[name][source_rows]
        file_start += row_count
    return metadata.best, select_component("best", state)


def _load_newest[T](store: Store, load_step: Callable[[int], T], device: torch.device) -> tuple[int, T]:
    """Call `load_step` on each checkpoint, newest first, until it succeeds on every worker."""
    for step in reversed(list_checkpoint_steps(store)):
        try:
            result = load_step(step)
        except (CorruptFileError, MissingFileError) as error:
            log.info(f"Skipping a checkpoint: {error}")
            result = None
        is_intact = distributed.reduce_across_ranks(torch.tensor(int(result is not None), device=device), "MIN")
        if is_intact and result is not None:
            return step, result
    raise CorruptFileError(f"every checkpoint in {store} is damaged: choose another --out")


def read_newest_replicated_state(store: Store) -> tuple[int, NamedTensors]:
    """Return the step and the replicated tensors of the newest intact checkpoint, without a learner.

    Raises:
        CorruptFileError: `store` has no intact checkpoint.
    """
    return _load_newest(store, lambda step: read_replicated_state(store, step)[1], torch.device("cpu"))


def restore_checkpoint(store: Store, learner: Learner) -> tuple[int, BestSnapshot | None, NamedTensors]:
    """Load the newest checkpoint that is intact for every worker into `learner`. Every worker must call this.

    Returns:
        Its step, the best snapshot so far and that snapshot's weights; (0, None, {}) if `store` has no checkpoint.

    Raises:
        CorruptFileError: Every checkpoint is corrupt.
    """
    if not list_checkpoint_steps(store):
        return 0, None, {}
    step, (best, best_weights) = _load_newest(
        store, functools.partial(_load_checkpoint, store, learner), learner.device
    )
    return step, best, best_weights
