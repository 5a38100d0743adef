"""Calibrates the verifier on real prints whose labels may be wrong.

One finger under two labels (a split finger) adds genuine pairs to the impostor pairs. A few dozen of those raise the
threshold above every leak, so they are detected by their scores and excluded.
"""

from typing import NamedTuple

import numpy as np

from fpfactory.audit.calibration import MIN_CALIBRATION_PAIR_COUNT, VERIFIER_PROFILES, ImpostorCalibration, VerifierName
from fpfactory.audit.gallery import RealPrintGallery
from fpfactory.audit.positive_controls import ProbeResult
from fpfactory.audit.report import RealPrintFaultCounts
from fpfactory.runtime.progress import log

_FALSE_JOIN_PROBABILITY = 0.05  # that the evidence joins any two labels of correctly labelled prints
_MAX_LOGGED_FAULT_COUNT = 20  # of each kind


class CalibrationResult(NamedTuple):
    """The result of `calibrate_verifier`."""

    calibration: ImpostorCalibration
    # Excludes split fingers, because the prints under their other label would fill a control's shortlist.
    probe_results: list[ProbeResult]
    fault_counts: RealPrintFaultCounts


def _detect_outliers(verifier_name: VerifierName, scores: np.ndarray, cosines: np.ndarray) -> np.ndarray:
    """Return a mask of the pairs that score too high to be impostors.

    The threshold uses the default calibration's tail, because the outliers would lengthen a tail fitted to `scores`.
    """
    profile = VERIFIER_PROFILES[verifier_name]
    is_confident_match = scores >= profile.confident_match_score
    if is_confident_match.any() or len(scores) < MIN_CALIBRATION_PAIR_COUNT:
        return is_confident_match
    calibration = ImpostorCalibration.fit(verifier_name, scores, cosines)
    # A smaller deviation would give the standard scores a longer tail than the default one.
    calibration.score_deviation = max(calibration.score_deviation, profile.default_calibration.score_deviation)
    threshold = profile.default_calibration.compute_threshold(len(scores), _FALSE_JOIN_PROBABILITY)
    return calibration.is_match(scores, cosines, threshold)


def _join_split_fingers(
    verifier_name: VerifierName, finger_labels: np.ndarray, pairs: np.ndarray, scores: np.ndarray, cosines: np.ndarray
) -> tuple[np.ndarray, list[list[int]]]:
    """Merge the labels of outliers among `pairs` [N, 2] of gallery indices, until no outlier remains.

    Returns:
        The new label of each print, and the pair of gallery indices that caused each merge.
    """
    labels = finger_labels.copy()
    joining_pairs: list[list[int]] = []
    while True:
        impostor_rows = np.flatnonzero(labels[pairs[:, 0]] != labels[pairs[:, 1]])
        outlier_rows = impostor_rows[_detect_outliers(verifier_name, scores[impostor_rows], cosines[impostor_rows])]
        if not len(outlier_rows):
            return labels, joining_pairs
        for first_index, second_index in pairs[outlier_rows].tolist():
            if labels[first_index] != labels[second_index]:
                labels[labels == labels[second_index]] = labels[first_index]
                joining_pairs.append([first_index, second_index])


def _log_faults(gallery: RealPrintGallery, description: str, index_groups: list[list[int]]) -> None:
    for gallery_indices in index_groups[:_MAX_LOGGED_FAULT_COUNT]:
        log.warning(f"{description}: {' and '.join(gallery.prints[index].display_name for index in gallery_indices)}")
    if len(index_groups) > _MAX_LOGGED_FAULT_COUNT:
        log.warning(f"{description}: {len(index_groups) - _MAX_LOGGED_FAULT_COUNT:,} more")


def calibrate_verifier(
    verifier_name: VerifierName, gallery: RealPrintGallery, probe_results: list[ProbeResult]
) -> CalibrationResult:
    """Fit the impostor distribution, and log the names of faulty prints to standard error.

    Args:
        verifier_name: The verifier that scored the probes.
        gallery: The real prints.
        probe_results: The result of `run_probe_searches`.

    Returns:
        The calibration, which is the verifier's default if there are too few impostor pairs. It has only the counts
        of the faults, because the report may be shared.
    """
    rows = [
        (probe.gallery_index, *comparison)
        for probe in probe_results
        for comparison in zip(*probe.impostor_comparisons, strict=True)
    ]
    table = np.array(rows).reshape(-1, 4)
    pairs = table[:, :2].astype(int)
    scores = table[:, 2]
    cosines = table[:, 3]
    labels, split_pairs = _join_split_fingers(verifier_name, gallery.finger_labels, pairs, scores, cosines)
    is_impostor = labels[pairs[:, 0]] != labels[pairs[:, 1]]
    if is_impostor.sum() >= MIN_CALIBRATION_PAIR_COUNT:
        calibration = ImpostorCalibration.fit(verifier_name, scores[is_impostor], cosines[is_impostor])
    else:
        calibration = VERIFIER_PROFILES[verifier_name].default_calibration

    merged_pairs = [
        [probe.gallery_index, probe.mislabeled_mate_index]
        for probe in probe_results
        if probe.mislabeled_mate_index is not None
    ]
    unusable_indices = np.argwhere(~gallery.usable_mask).tolist()
    _log_faults(gallery, "Real prints that match, but have two labels", split_pairs)
    _log_faults(gallery, "Real prints that seem to be of two fingers, but have one label", merged_pairs)
    _log_faults(gallery, "A real print with no usable ridges", unusable_indices)
    joined_labels = {labels[first_index] for first_index, _ in split_pairs}
    return CalibrationResult(
        calibration,
        [probe for probe in probe_results if labels[probe.gallery_index] not in joined_labels],
        RealPrintFaultCounts(
            split_labels=len(split_pairs), merged_labels=len(merged_pairs), unusable_prints=len(unusable_indices)
        ),
    )
