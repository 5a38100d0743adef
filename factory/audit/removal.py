"""Copies a dataset without some of its fingers."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fpfactory.cluster.session import connect_cluster
from fpfactory.config.recipes import ComputeConfig
from fpfactory.core.errors import FactoryError
from fpfactory.dataset.build import DatasetBuilder
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.manifest import DatasetDescription
from fpfactory.dataset.sample import Sample
from fpfactory.registry.lineage import SaltedImageHashes
from fpfactory.storage import Store
from fpfactory.storage.records import hash_json


@dataclass(frozen=True)
class _FingerCopier:
    """A worker that yields the samples of some fingers of `parent`, renumbered consecutively."""

    parent: Dataset

    def __call__(self, task: tuple[int, np.ndarray]) -> Iterator[Sample]:
        first_identity, parent_identities = task
        new_identities = {old: new for new, old in enumerate(parent_identities.tolist(), first_identity)}
        for sample in self.parent.iter_identity_samples(range(parent_identities[0], parent_identities[-1] + 1)):
            if sample.identity in new_identities:
                yield sample.with_labels(identity=new_identities[sample.identity])


def _describe_copy(
    parent: Dataset, retained_identities: np.ndarray, removed_identities: list[int]
) -> DatasetDescription:
    """Describe the copy. Its recipe's job is not `generate`, so neither repair nor growth restores a removed finger."""
    lineage = parent.lineage
    if parent.manifest.kind == "real":
        source_hashes = parent.read_source_hashes()
        is_retained = np.isin(parent.table("identity")["identity"], retained_identities)
        parent_hashes = SaltedImageHashes.from_pixel_hashes(source_hashes)
        retained_hashes = SaltedImageHashes.from_pixel_hashes(np.array(source_hashes)[is_retained].tolist())
        lineage.real = [retained_hashes if hashes == parent_hashes else hashes for hashes in lineage.real]
    recipe = {
        "job": "audit",
        "parent": parent.manifest.recipe_hash,
        "parent_identities": parent.manifest.identities,
        "removed": len(removed_identities),
        "removed_sha256": hash_json(removed_identities),
    }
    return parent.manifest.derive_description(recipe, lineage=lineage)


def remove_fingers(
    parent: Dataset, removed_identities: set[int], output_store: Store, compute: ComputeConfig
) -> Dataset:
    """Write a copy of a dataset without some fingers, or resume writing it.

    Args:
        parent: The dataset to copy, which is not modified.
        removed_identities: The fingers to omit.
        output_store: The location of the copy.
        compute: The workers. No GPU is used.

    Returns:
        The copy, whose identities are consecutive from 0.

    Raises:
        FactoryError: No finger remains, or `output_store` holds other files.
    """
    manifest = parent.manifest
    retained_identities = np.setdiff1d(np.arange(manifest.identities), list(removed_identities))
    if not len(retained_identities):
        raise FactoryError(f"every finger of {parent.store} is flagged, so there is no clean dataset to write")
    description = _describe_copy(parent, retained_identities, sorted(removed_identities))
    identities_per_shard = max(shard.identities for shard in manifest.shardlist)
    builder = DatasetBuilder(output_store, description, len(retained_identities), identities_per_shard)
    if builder.missing_spans:
        with connect_cluster(compute.model_copy(update={"gpus": 0}), [output_store, parent.store]) as cluster:
            builder.acquire_output()
            for key in parent.store.list_file_sizes("models"):
                output_store.write(key, parent.store.read(key))
            builder.write_missing_shards(
                cluster,
                functools.partial(_FingerCopier, parent),
                lambda identities: (identities.start, retained_identities[identities.start : identities.stop]),
                lambda identities: round(len(identities) * manifest.samples / manifest.identities),
            )
    return builder.publish_dataset()
