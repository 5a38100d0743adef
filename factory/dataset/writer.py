"""The worker that produces and stores whole shards."""

import io
import tarfile
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import pyarrow as pa

from fpfactory.dataset.manifest import Shard, get_shard_key
from fpfactory.dataset.packing import encode_and_pack
from fpfactory.dataset.sample import IMAGE_MEMBER, RAW_IMAGE_MEMBER, TRUTH_MEMBERS, Sample
from fpfactory.dataset.shards import (
    ShardSpan,
    build_tar_index,
    hash_file,
    iter_tar_samples,
    write_shard_index,
    write_shard_tar,
)
from fpfactory.formats import png
from fpfactory.runtime.process import get_codec_thread_count
from fpfactory.storage import Store

# These members are PNG files, whose checksums detect corruption.
_VERIFIABLE_MEMBERS = {IMAGE_MEMBER, RAW_IMAGE_MEMBER, *(name for name in TRUTH_MEMBERS if name.endswith(".png"))}


class ShardTask(NamedTuple):
    """One shard to write."""

    span: ShardSpan
    source_argument: Any  # the argument with which the source yields this shard's samples
    published_sha256: str | None  # the tar's hash, if a manifest lists this shard


@dataclass(frozen=True)
class ShardWriterConfig:
    """The settings that all workers of one build share."""

    store: Store
    recipe_hash: str
    dpi: int
    source_factory: Callable[[], Callable[[Any], Iterator[Sample]]]
    device: str  # on which the source computes


def _verify_samples(samples: Iterator[Sample]) -> Iterator[Sample]:
    """Yield `samples`, and raise an error at the first member whose checksum is absent or wrong."""
    for sample in samples:
        for name, content in sample.contents.items():
            if name not in _VERIFIABLE_MEMBERS:
                raise ValueError(f"the member {name} has no checksum to verify")
            png.verify_png(content)
        yield sample


def _is_tar_valid(stored_tar: IO[bytes], expected_index: pa.Table) -> bool:
    """Return whether `stored_tar` is an uncorrupted rendering of the samples in `expected_index`."""
    with tempfile.TemporaryFile() as repacked_tar:
        try:
            stored_index = write_shard_tar(_verify_samples(iter_tar_samples(stored_tar)), repacked_tar)
        except tarfile.TarError, OSError, SyntaxError, ValueError, TypeError, LookupError:
            return False
        stored_labels = stored_index.drop_columns(["offset", "size"])
        expected_labels = expected_index.drop_columns(["offset", "size"])
        return stored_labels.equals(expected_labels) and hash_file(repacked_tar) == hash_file(stored_tar)


class ShardWriter:
    """Writes shards. When it is called from two threads, it uploads one shard while it produces the next.

    Args:
        config: the output store and the source of samples.
    """

    def __init__(self, config: ShardWriterConfig) -> None:
        self._config = config
        self._source = config.source_factory()
        self._source_lock = threading.Lock()
        self._thread_count = get_codec_thread_count(config.device)

    def __call__(self, task: ShardTask) -> Shard:
        """Store the tar and the index of `task`, and return the shard's manifest entry."""
        store = self._config.store
        key = get_shard_key(task.span.number)
        with tempfile.TemporaryFile() as tar:
            with self._source_lock:
                index = encode_and_pack(self._source(task.source_argument), self._config.dpi, tar, self._thread_count)
            if not store.write_if_absent(key, tar):
                # An earlier or concurrent writer on other hardware may have rounded differently. A valid tar is kept.
                with store.open_file(key) as stored_tar:
                    if task.published_sha256:
                        is_valid = hash_file(stored_tar) == task.published_sha256
                    else:
                        is_valid = _is_tar_valid(stored_tar, index)
                    if is_valid:
                        return self._write_index(task.span, stored_tar, build_tar_index(stored_tar))
                store.write(key, tar)
            return self._write_index(task.span, tar, index)

    def _write_index(self, span: ShardSpan, tar: IO[bytes], index: pa.Table) -> Shard:
        shard = Shard(
            url=get_shard_key(span.number),
            nsamples=len(index),
            filesize=tar.seek(0, io.SEEK_END),
            sha256=hash_file(tar),
            number=span.number,
            first_identity=span.identities.start,
            identities=len(span.identities),
        )
        return write_shard_index(self._config.store, shard, index, self._config.recipe_hash)
