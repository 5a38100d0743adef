"""The assignment of identities to shards. It is stored first, so that reruns and concurrent jobs agree."""

import math

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.manifest import Manifest
from fpfactory.dataset.shards import ShardSpan
from fpfactory.storage import Store
from fpfactory.storage.records import JsonRecord

MAX_SHARDS = 200_000


class LayoutExtent(JsonRecord):
    """layout/START.json: consecutive shards of one size, except the last. Growth adds an extent and modifies none."""

    start: int
    stop: int
    shard_identities: int

    @property
    def shard_starts(self) -> range:
        """The first identity of each shard."""
        return range(self.start, self.stop, self.shard_identities)


def _load_extents(store: Store) -> list[LayoutExtent]:
    return [LayoutExtent.load(store, key) for key in sorted(store.list_file_sizes("layout"))]


def _count_identities(spans: list[ShardSpan]) -> int:
    return spans[-1].identities.stop if spans else 0


def _build_spans(manifest: Manifest | None, extents: list[LayoutExtent]) -> list[ShardSpan]:
    """Return the shards of `manifest`, which override the layout, and then those of the `extents` that follow."""
    spans = [
        ShardSpan(shard.number, range(shard.first_identity, shard.first_identity + shard.identities))
        for shard in (manifest.shardlist if manifest else [])
    ]
    while extent := next((extent for extent in extents if _count_identities(spans) in extent.shard_starts), None):
        for start in range(_count_identities(spans), extent.stop, extent.shard_identities):
            spans.append(ShardSpan(len(spans), range(start, min(start + extent.shard_identities, extent.stop))))
    return spans


def load_shard_spans(store: Store, manifest: Manifest | None) -> list[ShardSpan]:
    """Return the published shards of `manifest`, followed by those that only the stored layout defines."""
    return _build_spans(manifest, _load_extents(store))


def _choose_shard_size(identity_count: int, free_shard_count: int, preferred_size: int, max_size: int | None) -> int:
    """Return `preferred_size` or, up to `max_size`, the size that leaves half of `free_shard_count` for growth."""
    size = preferred_size
    if max_size and free_shard_count:
        size = min(max_size, max(preferred_size, math.ceil(2 * identity_count / free_shard_count)))
    if identity_count > size * free_shard_count:
        fix = "raise --shard-identities"
        if max_size or not free_shard_count:
            fix = f"add at most {size * free_shard_count:,} identities, and make the rest with another --seed and --out"
        raise FactoryError(f"the dataset would have more than {MAX_SHARDS:,} shards: {fix}")
    return size


def plan_shard_spans(
    store: Store,
    manifest: Manifest | None,
    identity_count: int,
    identities_per_shard: int,
    commit: bool,
    max_shard_identities: int | None = None,
) -> list[ShardSpan]:
    """Extend the stored layout to `identity_count` identities.

    Args:
        store: the dataset's location.
        manifest: its latest manifest, if it has one.
        identity_count: the size of the finished dataset.
        identities_per_shard: the size of new shards.
        commit: whether to store the new extents.
        max_shard_identities: if set, new shards grow up to this size where `identities_per_shard` gives too many.

    Returns:
        The shards of the first `identity_count` identities.

    Raises:
        FactoryError: if that needs more than `MAX_SHARDS` shards, or `identity_count` falls inside a planned shard.
    """
    extents = _load_extents(store)
    while True:
        spans = _build_spans(manifest, extents)
        planned_count = _count_identities(spans)
        if planned_count >= identity_count:
            break
        shard_size = _choose_shard_size(
            identity_count - planned_count, MAX_SHARDS - len(spans), identities_per_shard, max_shard_identities
        )
        stop = min([identity_count, *(extent.start for extent in extents if extent.start > planned_count)])
        new_extent = LayoutExtent(start=planned_count, stop=stop, shard_identities=shard_size)
        if commit:
            store.write_if_absent(f"layout/{planned_count:010d}.json", new_extent.encode())
            extents = _load_extents(store)  # a concurrent job may have stored its extent first
        else:
            extents.append(new_extent)
    spans = [span for span in spans if span.identities.start < identity_count]
    if _count_identities(spans) != identity_count:
        raise FactoryError(
            f"{store} is laid out for {planned_count:,} identities, and no shard ends at {identity_count:,}: "
            f"request {_count_identities(spans):,} or {planned_count:,}, or choose another --out"
        )
    return spans
