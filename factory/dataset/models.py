"""A dataset's models. Bundled ones are copied into it. A user's may contain real prints, so they never are."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from fpfactory.core.errors import FactoryError
from fpfactory.registry.catalog import (
    MODEL_CARD_KEY,
    SUPERSEDED_MODELS_PREFIX,
    ModelCard,
    ModelKind,
    StoredModel,
    list_bundled_model_names,
    open_model,
)
from fpfactory.storage import Store, open_store

if TYPE_CHECKING:  # it imports pyarrow, which would slow the import of `Synthesizer`
    from fpfactory.dataset.dataset import Dataset


def get_model_copy_key(name: str) -> str:
    """Return the directory, inside a dataset, of its copy of the bundled model `name`."""
    return f"models/{name}"


def open_model_for_dataset(location: str, kind: ModelKind, output_store: Store) -> StoredModel:
    """Open a model. A dataset's copy overrides the bundled one, so the dataset can be finished after an upgrade.

    Args:
        location: a bundled model's name, a path or a URI.
        kind: the required kind of model.
        output_store: the dataset that is being written.

    Returns:
        The model.

    Raises:
        FactoryError: if `location` holds no model of `kind`.
    """
    if location in list_bundled_model_names():
        copy_store = output_store.get_substore(get_model_copy_key(location))
        if ModelCard.load_if_exists(copy_store, MODEL_CARD_KEY):
            return dataclasses.replace(open_model(copy_store, kind), is_bundled=True)
    return open_model(location, kind)


def copy_bundled_model(model: StoredModel, output_store: Store) -> StoredModel:
    """Return the copy of a bundled `model` in `output_store`, created if needed. Any other is returned unchanged."""
    if not model.is_bundled:
        return model
    copy_store = output_store.get_substore(get_model_copy_key(model.name))
    if ModelCard.load_if_exists(copy_store, MODEL_CARD_KEY) is None:
        model.copy_to(copy_store)
    return dataclasses.replace(model, store=copy_store)


def list_user_model_stores(models: Iterable[StoredModel]) -> list[Store]:
    """Return the stores of the `models` that are not bundled, which every worker must be able to read."""
    return [model.store for model in models if model.store and not model.is_bundled]


def build_manifest_model_fields(models: list[StoredModel]) -> dict[str, Any]:
    """Return the manifest's `models` and `model_sources` fields."""
    return {
        "models": {model.name: model.hash for model in models},
        "model_sources": {
            model.name: get_model_copy_key(model.name) if model.is_bundled else model.store.uri
            for model in models
            if model.store
        },
    }


def open_recorded_model(dataset: Dataset, name: str, kind: ModelKind) -> StoredModel:
    """Open the version of a model that `dataset` was made with, even if further training has superseded it.

    Args:
        dataset: the dataset.
        name: a key of `dataset.manifest.models`.
        kind: the required kind of model.

    Returns:
        The model whose hash the manifest records.

    Raises:
        FactoryError: if no version at the recorded location has that hash.
    """
    source = dataset.manifest.model_sources[name]
    store = dataset.store.get_substore(source) if source == get_model_copy_key(name) else open_store(source)
    superseded_stores = [
        store.get_substore(key.removesuffix(f"/{MODEL_CARD_KEY}"))
        for key in store.list_file_sizes(SUPERSEDED_MODELS_PREFIX)
        if key.endswith(MODEL_CARD_KEY)
    ]
    for candidate_store in (store, *superseded_stores):
        model = open_model(candidate_store, kind)
        if model.hash == dataset.manifest.models[name]:
            return dataclasses.replace(model, name=name)
    raise FactoryError(f"{source} is no longer the model that made {dataset.store}: restore the original model")
