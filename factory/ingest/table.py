"""Labels from a CSV file, with checks for the values that spreadsheets corrupt."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from fpfactory.core.errors import FactoryError
from fpfactory.core.label_names import clean_label, merge_spellings, normalize_finger_label
from fpfactory.formats.csv_numbers import parse_number
from fpfactory.formats.csv_table import CsvRow, read_csv_rows
from fpfactory.imaging.image_files import MAX_SOURCE_FILE_COUNT
from fpfactory.imaging.resolution import MAX_DPI, MIN_DPI
from fpfactory.ingest.label_spelling import check_consistent_spelling
from fpfactory.ingest.listing import PrintEntry, SourceListing
from fpfactory.storage.outputs import check_complete

_REQUIRED_COLUMNS = ("path", "subject", "finger")
_EXTRA_LABEL_COLUMNS = ("pattern", "skin", "kind", "origin")  # stored as sample labels
_OPTIONAL_COLUMNS = ("sensor", "dpi", "hand", *_EXTRA_LABEL_COLUMNS)
_CATEGORICAL_COLUMNS = ("pattern", "skin", "kind", "hand")
_RESTORE_HINT = "restore the column from its source, formatted as text"
_CORRUPT_LABEL_CAUSES = {
    r"\d+([.,]\d+)?[Ee]\+\d+|\d[.,]\d+[Ee]\d+": f"a number that a spreadsheet has rounded: {_RESTORE_HINT}",
    r"\d\d?[-. ]+(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)": (
        f"which a spreadsheet took for a date: {_RESTORE_HINT}"
    ),
    r"#N/A|#[A-Z/0]+[!?]|#{3,}": f"a spreadsheet's error: {_RESTORE_HINT}",
    r"nan|NaN|<?NA>?|(?i:n/a|null|none|unknown|ditto)|[?\"-]+": (
        "a placeholder that would merge all such rows: fill it in"
    ),
}
_CORRUPT_LABEL_PATTERN = re.compile("|".join(_CORRUPT_LABEL_CAUSES))
_SPREADSHEET_DIGIT_COUNT = 15  # spreadsheets replace further significant digits with zeros


def _parse_dpi(text: str, location: str) -> float | None:
    if not text:
        return None
    # The two values of `1,000` differ by a factor of 1,000, so at most one of them is in range.
    for dpi in parse_number(re.sub(r"(?i)\s*[dp]pi$", "", text)).values():
        if MIN_DPI <= dpi <= MAX_DPI:
            return dpi
    raise FactoryError(f"{location}: the dpi is '{text}', not a number from {MIN_DPI} to {MAX_DPI}")


def _merge_categories(rows: dict[int, CsvRow]) -> None:
    """Give each category one spelling. Modifies `rows` in place."""
    for column in _CATEGORICAL_COLUMNS:
        labels = {line: clean_label(row[column]) for line, row in rows.items() if column in row}
        spellings = merge_spellings(labels.values())
        for line, label in labels.items():
            rows[line][column] = spellings[label]


def _resolve_file(directory: Path, text: str, location: str) -> str:
    """Return the spelling of the path `text` that exists in `directory`. Its Unicode form may differ on disk."""
    for spelling in (text, clean_label(text), unicodedata.normalize("NFD", clean_label(text))):
        file = Path(spelling.replace("\\", "/")).as_posix()
        if (directory / file).is_file():
            return file
    raise FactoryError(f"{location}: there is no file '{file}' (paths are relative to the CSV's directory)")


def _check_label_column(path: Path, rows: dict[int, CsvRow], column: str) -> None:
    """Raise FactoryError if `column` has an empty, placeholder or corrupt label, which could merge identities."""
    first_lines = {clean_label(row.get(column, "")): line for line, row in reversed(rows.items())}
    if "" in first_lines:
        raise FactoryError(f"{path}, line {first_lines['']}: the {column} is empty")
    if column == "finger":
        if len(first_lines) == 1:
            return
        first_lines = {normalize_finger_label(label): line for label, line in first_lines.items()}
    if corrupt_labels := list(filter(_CORRUPT_LABEL_PATTERN.fullmatch, first_lines)):
        label = min(corrupt_labels, key=first_lines.__getitem__)
        cause = next(cause for pattern, cause in _CORRUPT_LABEL_CAUSES.items() if re.fullmatch(pattern, label))
        raise FactoryError(f"{path}, line {first_lines[label]}: the {column} is '{label}', {cause}")
    long_numbers = [
        label for label in first_lines if label.isdecimal() and len(label.lstrip("0")) > _SPREADSHEET_DIGIT_COUNT
    ]
    if long_numbers and not any(label.lstrip("0")[_SPREADSHEET_DIGIT_COUNT:].strip("0") for label in long_numbers):
        raise FactoryError(
            f"{path}, line {first_lines[long_numbers[0]]}: the {column} is '{long_numbers[0]}', whose last digits a "
            f"spreadsheet has rounded to zeros: {_RESTORE_HINT}"
        )


def _create_entry(directory: Path, row: CsvRow, extra_columns: list[str], location: str) -> PrintEntry:
    if not row.get("path"):
        raise FactoryError(f"{location}: the path is empty")
    labels = defaultdict(
        str, {column: clean_label(row[column]) for column in _REQUIRED_COLUMNS + _OPTIONAL_COLUMNS if column in row}
    )
    return PrintEntry(
        _resolve_file(directory, row["path"], location),
        labels["subject"],
        normalize_finger_label(labels["finger"]),
        labels["sensor"],
        _parse_dpi(labels["dpi"], location),
        extra_labels=tuple((column, labels[column]) for column in extra_columns),
    )


def _add_hand_prefixes(entries: list[PrintEntry], rows: dict[int, CsvRow]) -> list[PrintEntry]:
    """Prefix the finger labels with the `hand` column, if some subject has one finger label on both hands."""
    hands = [clean_label(row.get("hand", "")).casefold() for row in rows.values()]
    identity_hands = {(entry.identity, hand) for entry, hand in zip(entries, hands, strict=True) if hand}
    if len(identity_hands) == len(dict(identity_hands)):
        return entries
    return [entry._replace(finger=f"{hand}/{entry.finger}") for entry, hand in zip(entries, hands, strict=True)]


def read_csv_listing(path: Path) -> SourceListing:
    """List the images and labels in a CSV file.

    Args:
        path: The CSV file. The paths in it are relative to its directory.

    Returns:
        One entry for each distinct file.

    Raises:
        FactoryError: The table is malformed or too long, a listed file is missing or belongs to an incomplete output,
            or a label is empty, corrupt or inconsistent.
    """
    rows = read_csv_rows(path, _REQUIRED_COLUMNS, _OPTIONAL_COLUMNS)
    if len(rows) > MAX_SOURCE_FILE_COUNT:
        raise FactoryError(f"{path} lists more than {MAX_SOURCE_FILE_COUNT:,} files: split it")
    for column in ("subject", "finger"):
        _check_label_column(path, rows, column)
    _merge_categories(rows)
    extra_columns = [column for column in _EXTRA_LABEL_COLUMNS if any(row.get(column) for row in rows.values())]
    row_entries = [_create_entry(path.parent, row, extra_columns, f"{path}, line {line}") for line, row in rows.items()]
    entry_by_file: dict[str, PrintEntry] = {}
    for line, entry in zip(rows, _add_hand_prefixes(row_entries, rows), strict=True):
        if entry_by_file.setdefault(entry.file, entry) != entry:
            raise FactoryError(f"{path}, line {line}: '{entry.file}' is listed earlier with other labels")
    check_complete({path.parent, *((path.parent / file).parent for file in entry_by_file)})
    entries = list(entry_by_file.values())
    check_consistent_spelling(path, entries)
    fix_hint = "Correct the columns subject and finger, which together must identify one finger"
    return SourceListing(path.parent, f"the table {path.name}", fix_hint, entries)
