"""Writes the weights of a training run as its model."""

import hashlib

from fpfactory.registry.catalog import MODEL_CARD_KEY, SUPERSEDED_MODELS_PREFIX, ModelCard, StoredModel, save_model
from fpfactory.storage import Store
from fpfactory.storage.records import get_library_versions
from fpfactory.training.checkpoints import BestSnapshot, serialize_tensors
from fpfactory.training.learner import NamedTensors


def _archive_current_model(store: Store) -> None:
    """Copy the model in `store`, if any, under `SUPERSEDED_MODELS_PREFIX`, since datasets may depend on it."""
    if card := ModelCard.load_if_exists(store, MODEL_CARD_KEY):
        archive = store.get_substore(f"{SUPERSEDED_MODELS_PREFIX}/{card.training['steps']:09d}/{store.name}")
        if ModelCard.load_if_exists(archive, MODEL_CARD_KEY) is None:
            StoredModel(store.name, card, store).copy_to(archive)


def export_trained_model(
    store: Store, draft_card: ModelCard, step_count: int, snapshot: BestSnapshot, weights: NamedTensors
) -> None:
    """Write a model, and archive the one that it replaces.

    Args:
        store: The run's output.
        draft_card: The result of `create_draft_model_card`.
        step_count: The number of steps that the run has taken.
        snapshot: The step and the metrics of `weights`.
        weights: The network's state dict.
    """
    content = serialize_tensors(weights)
    card = draft_card.model_copy(
        update={
            "weights_sha256": hashlib.sha256(content).hexdigest(),
            "training": draft_card.training | {"steps": step_count, "exported_step": snapshot.step},
            "metrics": snapshot.metrics,
            "libraries": get_library_versions(),
        }
    )
    _archive_current_model(store)
    save_model(store, card, content)
