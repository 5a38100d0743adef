"""Time the host's work during generation on a GPU: `python -m benchmarks.speed.host`.

The sample source only returns precomputed prints, so the times cover encoding, packing, hashing and uploading.
Run it from a checkout, with `minio` on the PATH.
"""

import functools
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import numpy as np

from fpfactory import Synthesizer
from fpfactory.dataset.packing import encode_and_pack
from fpfactory.dataset.sample import IMAGE_MEMBER, Sample, create_sample_labels
from fpfactory.dataset.shards import ShardSpan, hash_file, write_shard_tar
from fpfactory.dataset.writer import ShardTask, ShardWriter, ShardWriterConfig
from fpfactory.runtime.process import configure_malloc
from fpfactory.storage import open_store
from tests.proxy import FaultyProxy
from tests.servers import S3_TEST_CREDENTIALS, MinioServer

_SHARD_IDENTITIES = range(2000)  # with one image each
_CONNECTION_BYTES_PER_SECOND = 20e6


def iter_shard_samples(images: Sequence[np.ndarray]) -> Iterator[Sample]:
    """Yield one shard's samples, cycling through `images`."""
    for identity, pixels in zip(_SHARD_IDENTITIES, itertools.cycle(images)):
        labels = create_sample_labels(
            identity, 0, "f" * 32, generator="stored", pattern="whorl", skin="normal", kind="plain"
        )
        yield Sample(labels, {IMAGE_MEMBER: pixels})


def encode_shard_samples(images: Sequence[np.ndarray]) -> list[Sample]:
    return [sample.encode_members(500) for sample in iter_shard_samples(images)]


def measure_milliseconds_per_image(process_shard: Callable[[], object], clock: Callable[[], float]) -> float:
    """Return the best of three runs of `process_shard`, by `clock`."""
    durations = []
    for _ in range(3):
        start_time = clock()
        process_shard()
        durations.append(clock() - start_time)
    return 1000 * min(durations) / len(_SHARD_IDENTITIES)


def benchmark_stages(images: Sequence[np.ndarray]) -> None:
    encoded_samples = encode_shard_samples(images)
    with tempfile.TemporaryFile() as tar:

        def write_shard(shard_images: Sequence[np.ndarray], thread_count: int) -> None:
            tar.seek(0)
            encode_and_pack(iter_shard_samples(shard_images), 500, tar, thread_count)

        def pack_encoded_samples() -> None:
            tar.seek(0)
            write_shard_tar(encoded_samples, tar)

        print("CPU time per image. The first three stages are serial, and run on separate threads.")
        for name, process_shard, clock in (
            ("the thread that drives the GPU", lambda: write_shard(images, 2), time.thread_time),
            ("packing the tar and its index", pack_encoded_samples, time.thread_time),
            ("hashing the tar", lambda: hash_file(tar), time.thread_time),
            ("all that holds the GIL (1 px prints)", lambda: write_shard([images[0][:1, :1]], 2), time.process_time),
            ("encoding, on any number of threads", lambda: encode_shard_samples(images), time.thread_time),
        ):
            print(f"  {name}: {measure_milliseconds_per_image(process_shard, clock):.3f} ms")
        for thread_count in range((os.process_cpu_count() or 1) + 1):
            write_with_threads = functools.partial(write_shard, images, thread_count)
            rate = 1000 / measure_milliseconds_per_image(write_with_threads, time.perf_counter)
            print(f"{thread_count} encoding threads: {rate:,.0f} images/s")


def benchmark_upload(images: Sequence[np.ndarray]) -> None:
    """Time one worker with two concurrent shards. They are encoded in advance, so that the CPU is not the limit."""
    encoded_samples = encode_shard_samples(images)
    with tempfile.TemporaryDirectory() as directory:
        minio = MinioServer(Path(directory))
        try:
            with FaultyProxy(minio.port, max_bytes_per_second=_CONNECTION_BYTES_PER_SECOND) as proxy:
                os.environ.update(S3_TEST_CREDENTIALS, AWS_ENDPOINT_URL=proxy.endpoint)
                boto3.client("s3").create_bucket(Bucket="benchmark")
                store = open_store("s3://benchmark")
                writer = ShardWriter(ShardWriterConfig(store, "", 500, lambda: lambda _: iter(encoded_samples), "cuda"))
                tasks = [ShardTask(ShardSpan(index, _SHARD_IDENTITIES), None, None) for index in range(4)]
                start_time = time.perf_counter()
                with ThreadPoolExecutor(2) as executor:
                    total_bytes = sum(shard.filesize for shard in executor.map(writer, tasks))
                rate = total_bytes / (time.perf_counter() - start_time)
        finally:
            minio.stop()
    print(f"Upload: {rate / 1e6:,.0f} MB/s, {rate / _CONNECTION_BYTES_PER_SECOND:.1f} times one connection's limit")


def main() -> None:
    configure_malloc()
    images = [sample.image for sample in Synthesizer().fingers(range(3))]
    benchmark_stages(images)
    benchmark_upload(images)


if __name__ == "__main__":
    main()
