"""Makes one pass over every image of the dataset. Each shard's results are stored, so an interrupted audit resumes."""

import functools
import io
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fpfactory.audit.calibration import VERIFIER_PROFILES, ImpostorCalibration
from fpfactory.audit.features import AuditFeatureExtractor
from fpfactory.audit.gallery import RealPrintGallery, compute_image_hashes, select_shortlist
from fpfactory.cluster.data import map_tasks
from fpfactory.cluster.session import Cluster
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.manifest import Shard
from fpfactory.dataset.sample import Sample
from fpfactory.dataset.shards import parse_index
from fpfactory.matching.backend import Template
from fpfactory.matching.preprocessing import select_representative_impressions
from fpfactory.storage import Store

PARTIAL_RESULTS_DIRECTORY = "audit-parts"
_HASH_DIGIT_COUNT = 15  # hexadecimal digits that fit an int64
_BEST_MATCH_COLUMNS = ("leak", "evidence", "score", "cosine", "print", "impression")  # in order of sort priority


@dataclass(frozen=True)
class ScanContext:
    """The inputs and thresholds of a scan, which every worker receives."""

    dataset: Dataset
    feature_extractor: AuditFeatureExtractor
    gallery: RealPrintGallery | None  # None if the audit has no real prints
    shortlist_size: int
    calibration: ImpostorCalibration
    evidence_threshold: float
    same_finger_cosine: float  # two impressions of one finger match at this cosine or above
    partial_results_store: Store


def _is_connected(adjacency: np.ndarray) -> bool:
    """Return whether the graph with the boolean matrix `adjacency` has a single component."""
    is_reached = np.arange(len(adjacency)) == 0
    while True:
        expanded = is_reached | adjacency[is_reached].any(0)
        if expanded.sum() == is_reached.sum():
            return bool(is_reached.all())
        is_reached = expanded


def _get_partial_result_key(shard: Shard) -> str:
    return f"{shard.number:06d}.parquet"


class _ShardScanner:
    """A worker that writes a Parquet file for a shard, with one row for each finger."""

    def __init__(self, scan: ScanContext) -> None:
        self._scan = scan
        self._extractor = scan.feature_extractor
        real_prints = scan.gallery.prints if scan.gallery else []
        self._real_hashes = {image_hash for real_print in real_prints for image_hash in real_print.image_hashes}

    def _search_gallery(
        self, gallery: RealPrintGallery, templates: list[Template], image_hashes: list[list[str]]
    ) -> dict[str, Any]:
        """Return the columns that describe one finger's best match among the real prints."""
        scan = self._scan
        best_matches = []
        for impression_index, template in enumerate(templates):
            gallery_cosines = gallery.compute_cosines(template)
            shortlist = select_shortlist(gallery_cosines, scan.shortlist_size)
            _, scores, cosines = gallery.compare_candidates(
                self._extractor.verifier, template, gallery_cosines, shortlist
            )
            is_exact_copy = not self._real_hashes.isdisjoint(image_hashes[impression_index])
            is_leak = scan.calibration.is_match(scores, cosines, scan.evidence_threshold) | is_exact_copy
            evidence = scan.calibration.compute_evidence(scores, cosines)
            best_match = max(zip(is_leak, evidence, scores, cosines, shortlist, strict=True))
            best_matches.append((*best_match, impression_index))
        unsearchable_count = sum(not self._extractor.has_enough_features(template) for template in templates)
        return dict(zip(_BEST_MATCH_COLUMNS, max(best_matches), strict=True)) | {"few": unsearchable_count}

    def _is_one_finger(
        self, embeddings: np.ndarray, get_template: Callable[[int], Template], indices: list[int]
    ) -> bool:
        """Return whether matches connect the impressions at `indices`. The verifier runs only until they do."""
        adjacency = embeddings[indices] @ embeddings[indices].T >= self._scan.same_finger_cosine
        min_score = VERIFIER_PROFILES[self._extractor.verifier_name].min_match_score
        for row in range(1, len(indices)):
            if _is_connected(adjacency):
                return True
            template = get_template(indices[row])
            scores = self._extractor.verifier.compare_templates(template, list(map(get_template, indices[:row])))
            adjacency[row, :row] |= scores >= min_score
            adjacency[:row, row] = adjacency[row, :row]
        return _is_connected(adjacency)

    def _scan_finger(self, samples: list[Sample]) -> dict[str, Any]:
        scan = self._scan
        images = [self._extractor.prepare_full_image(sample.image, scan.dataset.manifest) for sample in samples]
        recognizer_templates = self._extractor.embed_images(images)
        image_hashes = list(map(compute_image_hashes, samples))

        @functools.cache
        def get_template(index: int) -> Template:
            return self._extractor.to_verifier_template(images[index], recognizer_templates[index])

        representative_indices = select_representative_impressions(samples)
        embeddings = np.array([template.embedding for template in recognizer_templates])
        mean_embedding = embeddings[representative_indices].mean(0)
        row = {
            "generator": samples[0].labels["generator"],
            "vector": (mean_embedding / max(np.linalg.norm(mean_embedding), 1e-6)).astype(np.float16).tobytes(),
            "hashes": [int(pixel_hash[:_HASH_DIGIT_COUNT], 16) for *_, pixel_hash in image_hashes],
            "mismatched": not self._is_one_finger(embeddings, get_template, representative_indices),
        }
        if scan.gallery:
            row |= self._search_gallery(scan.gallery, list(map(get_template, range(len(images)))), image_hashes)
        return row

    def __call__(self, shard: Shard) -> None:
        fingers = itertools.groupby(self._scan.dataset.iter_shard_samples(shard), lambda sample: sample.identity)
        buffer = io.BytesIO()
        pq.write_table(pa.Table.from_pylist([self._scan_finger(list(samples)) for _, samples in fingers]), buffer)
        self._scan.partial_results_store.write(_get_partial_result_key(shard), buffer)


def scan_shards(cluster: Cluster, scan: ScanContext, shards: list[Shard]) -> pa.Table:
    """Scan the shards that have no stored result yet, and read the results of all of them.

    Args:
        cluster: The workers.
        scan: The settings of the scan.
        shards: The dataset's first shards, in order.

    Returns:
        A table whose row index is the identity. Its columns are `generator`, `vector` (the normalized mean embedding
        as float16 bytes), `hashes` (truncated pixel hashes) and `mismatched`. With a gallery, it also has `few` (the
        number of images with too few features) and the best match's `leak`, `evidence`, `score`, `cosine`, `print`
        (a gallery index) and `impression`.
    """
    store = scan.partial_results_store
    stored_keys = store.list_file_sizes()
    pending_shards = [shard for shard in shards if _get_partial_result_key(shard) not in stored_keys]
    map_tasks(cluster, functools.partial(_ShardScanner, scan), pending_shards, "shards searched")
    return pa.concat_tables(parse_index(store.read(_get_partial_result_key(shard))) for shard in shards)
