"""Inference of labels from file names, for the layouts of public datasets."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Literal

from fpfactory.core.label_names import clean_label, normalize_name
from fpfactory.imaging.image_files import list_images
from fpfactory.ingest.directory_layouts import (
    assign_labels_by_directory,
    create_ambiguous_layout_error,
    is_session_level,
)
from fpfactory.ingest.listing import PrintEntry, SourceListing

_FINGER_NAMES = ["thumb", "index", "middle", "ring", "little"]
_FVC_DATABASE_PATTERN = re.compile(r"(?:fvc\w*?[ _-]?)?db[ _-]?\d+(?:[ _-]?[ab])?", re.IGNORECASE)
# Images that match no layout count as a second layout if they exceed both limits.
_MAX_UNMATCHED_FILE_COUNT = 3
_MAX_UNMATCHED_FILE_FRACTION = 0.1

# Takes a file's directory and the regex groups of its name. Returns an entry without `file`, or the exclusion reason.
FilenameLayoutParser = Callable[..., PrintEntry | str]
FilenameMatches = dict[PurePosixPath, tuple[str, ...]]  # the regex groups of each file's name
# Where the numbers in file names are unique identifiers. With "none", they do not identify fingers.
NumberingScope = Literal["directory", "dataset", "none"]


def _create_nist_entry(subject: str, device: str, ppi: str | None, capture: str, position: str) -> PrintEntry | str:
    finger = {11: 1, 12: 6}.get(int(position), int(position))  # 11 and 12 are the plain thumbs
    if not 1 <= finger <= 10:
        return f"position {position} is not a single finger"
    sensor = f"{device}-{capture}".lower().lstrip("-")
    return PrintEntry("", subject, str(finger), sensor, float(ppi) if ppi else None, f"{subject}/{sensor}/{position}")


def _parse_sd302(
    _: PurePosixPath, subject: str, device: str, ppi: str | None, capture: str, position: str
) -> PrintEntry | str:
    return _create_nist_entry(subject, device, ppi, capture, position)


def _parse_sd300(_: PurePosixPath, subject: str, capture: str, ppi: str, position: str) -> PrintEntry | str:
    return _create_nist_entry(subject, "", ppi, capture, position)


def _parse_socofing(
    _: PurePosixPath, subject: str, hand: str, finger_name: str, alteration: str | None
) -> PrintEntry | str:
    if alteration:
        return "it is an edited copy of another print"
    thumb_position = 1 if hand.lower() == "right" else 6
    return PrintEntry("", subject, str(thumb_position + _FINGER_NAMES.index(finger_name.lower())))


def _parse_casia(_: PurePosixPath, subject: str, finger: str) -> PrintEntry:
    return PrintEntry("", subject, finger.upper(), dpi=512)


def _parse_subject_position(_: PurePosixPath, subject: str, position: str) -> PrintEntry:
    return PrintEntry("", subject, normalize_name(position))


def _parse_fpgan(directory: PurePosixPath, identity: str) -> PrintEntry:
    return PrintEntry("", str(directory.parent / identity), "1")


def _parse_person_finger_scan(directory: PurePosixPath, person: str, finger: str) -> PrintEntry:
    return PrintEntry("", _create_scoped_name(directory, person), normalize_name(finger))


def _parse_fvc(directory: PurePosixPath, finger: str) -> PrintEntry:
    """Treat each directory as a sensor with separately numbered fingers."""
    sensor = directory.as_posix().lower().removeprefix(".")
    return PrintEntry("", _create_scoped_name(directory, finger), "1", sensor)


def _create_scoped_name(directory: PurePosixPath, name: str) -> str:
    return (directory / normalize_name(name)).as_posix()


_LAYOUTS: dict[str, tuple[str, FilenameLayoutParser]] = {
    "NIST SD302": (r"(\d{8})_([a-z])_(?:(\d{3,4})_)?(roll|plain|slap)_(\d\d)", _parse_sd302),
    "NIST SD300": (r"(\d{8})_(roll|plain)_(\d{3,4})_(\d\d)", _parse_sd300),
    "NIST SD4": (r"[fs](\d{4})_(0[1-9]|10)", _parse_subject_position),
    "SOCOFing": (rf"(\d+)__[mf]_(left|right)_({'|'.join(_FINGER_NAMES)})_finger(_\w+)?", _parse_socofing),
    "CASIA": (r"(\d+)_([lr]\d)_\d+", _parse_casia),
    "MINEX": (r"[ab](\d{3})_(\d\d)", _parse_subject_position),
    "FPGAN-Control": (r"(id_\d+)_im\d+_instance\d+", _parse_fpgan),
    "person_finger_scan": (r"(\d+)_(\d+)_\d+", _parse_person_finger_scan),
    "FVC": (r"(\d+)_\d+", _parse_fvc),
}
# The --names templates of layouts whose names are only numbers. Files in a per-finger directory may match these too.
_NUMERIC_LAYOUT_TEMPLATES = {"person_finger_scan": "{subject}_{finger}_{}", "FVC": "{subject}_{}"}
# Those of datasets whose file names are unique, so that a name in two directories indicates another dataset.
_UNIQUE_LAYOUT_TEMPLATES = {
    "NIST SD4": "{:1.1}{subject:4.4}_{finger}",
    "SOCOFing": "{subject}__{}_{finger}_finger",
    "CASIA": "{subject}_{finger}_{}",
    "MINEX": "{:1.1}{subject:3.3}_{finger}",
}


def _match_layouts(files: list[PurePosixPath]) -> dict[str, FilenameMatches]:
    """Group `files` by the first layout whose pattern matches. Files that match none are omitted."""
    matches_by_layout: dict[str, FilenameMatches] = defaultdict(dict)
    for file in files:
        for layout, (pattern, _) in _LAYOUTS.items():
            if match := re.fullmatch(pattern, file.stem, re.IGNORECASE):
                matches_by_layout[layout][file] = match.groups()
                break
    return matches_by_layout


def _check_unique_across_directories(root: Path, names: dict[PurePosixPath, str], template: str) -> None:
    """Raise FactoryError, which suggests `template`, if files in two directories have the same value in `names`."""
    first_by_name: dict[str, PurePosixPath] = {}
    for file, name in names.items():
        first = first_by_name.setdefault(normalize_name(name), file)
        if first.parent != file.parent:
            raise create_ambiguous_layout_error(
                root,
                f"{first} and {file} may or may not be from one person",
                f"If the directories share subjects, give --names '{{}}/{template}' (with {{sensor}} first, if they "
                f"are sensors). If each has different subjects, give --names '{{subject}}/{template}'. If each "
                "directory is one finger, give --names '{subject}/{}'",
            )


def _find_fvc_database(directory: PurePosixPath) -> PurePosixPath | None:
    """Return the innermost of `directory` and its ancestors that is named like an FVC database, or None."""
    return next((path for path in (directory, *directory.parents) if _FVC_DATABASE_PATTERN.fullmatch(path.name)), None)


def _has_one_database_per_directory(directories: set[PurePosixPath]) -> bool:
    databases = set(map(_find_fvc_database, directories))
    return None not in databases and len(databases) == len(directories)


def _infer_numbering_scope(root: Path, layout: str, matches: FilenameMatches) -> NumberingScope:
    """Return the scope of the numbers in the file names of a numeric `layout`, or raise FactoryError."""
    directories = {file.parent for file in matches}
    if len(directories) == 1 or _has_one_database_per_directory(directories):
        return "directory"
    template = _NUMERIC_LAYOUT_TEMPLATES[layout]
    stems = {file: file.stem for file in matches}
    subject_numbers = {file: groups[0] for file, groups in matches.items()}
    finger_count = len({(file.parent, *map(normalize_name, groups)) for file, groups in matches.items()})
    if layout == "person_finger_scan" and all(
        int(number) in map(int, re.findall(r"\d+", str(file.parent))) for file, number in subject_numbers.items()
    ):  # each file's directory path contains its subject number
        _check_unique_across_directories(root, stems, template)
        is_nested = finger_count == len(directories) > len({directory.parent for directory in directories}) > 1
        return "none" if is_nested else "dataset"
    is_session = is_session_level(directory.name for directory in directories)
    if finger_count == len(directories) and not is_session:
        return "none"
    _check_unique_across_directories(root, stems, template)
    if finger_count == len(matches) and not is_session:  # no two files share a finger, as with dates and times
        return "none"
    _check_unique_across_directories(root, subject_numbers, template)
    if is_session:
        is_sensor = all(re.search("sensor|scanner", directory.name, re.I) for directory in directories)
        return "directory" if is_sensor else "dataset"
    raise create_ambiguous_layout_error(
        root,
        f"the directory of {min(matches)} may be one finger, or hold files that are named for their fingers",
        f"Give --names '{{subject}}/{{}}' for the first or --names '{{}}/{template}' for the second",
    )


def _deduplicate_captures(listing: SourceListing) -> None:
    """Keep only the resolution of each capture that is nearest to 500 dpi. Modifies `listing` in place."""
    entries_by_capture = defaultdict(list)
    for entry in listing.entries:
        entries_by_capture[entry.capture_id or entry.file].append(entry)
    listing.entries = []
    for entries in entries_by_capture.values():
        selected = min(entries, key=lambda entry: abs((entry.dpi or 500) - 500))
        listing.entries.append(selected)
        listing.excluded_files |= {
            entry.file: f"it is the same capture as {selected.file}" for entry in entries if entry != selected
        }


def _assign_labels_by_filename(
    listing: SourceListing, matches_by_layout: dict[str, FilenameMatches], scopes: dict[str, NumberingScope]
) -> None:
    """Parse the names of the matched files into entries. Modifies `listing` in place."""
    for layout, matches in matches_by_layout.items():
        if template := _UNIQUE_LAYOUT_TEMPLATES.get(layout):
            _check_unique_across_directories(listing.root, {file: file.stem for file in matches}, template)
        parse_filename = _LAYOUTS[layout][1]
        for file, groups in matches.items():
            directory = PurePosixPath("" if scopes.get(layout) == "dataset" else clean_label(str(file.parent)))
            entry = parse_filename(directory, *groups)
            if isinstance(entry, str):
                listing.excluded_files[str(file)] = entry
                continue
            if len(matches_by_layout) > 1:  # subject 1 of one dataset is not subject 1 of another
                entry = entry._replace(subject=f"{layout}/{entry.subject}", sensor=entry.sensor or layout)
            listing.entries.append(entry._replace(file=str(file)))
    listing.layout_description = " and ".join(f"{layout} names" for layout in matches_by_layout)
    listing.may_repeat_across_sensors = "FVC" in matches_by_layout and all(
        re.fullmatch(r"db\d_[ab]", file.parent.name, re.IGNORECASE) for file in matches_by_layout["FVC"]
    )
    _deduplicate_captures(listing)


def read_directory_listing(root: Path) -> SourceListing:
    """List the images under `root`, labelled by their file names or else by their directory names.

    Args:
        root: The source directory.

    Returns:
        The labelled entries and the excluded files.

    Raises:
        FactoryError: `root` contains no images, or its layout is ambiguous.
    """
    files, excluded_files = list_images(root)
    fix_hint = "Give a path template with --names, such as '{}/{subject}_{finger}_{}', or list the files in a CSV"
    listing = SourceListing(root, fix_hint=fix_hint, excluded_files=excluded_files)
    matches_by_layout = _match_layouts(files)
    unmatched_files = [file for file in files if not any(file in matches for matches in matches_by_layout.values())]
    if len(unmatched_files) >= len(files) / 2:
        assign_labels_by_directory(listing, files)
        return listing
    scopes = {
        layout: _infer_numbering_scope(root, layout, matches)
        for layout, matches in matches_by_layout.items()
        if layout in _NUMERIC_LAYOUT_TEMPLATES
    }
    rejected_layouts = [layout for layout, scope in scopes.items() if scope == "none"]
    if rejected_layouts and len(scopes) == len(matches_by_layout):
        assign_labels_by_directory(listing, files)
        return listing
    for layout in rejected_layouts:
        unmatched_files.extend(matches_by_layout.pop(layout))
    if len(unmatched_files) > max(_MAX_UNMATCHED_FILE_COUNT, _MAX_UNMATCHED_FILE_FRACTION * len(files)):
        raise create_ambiguous_layout_error(
            root,
            f"most files have {' or '.join(matches_by_layout)} names, but {len(unmatched_files):,} do not, "
            f"such as {unmatched_files[0]}",
            "Give --names, ingest the two layouts separately",
        )
    reason = "its name does not follow the layout of the others"
    listing.excluded_files |= dict.fromkeys(map(str, unmatched_files), reason)
    _assign_labels_by_filename(listing, matches_by_layout, scopes)
    return listing
