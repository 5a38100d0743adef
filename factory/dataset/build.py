"""Resumable construction of a dataset from any source of samples."""

import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from fpfactory.cluster.data import run_tasks
from fpfactory.cluster.session import Cluster
from fpfactory.core.errors import CorruptFileError, FactoryError, MissingFileError
from fpfactory.dataset.card import DATASET_CARD_KEY, is_card_current, render_dataset_card, render_unfinished_card
from fpfactory.dataset.croissant import CROISSANT_KEY, render_croissant
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.integrity import write_card_and_croissant, write_preview
from fpfactory.dataset.layout import plan_shard_spans
from fpfactory.dataset.manifest import (
    DatasetDescription,
    Manifest,
    Shard,
    get_damage_marker_key,
    get_index_key,
    get_shard_key,
    load_latest_manifest,
    publish_manifest,
)
from fpfactory.dataset.sample import Sample
from fpfactory.dataset.shards import ShardSpan, read_shard_metadata
from fpfactory.dataset.writer import ShardTask, ShardWriter, ShardWriterConfig
from fpfactory.runtime.progress import ProgressLogger, format_count, log
from fpfactory.storage import Store
from fpfactory.storage.records import RecipeLock, get_library_versions

MAX_SHARD_PIXELS = 64 << 30  # a multipart upload to S3 takes 10,000 parts of 8 MiB
MAX_SHARD_IMAGES = 200_000
_DEFAULT_SHARD_IMAGES = 2000
_MIN_DEFAULT_SHARD_IMAGES = 50
_TARGET_SHARD_COUNT = 32
_METADATA_THREAD_COUNT = 16


def compute_default_shard_identities(identity_count: int, impressions_per_identity: float) -> int:
    """Return the identities in about 2,000 images, or fewer if that leaves too few shards to keep workers busy."""
    min_identities = _MIN_DEFAULT_SHARD_IMAGES / impressions_per_identity
    max_identities = _DEFAULT_SHARD_IMAGES / impressions_per_identity
    return max(1, round(min(max_identities, max(min_identities, math.ceil(identity_count / _TARGET_SHARD_COUNT)))))


def mark_shards_damaged(store: Store, shard_numbers: Iterable[int]) -> None:
    """Make the next build rewrite `shard_numbers`. Without a marker, it checks only a shard's file size."""
    for shard_number in shard_numbers:
        store.write(get_damage_marker_key(shard_number), b"")


def find_finished_shards(
    store: Store, spans: list[ShardSpan], recipe_hash: str, published_shards: list[Shard]
) -> dict[int, Shard]:
    """Return, by number, the shards of `spans` that have an index and a tar of the size that the index records."""
    file_sizes = store.list_file_sizes("shards") | store.list_file_sizes("index") | store.list_file_sizes("damaged")

    def load_finished_shard(span: ShardSpan) -> Shard | None:
        number = span.number
        if get_index_key(number) not in file_sizes or get_damage_marker_key(number) in file_sizes:
            return None
        tar_size = file_sizes.get(get_shard_key(number))
        if number < len(published_shards) and published_shards[number].filesize == tar_size:
            return published_shards[number]
        try:
            shard = read_shard_metadata(store, number, recipe_hash)
        except CorruptFileError:
            return None
        matches_span = shard.first_identity == span.identities.start and shard.identities == len(span.identities)
        return shard if matches_span and shard.filesize == file_sizes.get(shard.url) else None

    with ThreadPoolExecutor(_METADATA_THREAD_COUNT) as pool:
        return {shard.number: shard for shard in pool.map(load_finished_shard, spans) if shard}


@dataclass
class DatasetBuilder:
    """Creates, resumes or grows a dataset: call `acquire_output`, `write_missing_shards`, then `publish_dataset`.

    The constructor writes nothing, and validates everything that it can before Ray starts.

    Args:
        store: the output location.
        description: the recipe and the other manifest fields that are known in advance.
        identity_count: the size of the finished dataset.
        identities_per_shard: the size of new shards.
        max_shard_identities: if set, `identities_per_shard` is a default that may be raised to this value.

    Raises:
        FactoryError: if `store` holds another recipe, other files, or more than `identity_count` identities.
    """

    store: Store
    description: DatasetDescription
    identity_count: int
    identities_per_shard: int
    max_shard_identities: int | None = None

    def __post_init__(self) -> None:
        self.recipe_lock = RecipeLock.from_recipe(self.description.recipe)
        self.recipe_lock.check_store(self.store)
        self._previous_manifest = load_latest_manifest(self.store)
        if self._previous_manifest and self._previous_manifest.identities > self.identity_count:
            raise FactoryError(
                f"{self.store} already holds {self._previous_manifest.identities:,} identities and never shrinks: "
                "request at least that many, or choose another --out"
            )
        self._spans = self._plan_spans(commit=False)
        self._published_shards = self._previous_manifest.shardlist if self._previous_manifest else []
        self._finished_shards = find_finished_shards(
            self.store, self._spans, self.recipe_lock.hash, self._published_shards
        )

    def _plan_spans(self, commit: bool) -> list[ShardSpan]:
        return plan_shard_spans(
            self.store,
            self._previous_manifest,
            self.identity_count,
            self.identities_per_shard,
            commit,
            self.max_shard_identities,
        )

    def _is_card_current(self, manifest: Manifest) -> bool:
        return is_card_current(self.store, manifest, {get_shard_key(span.number) for span in self._spans})

    def _update_card(self, manifest: Manifest) -> None:
        """Keep an edited README.md while it lists the shards of `manifest`, and back it up before replacing it."""
        try:
            stored_card = self.store.read(DATASET_CARD_KEY)
        except MissingFileError:
            stored_card = render_unfinished_card()
        previous_manifest = self._previous_manifest or manifest
        unedited_cards = (
            render_unfinished_card(),
            render_dataset_card(previous_manifest),
            render_dataset_card(manifest),
        )
        if stored_card not in unedited_cards:
            if previous_manifest == manifest and self._is_card_current(manifest):
                self.store.write(CROISSANT_KEY, render_croissant(manifest))
                return
            backup_key = f"README.{hashlib.sha256(stored_card).hexdigest()[:8]}.md"
            self.store.write_if_absent(backup_key, stored_card)
            log.info(f"{self.store}/{DATASET_CARD_KEY} must list other shards: its edited text is in {backup_key}")
        write_card_and_croissant(self.store, manifest)

    @property
    def missing_spans(self) -> list[ShardSpan]:
        """The shards that remain to be written."""
        return [span for span in self._spans if span.number not in self._finished_shards]

    def acquire_output(self) -> None:
        """Lock the store to this recipe, store the layout, and exclude unpublished shards from the card's globs.

        Raises:
            FactoryError: if a concurrent job has stored another recipe or an incompatible layout.
        """
        self.recipe_lock.acquire(self.store)
        self._spans = self._plan_spans(commit=True)
        if not self._previous_manifest:
            self.store.write_if_absent(DATASET_CARD_KEY, render_unfinished_card())
        elif not self._is_card_current(self._previous_manifest):
            self._update_card(self._previous_manifest)

    def write_missing_shards(
        self,
        cluster: Cluster,
        source_factory: Callable[[], Callable[[Any], Iterator[Sample]]],
        get_source_argument: Callable[[range], Any],
        count_images: Callable[[range], int],
    ) -> None:
        """Write the shards of `missing_spans`.

        Args:
            cluster: the workers.
            source_factory: called once in each worker. The source that it returns yields one shard's samples a call.
            get_source_argument: maps a shard's identities to the argument of the source.
            count_images: maps a shard's identities to its image count, for the progress log.
        """
        missing_spans = self.missing_spans
        if not missing_spans:
            return
        finished_image_count = sum(shard.nsamples for shard in self._finished_shards.values())
        missing_image_count = sum(count_images(span.identities) for span in missing_spans)
        progress = ProgressLogger(finished_image_count + missing_image_count, "images", finished_image_count)
        log.info(f"Making {len(missing_spans):,} of {format_count(len(self._spans), 'shard')} in {self.store}")
        writer_config = ShardWriterConfig(
            self.store, self.recipe_lock.hash, self.description.dpi, source_factory, cluster.device
        )
        published_hashes = {shard.number: shard.sha256 for shard in self._published_shards}
        tasks = [
            ShardTask(span, get_source_argument(span.identities), published_hashes.get(span.number))
            for span in missing_spans
        ]
        for shard in run_tasks(cluster, functools.partial(ShardWriter, writer_config), tasks):
            self._finished_shards[shard.number] = shard
            progress.advance(shard.nsamples)

    def publish_dataset(self) -> Dataset:
        """Write the preview, the manifest and the card, and delete the damage markers.

        Returns:
            The finished dataset.

        Raises:
            FactoryError: if a shard is missing from the store, or has an unexpected size.
        """
        tar_sizes = self.store.list_file_sizes("shards")
        for span in self._spans:
            shard_key = get_shard_key(span.number)
            finished_shard = self._finished_shards.get(span.number)
            if finished_shard is None or tar_sizes.get(shard_key) != finished_shard.filesize:
                raise FactoryError(f"{self.store}/{shard_key} was not stored: run the command again")
        shards = [self._finished_shards[span.number] for span in self._spans]
        manifest = Manifest(
            **dict(self.description),
            revision=0,
            recipe_hash=self.recipe_lock.hash,
            identities=self.identity_count,
            samples=sum(shard.nsamples for shard in shards),
            libraries=get_library_versions(),
            shardlist=shards,
        )
        write_preview(Dataset(self.store, manifest))
        published_manifest = publish_manifest(self.store, manifest)
        self._update_card(published_manifest)
        for marker_key in self.store.list_file_sizes("damaged"):
            self.store.delete_file(marker_key)
        return Dataset(self.store, published_manifest)
