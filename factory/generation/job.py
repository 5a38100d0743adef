"""The `generate` command: each Ray Data worker runs a `Synthesizer` and writes shards."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

from fpfactory.cluster.session import connect_cluster
from fpfactory.config.recipes import ComputeConfig
from fpfactory.core.errors import FactoryError
from fpfactory.dataset.build import MAX_SHARD_IMAGES, MAX_SHARD_PIXELS, DatasetBuilder, compute_default_shard_identities
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.manifest import DatasetDescription
from fpfactory.dataset.models import build_manifest_model_fields, copy_bundled_model, list_user_model_stores
from fpfactory.dataset.sample import Sample
from fpfactory.generation.generator_cards import is_master_based
from fpfactory.generation.plan import GenerationPlan, resolve_generation_plan
from fpfactory.generation.recipe import GenerateRecipe
from fpfactory.registry.lineage import Lineage
from fpfactory.storage import open_output_store

_REFERENCE_PIXEL_COUNT = 384**2
_MAX_IN_PROCESS_IMAGE_COUNT = 600  # of the reference size; they take one core a few seconds
_MASTER_COST_IN_IMAGES = 5  # the time to generate one master print


def _describe_dataset(plan: GenerationPlan) -> DatasetDescription:
    return DatasetDescription(
        kind="synthetic",
        width=plan.frame.width,
        height=plan.frame.height,
        dpi=plan.rendering.dpi,
        recipe=plan.to_stored_recipe(),
        truth=plan.rendering.truth,
        license="other" if list_user_model_stores(plan.all_models) else "mit",
        **build_manifest_model_fields(plan.all_models),
        enhancer=plan.enhancer.name if plan.enhancer else None,
        fingers=sorted({f"{space}/{plan.seed}" for space in plan.finger_spaces}),
        lineage=Lineage.merge(model.lineage for model in plan.all_models),
    )


def create_sample_source(plan: GenerationPlan, device: str) -> Callable[[range], Iterator[Sample]]:
    """Return a function that renders the samples of a range of identities on `device`."""
    from fpfactory.generation.synthesizer import Synthesizer  # imports torch, which the driver does not need

    return Synthesizer.from_plan(plan, device).fingers


def _compute_max_shard_identities(plan: GenerationPlan) -> int:
    images_per_sample = 1 + plan.keep_raw + 2 * plan.rendering.truth  # the mask and orientation are negligible
    max_sample_count = min(MAX_SHARD_IMAGES, MAX_SHARD_PIXELS // (plan.frame.pixel_count * images_per_sample))
    return max_sample_count // plan.impressions


def prepare_generation(recipe: GenerateRecipe) -> tuple[GenerationPlan, DatasetBuilder]:
    """Resolve and validate `recipe`, without starting Ray or writing anything.

    Returns:
        The plan, and the builder of the dataset at `recipe.out`.

    Raises:
        FactoryError: if the recipe is invalid or conflicts with what `recipe.out` holds.
    """
    output_store = open_output_store(recipe.out)
    plan = resolve_generation_plan(recipe, output_store)
    reference_images_per_finger = plan.impressions * max(1, plan.frame.pixel_count / _REFERENCE_PIXEL_COUNT)
    default_shard_identities = compute_default_shard_identities(recipe.identities, reference_images_per_finger)
    shard_identities = recipe.shard_identities or default_shard_identities
    max_shard_identities = _compute_max_shard_identities(plan)
    if min(shard_identities, recipe.identities) > max_shard_identities:
        raise FactoryError(f"a shard holds at most {max_shard_identities:,} such fingers: lower --shard-identities")
    adjustment_limit = None if recipe.shard_identities else max_shard_identities  # only the default may be raised
    description = _describe_dataset(plan)
    return plan, DatasetBuilder(output_store, description, recipe.identities, shard_identities, adjustment_limit)


def _is_small_job(plan: GenerationPlan, builder: DatasetBuilder) -> bool:
    """Return whether the missing shards take less time to render than Ray takes to start."""
    if plan.enhancer or not all(map(is_master_based, plan.generators)):
        return False
    finger_count = sum(len(span.identities) for span in builder.missing_spans)
    image_cost = max(1, plan.raster_pixel_count / _REFERENCE_PIXEL_COUNT)
    return finger_count * (plan.impressions * image_cost + _MASTER_COST_IN_IMAGES) <= _MAX_IN_PROCESS_IMAGE_COUNT


def finish_dataset(plan: GenerationPlan, builder: DatasetBuilder, compute: ComputeConfig) -> Dataset:
    """Render the shards that `builder` lacks on the resources in `compute`, and publish the dataset."""
    output_store = builder.store
    if builder.missing_spans:
        worker_stores = [output_store, *list_user_model_stores(plan.all_models)]
        with connect_cluster(compute, worker_stores, _is_small_job(plan, builder)) as cluster:
            builder.acquire_output()
            worker_plan = dataclasses.replace(
                plan,
                generators=tuple(copy_bundled_model(model, output_store) for model in plan.generators),
                enhancer=plan.enhancer and copy_bundled_model(plan.enhancer, output_store),
            )
            builder.write_missing_shards(
                cluster,
                functools.partial(create_sample_source, worker_plan, cluster.device),
                lambda identities: identities,
                lambda identities: len(identities) * plan.impressions,
            )
    return builder.publish_dataset()


def generate_dataset(recipe: GenerateRecipe) -> Dataset:
    """Generate, resume or grow the dataset at `recipe.out`.

    Args:
        recipe: the settings, the number of identities and the compute resources.

    Returns:
        The published dataset.

    Raises:
        FactoryError: if the recipe is invalid or conflicts with what `recipe.out` holds, or if a model fails.
    """
    plan, builder = prepare_generation(recipe)
    return finish_dataset(plan, builder, recipe)
