"""Pipeline hooks for `train-recognizer`."""

from pathlib import PurePosixPath

from fpfactory.config.stage_interface import TrainingSummary
from fpfactory.dataset.dataset import Dataset
from fpfactory.generation.stage_hooks import GeneratorShareStageHooks
from fpfactory.training.recognizer.recipe import RecognizerRecipe


def _describe_dataset(dataset: Dataset) -> str:
    generator_names = []
    if dataset.manifest.kind != "real":
        generator_names = dataset.table("generator")["generator"].unique().to_pylist()
    origin = " + ".join(sorted(generator_names)) or "ingested prints"
    return f"{origin}, enhanced" if dataset.manifest.enhancer else origin


class RecognizerStageHooks(GeneratorShareStageHooks):
    """Adds the training data to the pipeline's report, which plots accuracy against its size."""

    def describe_training(self, recipe: RecognizerRecipe) -> TrainingSummary:
        if recipe.generators:
            names = " + ".join(PurePosixPath(entry.model).name for entry in recipe.generators)
            finger_count = recipe.identities or recipe.steps * recipe.batch // recipe.together
            return TrainingSummary(
                data=names, identities=finger_count, steps=recipe.steps, fine_tuned=bool(recipe.init)
            )
        datasets = [Dataset(location) for location in recipe.data]
        return TrainingSummary(
            data=" and ".join(map(_describe_dataset, datasets)),
            identities=sum(dataset.manifest.identities for dataset in datasets),
            steps=recipe.steps,
            fine_tuned=bool(recipe.init),
        )
