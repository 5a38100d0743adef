"""The `pairs` command, and the reader of the scores that an external matcher assigned to those pairs."""

from typing import Annotated

import numpy as np

from fpfactory.config.recipes import FlagOptions
from fpfactory.core.errors import FactoryError
from fpfactory.dataset.dataset import Dataset
from fpfactory.evaluation.protocol import EvaluationProtocol, build_protocol
from fpfactory.evaluation.recipe import ProtocolRecipe
from fpfactory.formats.csv_numbers import parse_number_column
from fpfactory.formats.csv_table import read_csv_rows
from fpfactory.matching.backend import LOCAL_FEATURE_IMPOSTOR_PAIR_COUNT
from fpfactory.runtime.progress import FileOutputResult
from fpfactory.storage import fetch_file, open_output_file
from fpfactory.storage.outputs import OutputConflictError, OutputFiles

_SCORE_COLUMNS = ("a", "b", "score")
_MAX_SCORE_FILE_BYTES = 1 << 30
_MAX_LISTED_PAIR_COUNT = 3  # in an error message


class PairsRecipe(ProtocolRecipe):
    out: Annotated[str, FlagOptions("FILE")]
    """The .csv file to write, at a local path or an s3:// URI."""


def is_score_file(name: str) -> bool:
    """Return whether `name` refers to a table of scores instead of a matcher."""
    return name.lower().endswith((".csv", ".tsv"))


def write_pairs(recipe: PairsRecipe) -> FileOutputResult:
    """Write a dataset's evaluation pairs as a CSV file with the columns a, b and genuine.

    Args:
        recipe: the dataset and the output file.

    Returns:
        The file's location.

    Raises:
        FactoryError: the dataset has no valid protocol, or the output is not a .csv file or holds other content.
    """
    if not recipe.out.lower().endswith(".csv"):
        raise FactoryError(f"{recipe.out} does not end in .csv: give the name of the file to write")
    dataset = Dataset(recipe.dataset)
    store, key = open_output_file(recipe.out)
    protocol = build_protocol(dataset, recipe.impostor_pairs or LOCAL_FEATURE_IMPOSTOR_PAIR_COUNT)
    rows = zip(*protocol.sample_keys[protocol.pairs].tolist(), protocol.genuine_mask.tolist(), strict=True)
    content = ("a,b,genuine\n" + "".join(f"{a},{b},{is_genuine:d}\n" for a, b, is_genuine in rows)).encode()
    try:
        OutputFiles(store).write({key: content})
    except OutputConflictError:
        raise OutputConflictError(
            f"{recipe.out} holds something else, perhaps your scores: move or delete it, or choose another --out"
        ) from None
    return FileOutputResult(recipe.out)


def _format_pairs(pairs: list[tuple[str, str]]) -> str:
    text = "; ".join(f"{a:.40} with {b:.40}" for a, b in pairs[:_MAX_LISTED_PAIR_COUNT])
    omitted_count = len(pairs) - _MAX_LISTED_PAIR_COUNT
    return f"{text}; and {omitted_count:,} more" if omitted_count > 0 else text


def _parse_score_file(uri: str) -> dict[tuple[str, str], float]:
    """Return the file's scores by pair of sample keys."""
    with fetch_file(uri) as path:
        if path.stat().st_size > _MAX_SCORE_FILE_BYTES:
            raise FactoryError(f"{uri} is larger than 1 GB: give it only the pairs that `pairs` lists")
        rows = read_csv_rows(path, _SCORE_COLUMNS, name=uri)
    cells = {line: row.get("score", "") for line, row in rows.items()}
    scores_by_line = parse_number_column(cells, uri, "score", hint="Give a failed comparison your lowest score")
    scores: dict[tuple[str, str], float] = {}
    for line, row in rows.items():
        pair = (row.get("a", ""), row.get("b", ""))
        if scores.setdefault(pair, scores_by_line[line]) != scores_by_line[line]:
            raise FactoryError(f"{uri}, line {line}: {_format_pairs([pair])} is listed earlier with another score")
    return scores


def read_scores(uri: str, protocol: EvaluationProtocol) -> np.ndarray:
    """Read a table with the columns a, b and score.

    Args:
        uri: the table's path or URI. A pair may appear in either order; if in both, the protocol's order is used.
        protocol: the expected pairs.

    Returns:
        One score for each pair of `protocol`.

    Raises:
        FactoryError: a score is not a number, or a pair is missing, unknown or listed with two scores.
    """
    scores = _parse_score_file(uri)
    expected_pairs = list(zip(*protocol.sample_keys[protocol.pairs].tolist(), strict=True))
    expected_set = set(expected_pairs)
    invalid_pairs = {
        "unknown pairs": [(a, b) for a, b in scores if (a, b) not in expected_set and (b, a) not in expected_set],
        "missing pairs": [(a, b) for a, b in expected_pairs if (a, b) not in scores and (b, a) not in scores],
    }
    errors = [
        f"{len(pairs):,} {category} ({_format_pairs(pairs)})" for category, pairs in invalid_pairs.items() if pairs
    ]
    if errors:
        raise FactoryError(f"{uri} has {' and '.join(errors)}: score exactly the pairs that `pairs` lists")
    return np.array([scores[a, b] if (a, b) in scores else scores[b, a] for a, b in expected_pairs])
