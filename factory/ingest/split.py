"""`--split`: train, validation and test splits with disjoint subjects."""

import itertools
from collections.abc import Iterable

from fpfactory.core.errors import FactoryError
from fpfactory.ingest.inspection import FingerImpressions
from fpfactory.ingest.listing import PrintEntry
from fpfactory.ingest.recipe import SPLIT_NAMES
from fpfactory.runtime.progress import format_count, log
from fpfactory.storage.records import hash_json

_MIN_SUBJECT_COUNT = 2  # for an impostor pair of two subjects
_MIN_RELIABLE_SUBJECT_COUNT = 10


def _check_split(name: str, fingers: list[FingerImpressions], total_subject_count: int) -> None:
    """Raise FactoryError if a split has too few subjects, and warn if it is unsuitable for evaluation."""
    subject_count = len({finger[0].entry.subject for finger in fingers})
    if subject_count < _MIN_SUBJECT_COUNT:
        raise FactoryError(
            f"--split leaves {name} {subject_count} of the {format_count(total_subject_count, 'subject')}, "
            f"and it needs {_MIN_SUBJECT_COUNT}: raise its share, or set it to 0"
        )
    if name == "train":
        return
    if all(len(finger) == 1 for finger in fingers):
        log.warning(f"Warning: no finger in {name} has two impressions, so nothing can be evaluated on it")
    elif subject_count < _MIN_RELIABLE_SUBJECT_COUNT:
        log.warning(f"Warning: {name} has only {subject_count} subjects, too few for reliable error rates")


def split_subjects(
    fingers: list[FingerImpressions],
    shares: list[float],
    seed: int,
    duplicate_finger_pairs: Iterable[tuple[PrintEntry, PrintEntry]],
) -> dict[str, list[FingerImpressions]]:
    """Assign each subject's fingers to one split.

    Args:
        fingers: The usable prints, grouped by finger.
        shares: The relative subject count of each of `SPLIT_NAMES`.
        seed: Determines the order of the subjects.
        duplicate_finger_pairs: Matching prints with different labels. Both subjects go to the earlier of their splits.

    Returns:
        The fingers of each split whose share is above 0, by split name.

    Raises:
        FactoryError: Every share is 0, or a split gets fewer than two subjects.
    """
    if not any(shares):
        raise FactoryError("--split has three shares of 0: at least one must be positive")
    subjects = sorted({finger[0].entry.subject for finger in fingers}, key=lambda subject: hash_json([seed, subject]))
    boundaries = [round(len(subjects) * total / sum(shares)) for total in itertools.accumulate(shares, initial=0.0)]
    split_indices = {
        subject: index
        for index, (start, stop) in enumerate(itertools.pairwise(boundaries))
        for subject in subjects[start:stop]
    }
    linked_pairs = [(first.subject, second.subject) for first, second in duplicate_finger_pairs]
    while separated := next((pair for pair in linked_pairs if split_indices[pair[0]] != split_indices[pair[1]]), None):
        split_indices |= dict.fromkeys(separated, min(split_indices[subject] for subject in separated))
    splits = {}
    for index, (name, share) in enumerate(zip(SPLIT_NAMES, shares, strict=True)):
        if share:
            splits[name] = [finger for finger in fingers if split_indices[finger[0].entry.subject] == index]
            _check_split(name, splits[name], len(subjects))
    return splits
