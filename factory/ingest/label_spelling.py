"""Rejection of labels that may be two spellings of one name."""

import functools
import re
import unicodedata
from pathlib import Path

from fpfactory.core.errors import FactoryError
from fpfactory.core.label_names import SEPARATOR_PATTERN
from fpfactory.ingest.listing import PrintEntry


@functools.lru_cache(maxsize=1024)
def _get_canonical_forms(label: str) -> set[str]:
    """Return every canonical name that `label` may spell. For example, `1.000` may be 1 or 1000."""
    text = unicodedata.normalize("NFKC", label).casefold().lstrip("=+").rstrip(".,;")
    text = re.sub(r"(?<=\d) (?=\D)|(?<=\D) ", "", SEPARATOR_PATTERN.sub(" ", text).strip())
    forms = {re.sub(r"(?<=\d)[.,]0+$", "", text)}
    if re.fullmatch(r"[1-9]\d{0,2}([., ]\d{3})+([.,]0{1,2})?", text):  # a number with thousands separators
        forms.add(re.sub(r"[.,]0{1,2}$|[., ]", "", text))
    return {re.sub(r"^(\D*)0+(\d+)$", r"\1\2", form) for form in forms}


def check_consistent_spelling(source_path: Path, entries: list[PrintEntry]) -> None:
    """Reject pairs such as `Ann` and `ann`, or `01` and `1.0`. Merging or separating them could both be wrong.

    Args:
        source_path: The source directory or CSV file, for errors.
        entries: The labelled files. Finger labels are compared only within a subject.

    Raises:
        FactoryError: Two different subject, finger or sensor labels have the same canonical form.
    """
    scoped_labels_by_column = {
        "subject": (("", entry.subject) for entry in entries),
        "finger": (entry.identity for entry in entries),
        "sensor": (("", entry.sensor) for entry in entries),
    }
    for column, scoped_labels in scoped_labels_by_column.items():
        spellings: dict[tuple[str, str], str] = {}
        for scope, label in dict.fromkeys(scoped_labels):
            for form in _get_canonical_forms(label):
                first_spelling = spellings.setdefault((scope, form), label)
                if first_spelling != label:
                    raise FactoryError(
                        f"{source_path}: the {column} is both '{first_spelling}' and '{label}': "
                        f"spell it one way or, if these are two {column}s, give them clearly different names"
                    )
