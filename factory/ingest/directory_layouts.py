"""Inference of labels from directory names alone. An ambiguous layout raises an error instead of being guessed."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from fpfactory.core.errors import FactoryError
from fpfactory.core.label_names import clean_label
from fpfactory.ingest.label_spelling import check_consistent_spelling
from fpfactory.ingest.listing import PrintEntry, SourceListing, SubjectFingerKey

_SEPARATOR = "[ _.-]*"
_HAND = f"(?:left|right|[lr]h?)(?:{_SEPARATOR}hand)?"
_FINGER_NAME = f"(?:(?:thumb|index|middle|ring|little|pinky|pinkie)(?:{_SEPARATOR}finger)?)"
_POSITION_PATTERN = re.compile(
    rf"{_HAND}(?:{_SEPARATOR}(?:{_FINGER_NAME}|[0-5]|[timrl]))?|{_FINGER_NAME}(?:{_SEPARATOR}{_HAND})?", re.IGNORECASE
)
_FINGER = rf"(?:{_POSITION_PATTERN.pattern}|(?:finger|f){_SEPARATOR}(?:10|0?\d))"
_FINGER_IN_NAME_PATTERN = re.compile(rf"(?<![a-z]){_FINGER}(?![a-z])", re.IGNORECASE)
_SUBJECT_AND_FINGER_PATTERN = re.compile(rf"(.+?)[ _.-]+({_FINGER})|(.*\d)[_-](10|0?\d)", re.IGNORECASE)
_SESSION_PATTERN = re.compile(
    rf"(?:\w+[ _-]|\d+)?(?:session|visit|day|week|round|sensor|scanner|device|reader|batch|impression|capture)"
    rf"(?:{_SEPARATOR}\d+|[ _.-]+.*|[a-z])?|db{_SEPARATOR}\d.*|(?:19|20)\d\d-\d\d-\d\d"
    r"|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?"
    r"|enrol+(?:ment)?|gallery|probes?|roll(?:ed)?|plain|flat|latents?|optical|capacitive|thermal|ink|\d+ ?[dp]pi",
    re.IGNORECASE,
)

DirectoryParts = tuple[str, ...]


def create_ambiguous_layout_error(root: Path, ambiguity: str, fix_hint: str) -> FactoryError:
    return FactoryError(f"the layout of {root} is ambiguous: {ambiguity}. {fix_hint}, or list the files in a CSV")


def is_session_level(names: Iterable[str]) -> bool:
    """Return whether all `names` denote sessions, sensors or dataset splits instead of subjects or fingers."""
    return all(map(_SESSION_PATTERN.fullmatch, names))


def _find_repeated_name(directories: Collection[DirectoryParts], level: int) -> tuple[str, str] | None:
    """Return two directories at `level` with the same name and different parents, or None."""
    first_by_name: dict[str, DirectoryParts] = {}
    for directory in directories:
        first = first_by_name.setdefault(directory[level].casefold(), directory)
        if first[:level] != directory[:level]:
            return "/".join(first[: level + 1]), "/".join(directory[: level + 1])
    return None


def _select_subject_levels(is_position: list[bool], unclassified_levels: list[int]) -> list[int]:
    """Return those of `unclassified_levels`, which name neither positions nor sessions, that name the subject."""
    if not any(is_position):
        return unclassified_levels[:-1] or unclassified_levels
    first_position_level = is_position.index(True)
    return [level for level in unclassified_levels if level < first_position_level] or unclassified_levels[:1]


def _infer_level_roles(root: Path, directories: Collection[DirectoryParts], prefix: str) -> list[str]:
    """Return the label, "subject" or "finger", to which each level of `directories` contributes.

    All `directories` have the same depth. `prefix` is their common path under `root`, for suggested templates.
    """
    level_names = [sorted(set(names)) for names in zip(*directories, strict=True)]
    levels = range(len(level_names))
    is_position = [all(map(_POSITION_PATTERN.fullmatch, names)) for names in level_names]
    is_session = [len(names) > 1 and is_session_level(names) for names in level_names]
    unclassified_levels = [level for level in levels if not is_position[level] and not is_session[level]]
    subject_levels = _select_subject_levels(is_position, unclassified_levels)
    last_subject_level = max(subject_levels, default=-1)
    roles = ["subject" if level in subject_levels else "finger" for level in levels]
    fields = ["{}" if is_session[level] else f"{{{roles[level]}}}" for level in levels]
    template = prefix + "/".join([*fields, "{}" if subject_levels else "{subject}_{}"])

    for level in levels:
        if not is_session[level]:
            continue
        if level > last_subject_level or _find_repeated_name(directories, last_subject_level):
            examples = " and ".join(level_names[level][:2])
            raise create_ambiguous_layout_error(
                root,
                f"{examples} look like sessions or sensors, which may or may not share fingers",
                f"If they do, give --names, such as '{template}' (with {{sensor}} for a sensor's directory). "
                "If each has different subjects, put {subject} there too",
            )
        roles[level] = "subject"  # no subject name repeats across these directories, so they are only batches

    repeated_pair = _find_repeated_name(directories, last_subject_level) if len(subject_levels) > 1 else None
    if repeated_pair:
        raise create_ambiguous_layout_error(
            root,
            "the names do not show which directories are subjects, "
            f"or whether {' and '.join(repeated_pair)} are the same",
            f"Give --names, with {{subject}}, {{finger}}, {{sensor}} or {{}} for each directory, as in '{template}'",
        )

    finger_levels = [
        level for level in levels if is_position[level] and re.search(_FINGER_NAME, level_names[level][0], re.I)
    ]
    for level in unclassified_levels:
        if finger_levels and level > max(finger_levels[0], last_subject_level):
            fields[level] = "{}"
            raise create_ambiguous_layout_error(
                root,
                f"there are subdirectories such as {level_names[level][0]} inside a finger's folder",
                f"If they hold one finger, give --names '{prefix}{'/'.join(fields)}/{{}}'",
            )
    return roles


def _join_label(directory: DirectoryParts, roles: list[str], label_name: str) -> str:
    """Join the parts of `directory` whose role is `label_name`. Return "1" if there are none."""
    return "/".join(name for name, role in zip(directory, roles, strict=True) if role == label_name) or "1"


def _infer_identities(
    root: Path, directories: Collection[DirectoryParts], prefix: str
) -> dict[DirectoryParts, SubjectFingerKey]:
    """Return the subject and finger of each of `directories`, which have the same depth."""
    roles = _infer_level_roles(root, directories, prefix)
    if roles == ["subject"]:  # one name may hold both labels, as in ann_left_index
        identities = {}
        for directory in directories:
            if match := _SUBJECT_AND_FINGER_PATTERN.fullmatch(directory[0]):
                identities[directory] = (match[1] or match[3], match[2] or match[4])
        subject_count = len({subject for subject, _ in identities.values()})
        if len(identities) == len(directories) and 1 < subject_count < len(directories):
            return identities
    return {
        directory: (_join_label(directory, roles, "subject"), _join_label(directory, roles, "finger"))
        for directory in directories
    }


def _check_single_finger(root: Path, files: list[PurePosixPath]) -> None:
    """Raise FactoryError if all `files` of one directory name a finger, and they name more than one."""
    file_by_finger = {}
    for file in files:
        finger_names = _FINGER_IN_NAME_PATTERN.findall(file.stem)
        if not finger_names:
            return
        finger_name = finger_names[0].lower()
        if not finger_name.startswith("finger"):  # a number after a hand or a letter may be an impression index
            finger_name = re.sub(r"\d", "", finger_name)
        file_by_finger[re.sub(r"[\W_]", "", finger_name)] = file
    if len(file_by_finger) > 1:
        first, second, *_ = file_by_finger.values()
        raise create_ambiguous_layout_error(
            root,
            f"{first} and {second} share a directory, but are named as two fingers",
            "Give --names, such as '{subject}/{finger}_{}'",
        )


def assign_labels_by_directory(listing: SourceListing, files: list[PurePosixPath]) -> None:
    """Label `files` as `finger/image` or `subject/finger/image`, below the directories that they all share.

    Args:
        listing: Receives the entries, the excluded files and the layout description. Modified in place.
        files: The image paths, relative to `listing.root`.

    Raises:
        FactoryError: The directory names do not determine the labels.
    """
    files_by_parent = defaultdict(list)
    for file in files:
        files_by_parent[file.parent.parts].append(file)
    subdirectories = [PurePosixPath(*parent) for parent in files_by_parent if parent]
    if len(subdirectories) < 2:
        raise FactoryError(
            f"cannot tell the fingers in {listing.root} apart by names such as {files[0]}: give --names, put each "
            "finger in a separate directory, or list the files in a CSV with the columns path, subject and finger"
        )
    common_parts = PurePosixPath(os.path.commonpath(subdirectories)).parts
    directory_by_parent = {parent: tuple(map(clean_label, parent[len(common_parts) :])) for parent in files_by_parent}

    directories_by_depth = defaultdict(list)
    for parent, directory in directory_by_parent.items():
        parent_files = files_by_parent[parent]
        if not directory:
            listing.excluded_files |= dict.fromkeys(map(str, parent_files), "it is not in a finger's folder")
            continue
        for depth in range(len(common_parts) + 1, len(parent)):
            if ancestor_files := files_by_parent.get(parent[:depth]):
                raise create_ambiguous_layout_error(
                    listing.root,
                    f"{ancestor_files[0]} and {parent_files[0]} may or may not be one finger",
                    "Move them to the same depth, give --names",
                )
        _check_single_finger(listing.root, parent_files)
        directories_by_depth[len(directory)].append(directory)

    prefix = "".join(f"{name}/" for name in common_parts)
    identities: dict[DirectoryParts, SubjectFingerKey] = {}
    for directories in directories_by_depth.values():
        identities |= _infer_identities(listing.root, directories, prefix)
    for parent, directory in directory_by_parent.items():
        if directory:
            listing.entries += [PrintEntry(str(file), *identities[directory]) for file in files_by_parent[parent]]
    listing.layout_description = "a directory for each finger"
    check_consistent_spelling(listing.root, listing.entries)
