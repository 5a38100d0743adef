"""The `enhance` command, and its implementation for datasets."""

import functools
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from fpfactory.cluster.session import connect_cluster
from fpfactory.core.errors import FactoryError
from fpfactory.dataset.build import DatasetBuilder
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.enhanced_truth import TRUTH_RESTRICTED_KEY, restrict_truth, should_restrict_truth
from fpfactory.dataset.manifest import MANIFEST_KEY, DatasetDescription, Manifest
from fpfactory.dataset.models import (
    build_manifest_model_fields,
    copy_bundled_model,
    list_user_model_stores,
    open_model_for_dataset,
)
from fpfactory.dataset.sample import BLANK_LABEL, Sample
from fpfactory.enhancement.directory import MAX_IN_PROCESS_IMAGE_COUNT, enhance_directory
from fpfactory.enhancement.recipe import EnhanceRecipe
from fpfactory.imaging.image_files import check_output_outside_source
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.registry.catalog import StoredModel, open_model
from fpfactory.registry.lineage import Lineage
from fpfactory.runtime.progress import FileOutputResult, log
from fpfactory.storage import Store, open_output_store, open_store
from fpfactory.storage.local import LocalStore

_MAX_IN_PROCESS_PIXEL_COUNT = MAX_IN_PROCESS_IMAGE_COUNT * 384**2  # at 500 dpi
_SIX_DIGITS_GLOB = "[0-9]" * 6
_DATASET_FILE_GLOBS = (f"shards/{_SIX_DIGITS_GLOB}.tar", f"layout/{_SIX_DIGITS_GLOB}.json")


class _EnhancedSampleSource:
    """Reads a range of identities from `parent`, and enhances their samples."""

    def __init__(
        self, parent: Dataset, model: StoredModel, keep_raw: bool, truth_restricted: bool, device: str
    ) -> None:
        from fpfactory.enhancement.enhancer import Enhancer  # imports torch, which the driver does not need

        self._parent = parent
        self._enhancer = Enhancer(model.load_network(), device)
        self._keep_raw = keep_raw
        self._truth_restricted = truth_restricted

    def __call__(self, identities: range) -> Iterator[Sample]:
        dpi = self._parent.manifest.dpi
        samples = self._enhancer.enhance_samples(self._parent.iter_identity_samples(identities), dpi, self._keep_raw)
        return (restrict_truth(sample, dpi) for sample in samples) if self._truth_restricted else samples


def _report_blank_images(dataset: Dataset) -> None:
    labels = dataset.table("key", BLANK_LABEL)
    if labels[BLANK_LABEL].type != pa.bool_():  # a version 1 enhancer sets no such label
        return
    if blank_keys := labels["key"].filter(labels[BLANK_LABEL]):
        log.info(
            f"No ridges found in {len(blank_keys):,} of {len(labels):,} images, first {blank_keys[0]}: "
            f"see the label '{BLANK_LABEL}'"
        )


def _describe_dataset(
    parent: Dataset, model: StoredModel, keep_raw: bool, truth_restricted: bool
) -> DatasetDescription:
    manifest = parent.manifest
    stored_recipe = {"job": "enhance", "parent": manifest.recipe_hash, "enhancer": model.hash, "keep_raw": keep_raw}
    if truth_restricted:
        stored_recipe[TRUTH_RESTRICTED_KEY] = True
    return manifest.derive_description(
        stored_recipe,
        **build_manifest_model_fields([model]),
        enhancer=model.name,
        license=manifest.license if model.is_bundled else "other",
        lineage=Lineage.merge([parent.lineage, model.lineage]),
    )


def _is_small_job(manifest: Manifest) -> bool:
    pixel_count = manifest.samples * manifest.frame.pixel_count * (REFERENCE_DPI / manifest.dpi) ** 2
    return pixel_count <= _MAX_IN_PROCESS_PIXEL_COUNT


def _enhance_dataset(parent: Dataset, output_store: Store, recipe: EnhanceRecipe) -> Dataset:
    manifest = parent.manifest
    model = open_model_for_dataset(recipe.model, "enhancer", output_store)
    if manifest.enhancer:
        raise FactoryError(f"{parent.store} is already enhanced, by {manifest.enhancer}: give the raw dataset")
    truth_restricted = manifest.truth and should_restrict_truth(output_store, manifest.identities)
    description = _describe_dataset(parent, model, recipe.keep_raw, truth_restricted)
    shard_identities = max(shard.identities for shard in manifest.shardlist)
    builder = DatasetBuilder(output_store, description, manifest.identities, shard_identities)
    if builder.missing_spans:
        worker_stores = [output_store, parent.store, *list_user_model_stores([model])]
        with connect_cluster(recipe, worker_stores, _is_small_job(manifest)) as cluster:
            builder.acquire_output()
            worker_model = copy_bundled_model(model, output_store)
            builder.write_missing_shards(
                cluster,
                functools.partial(
                    _EnhancedSampleSource, parent, worker_model, recipe.keep_raw, truth_restricted, cluster.device
                ),
                lambda identities: identities,
                lambda identities: round(len(identities) * manifest.samples / manifest.identities),
            )
    dataset = builder.publish_dataset()
    _report_blank_images(dataset)
    return dataset


def _is_dataset(directory: Path) -> bool:
    """Return whether `directory` is a dataset, even a damaged or unfinished one.

    Names alone do not decide it, since a directory of images may also hold a manifest.json or a layout/.
    """
    if any(any(directory.glob(pattern)) for pattern in _DATASET_FILE_GLOBS):
        return True
    manifest_path = directory / MANIFEST_KEY
    return manifest_path.is_file() and b'"recipe_hash"' in manifest_path.read_bytes()


def run_enhancement(recipe: EnhanceRecipe) -> Dataset | FileOutputResult:
    """Enhance the dataset or the directory of images at `recipe.source`.

    Args:
        recipe: the source, the model, the output and the compute resources.

    Returns:
        The enhanced dataset, or a summary of the files written for a directory.

    Raises:
        FactoryError: if the source is already enhanced or has an unusable image, or if `recipe.out` is inside it
            or holds another job's output.
    """
    source_store = open_store(recipe.source)
    output_store = open_output_store(recipe.out)
    check_output_outside_source(source_store, output_store)
    if isinstance(source_store, LocalStore) and not _is_dataset(source_store.path):
        return enhance_directory(source_store.path, output_store, open_model(recipe.model, "enhancer"), recipe)
    return _enhance_dataset(Dataset(source_store), output_store, recipe)
