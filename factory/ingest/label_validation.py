"""The label check: prints with the same label should match, and prints with different labels should not.

Scores come from the descriptors of `recognizer-fast`, and allow any rotation.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fpfactory.imaging.types import Uint8Image
from fpfactory.ingest.listing import PrintEntry, SubjectFingerKey
from fpfactory.matching.backend import MatcherBackend, open_matcher_backend
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.models.recognition.matching import CONFIDENT_MATCH_SCORE
from fpfactory.registry.catalog import FAST_RECOGNIZER_NAME

MIN_LABEL_CHECK_PRINTS = 12  # fewer prints are too little evidence about the labels
_MATCH_SCORE = 0.2  # almost no impostor pair reaches it
_NON_MATCH_SCORE = 0.09  # a few percent of impostor pairs reach it
_RANDOM_LABELS_MEDIAN_SCORE = 0.07  # the median genuine score is below it if the labels carry almost no information
_GENUINE_COMPARISON_COUNT = 8  # per print, approximately
_IMPOSTOR_COMPARISON_COUNT = 4  # per print: its nearest neighbours by embedding
_MIN_CLEAR_AREA_MM2 = 70  # with less clear ridge area, two prints of one finger may fail to match
_MIXED_NON_MATCH_FRACTION = 0.4  # of a label's pairs; with two fingers under one label, over half do not match
_MAX_CROSS_SENSOR_DUPLICATE_FRACTION = 0.75  # FVC2000 repeats two thirds of its fingers across sensors

# The check fails if the faulty labels exceed both their count limit and the fraction limit.
_MAX_DUPLICATE_LABEL_COUNT = 4
_MAX_MIXED_LABEL_COUNT = 1
_MAX_FAULTY_LABEL_FRACTION = 0.25


class LabelCheckSample(NamedTuple):
    """A print that the label check compares."""

    entry: PrintEntry
    image: Uint8Image  # at 500 dpi
    clear_area_mm2: float
    is_randomly_sampled: bool  # False if it was selected because its label resembles a sampled one


@dataclass
class LabelCheckResult:
    """The outcome of the label check."""

    error_message: str | None = None  # set if the prints contradict the labels as a whole
    warnings_by_file: dict[str, str] = field(default_factory=dict)
    # Pairs of prints of one finger under two labels.
    duplicate_finger_pairs: list[tuple[PrintEntry, PrintEntry]] = field(default_factory=list)
    # Whether there are many such pairs because the dataset's publisher numbered each sensor's fingers separately.
    has_cross_sensor_duplicates: bool = False


@functools.cache
def _load_recognizer() -> MatcherBackend:
    return open_matcher_backend(FAST_RECOGNIZER_NAME)


def _encode_identities(identities: Sequence[SubjectFingerKey]) -> np.ndarray:
    """Return an integer ID for each identity, in order of first appearance."""
    ids: dict[SubjectFingerKey, int] = {}
    return np.array([ids.setdefault(identity, len(ids)) for identity in identities])


class _LabelPairScores:
    """Match scores between N samples. A random subset of the genuine (same-label) pairs is scored on construction."""

    def __init__(self, samples: list[LabelCheckSample], backend: MatcherBackend) -> None:
        self.samples = samples
        self._backend = backend
        self._templates = list(backend.extract_templates((sample.image for sample in samples), REFERENCE_DPI))
        self.label_ids = _encode_identities([sample.entry.identity for sample in samples])  # [N]
        is_same_label = self.label_ids[:, None] == self.label_ids
        random_values = np.random.default_rng(0).random(is_same_label.shape)
        is_selected = np.triu(is_same_label & (random_values * is_same_label.sum(1) < _GENUINE_COMPARISON_COUNT), 1)
        self.genuine_mask = is_selected | is_selected.T  # [N, N]: the scored pairs
        self.genuine_scores = np.zeros(is_same_label.shape)  # [N, N]
        for index, mate_mask in enumerate(is_selected):
            scores = self._compare_samples(index, np.flatnonzero(mate_mask))
            self.genuine_scores[index, mate_mask] = scores
            self.genuine_scores[mate_mask, index] = scores

    def _compare_samples(self, probe_index: int, candidate_indices: np.ndarray) -> np.ndarray:
        candidates = [self._templates[index] for index in candidate_indices]
        return self._backend.compare_templates(self._templates[probe_index], candidates)

    def find_impostor_matches(self) -> dict[int, int]:
        """Map the index of each sample that matches one with a different label to the index of its best such match."""
        embeddings = np.array([template.embedding for template in self._templates])
        matches = {}
        for index, similarities in enumerate(embeddings @ embeddings.T):
            impostors = np.flatnonzero(self.label_ids != self.label_ids[index])
            impostors = impostors[np.argsort(-similarities[impostors])[:_IMPOSTOR_COMPARISON_COUNT]]
            scores = self._compare_samples(index, impostors)
            if scores.max() >= CONFIDENT_MATCH_SCORE:
                matches[index] = int(impostors[scores.argmax()])
        return matches


def _is_systematic(faulty_count: int, label_count: int, max_faulty_count: int) -> bool:
    return faulty_count > max(max_faulty_count, _MAX_FAULTY_LABEL_FRACTION * label_count)


def _detect_duplicate_labels(
    scores: _LabelPairScores, result: LabelCheckResult, may_repeat_across_sensors: bool
) -> None:
    """Find fingers that have several labels. Modifies `result` in place."""
    entries = [sample.entry for sample in scores.samples]
    label_ids = scores.label_ids
    impostor_matches = scores.find_impostor_matches()
    sample_counts = np.bincount(label_ids)
    match_counts = Counter(label_ids[index] for index in impostor_matches)
    # A label is a duplicate if most of its samples match one with another label.
    pair_by_duplicate_label = {
        label_ids[index]: (index, match_index)
        for index, match_index in impostor_matches.items()
        if 2 * match_counts[label_ids[index]] > sample_counts[label_ids[index]]
    }
    for index, match_index in impostor_matches.items():
        mate_scores = scores.genuine_scores[index, scores.genuine_mask[index]]
        matches_no_mate = len(mate_scores) > 0 and mate_scores.max() < _NON_MATCH_SCORE
        if matches_no_mate or pair_by_duplicate_label.get(label_ids[index]) == (index, match_index):
            warning = f"it matches {entries[match_index].file}, which has another label"
            result.warnings_by_file[entries[index].file] = warning
    entry_pairs = {
        label_id: (entries[index], entries[match_index])
        for label_id, (index, match_index) in pair_by_duplicate_label.items()
    }
    result.duplicate_finger_pairs = list(entry_pairs.values())

    sampled_labels = {
        label_id for label_id, sample in zip(label_ids, scores.samples, strict=True) if sample.is_randomly_sampled
    }
    sampled_pairs = [pair for label_id, pair in entry_pairs.items() if label_id in sampled_labels]
    if not _is_systematic(len(sampled_pairs), len(sampled_labels), _MAX_DUPLICATE_LABEL_COUNT):
        return
    same_sensor_count = sum(first.sensor == second.sensor for first, second in sampled_pairs)
    if (
        may_repeat_across_sensors
        and len(sampled_pairs) <= _MAX_CROSS_SENSOR_DUPLICATE_FRACTION * len(sampled_labels)
        and same_sensor_count <= _MAX_DUPLICATE_LABEL_COUNT
    ):
        result.has_cross_sensor_duplicates = True
        return
    result.error_message = (
        f"{len(sampled_pairs):,} of {len(sampled_labels):,} fingers checked are also there under another label, "
        f"such as {sampled_pairs[0][0].file} and {sampled_pairs[0][1].file}"
    )


def _detect_mixed_labels(scores: _LabelPairScores, result: LabelCheckResult) -> None:
    """Find labels that cover several fingers. Modifies `result` in place."""
    files = [sample.entry.file for sample in scores.samples]
    is_clear = np.array([sample.clear_area_mm2 >= _MIN_CLEAR_AREA_MM2 for sample in scores.samples])
    pair_mask = scores.genuine_mask & is_clear & is_clear[:, None]
    if not pair_mask.any():
        return
    has_mate = pair_mask.any(axis=1)
    best_mate_scores = np.where(pair_mask, scores.genuine_scores, -np.inf).max(axis=1)
    mates_match = np.median(best_mate_scores[has_mate]) >= _MATCH_SCORE
    if not mates_match and np.median(scores.genuine_scores[pair_mask]) >= _RANDOM_LABELS_MEDIAN_SCORE:
        return  # low-quality prints: the labels are informative, but no single score is reliable

    checked_labels = np.unique(scores.label_ids[has_mate])
    non_matches_by_label = []  # the index pairs of each mixed label
    for label_id in checked_labels:
        pairs = np.argwhere(np.triu(pair_mask) & (scores.label_ids == label_id))
        non_matches = pairs[scores.genuine_scores[*pairs.T] < _NON_MATCH_SCORE]
        if len(non_matches) >= _MIXED_NON_MATCH_FRACTION * len(pairs):
            non_matches_by_label.append(non_matches.tolist())
    if _is_systematic(len(non_matches_by_label), len(checked_labels), _MAX_MIXED_LABEL_COUNT):
        first, second = min(itertools.chain(*non_matches_by_label), key=lambda pair: scores.genuine_scores[*pair])
        result.error_message = (
            f"{len(non_matches_by_label):,} of {len(checked_labels):,} fingers checked hold prints that do not match, "
            f"such as {files[first]} and {files[second]}"
        )
        return
    for index_pairs in non_matches_by_label:
        outlier = Counter(itertools.chain(*index_pairs)).most_common(1)[0][0]
        mate = next(first + second - outlier for first, second in index_pairs if outlier in (first, second))
        warning = f"it does not match {files[mate]}, which has the same label"
        result.warnings_by_file.setdefault(files[outlier], warning)


def validate_labels(
    samples: list[LabelCheckSample], may_repeat_across_sensors: bool = False
) -> LabelCheckResult | None:
    """Check the labels of `samples` against their match scores.

    Args:
        samples: The prints to compare.
        may_repeat_across_sensors: Whether one finger may legitimately have a different label for each sensor.

    Returns:
        The result, or None if there are fewer than `MIN_LABEL_CHECK_PRINTS` samples or fewer than two fingers.
    """
    if len(samples) < MIN_LABEL_CHECK_PRINTS or len({sample.entry.identity for sample in samples}) < 2:
        return None
    scores = _LabelPairScores(samples, _load_recognizer())
    result = LabelCheckResult()
    _detect_duplicate_labels(scores, result, may_repeat_across_sensors)
    if not result.error_message:
        _detect_mixed_labels(scores, result)
    return result
