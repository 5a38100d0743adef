"""Runs of the adversarial `ridge` trainer of release 0.2.1. They export their checkpoints, but train no further."""

from fpfactory.core.errors import FactoryError
from fpfactory.registry.catalog import MODEL_CARD_KEY, ModelCard, StoredModel, list_bundled_model_names, open_model
from fpfactory.runtime.progress import log
from fpfactory.storage import Store, open_store
from fpfactory.storage.records import RecipeLock
from fpfactory.training import checkpoints
from fpfactory.training.generator.recipe import GeneratorRecipe
from fpfactory.training.model_export import export_trained_model

_LAST_RELEASE = "release 0.3.0 (commit be49620)"  # that has the trainer
_LEGACY_DEFAULT_STEPS = 2000


def is_legacy_run(store: Store) -> bool:
    """Return whether `store` holds a `ridge` run whose recipe has no `ridge` settings, as in release 0.2.1."""
    lock = RecipeLock.load_if_exists(store, RecipeLock.KEY)
    return lock is not None and lock.recipe.get("arch") == "ridge" and "ridge" not in lock.recipe


def check_legacy_run_is_exported(location: str) -> None:
    """Raise a FactoryError that says how to get the model, if `location` is a legacy run without one."""
    if location in list_bundled_model_names():
        return
    store = open_store(location)
    if ModelCard.load_if_exists(store, MODEL_CARD_KEY) is None and is_legacy_run(store):
        raise FactoryError(
            f"{store} is an unfinished ridge run in the format of release 0.2.1: run its train-generator command again "
            f"to export its checkpoint as a model, or use {_LAST_RELEASE} to train it further"
        )


def reject_legacy_init(init: StoredModel) -> None:
    """Raise a FactoryError if the `ridge` model `init` has the legacy network, which shares no weight with today's."""
    if "sensors" not in init.card.settings:
        raise FactoryError(
            f"{init.store} has the ridge network of release 0.2.1, which still generates but no longer trains: "
            f"omit --init to fit a new model, or use {_LAST_RELEASE} to fine-tune it"
        )


def _export_checkpoint(store: Store, draft_card: ModelCard) -> int:
    """Export the averaged weights of a checkpoint that is newer than the model. Return the model's step, or 0."""
    card = ModelCard.load_if_exists(store, MODEL_CARD_KEY)
    model_step = card.training["steps"] if card else 0
    if checkpoints.get_last_checkpoint_step(store) <= model_step:
        return model_step
    step, state = checkpoints.read_newest_replicated_state(store)
    if step <= model_step:
        return model_step
    snapshot = checkpoints.BestSnapshot(step=step, error=None, metrics={})
    export_trained_model(store, draft_card, step, snapshot, checkpoints.select_component("average", state))
    log.info(f"Exported the averaged weights of step {step:,} to {store}. Only {_LAST_RELEASE} can train it further")
    return step


def export_legacy_runs(runs: list[tuple[Store, ModelCard]], recipe: GeneratorRecipe) -> list[StoredModel]:
    """Export each run's newest checkpoint as its model, unless that is up to date. Checkpoints are not modified.

    Args:
        runs: The store and the draft model card of each run of a sweep.
        recipe: The requested training.

    Returns:
        The model of each run.

    Raises:
        FactoryError: A run has other settings than its card, or, after all exports, is not at the requested step.
    """
    for store, card in runs:
        RecipeLock.from_recipe(card.training).check_store(store)
    requested_step = recipe.steps if "steps" in recipe.model_fields_set else _LEGACY_DEFAULT_STEPS
    model_steps = [_export_checkpoint(store, card) for store, card in runs]
    for (store, _), step in zip(runs, model_steps, strict=True):
        if step > requested_step:
            raise FactoryError(f"{store} has already reached step {step:,}: give --steps {step}, or another --out")
        if step < requested_step:
            status = f"holds a usable model of step {step:,}" if step else "has no checkpoint"
            raise FactoryError(
                f"{store} {status}, but this release cannot train a ridge run in the format of release 0.2.1 to step "
                f"{requested_step:,}: use {_LAST_RELEASE}, or fit a new model in another --out"
            )
    return [open_model(store, "generator") for store, _ in runs]
