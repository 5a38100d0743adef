"""Finds duplicate fingers, and reports them with the fingers whose impressions do not match each other."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fpfactory.audit.calibration import VERIFIER_PROFILES
from fpfactory.audit.features import AuditFeatureExtractor
from fpfactory.audit.overlap import compute_overlap_threshold, score_overlap
from fpfactory.audit.report import DuplicateFinger, GeneratorIdentityCounts, IdentityReport
from fpfactory.audit.scan import ScanContext
from fpfactory.cluster.data import map_tasks
from fpfactory.cluster.session import Cluster
from fpfactory.dataset.dataset import Dataset
from fpfactory.identification.nearest_neighbors import find_nearest_predecessors
from fpfactory.imaging.types import Uint8Image
from fpfactory.matching.preprocessing import select_representative_impressions

_MAX_IMPRESSION_COUNT = 3  # of each finger, that the verifier compares
_MIN_ROUND_PAIR_COUNT = 24
_FINGERS_PER_ROUND_PAIR = 200  # a round also verifies at least one pair for this many fingers
_PAIRS_PER_TASK = 6
_SHORTLISTED_PAIR_FRACTION = 0.005  # of all pairs: those as close as the impostors that the threshold was fitted to
_MAX_LOOKALIKE_GROUP_SIZE = 100  # the limit of `generate --lookalikes`

# The dataset sizes at which the duplicate rate is reported.
_RATE_CURVE_MIN_SIZE = 10
_RATE_CURVE_POINT_COUNT = 16


class _DuplicateVerifier(NamedTuple):
    """A worker that scores pairs of identities [N, 2]."""

    feature_extractor: AuditFeatureExtractor
    dataset: Dataset

    def _load_images(self, identity: int) -> list[Uint8Image]:
        samples = self.dataset.finger(identity)
        indices = select_representative_impressions(samples)[:_MAX_IMPRESSION_COUNT]
        return [
            self.feature_extractor.prepare_full_image(samples[index].image, self.dataset.manifest) for index in indices
        ]

    def _compare_fingers(self, first_identity: int, second_identity: int) -> tuple[float, float, int]:
        """Return the verifier's best score, the best `score_overlap`, and the number of image pairs."""
        extractor = self.feature_extractor
        first_images = self._load_images(first_identity)
        second_images = self._load_images(second_identity)
        first_templates = list(map(extractor.extract_template, first_images))
        second_templates = list(map(extractor.extract_template, second_images))
        score = max(
            extractor.verifier.compare_templates(template, second_templates).max() for template in first_templates
        )
        overlap_score = -math.inf
        if score >= VERIFIER_PROFILES[extractor.verifier_name].min_match_score:
            template_pairs = itertools.product(
                extractor.extract_overlap_templates(first_images), extractor.extract_overlap_templates(second_images)
            )
            overlap_score = max(itertools.starmap(score_overlap, template_pairs))
        return score, overlap_score, len(first_images) * len(second_images)

    def __call__(self, identity_pairs: np.ndarray) -> list[tuple[float, float, int]]:
        return list(itertools.starmap(self._compare_fingers, identity_pairs.tolist()))


def _find_exact_copies(finger_table: pa.Table) -> dict[int, DuplicateFinger]:
    """Return the fingers that contain the same image as an earlier finger, by identity."""
    image_identities = pc.list_parent_indices(finger_table["hashes"]).to_numpy()
    image_hashes = pc.list_flatten(finger_table["hashes"]).to_numpy()
    _, first_indices, inverse = np.unique(image_hashes, return_index=True, return_inverse=True)
    pairs = np.stack([image_identities, image_identities[first_indices[inverse]]], axis=1)
    return {
        identity: DuplicateFinger(identity=identity, of=original_identity)
        for identity, original_identity in pairs[pairs[:, 0] != pairs[:, 1]].tolist()
    }


def _find_duplicates(
    cluster: Cluster, scan: ScanContext, finger_table: pa.Table, false_alarm: float
) -> tuple[list[DuplicateFinger], int]:
    """Return the duplicates in order of identity, and the number of verified pairs.

    Pairs are verified in descending order of cosine, in rounds of doubling size, until no pair in the second half of
    a round reaches the verifier's minimum score.
    """
    calibration = scan.calibration
    finger_count = len(finger_table)
    create_worker = functools.partial(_DuplicateVerifier, scan.feature_extractor, scan.dataset)
    # Descriptor scores correlate with the embedding that selects the pairs, so the threshold must allow for all the
    # pairs that could have been selected.
    eligible_pair_count = finger_count**2 / 2 * _SHORTLISTED_PAIR_FRACTION if calibration.judge != "nbis" else 0
    # An ingested dataset does not record its lookalikes, so every dataset is tested as if it had the largest groups.
    lookalike_group_size = min(finger_count, _MAX_LOOKALIKE_GROUP_SIZE)
    lookalike_pair_count = max(finger_count * (lookalike_group_size - 1) / 2, eligible_pair_count)
    min_round_size = max(_MIN_ROUND_PAIR_COUNT, finger_count // _FINGERS_PER_ROUND_PAIR)

    embeddings = np.frombuffer(b"".join(finger_table["vector"].to_pylist()), np.float16).reshape(finger_count, -1)
    neighbours, cosines = find_nearest_predecessors(embeddings)
    duplicates = _find_exact_copies(finger_table)
    candidates = np.argsort(-cosines, kind="stable")[: np.isfinite(cosines).sum()]
    candidates = candidates[~np.isin(candidates, list(duplicates))]

    verified_count = 0
    while verified_count < len(candidates):
        batch = candidates[verified_count : verified_count + max(verified_count, min_round_size)]
        verified_count += len(batch)
        tasks = np.array_split(np.stack([batch, neighbours[batch]], axis=1), math.ceil(len(batch) / _PAIRS_PER_TASK))
        results = map_tasks(cluster, create_worker, tasks, "batches of pairs")
        scores, overlap_scores, image_pair_counts = np.concatenate(results).T

        comparison_count = max(verified_count, eligible_pair_count) * _MAX_IMPRESSION_COUNT**2
        evidence_threshold = calibration.compute_threshold(comparison_count, false_alarm)
        overlap_threshold = compute_overlap_threshold(lookalike_pair_count * image_pair_counts.max(), false_alarm)
        is_duplicate = calibration.is_match(scores, cosines[batch], evidence_threshold)
        is_duplicate &= overlap_scores >= overlap_threshold
        for identity, score in zip(batch[is_duplicate].tolist(), scores[is_duplicate], strict=True):
            duplicates[identity] = DuplicateFinger(
                identity=identity, of=neighbours[identity], score=score, cosine=cosines[identity]
            )
        # Rejected candidates continue the search too, because lookalikes can rank before a true duplicate.
        if (scores[len(scores) // 2 :] < VERIFIER_PROFILES[calibration.judge].min_match_score).all():
            break
    return [duplicates[identity] for identity in sorted(duplicates)], verified_count


def evaluate_identities(
    cluster: Cluster, scan: ScanContext, finger_table: pa.Table, false_alarm: float
) -> IdentityReport:
    """Search the scanned fingers for duplicates, and count those and the mismatched fingers by generator.

    Args:
        cluster: The workers.
        scan: The settings of the scan.
        finger_table: The result of `scan_shards`.
        false_alarm: The probability of reporting any duplicate in a dataset that has none.

    Returns:
        The identity section of the audit's report.
    """
    duplicates, verified_count = _find_duplicates(cluster, scan, finger_table, false_alarm)
    finger_count = len(finger_table)
    generators = finger_table["generator"].to_numpy()
    is_mismatched = finger_table["mismatched"].to_numpy()
    duplicate_identities = np.array([duplicate.identity for duplicate in duplicates], np.int64)
    original_identities = np.array([duplicate.of for duplicate in duplicates], np.int64)
    duplicate_generators = generators[duplicate_identities]
    has_same_generator = duplicate_generators == generators[original_identities]
    curve_sizes = np.geomspace(min(_RATE_CURVE_MIN_SIZE, finger_count), finger_count, _RATE_CURVE_POINT_COUNT)
    return IdentityReport(
        fingers=finger_count,
        mismatched=np.flatnonzero(is_mismatched).tolist(),
        duplicates=duplicates,
        pairs_checked=verified_count,
        by_generator={
            name: GeneratorIdentityCounts(
                fingers=(generators == name).sum(),
                mismatched=is_mismatched[generators == name].sum(),
                duplicates_within=(has_same_generator & (duplicate_generators == name)).sum(),
                duplicates_across=(~has_same_generator & (duplicate_generators == name)).sum(),
            )
            for name in sorted(set(generators))
        },
        duplicate_rate=[
            (size, np.searchsorted(duplicate_identities, size) / size)
            for size in np.unique(curve_sizes.round().astype(int)).tolist()
        ],
    )
