"""A CSV reader that tolerates the dialects of spreadsheets and of manual editing."""

import csv
import io
import itertools
import re
from pathlib import Path
from typing import Any

from fpfactory.core.errors import FactoryError
from fpfactory.core.label_names import clean_label
from fpfactory.imaging.decoding import get_image_formats

_HEADER_SEARCH_ROW_COUNT = 50
_DELIMITERS = ",;\t|"

CsvRow = dict[str, str]


def _check_quotes_closed(location: str, cells: list[str], delimiter: str) -> None:
    """Raise FactoryError if a multi-line cell contains an image path: an unclosed quote has absorbed later rows."""
    values = (value for cell in cells if "\n" in cell for value in cell.replace("\n", delimiter).split(delimiter))
    if any(Path(value.strip('" ')).suffix.lower() in get_image_formats() for value in values):
        raise FactoryError(
            f"{location}: a quotation mark is not closed, and hides the rows below it: close or remove it"
        )


def _normalize_column_names(cells: list[str]) -> list[str]:
    return [clean_label(cell).lower() for cell in cells]


def _read_data_rows(file_name: str, reader: Any, header: list[str]) -> dict[int, CsvRow]:
    """Return the remaining rows of `reader` by line number, without blank rows and repeated headers."""
    rows = {}
    overlong_lines = []
    line = reader.line_num + 1
    try:
        for cells in reader:
            _check_quotes_closed(f"{file_name}, line {line}", cells, reader.dialect.delimiter)
            # A leading apostrophe keeps a spreadsheet from evaluating the cell as a formula.
            values = [re.sub(r"^'(?=[=+@-])", "", cell.strip()) for cell in cells]
            if any(values[len(header) :]):
                raise FactoryError(f"{file_name}, line {line}: there are more values than columns")
            if any(map(clean_label, values)) and _normalize_column_names(values) != header:
                rows[line] = dict(zip(header, values, strict=False))
                if len(values) > len(header):
                    overlong_lines.append(line)
            line = reader.line_num + 1
    except csv.Error:
        raise FactoryError(
            f"{file_name}, line {line}: a cell does not end: close or remove its quotation mark"
        ) from None
    # An unquoted delimiter in a label shifts the later values. The only symptom is one extra empty cell.
    if 0 < len(overlong_lines) < len(rows) and not all(row.get(header[-1]) for row in rows.values()):
        raise FactoryError(
            f"{file_name}, line {overlong_lines[0]}: there are more cells than columns: "
            "quote any value that contains the separator"
        )
    return rows


def read_csv_rows(
    path: Path, required_columns: tuple[str, ...], optional_columns: tuple[str, ...] = (), name: str = ""
) -> dict[int, CsvRow]:
    """Read a UTF-8 table. The delimiter is the first with which some row contains `required_columns`.

    Args:
        path: The file.
        required_columns: The lower-case column names that identify the header row.
        optional_columns: Other column names that must not occur twice.
        name: The table's name, for errors. The default is `path`.

    Returns:
        Each data row, keyed by lower-case column name, by line number.

    Raises:
        FactoryError: The file is not UTF-8, has no header or a duplicate column, or has a malformed row.
    """
    name = name or str(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
        for delimiter in _DELIMITERS:
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            for header in map(_normalize_column_names, itertools.islice(reader, _HEADER_SEARCH_ROW_COUNT)):
                if not set(required_columns) <= set(header):
                    continue
                for column in required_columns + optional_columns:
                    if header.count(column) > 1:
                        raise FactoryError(f"{name} has two columns named {column}: keep one")
                return _read_data_rows(name, reader, header)
    except UnicodeDecodeError:
        raise FactoryError(f"{name} is not UTF-8 text: save it as CSV UTF-8") from None
    except csv.Error as error:
        raise FactoryError(f"{name} is not a valid CSV file: {error}") from None
    raise FactoryError(
        f"{name} has no header row with the columns {', '.join(required_columns[:-1])} and {required_columns[-1]}"
    )
