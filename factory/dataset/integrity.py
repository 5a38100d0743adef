"""Verification and repair of a dataset's metadata files and model copies."""

from collections.abc import Callable
from typing import NamedTuple

from fpfactory.core.errors import CorruptFileError, MissingFileError
from fpfactory.dataset import card
from fpfactory.dataset.croissant import CROISSANT_KEY, is_croissant_current, render_croissant
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.manifest import MANIFEST_KEY, Manifest, get_revision_key, publish_manifest
from fpfactory.dataset.models import get_model_copy_key
from fpfactory.dataset.preview import PREVIEW_KEY, render_preview
from fpfactory.registry.catalog import BUNDLED_MODELS_DIRECTORY, MODEL_CARD_KEY, ModelCard, StoredModel
from fpfactory.storage import Store, open_store
from fpfactory.storage.records import RecipeLock


class IntegrityFault(NamedTuple):
    """A missing or corrupt file or model directory, and the function that restores it."""

    key: str
    repair: Callable[[], object]


def write_card_and_croissant(store: Store, manifest: Manifest) -> None:
    """Overwrite README.md and croissant.json with those of `manifest`."""
    store.write(card.DATASET_CARD_KEY, card.render_dataset_card(manifest))
    store.write(CROISSANT_KEY, render_croissant(manifest))


def write_preview(dataset: Dataset) -> None:
    """Write preview.png, unless `dataset` is real: a preview would disclose real prints."""
    if dataset.manifest.kind == "synthetic":
        dataset.store.write(PREVIEW_KEY, render_preview(dataset))


def _run_check(check: Callable[[], bool]) -> bool:
    """Return `check()`, or False if it reads a missing or corrupt file."""
    try:
        return check()
    except MissingFileError, CorruptFileError:
        return False


def _is_model_intact(store: Store, sha256: str) -> bool:
    model = StoredModel(store.name, ModelCard.load(store, MODEL_CARD_KEY), store)
    return model.hash == sha256 and bool(model.read_weights())


def _find_model_fault(dataset: Dataset, name: str) -> IntegrityFault | None:
    copy_store = dataset.store.get_substore(get_model_copy_key(name))
    sha256 = dataset.manifest.models[name]
    if _run_check(lambda: _is_model_intact(copy_store, sha256)):
        return None

    def restore_model() -> None:
        bundled_store = open_store(BUNDLED_MODELS_DIRECTORY).get_substore(name)
        if not _run_check(lambda: _is_model_intact(bundled_store, sha256)):
            raise CorruptFileError(
                f"{copy_store} is damaged, and this release bundles another {name}: copy it from a backup"
            )
        StoredModel(name, ModelCard.load(bundled_store, MODEL_CARD_KEY), bundled_store).copy_to(copy_store)

    return IntegrityFault(get_model_copy_key(name), restore_model)


def _is_recipe_intact(store: Store, expected_hash: str) -> bool:
    stored_lock = RecipeLock.load(store, RecipeLock.KEY)
    return stored_lock.hash == expected_hash == RecipeLock.from_recipe(stored_lock.recipe).hash


def _is_manifest_intact(store: Store, manifest: Manifest) -> bool:
    """Compare the bytes with the revision's if it exists, because parsing ignores a corrupt key as an unknown one."""
    revision_key = get_revision_key(manifest.revision)
    has_revision = Manifest.load_if_exists(store, revision_key) is not None
    if has_revision and store.read(revision_key) != store.read(MANIFEST_KEY):
        return False
    return Manifest.load(store, MANIFEST_KEY) == manifest


def find_integrity_faults(dataset: Dataset) -> list[IntegrityFault]:
    """Check the recipe, revision, manifest, card, Croissant file and model copies of `dataset`.

    A user's models are stored outside the dataset, so they are not checked.

    Args:
        dataset: opened with the manifest that the files must match.

    Returns:
        The faults, in the order in which they must be repaired.
    """
    store = dataset.store
    manifest = dataset.manifest
    recipe_lock = RecipeLock.from_recipe(manifest.recipe)
    revision_key = get_revision_key(manifest.revision)
    checks_and_repairs: dict[str, tuple[Callable[[], bool], Callable[[], object]]] = {
        RecipeLock.KEY: (
            lambda: _is_recipe_intact(store, recipe_lock.hash),
            lambda: store.write(RecipeLock.KEY, recipe_lock.encode()),
        ),
        revision_key: (  # a copy of a dataset may omit the revisions
            lambda: Manifest.load_if_exists(store, revision_key) in (None, manifest),
            lambda: store.write(revision_key, store.read(MANIFEST_KEY)),
        ),
        MANIFEST_KEY: (lambda: _is_manifest_intact(store, manifest), lambda: publish_manifest(store, manifest)),
        card.DATASET_CARD_KEY: (
            lambda: card.is_card_current(store, manifest, set(store.list_file_sizes("shards"))),
            lambda: write_card_and_croissant(store, manifest),
        ),
        CROISSANT_KEY: (
            lambda: is_croissant_current(store.read(CROISSANT_KEY), manifest),
            lambda: write_card_and_croissant(store, manifest),
        ),
    }
    faults = [
        IntegrityFault(key, repair) for key, (check, repair) in checks_and_repairs.items() if not _run_check(check)
    ]
    copied_model_names = [name for name, source in manifest.model_sources.items() if source == get_model_copy_key(name)]
    model_faults = [_find_model_fault(dataset, name) for name in copied_model_names]
    return faults + [fault for fault in model_faults if fault]
