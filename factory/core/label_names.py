"""Normalization of labels, so that different spellings of one name compare equal."""

import os
import re
import unicodedata
from collections.abc import Iterable

SEPARATOR_PATTERN = re.compile("[\\s_\\-\u2010-\u2015\u2212'\"`\u2018-\u201f]+")  # spaces, dashes and quotation marks


def normalize_name(name: str) -> str:
    """Return `name` case-folded or, if it is an integer, without leading zeros."""
    return str(int(name)) if name.isdecimal() else name.casefold()


def clean_label(text: str) -> str:
    """Return `text` in Unicode NFC, with whitespace collapsed and invisible characters removed."""
    if not text.isprintable():
        text = re.sub(r"\x1b\[[\d;]*m", "", escape_filename(text))  # ANSI colour codes
        text = "".join(char for char in text if char.isspace() or unicodedata.category(char) not in ("Cc", "Cf"))
    return " ".join(unicodedata.normalize("NFC", text).split())


def merge_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Map each categorical label to one spelling of all those that differ only in case, spacing or dashes.

    The spelling is one of `labels`, whatever their order, and preferably of the form `left-loop`.
    """
    spellings: dict[str, str] = {}
    merged = {}
    for label in sorted(set(labels), key=lambda text: (text != text.lower(), -text.count("-"), len(text), text)):
        key = SEPARATOR_PATTERN.sub("", unicodedata.normalize("NFKC", label).casefold()).rstrip(".,;") or label
        merged[label] = spellings.setdefault(key, label)
    return merged


def normalize_finger_label(text: str) -> str:
    """Reduce a numeric finger position such as `01`, `1.0` or `1.00E+00` to `1`. Other text is unchanged."""
    return re.sub(r"^0*(\d+)([.,]0+)?([Ee]\+00)?$", r"\1", text)


def escape_filename(name: str) -> str:
    """Return `name` as valid text, with backslash escapes for non-UTF-8 bytes such as those from old archives."""
    return os.fsencode(name).decode(errors="backslashreplace")
