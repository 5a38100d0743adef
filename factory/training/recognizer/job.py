"""The `train-recognizer` command."""

from typing import Any

from fpfactory.core.errors import FactoryError, format_name_suggestion
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.models import open_recorded_model
from fpfactory.evaluation.train_test_overlap import build_training_lineage, locate_training_data
from fpfactory.matching.preprocessing import check_enhancer_compatibility
from fpfactory.models.recognition.backbones import NARROW_BACKBONE, list_backbone_names
from fpfactory.models.recognition.steered_designs import DENSE_BACKBONE, STEERED_BACKBONE, STEERED_DESIGNS
from fpfactory.registry.catalog import FAST_RECOGNIZER_NAME, StoredModel, open_model
from fpfactory.registry.lineage import Lineage
from fpfactory.storage import Store, open_output_store
from fpfactory.storage.records import RecipeLock
from fpfactory.training.generated_prints import GeneratedPrints
from fpfactory.training.launch import (
    check_same_network,
    create_draft_model_card,
    launch_training_runs,
    open_training_data,
    open_validation_data,
)
from fpfactory.training.loop import TrainingRun
from fpfactory.training.recognizer.learner import RecognizerInputs
from fpfactory.training.recognizer.recipe import CROP_KEYS, RECOGNIZER_NETWORK_KEYS, RecognizerRecipe

# Without truth, a trained model of the same backbone supplies the maps and the correspondences.
_BUNDLED_TEACHERS = {DENSE_BACKBONE: "recognizer", STEERED_BACKBONE: FAST_RECOGNIZER_NAME}


def _check_backbone(name: str) -> None:
    if name in (NARROW_BACKBONE, *STEERED_DESIGNS):
        return
    backbone_names = list_backbone_names()
    if name not in backbone_names:
        raise FactoryError(f"unknown backbone '{name}': {format_name_suggestion(name, backbone_names)}")


def _open_enhancer(datasets: list[Dataset], initial_model: StoredModel | None) -> StoredModel | None:
    """Return the enhancer of the training data, which must also be that of `initial_model`."""
    manifest = datasets[0].manifest if datasets else None
    if initial_model and initial_model.card.training.get("enhancer") != (manifest and manifest.enhancer_hash):
        source = datasets[0].store if datasets else "the generators' output"
        raise FactoryError(
            f"{initial_model.name} trained on prints that were not enhanced as {source} is: "
            "give data with the model's enhancement"
        )
    return open_recorded_model(datasets[0], manifest.enhancer, "enhancer") if manifest and manifest.enhancer else None


def _get_inherited_settings(store: Store, initial_model: StoredModel | None) -> dict[str, Any]:
    """Return the network of `initial_model`, or else that of the run in `store`, whose defaults may be older."""
    if initial_model:
        return initial_model.card.settings
    lock = RecipeLock.load_if_exists(store, RecipeLock.KEY)
    return {key: value for key, value in (lock.recipe if lock else {}).items() if key in RECOGNIZER_NETWORK_KEYS}


def train_recognizer(recipe: RecognizerRecipe) -> StoredModel:
    """Train a recognizer, or resume the run at `recipe.out`.

    Args:
        recipe: the data or generators, the network and the optimizer settings.

    Returns:
        The exported model.

    Raises:
        FactoryError: the data, the initial model and the settings are incompatible, or `recipe.out` holds another run.
    """
    store = open_output_store(recipe.out)
    if not (recipe.data or recipe.generators):
        raise FactoryError("there is nothing to train on: give --data, or --generator to render fingers in training")
    datasets = open_training_data(recipe.data) if recipe.data else []
    generated = None if datasets else GeneratedPrints.from_recipe(recipe, recipe.together)
    if datasets and sum(dataset.manifest.identities for dataset in datasets) < 2:
        raise FactoryError("a recognizer needs at least two fingers to distinguish: give more data")
    initial_model = open_model(recipe.init, "recognizer") if recipe.init else None
    enhancer = _open_enhancer(datasets, initial_model)

    has_truth = generated.plan.rendering.truth if generated else all(dataset.manifest.truth for dataset in datasets)
    network_settings = recipe.resolve_network_settings(_get_inherited_settings(store, initial_model), has_truth)
    backbone = network_settings["backbone"]
    if backbone in STEERED_DESIGNS and initial_model:
        recipe = recipe.with_fine_tuning_defaults()
    if enhancer:
        network_settings["enhancer"] = enhancer.card.settings
    _check_backbone(backbone)
    shortlist = open_model(recipe.shortlist, "recognizer") if recipe.shortlist else None
    if shortlist:
        if backbone != DENSE_BACKBONE or enhancer or "enhancer" in shortlist.card.settings:
            raise FactoryError("shortlist needs the `dense` backbone, and no enhancer in either model: leave it out")
        network_settings["shortlist"] = shortlist.card.settings
    check_same_network(network_settings, initial_model)
    if backbone == DENSE_BACKBONE and network_settings["reduction"] != 1:
        raise FactoryError("`dense` works at 500 dpi: leave out reduction, or choose --backbone steered")
    teacher = None
    if backbone in STEERED_DESIGNS and not has_truth:
        teacher = initial_model or open_model(_BUNDLED_TEACHERS[backbone], "recognizer")
    uses_crops = backbone == DENSE_BACKBONE and has_truth
    if generated and recipe.together < 2 and (backbone in STEERED_DESIGNS or not recipe.identities):
        raise FactoryError("this run learns only from pairs of impressions: give --together 2 or more")

    models = [
        *(generated.plan.generators if generated else []),
        *filter(None, [initial_model, enhancer, teacher, shortlist]),
    ]
    inputs: list[Dataset | StoredModel] = [*datasets, *models]
    lineage = Lineage.merge([build_training_lineage(inputs), generated.lineage if generated else Lineage()])
    validation, lineage = open_validation_data(recipe.validation, lineage)
    if validation:
        check_enhancer_compatibility(enhancer.hash if enhancer else None, validation)
        inputs.append(validation)
    resume_settings = recipe.get_resume_settings() | network_settings
    resume_settings |= recipe.model_dump(include=CROP_KEYS) if uses_crops else {}
    resume_settings |= generated.get_resume_settings() if generated else {}
    resume_settings |= {"shortlist_model": shortlist.hash} if shortlist else {}
    card = create_draft_model_card(
        "recognizer",
        "recognizer",
        network_settings,
        resume_settings,
        lineage,
        data=datasets,
        init=initial_model,
        enhancer=enhancer,
        validation=validation,
    )
    card.training_data = locate_training_data(datasets, initial_model)
    learner_inputs = RecognizerInputs(
        recipe,
        network_settings,
        generated or datasets,
        validation,
        initial_model,
        enhancer,
        teacher,
        shortlist,
        uses_crops,
    )
    min_worker_batch_size = 2 * (recipe.crops_per_print if uses_crops else 1)
    return launch_training_runs([TrainingRun(store, recipe, card, learner_inputs)], inputs, min_worker_batch_size)[0]
