"""Regenerating the damaged shards of a generated dataset from what its manifest records."""

from fpfactory.config.recipes import ComputeConfig
from fpfactory.dataset.build import DatasetBuilder
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.models import open_recorded_model
from fpfactory.generation.job import finish_dataset
from fpfactory.generation.plan import GenerationPlan, parse_stored_recipe
from fpfactory.generation.rendering_versions import check_rendering_version
from fpfactory.registry.catalog import create_procedural_model


def load_generation_plan(dataset: Dataset) -> GenerationPlan:
    """Rebuild the plan of a published dataset, without writing anything.

    Args:
        dataset: a dataset that `generate` made.

    Returns:
        The plan, with the exact models that the manifest records.

    Raises:
        FactoryError: if a model is missing or has changed, or if this release cannot render the dataset's version.
    """
    manifest = dataset.manifest
    generators = [
        open_recorded_model(dataset, entry["name"], "generator")
        if entry["name"] in manifest.model_sources
        else create_procedural_model(manifest.recipe["size"])
        for entry in manifest.recipe["generators"]
    ]
    enhancer = open_recorded_model(dataset, manifest.enhancer, "enhancer") if manifest.enhancer else None
    plan = parse_stored_recipe(manifest.recipe, generators, enhancer)
    check_rendering_version(plan.rendering.version, generators)
    return plan


def regenerate_missing_shards(dataset: Dataset, plan: GenerationPlan, compute: ComputeConfig) -> Dataset:
    """Render the shards of `dataset` that are missing or marked as damaged.

    Args:
        dataset: the dataset to repair.
        plan: the result of `load_generation_plan`.
        compute: the resources to render on.

    Returns:
        The repaired dataset.
    """
    description = dataset.manifest.to_description(recipe=plan.to_stored_recipe())
    builder = DatasetBuilder(dataset.store, description, dataset.manifest.identities, 1)  # the stored layout applies
    return finish_dataset(plan, builder, compute)
