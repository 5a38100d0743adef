"""Concurrent encoding and packing of a shard's samples while the source still produces them."""

import contextlib
import queue
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO

import pyarrow as pa

from fpfactory.dataset.sample import Sample
from fpfactory.dataset.shards import write_shard_tar

# A chunk is the unit of work of an encoder thread. It ends at either limit.
_MAX_CHUNK_BYTES = 4 << 20
_MAX_CHUNK_SAMPLES = 256
_MAX_QUEUED_CHUNKS = 128  # enough for a GPU's whole batch, so that it can start on the next


def _iter_chunks(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    chunk = []
    chunk_bytes = 0
    for sample in samples:
        chunk.append(sample)
        chunk_bytes += sum(
            len(content) if isinstance(content, bytes) else getattr(content, "nbytes", 0)
            for content in sample.contents.values()
        )
        if chunk_bytes >= _MAX_CHUNK_BYTES or len(chunk) == _MAX_CHUNK_SAMPLES:
            yield chunk
            chunk = []
            chunk_bytes = 0
    yield chunk


def encode_and_pack(samples: Iterable[Sample], dpi: int, file: IO[bytes], thread_count: int) -> pa.Table:
    """Encode `samples` and write their tar. The bytes do not depend on `thread_count`.

    Args:
        samples: consumed in the calling thread.
        dpi: the resolution to record in PNG members.
        file: receives the tar.
        thread_count: the number of encoder threads; one more writes the tar. With 0, the calling thread does both.

    Returns:
        The shard's index.
    """
    if not thread_count:
        return write_shard_tar((sample.encode_members(dpi) for sample in samples), file)
    chunk_queue = queue.Queue[Future[list[Sample]]](_MAX_QUEUED_CHUNKS)

    def encode_chunk(chunk: list[Sample]) -> list[Sample]:
        return [sample.encode_members(dpi) for sample in chunk]

    def iter_encoded_samples() -> Iterator[Sample]:
        with contextlib.suppress(queue.ShutDown):
            while True:
                yield from chunk_queue.get().result()

    with ThreadPoolExecutor(thread_count) as encoder_pool, ThreadPoolExecutor(1) as writer_pool:
        index_future = writer_pool.submit(write_shard_tar, iter_encoded_samples(), file)
        index_future.add_done_callback(lambda _: chunk_queue.shutdown(immediate=True))  # an error stops the producer
        try:
            with contextlib.suppress(queue.ShutDown):
                for chunk in _iter_chunks(samples):
                    chunk_queue.put(encoder_pool.submit(encode_chunk, chunk))
        finally:
            chunk_queue.shutdown()
    return index_future.result()
