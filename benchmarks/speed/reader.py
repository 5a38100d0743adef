"""Compare `ShardStream` with webdataset and Pillow, on one core: `python -m benchmarks.speed.reader LOCAL_DATASET`."""

import itertools
import sys
import time
from collections.abc import Iterator

import psutil
import webdataset as wds

from fpfactory.dataset.stream import ShardStream

_ROUND_COUNT = 8  # the readers alternate, so that drift in the machine's speed affects both
_IMAGES_PER_ROUND = 1000


def measure_round_seconds(samples: Iterator) -> float:
    """Return the CPU time of all threads for one round, so that a second core gives no advantage."""
    start_time = time.process_time()
    for _ in itertools.islice(samples, _IMAGES_PER_ROUND):
        pass
    return time.process_time() - start_time


def compare_readers(stream_samples: Iterator, webdataset_samples: Iterator) -> None:
    stream_seconds = 0.0
    webdataset_seconds = 0.0
    memory_readings = []
    for _ in range(_ROUND_COUNT):
        stream_seconds += measure_round_seconds(stream_samples)
        webdataset_seconds += measure_round_seconds(webdataset_samples)
        memory_readings.append(f"{psutil.Process().memory_info().rss / 1e6:.0f}")
    image_count = _ROUND_COUNT * _IMAGES_PER_ROUND
    print(f"ShardStream, verified and shuffled: {image_count / stream_seconds:,.0f} images/s")
    print(f"webdataset, neither: {image_count / webdataset_seconds:,.0f} images/s")
    print(f"{webdataset_seconds / stream_seconds:.2f}×; MB after each round: {', '.join(memory_readings)}")


def main(dataset_directory: str) -> None:
    stream = ShardStream(dataset_directory, epochs=None)
    shard_paths = [f"{dataset_directory}/{shard.url}" for shard in stream.datasets[0].manifest.shardlist]
    webdataset = wds.WebDataset(shard_paths, shardshuffle=False).repeat().decode("l8").to_tuple("png", "cls")
    compare_readers(iter(stream), iter(webdataset))


if __name__ == "__main__":
    main(sys.argv[1])
