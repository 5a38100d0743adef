"""The `train-enhancer` command."""

from typing import Any

from fpfactory.core.errors import FactoryError, import_extra
from fpfactory.dataset.dataset import Dataset
from fpfactory.generation.recipe import GeneratorShare
from fpfactory.models.enhancement.unet import UNET_VERSION
from fpfactory.registry.catalog import StoredModel, open_model
from fpfactory.registry.lineage import Lineage
from fpfactory.storage import open_output_store
from fpfactory.storage.records import RecipeLock
from fpfactory.training.enhancer.learner import EnhancerInputs
from fpfactory.training.enhancer.recipe import DEFAULT_GENERATORS, ENHANCER_NETWORK_KEYS, EnhancerRecipe
from fpfactory.training.generated_prints import GeneratedPrints
from fpfactory.training.launch import (
    check_same_network,
    create_draft_model_card,
    launch_training_runs,
    open_training_data,
    open_validation_data,
)
from fpfactory.training.loop import TrainingRun

_IMPRESSIONS_PER_FINGER = 2


def _open_paired_data(locations: list[str]) -> list[Dataset]:
    """Open the datasets, which must hold raw images with ground truth."""
    datasets = open_training_data(locations) if locations else []
    for dataset in datasets:
        if not dataset.manifest.truth:
            raise FactoryError(f"{dataset.store} has no truth to serve as a target: generate it with --truth")
        if dataset.manifest.enhancer:
            raise FactoryError(f"{dataset.store} is already enhanced: generate it without --enhance")
    return datasets


def _apply_inherited_settings(recipe: EnhancerRecipe, inherited: dict[str, Any]) -> EnhancerRecipe:
    """Return `recipe` with the network and `fingers` from `inherited`, unless the recipe sets them explicitly."""
    unset_keys = ({*ENHANCER_NETWORK_KEYS, "fingers"} & inherited.keys()) - recipe.model_fields_set
    return recipe.model_copy(update={key: inherited[key] for key in unset_keys})


def _resolve_generated_prints(recipe: EnhancerRecipe) -> GeneratedPrints:
    generators = recipe.generators or [GeneratorShare(model=name) for name in DEFAULT_GENERATORS]
    recipe = recipe.model_copy(update={"generators": generators, "identities": recipe.identities or recipe.fingers})
    generated = GeneratedPrints.from_recipe(recipe, _IMPRESSIONS_PER_FINGER)
    if not generated.plan.rendering.truth:
        raise FactoryError("a stylegan2 model has no truth to serve as a target: use `cgan`, `ridge` or `procedural`")
    return generated


def train_enhancer(recipe: EnhancerRecipe) -> StoredModel:
    """Train a Finger-UNet, or resume the run at `recipe.out`.

    Args:
        recipe: the data or generators, the network and the optimizer settings.

    Returns:
        The exported model.

    Raises:
        FactoryError: the data, the initial model and the settings are incompatible, or `recipe.out` holds another run.
    """
    store = open_output_store(recipe.out)
    datasets = _open_paired_data(recipe.data)
    initial_model = open_model(recipe.init, "enhancer") if recipe.init else None
    lock = RecipeLock.load_if_exists(store, RecipeLock.KEY)
    locked_settings = lock.recipe if lock and lock.recipe.get("job") == "train-enhancer" else {}
    inherited = locked_settings or (initial_model.card.settings if initial_model else {"version": UNET_VERSION})
    recipe = _apply_inherited_settings(recipe, inherited)
    network_settings = recipe.model_dump(include=ENHANCER_NETWORK_KEYS)
    if "version" in inherited:
        network_settings["version"] = inherited["version"]
    check_same_network(network_settings, initial_model)
    stride = 2 ** len(recipe.widths)
    if "version" in network_settings and recipe.crop % stride:
        raise FactoryError(
            f"{len(recipe.widths)} widths need a crop that is a multiple of {stride}: change `widths` or `crop`"
        )

    generated = None if datasets else _resolve_generated_prints(recipe)
    generators = list(generated.plan.generators) if generated else []
    inputs: list[Dataset | StoredModel] = [*datasets, *generators, *filter(None, [initial_model])]
    lineage = Lineage.merge([*(source.lineage for source in inputs), generated.lineage if generated else Lineage()])
    validation, lineage = open_validation_data(recipe.validation, lineage)
    if validation:
        import_extra("nbis", "nbis")
        inputs.append(validation)
    card = create_draft_model_card(
        "enhancer",
        "finger-unet",
        network_settings,
        recipe.get_resume_settings() | network_settings | (generated.get_resume_settings() if generated else {}),
        lineage,
        data=datasets,
        generators=generators,
        init=initial_model,
        validation=validation,
    )
    # A run up to release 0.3.0 records no plan, and the hashes of generators that have since been replaced.
    if locked_settings and generated and "synthesis" not in locked_settings:
        card.training = {key: card.training[key] for key in locked_settings}
        card.training["generators"] = locked_settings["generators"]
    learner_inputs = EnhancerInputs(recipe, network_settings, generated or datasets, validation, initial_model)
    return launch_training_runs([TrainingRun(store, recipe, card, learner_inputs)], inputs)[0]
