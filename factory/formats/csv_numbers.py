"""Numbers in a table column, whose decimal and thousands separators are decided from the whole column."""

import math
import re
from collections.abc import Mapping

from fpfactory.core.errors import FactoryError


def _compile_number_pattern(decimal_separator: str, thousands_separator: str) -> re.Pattern[str]:
    """Digit groups are Western (1,234,567) or Indian (12,34,567). A number with an exponent has none."""
    group = rf"(?P<group>[{thousands_separator}\s'\u2019_])"
    grouped = rf"[1-9]\d{{0,2}}{group}(?:(?:\d{{3}}(?P=group))*|(?:\d\d(?P=group))+)\d{{3}}"
    decimal = re.escape(decimal_separator)
    return re.compile(rf"[+-]?(?:{grouped}(?:{decimal}\d*)?|(?:\d+(?:{decimal}\d*)?|{decimal}\d+)(?:[Ee][+-]?\d+)?)")


_PATTERNS = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}  # by decimal separator


def parse_number(text: str) -> dict[str, float]:
    """Return the finite value of `text` under each decimal separator, "." or ",", that makes it a number."""
    text = text.replace("\u2212", "-")
    values = {}
    for separator, pattern in _PATTERNS.items():
        if match := pattern.fullmatch(text):
            digits = text.replace(match["group"], "") if match["group"] else text
            value = float(digits.replace(separator, "."))
            if math.isfinite(value):
                values[separator] = value
    return values


def parse_number_column(cells: Mapping[int, str], file_name: str, column: str, hint: str) -> dict[int, float]:
    """Parse a column. A cell such as `1,200` follows the cells that are valid under one decimal separator only.

    Args:
        cells: The text of each cell, by line number.
        file_name: The table's name, for errors.
        column: The column's name, for errors.
        hint: The fix for a cell that is not a number.

    Returns:
        The value of each cell, by line number.

    Raises:
        FactoryError: A cell is not a finite number, or the column does not decide between its two values.
    """
    values = dict.fromkeys(cells, math.nan)
    ambiguous_cells = {}
    separators = set[str]()
    for line, text in cells.items():
        candidates = parse_number(text)
        if not candidates:
            raise FactoryError(f"{file_name}, line {line}: the {column} is '{text:.40}', not a number. {hint}")
        if len(candidates) == 1:
            separators.update(candidates)
        if len(set(candidates.values())) > 1:
            ambiguous_cells[line] = candidates
        else:
            values[line] = next(iter(candidates.values()))
    if not separators and all("." in text for text in cells.values()):
        separators.add(".")  # three decimals in every cell, as "%.3f" writes them
    for line, candidates in ambiguous_cells.items():
        if len(separators) != 1:
            low, high = sorted(candidates.values(), key=abs)
            raise FactoryError(
                f"{file_name}, line {line}: the {column} '{cells[line]}' may be {high:g} or {low:.4f}: "
                f"write the column without thousands separators and, for decimals, with four places, as in {low:.4f}"
            )
        values[line] = candidates[next(iter(separators))]
    return values
