"""A finished dataset, opened for reading."""

import hashlib
import os
import tarfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import IO

import numpy as np
import pyarrow as pa

from fpfactory.core.errors import CorruptFileError, FactoryError
from fpfactory.dataset.manifest import MANIFEST_KEY, Manifest, Shard, get_index_key
from fpfactory.dataset.sample import Sample
from fpfactory.dataset.shards import (
    get_sample_byte_ranges,
    hash_file,
    iter_tar_samples,
    parse_index,
    parse_tar_fragment,
)
from fpfactory.registry.lineage import Lineage
from fpfactory.storage import StoreLocation, open_store
from fpfactory.storage.records import RecipeLock, hash_json

_READ_ATTEMPTS = 2  # a download can be corrupted in transit, so a hash mismatch is retried once
_INDEX_THREAD_COUNT = 8


def is_shard_intact(tar: IO[bytes], shard: Shard) -> bool:
    """Return whether `tar` has the size and SHA-256 that `shard` records."""
    return os.fstat(tar.fileno()).st_size == shard.filesize and hash_file(tar) == shard.sha256


class Dataset:
    """A finished dataset. Iterating over it yields every `Sample`, in order.

    All data that it returns is verified against the manifest's hashes, except the ranged reads of `finger`.

    Args:
        location: a local path, an s3:// URI or a `Store`.
        manifest: used instead of the stored manifest.json.

    Raises:
        FactoryError: if `location` holds no dataset, or one that is unfinished, damaged or of a newer format.
    """

    def __init__(self, location: StoreLocation, manifest: Manifest | None = None) -> None:
        self.store = open_store(location)
        manifest = manifest or Manifest.load_if_exists(self.store, MANIFEST_KEY)
        if manifest is None:
            if RecipeLock.load_if_exists(self.store, RecipeLock.KEY):
                raise FactoryError(f"{self.store} has no {MANIFEST_KEY}, so it is unfinished: run its job again")
            raise FactoryError(f"no dataset at {self.store}: make one with `generate` or `ingest`")
        self.manifest = manifest

    def __len__(self) -> int:
        return self.manifest.samples

    def format_summary(self) -> str:
        """Return one line with the location and the finger, image and shard counts."""
        return f"{self.store}: {self.manifest.format_summary()}"

    @property
    def hash(self) -> str:
        """A hash of the recipe and the identity count: equal for a copy, and different after growth."""
        return hash_json([self.manifest.recipe_hash, self.manifest.identities])

    @property
    def lineage(self) -> Lineage:
        """The lineage that models and datasets derived from this dataset inherit."""
        dataset_lineage = Lineage(fingers=self.manifest.fingers, datasets=[self.manifest.recipe_hash])
        return Lineage.merge([self.manifest.lineage, dataset_lineage])

    def read_source_hashes(self) -> list[str]:
        """Return the hashes of the real images that were ingested, or [] for a synthetic dataset."""
        return self.table("source")["source"].to_pylist() if self.manifest.kind == "real" else []

    def _create_corruption_error(self, key: str) -> CorruptFileError:
        return CorruptFileError(f"{self.store}/{key} is truncated or altered: it does not match the manifest")

    def read_index(self, shard: Shard) -> pa.Table:
        """Read the index of one shard.

        Args:
            shard: an entry of `manifest.shardlist`.

        Returns:
            A row for each sample: its `key`, its scalar labels, and the `offset` and `size` of its image.

        Raises:
            CorruptFileError: if the index does not match the manifest.
        """
        for _ in range(_READ_ATTEMPTS):
            content = self.store.read(get_index_key(shard.number))
            if hashlib.sha256(content).hexdigest() == shard.index_sha256:
                return parse_index(content)
        raise self._create_corruption_error(get_index_key(shard.number))

    def table(self, *columns: str) -> pa.Table:
        """Read labels from the indexes, without reading a tar.

        Args:
            *columns: the names of the labels.

        Returns:
            A row for each sample. A label that a shard lacks is "".

        Raises:
            CorruptFileError: if an index does not match the manifest.
        """

        def select_columns(shard: Shard) -> pa.Table:
            index = self.read_index(shard)
            empty_column = pa.repeat("", len(index))
            return pa.table({name: index[name] if name in index.column_names else empty_column for name in columns})

        with ThreadPoolExecutor(_INDEX_THREAD_COUNT) as pool:
            return pa.concat_tables(pool.map(select_columns, self.manifest.shardlist), promote_options="permissive")

    def open_shard(self, shard: Shard) -> IO[bytes]:
        """Open the tar of one shard.

        Args:
            shard: an entry of `manifest.shardlist`.

        Returns:
            A seekable file, which the caller must close.

        Raises:
            CorruptFileError: if the tar does not match the manifest.
        """
        for _ in range(_READ_ATTEMPTS):
            file = self.store.open_file(shard.url)
            if is_shard_intact(file, shard):
                return file
            file.close()
        raise self._create_corruption_error(shard.url)

    def iter_shard_samples(self, shard: Shard) -> Iterator[Sample]:
        """Yield the samples of `shard` in order, after `open_shard` has verified its tar."""
        with self.open_shard(shard) as tar:
            yield from (replace(sample, dpi=self.manifest.dpi) for sample in iter_tar_samples(tar))

    def __iter__(self) -> Iterator[Sample]:
        for shard in self.manifest.shardlist:
            yield from self.iter_shard_samples(shard)

    def iter_identity_samples(self, identities: range) -> Iterator[Sample]:
        """Yield the samples of `identities` in order, reading only the shards that overlap that range."""
        for shard in self.manifest.shardlist:
            if identities.start - shard.identities < shard.first_identity < identities.stop:
                yield from (sample for sample in self.iter_shard_samples(shard) if sample.identity in identities)

    def finger(self, identity: int) -> list[Sample]:
        """Read one finger with a ranged read, which does not verify the shard's hash.

        Args:
            identity: the finger's number, counted from 0.

        Returns:
            Its impressions, in order.

        Raises:
            FactoryError: if `identity` is out of range.
            CorruptFileError: if the index does not match the manifest, or the byte range cannot be parsed.
        """
        if not 0 <= identity < self.manifest.identities:
            raise FactoryError(f"{self.store} has identities 0 to {self.manifest.identities - 1}, not {identity}")
        shard = next(shard for shard in reversed(self.manifest.shardlist) if shard.first_identity <= identity)
        index = self.read_index(shard)
        row_indices = np.flatnonzero(index["identity"].to_numpy() == identity)
        start_offsets, stop_offsets = get_sample_byte_ranges(index, shard.filesize)
        byte_range = range(start_offsets[row_indices[0]], stop_offsets[row_indices[-1]])
        try:
            samples = parse_tar_fragment(self.store.read(shard.url, byte_range), f"{identity:010d}_")
        except tarfile.TarError, ValueError, KeyError:
            samples = []
        if len(samples) != len(row_indices):
            raise self._create_corruption_error(shard.url)
        return [replace(sample, dpi=self.manifest.dpi) for sample in samples]
