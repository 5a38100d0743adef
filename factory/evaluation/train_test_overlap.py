"""Recording the images that a model trained on, and detecting them in another dataset.

An image is identified by the file that it was ingested from, by its stored pixels, which are those of the file that
`unpack` writes, and by its `origin`, a label that `unpack` passes to `ingest` in labels.csv.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fpfactory.dataset.dataset import Dataset
from fpfactory.imaging.hashing import hash_pixels
from fpfactory.registry.catalog import StoredModel
from fpfactory.registry.lineage import Lineage, SaltedImageHashes, TrainingDatasetReference, create_hash_lookup

# By dataset kind. Each image takes 2 ms, and 20 bytes of the model card.
_MAX_HASHED_IMAGE_COUNTS = {"real": 100_000, "synthetic": 2000}


class ImageOverlapCounts(NamedTuple):
    """How many of a dataset's images a model or its ancestors used."""

    training_count: int
    validation_count: int


def _iter_pixel_hashes(dataset: Dataset) -> Iterator[str]:
    """Yield the hashes of the first images. A blank image yields "", since any dataset may contain one."""
    for sample in itertools.islice(dataset, _MAX_HASHED_IMAGE_COUNTS[dataset.manifest.kind]):
        yield hash_pixels(sample.image) if sample.image.min() < sample.image.max() else ""


def _hash_stored_images(dataset: Dataset) -> SaltedImageHashes:
    return SaltedImageHashes.from_pixel_hashes(filter(None, _iter_pixel_hashes(dataset)))


def build_training_lineage(inputs: Sequence[Dataset | StoredModel]) -> Lineage:
    """Return the lineage of a model whose training uses the datasets and models in `inputs`."""
    stored_hashes = [_hash_stored_images(source) for source in inputs if isinstance(source, Dataset)]
    return Lineage.merge([*(source.lineage for source in inputs), Lineage(stored=stored_hashes)])


def build_validation_lineage(dataset: Dataset) -> Lineage:
    """Return a lineage that records `dataset` as validation data."""
    pixel_hashes = filter(None, [*dataset.read_source_hashes(), *_iter_pixel_hashes(dataset)])
    return Lineage(validation=[SaltedImageHashes.from_pixel_hashes(pixel_hashes)])


def locate_training_data(datasets: list[Dataset], initial_model: StoredModel | None) -> list[TrainingDatasetReference]:
    """Return references to `datasets`, followed by those to the other training data of `initial_model`."""
    references = [
        TrainingDatasetReference(
            uri=dataset.store.uri, recipe_hash=dataset.manifest.recipe_hash, identities=dataset.manifest.identities
        )
        for dataset in datasets
    ]
    inherited_references = initial_model.card.training_data if initial_model else []
    return references + [reference for reference in inherited_references if reference not in references]


def count_overlapping_images(dataset: Dataset, lineage: Lineage) -> ImageOverlapCounts:
    """Count the images of `dataset` that a model's `lineage` records.

    If the model trained on the dataset's seed, every image counts, since any of them may show a training finger.
    """
    training_seeds = set(lineage.fingers)
    if not training_seeds.isdisjoint(dataset.manifest.fingers):
        return ImageOverlapCounts(len(dataset), 0)
    is_training_hash = create_hash_lookup(lineage.real + lineage.stored)
    is_validation_hash = create_hash_lookup(lineage.validation)
    table = dataset.table("source", "origin")
    rows = itertools.zip_longest(table["source"].to_pylist(), table["origin"].to_pylist(), _iter_pixel_hashes(dataset))
    training_count = 0
    validation_count = 0
    for row in rows:
        identifiers = " ".join(filter(None, row)).split()
        training_count += any(
            identifier in training_seeds or is_training_hash(identifier) for identifier in identifiers
        )
        validation_count += any(map(is_validation_hash, identifiers))
    return ImageOverlapCounts(training_count, validation_count)
