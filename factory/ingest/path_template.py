"""Extraction of labels with `--names`, a template for each file's path."""

import itertools
import re
import string
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import parse

from fpfactory.core.errors import FactoryError
from fpfactory.core.label_names import clean_label, normalize_finger_label
from fpfactory.imaging.decoding import get_image_formats
from fpfactory.imaging.image_files import list_images
from fpfactory.imaging.resolution import MAX_DPI, MIN_DPI
from fpfactory.ingest.label_spelling import check_consistent_spelling
from fpfactory.ingest.listing import PrintEntry, SourceListing

_FIELD_NAMES = ("subject", "finger", "sensor", "dpi")
_MAX_FIELD_COUNT = 12  # each field adds backtracking time for a path that does not match
_FIELD_TYPES = {
    "label": parse.with_pattern(r"[^/]+?")(lambda text: text),
    "number": parse.with_pattern(r"\d+(?:\.\d+)?")(lambda text: text),
}

PathLabelParser = Callable[[str], dict[str, str] | None]


def _split_template(template: str) -> list[tuple[str, str | None, str]]:
    """Validate `template`, and return each literal text with the name and format spec of the field after it."""
    try:
        segments = [(literal, name, spec or "") for literal, name, spec, _ in string.Formatter().parse(template)]
    except ValueError:
        raise FactoryError(f"--names '{template}' has an unmatched brace") from None
    names = [name for _, name, _ in segments if name is not None]
    if unknown_names := [name for name in names if name and name not in _FIELD_NAMES]:
        raise FactoryError(
            f"--names has no field {{{unknown_names[0]}}}: "
            "its fields are subject, finger, sensor and dpi, and {} skips any other text"
        )
    if not {"subject", "finger"} & set(names) or len(names) > _MAX_FIELD_COUNT:
        raise FactoryError(f"--names needs {{subject}} or {{finger}}, and takes at most {_MAX_FIELD_COUNT} fields")
    for (_, name, spec), (separator, next_name, next_spec) in itertools.pairwise(segments):
        if name is not None and next_name is not None and not (separator or spec or next_spec):
            raise FactoryError(
                f"--names does not show where {{{name}}} ends and {{{next_name}}} starts: "
                f"put the separator between them, or give a length, as in {{{name}:3.3}} for three characters"
            )
    return segments


def _compile_template(template: str, require_equal_repeats: bool) -> PathLabelParser:
    """Return a function that gives the labels of a path, or None if the path does not match `template`.

    With `require_equal_repeats`, a repeated field must match the same text each time. Otherwise its values are joined.
    """
    pattern = ""
    name_by_key = {}
    for index, (literal, name, spec) in enumerate(_split_template(template)):
        pattern += literal.replace("{", "{{").replace("}", "}}")
        if name:
            key = name if require_equal_repeats else f"{name}{index}"
            name_by_key[key] = name
            pattern += f"{{{key}:{spec or ('number' if name == 'dpi' else 'label')}}}"
        elif name is not None:
            pattern += f"{{:{spec or 'label'}}}"
    # An anonymous field that is a complete path component skips any number of directories.
    pattern = re.sub(r"(?<![^/])\{:label\}(?![^/])", "{}", pattern)
    try:
        parser = parse.compile(pattern, _FIELD_TYPES)
        parser.parse("")  # the regex is compiled on first use
    except ValueError, NotImplementedError:
        raise FactoryError(f"--names '{template}' has an invalid format after a colon") from None

    def parse_path(path: str) -> dict[str, str] | None:
        match = parser.parse(path)
        if not match:
            return None
        labels: dict[str, str] = {}
        for key, name in name_by_key.items():
            value = clean_label(str(match[key]))
            labels[name] = f"{labels[name]}/{value}" if name in labels else value
        return labels

    return parse_path


def _create_entry(file: str, labels: dict[str, str]) -> PrintEntry:
    finger = normalize_finger_label(labels.get("finger", "1"))
    dpi = labels.get("dpi")
    if dpi and not (dpi.replace(".", "", 1).isdecimal() and MIN_DPI <= float(dpi) <= MAX_DPI):
        raise FactoryError(f"--names reads the dpi of {file} as {dpi}, not a number from {MIN_DPI} to {MAX_DPI}")
    identity = (labels["subject"], finger) if "subject" in labels else (finger, "1")
    return PrintEntry(file, *identity, labels.get("sensor", ""), float(dpi) if dpi else None)


def _normalize_path(path: str) -> str:
    """Strip an image extension from `path`, and apply `clean_label`."""
    suffix = PurePosixPath(path).suffix
    return clean_label(path.removesuffix(suffix) if suffix.lower() in get_image_formats() else path)


def read_template_listing(root: Path, template: str) -> SourceListing:
    """List the images under `root`, labelled by a path template.

    Args:
        root: The source directory.
        template: The value of `--names`.

    Returns:
        The labelled entries. Files whose paths do not match are excluded.

    Raises:
        FactoryError: `template` is invalid, matches no image, or gives an invalid dpi or inconsistently spelt labels.
    """
    normalized_template = _normalize_path(template.replace("\\", "/").removeprefix("./"))
    parse_equal_repeats = _compile_template(normalized_template, require_equal_repeats=True)
    parse_joined_repeats = _compile_template(normalized_template, require_equal_repeats=False)
    files, excluded_files = list_images(root)
    listing = SourceListing(
        root, f"--names '{template}'", "Correct --names, or list the files in a CSV", excluded_files=excluded_files
    )
    paths = {str(file): _normalize_path(str(file)) for file in files}
    matched_paths = {file: path for file, path in paths.items() if parse_joined_repeats(path)}
    if not matched_paths:
        raise FactoryError(
            f"--names '{template}' matches no image: it must match a complete path, such as '{paths[str(files[0])]}'"
        )
    has_equal_repeats = all(map(parse_equal_repeats, matched_paths.values()))
    parse_path = parse_equal_repeats if has_equal_repeats else parse_joined_repeats
    for file, path in matched_paths.items():
        if labels := parse_path(path):
            listing.entries.append(_create_entry(file, labels))
    listing.excluded_files |= dict.fromkeys(paths.keys() - matched_paths.keys(), "its path does not match --names")
    check_consistent_spelling(root, listing.entries)
    return listing
