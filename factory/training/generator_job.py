"""`train-generator`: one training run for each w_app."""

import functools
from typing import Any

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.dataset import Dataset
from fpfactory.evaluation.train_test_overlap import build_training_lineage
from fpfactory.registry.catalog import StoredModel, open_model
from fpfactory.registry.lineage import Lineage
from fpfactory.storage import Store, open_output_store
from fpfactory.storage.records import RecipeLock
from fpfactory.training.cgan.learner import CganLearner
from fpfactory.training.generator.fit_settings import DEFAULT_INIT_MODEL
from fpfactory.training.generator.learner import GeneratorInputs
from fpfactory.training.generator.recipe import GeneratorRecipe
from fpfactory.training.launch import (
    check_same_network,
    create_draft_model_card,
    launch_training_runs,
    open_training_data,
)
from fpfactory.training.loop import TrainingRun
from fpfactory.training.ridge import legacy_runs
from fpfactory.training.ridge.learner import RidgeLearner
from fpfactory.training.stylegan2.learner import StyleGAN2Learner

_LEARNER_CLASSES: dict[str, Any] = {"cgan": CganLearner, "ridge": RidgeLearner, "stylegan2": StyleGAN2Learner}


def _open_init_model(recipe: GeneratorRecipe) -> StoredModel | None:
    if not recipe.init:
        return None
    legacy_runs.check_legacy_run_is_exported(recipe.init)
    return open_model(recipe.init, "generator")


def _find_stored_arch(stores: list[Store]) -> str | None:
    locks = (RecipeLock.load_if_exists(store, RecipeLock.KEY) for store in stores)
    return next((lock.recipe.get("arch") for lock in locks if lock), None)


def _build_lineage(inputs: list[Dataset | StoredModel], init: StoredModel | None) -> Lineage:
    """Build the lineage of a generator that trains on `inputs`, which include `init`.

    A fit takes only the networks of a bundled `ridge` or `cgan` model, so an audit need not search for that model's
    real prints. They move from `real` to `stored`, where they still count as training data.
    """
    lineage = build_training_lineage(inputs)
    if not (init and init.is_bundled and init.card.arch != "stylegan2"):
        return lineage
    real = Lineage.merge(artifact.lineage for artifact in inputs if artifact is not init).real
    return Lineage.merge([lineage.model_copy(update={"real": real}), Lineage(stored=init.lineage.real)])


def train_generator(recipe: GeneratorRecipe) -> list[StoredModel]:
    """Train a generator for each `recipe.w_app`, resuming from the checkpoints in `recipe.out`.

    Args:
        recipe: The data, the architecture and the training settings.

    Returns:
        The models, in the order of `recipe.w_app`.

    Raises:
        FactoryError: The settings do not fit the data, the initial model or the existing output; training diverged; or
            the run needs the `ridge` trainer of release 0.2.1.
    """
    output = open_output_store(recipe.out)
    run_weights = [
        (output.get_substore(name) if name else output, w_app) for name, w_app in recipe.get_sweep_weights().items()
    ]
    init = _open_init_model(recipe)
    recipe = recipe.resolve_arch(init.card.arch if init else _find_stored_arch([store for store, _ in run_weights]))
    if init and init.card.arch != recipe.arch:
        raise FactoryError(f"{init.name} is a {init.card.arch} model: give --arch {init.card.arch}")
    if recipe.arch == "stylegan2" and recipe.w_id and not (recipe.recognizer or recipe.stylegan2.plain):
        raise FactoryError(
            "stylegan2 needs a recognizer for its identity loss: give --recognizer (`recognizer` is bundled)"
        )
    datasets = open_training_data(recipe.data)
    recognizer = open_model(recipe.recognizer, "recognizer") if recipe.recognizer else None
    is_legacy = recipe.arch == "ridge" and any(legacy_runs.is_legacy_run(store) for store, _ in run_weights)

    learner_class = _LEARNER_CLASSES[recipe.arch]
    manifest = datasets[0].manifest
    if is_legacy:
        network_settings = {"size": manifest.width, "dpi": manifest.dpi}
    elif recipe.arch == "cgan":
        network_settings = CganLearner.resolve_network_settings(recipe, datasets)
    elif recipe.arch == "ridge":
        if init:
            legacy_runs.reject_legacy_init(init)
        elif not recipe.ridge.from_scratch:
            init = open_model(DEFAULT_INIT_MODEL, "generator")
        network_settings = RidgeLearner.resolve_network_settings(recipe, datasets)
    else:
        init_settings = init.card.settings if init else {}
        network_settings = StyleGAN2Learner.resolve_network_settings(recipe, manifest, init_settings)
        check_same_network(network_settings, init)

    inputs: list[Dataset | StoredModel] = [*datasets, *filter(None, [init, recognizer])]
    lineage = _build_lineage(inputs, init)
    runs = []
    for store, w_app in run_weights:
        run_recipe = recipe.model_copy(update={"w_app": [w_app]})
        settings = run_recipe.get_resume_settings()
        if is_legacy:
            del settings["ridge"]
        card = create_draft_model_card(
            "generator",
            recipe.arch,
            network_settings,
            settings,
            lineage,
            data=datasets,
            init=init,
            recognizer=recognizer,
        )
        learner_inputs = GeneratorInputs(run_recipe, network_settings, datasets, recognizer, init)
        runs.append(TrainingRun(store, run_recipe, card, functools.partial(learner_class, learner_inputs)))
    if is_legacy:
        return legacy_runs.export_legacy_runs([(run.store, run.card) for run in runs], recipe)
    return launch_training_runs(runs, inputs)
