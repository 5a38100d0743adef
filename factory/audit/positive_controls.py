"""Searches the gallery with its own prints, to obtain impostor scores and to simulate leaks as positive controls."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fpfactory.audit.calibration import VERIFIER_PROFILES, ImpostorCalibration
from fpfactory.audit.features import AuditFeatureExtractor
from fpfactory.audit.gallery import GalleryComparisons, RealPrintGallery, select_shortlist
from fpfactory.audit.report import PositiveControlCounts
from fpfactory.cluster.data import map_tasks
from fpfactory.cluster.session import Cluster

_MAX_PROBE_COUNT = 1000
_MAX_IMPOSTOR_PAIR_COUNT = 6000  # over all probes
_MAX_IMPOSTORS_PER_PROBE = 20
_MAX_MATES_PER_PROBE = 10
_PROBES_PER_TASK = 50


class ProbeResult(NamedTuple):
    """The search for one real print among the other real prints."""

    gallery_index: int
    impostor_comparisons: GalleryComparisons  # impostors according to the labels, which may be wrong
    mate_comparisons: GalleryComparisons  # the other impressions of its finger; empty unless the probe is a control
    shortlisted_mate_mask: np.ndarray  # the mates that are on the audit's shortlist
    mislabeled_mate_index: int | None  # the gallery index of a mate that appears to be another finger


class _ProbeSearcher:
    """A worker that searches for probes, each given as its gallery index and whether it is a control."""

    def __init__(
        self, extractor: AuditFeatureExtractor, gallery: RealPrintGallery, shortlist_size: int, impostor_count: int
    ) -> None:
        self._gallery = gallery
        self._shortlist_size = shortlist_size
        self._impostor_count = impostor_count
        self._verifier = extractor.verifier
        self._profile = VERIFIER_PROFILES[extractor.verifier_name]

    def _compute_best_score(self, gallery_index: int, candidate_indices: np.ndarray) -> float:
        template = self._gallery.prints[gallery_index].template
        return self._gallery.compute_scores(self._verifier, template, candidate_indices).max()

    def _find_mislabeled_mate(self, mates: GalleryComparisons) -> int | None:
        """Return a mate that belongs to a second finger under the probe's label, or None.

        A poor print matches no mate, whereas the prints of a second finger match each other and no other mate.
        """
        min_score = self._profile.min_match_score
        confident_score = self._profile.confident_match_score
        unmatched_indices = mates.gallery_indices[mates.scores < min_score]
        matched_indices = mates.gallery_indices[mates.scores >= min_score]
        if len(unmatched_indices) < 2 or mates.scores.max() < confident_score:
            return None
        if any(self._compute_best_score(index, matched_indices) >= min_score for index in unmatched_indices):
            return None
        for index in unmatched_indices.tolist():
            if self._compute_best_score(index, unmatched_indices[unmatched_indices != index]) >= confident_score:
                return index
        return None

    def _search_probe(self, gallery_index: int, is_control: bool) -> ProbeResult:
        gallery = self._gallery
        template = gallery.prints[gallery_index].leaked_template
        cosines = gallery.compute_cosines(template)
        cosines[gallery_index] = -np.inf
        is_same_finger = gallery.finger_labels == gallery.finger_labels[gallery_index]

        def compare_nearest(candidate_mask: np.ndarray, max_count: int) -> GalleryComparisons:
            candidate_indices = select_shortlist(np.where(candidate_mask, cosines, -np.inf), max_count)
            return gallery.compare_candidates(self._verifier, template, cosines, candidate_indices)

        impostors = compare_nearest(gallery.usable_mask & ~is_same_finger, self._impostor_count)
        mates = compare_nearest(gallery.usable_mask & is_same_finger & is_control, _MAX_MATES_PER_PROBE)
        is_shortlisted = np.isin(mates.gallery_indices, select_shortlist(cosines, self._shortlist_size))
        return ProbeResult(gallery_index, impostors, mates, is_shortlisted, self._find_mislabeled_mate(mates))

    def __call__(self, probes: Sequence[tuple[int, bool]]) -> list[ProbeResult]:
        return list(itertools.starmap(self._search_probe, probes))


def run_probe_searches(
    cluster: Cluster, extractor: AuditFeatureExtractor, gallery: RealPrintGallery, shortlist_size: int
) -> list[ProbeResult]:
    """Search for a seeded sample of the usable prints. The first probe of each finger is a positive control.

    Args:
        cluster: The workers.
        extractor: The audit's feature extractor.
        gallery: The real prints.
        shortlist_size: The shortlist size of the audit's scan.

    Returns:
        The result of each probe.
    """
    probe_indices = np.random.default_rng(0).permutation(np.flatnonzero(gallery.usable_mask))[:_MAX_PROBE_COUNT]
    if not len(probe_indices):
        return []
    _, first_positions = np.unique(gallery.finger_labels[probe_indices], return_index=True)
    is_control = np.isin(np.arange(len(probe_indices)), first_positions)
    probes = list(zip(probe_indices.tolist(), is_control.tolist(), strict=True))
    tasks = list(itertools.batched(probes, _PROBES_PER_TASK, strict=False))
    impostor_count = min(_MAX_IMPOSTOR_PAIR_COUNT // len(probes), _MAX_IMPOSTORS_PER_PROBE)
    create_worker = functools.partial(_ProbeSearcher, extractor, gallery, shortlist_size, impostor_count)
    return list(itertools.chain.from_iterable(map_tasks(cluster, create_worker, tasks, "control batches")))


def evaluate_positive_controls(
    probe_results: list[ProbeResult], calibration: ImpostorCalibration, evidence_threshold: float
) -> PositiveControlCounts:
    """Count the controls that match a mate at `evidence_threshold`, which the dataset's scan uses too."""
    counts = PositiveControlCounts()
    for probe in probe_results:
        mates = probe.mate_comparisons
        if len(probe.shortlisted_mate_mask):
            is_match = calibration.is_match(mates.scores, mates.cosines, evidence_threshold)
            counts.planted += 1
            counts.matchable += bool(is_match.any())
            counts.caught += bool(is_match[probe.shortlisted_mate_mask].any())
    return counts
