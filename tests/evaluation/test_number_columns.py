import pytest

from fpfactory.core.errors import FactoryError
from fpfactory.formats.csv_numbers import parse_number_column


def parse_cells(cells):
    return list(parse_number_column(dict(enumerate(cells, 2)), "scores.csv", "score", "").values())


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,200", "35.5"], [1200, 35.5]),
        (["1,200", "0,125"], [1.2, 0.125]),
        (["1.200", "35,5"], [1200, 35.5]),
        (["1.200", "0.125", "35"], [1.2, 0.125, 35]),
        (["1.200", "35.125"], [1.2, 35.125]),
        (["1,200", "1,200,000", "35"], [1200, 1200000, 35]),
        (["1,200.5", "-1,200"], [1200.5, -1200]),
        (["1.200,5", "1.200"], [1200.5, 1200]),
        (["1 200", "1\u202f200,5", "1\u2019200", "35"], [1200, 1200.5, 1200, 35]),
        (["12,34,567"], [1234567]),
        (["1,200E+03", "\u22125e-1", ".5", "+2."], [1200, -0.5, 0.5, 2]),
    ],
)
def test_the_whole_column_decides_the_separators(cells, expected):
    assert parse_cells(cells) == expected


@pytest.mark.parametrize("cells", [["35", "1,200"], ["35", "1.200"], ["0,5", "1,200", "0.5"]])
def test_an_ambiguous_number_is_refused(cells):
    with pytest.raises(FactoryError, match=rf"line 3: the score '{cells[1]}' may be 1200 or 1\.2000: write"):
        parse_cells(cells)


@pytest.mark.parametrize("text", ["", "nan", "inf", "1e999", "1 2", "1,20,0", "1.2.3", "1,200 000"])
def test_other_text_is_not_a_number(text):
    with pytest.raises(FactoryError, match=r"line 2: .* not a number"):
        parse_cells([text])
