"""The real images, datasets and models from which a dataset or a model descends."""

import hashlib
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Self

from pydantic import BaseModel, Field

from fpfactory.storage.records import hash_json


def _hash_with_salt(salt: str, pixel_hash: str) -> str:
    return hashlib.sha256(f"{salt}{pixel_hash}".encode()).hexdigest()[:16]


class SaltedImageHashes(BaseModel):
    """Salted hashes of images. They allow a membership test for a given image, and reveal nothing else."""

    salt: str
    hashes: list[str]

    @classmethod
    def from_pixel_hashes(cls, pixel_hashes: Iterable[str]) -> Self:
        """Salt a set of image hashes.

        Args:
            pixel_hashes: The hash of each image's pixels. Order and duplicates have no effect.

        Returns:
            The salted hashes. The salt is derived from the set, and so identifies it.
        """
        unique_hashes = sorted(set(pixel_hashes))
        salt = hash_json(["salt", unique_hashes])[:32]
        return cls(salt=salt, hashes=sorted(_hash_with_salt(salt, pixel_hash) for pixel_hash in unique_hashes))


def create_hash_lookup(hash_sets: list[SaltedImageHashes]) -> Callable[[str], bool]:
    """Return a predicate that tests whether a pixel hash is in any of `hash_sets`."""
    salted_sets = [(hash_set.salt, set(hash_set.hashes)) for hash_set in hash_sets]
    return lambda pixel_hash: any(_hash_with_salt(salt, pixel_hash) in hashes for salt, hashes in salted_sets)


def count_missing_hashes(pixel_hashes: Sequence[str], hash_sets: list[SaltedImageHashes]) -> int:
    """Count the images of `hash_sets` that are not in `pixel_hashes`. An image in two sets counts twice."""
    return sum(
        len(set(hash_set.hashes) - {_hash_with_salt(hash_set.salt, pixel_hash) for pixel_hash in pixel_hashes})
        for hash_set in hash_sets
    )


def _deduplicate_by_salt(hash_sets: Iterable[SaltedImageHashes]) -> list[SaltedImageHashes]:
    return list({hash_set.salt: hash_set for hash_set in hash_sets}.values())


class TrainingDatasetReference(BaseModel):
    """The location and size of a dataset when a model was trained on it. It may since have moved or grown."""

    uri: str
    recipe_hash: str
    identities: int


class Lineage(BaseModel):
    """The ancestry of a dataset or a model."""

    # Real images that it contains, or that it or an ancestor was trained on: the pixels of the source files.
    real: list[SaltedImageHashes] = []
    # Real training images: the pixels as a dataset stores them.
    stored: list[SaltedImageHashes] = Field([], exclude_if=operator.not_)
    validation: list[SaltedImageHashes] = []  # used only to select a checkpoint
    fingers: list[str] = []  # the synthetic training fingers, as "space/seed"
    datasets: list[str] = []  # the recipe hashes of ancestor datasets
    models: list[str] = []  # the hashes of ancestor models
    notices: list[str] = []  # the licence terms of ancestors

    @classmethod
    def merge(cls, lineages: Iterable[Self]) -> Self:
        """Return the union of `lineages`, without duplicates."""
        lineages = list(lineages)
        return cls(
            real=_deduplicate_by_salt(hash_set for lineage in lineages for hash_set in lineage.real),
            stored=_deduplicate_by_salt(hash_set for lineage in lineages for hash_set in lineage.stored),
            validation=_deduplicate_by_salt(hash_set for lineage in lineages for hash_set in lineage.validation),
            fingers=sorted({name for lineage in lineages for name in lineage.fingers}),
            datasets=sorted({recipe_hash for lineage in lineages for recipe_hash in lineage.datasets}),
            notices=sorted({notice for lineage in lineages for notice in lineage.notices}),
            models=sorted({model_hash for lineage in lineages for model_hash in lineage.models}),
        )
