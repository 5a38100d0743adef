"""Time `audit` at 1,000 and 10,000 fingers, and its duplicate search alone.

Usage: `python -m benchmarks.speed.audit [REAL DIRECTORY]`. DIRECTORY caches the datasets for the next run.
"""

import resource
import sys
import time
import uuid

import numpy as np

from benchmarks.measure import time_command
from fpfactory.audit.report import AuditReport
from fpfactory.identification.nearest_neighbors import find_nearest_predecessors
from fpfactory.storage import open_store

_DUPLICATE_COUNT = 1000
_EMBEDDING_DIM = 256


def time_audits(real_dataset: str, cache_directory: str) -> None:
    for finger_count in (1000, 10_000):
        dataset_uri = f"{cache_directory}/{finger_count}"
        report_uri = f"{dataset_uri}-audit-{uuid.uuid4().hex}"
        time_command("generate", "--identities", finger_count, "--impressions", 1, "--out", dataset_uri)
        measurement = time_command("audit", dataset_uri, "--real", real_dataset, "--out", report_uri)
        memory = f"{measurement.peak_driver_memory_gb:.2f} + {measurement.peak_worker_memory_gb:.2f} GB"
        print(f"{finger_count:,} fingers: {measurement.seconds:.0f} s, {memory}")
        print(AuditReport.load(open_store(report_uri), AuditReport.KEY).format_summary(), flush=True)


def time_search(embedding_count: int) -> None:
    """Time the search on random vectors, the worst case for an index, with near duplicates at a cosine of 0.85."""
    rng = np.random.default_rng(0)
    embeddings = np.empty((embedding_count, _EMBEDDING_DIM), np.float16)
    for start in range(0, embedding_count, _DUPLICATE_COUNT):
        block = rng.standard_normal((_DUPLICATE_COUNT, _EMBEDDING_DIM), np.float32)
        if start + _DUPLICATE_COUNT == embedding_count:
            block = 0.62 * block + np.sqrt(_EMBEDDING_DIM) * embeddings[:_DUPLICATE_COUNT]
        embeddings[start : start + _DUPLICATE_COUNT] = block / np.linalg.norm(block, axis=1, keepdims=True)
    start_time = time.perf_counter()
    recall = (find_nearest_predecessors(embeddings)[0][-_DUPLICATE_COUNT:] == np.arange(_DUPLICATE_COUNT)).mean()
    seconds = time.perf_counter() - start_time
    peak_memory_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{embedding_count:,} embeddings: {seconds:.1f} s, {peak_memory_gb:.2f} GB, recall {recall:.1%}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        time_audits(*sys.argv[1:])
    time_search(100_000)
    time_search(1_000_000)
