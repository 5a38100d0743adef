import pytest

from fpfactory.core.errors import FactoryError
from fpfactory.ingest.source import read_listing
from tests.helpers import get_cli_error


def load_identities(directory, rows, header="path,subject,finger"):
    """Write `rows` to labels.csv, with an empty image file for each, and return the listed identities."""
    for index in range(len(rows)):
        (directory / f"{index}.png").touch()
    lines = [f"{index}.png,{row}" for index, row in enumerate(rows)]
    (directory / "labels.csv").write_text("\n".join([header, *lines]), encoding="utf-8")
    return [entry.identity for entry in read_listing(str(directory / "labels.csv")).entries]


@pytest.mark.parametrize(
    "pair",
    [
        ("1", "1.0"),
        ("1000", '"1,000"'),
        ("1000", "1 000"),
        ("1000", "1.000"),
        ("7", '="007"'),
        ("7", "'007"),
        ("a-1", "a\u20131"),
    ],
)
def test_one_number_in_two_formats_is_rejected(tmp_path, pair):
    with pytest.raises(FactoryError, match="spell it one way"):
        load_identities(tmp_path, [f"{subject},1" for subject in pair])


@pytest.mark.parametrize(
    "pair", [("1.1", "1.10"), ("1-11", "11-1"), ("Nan", "Na"), ("01a2", "1a02"), ("1E5", "100000"), ("10", "100")]
)
def test_similar_names_remain_distinct(tmp_path, pair):
    assert load_identities(tmp_path, [f"{subject},1" for subject in pair]) == [(subject, "1") for subject in pair]


def test_unicode_forms_are_one_subject(tmp_path):
    assert load_identities(tmp_path, ["Zo\xeb,1", "Zoe\u0308,1", "\ufeffZo\xad\xeb,1"]) == [("Zo\xeb", "1")] * 3


def test_a_path_is_resolved_in_the_other_unicode_form(tmp_path):
    (tmp_path / "Zoe\u0308.png").touch()
    (tmp_path / "labels.csv").write_text("path,subject,finger\nZo\xeb.png,a,1", encoding="utf-8")
    assert len(read_listing(str(tmp_path / "labels.csv")).entries) == 1


def test_a_hand_column_distinguishes_two_index_fingers(tmp_path):
    identities = load_identities(tmp_path, ["a,index,L", "a,index,R", "a,index,l"], "path,subject,finger,Hand")
    assert identities == [("a", "l/index"), ("a", "r/index"), ("a", "l/index")]


def test_two_stray_quotes_hide_no_rows(tmp_path):
    with pytest.raises(FactoryError, match="line 2: a quotation mark"):
        load_identities(tmp_path, ['a,1,"smudged', "b,1,", 'c,1,cut 1"', "d,1,"], "path,subject,finger,note")


def test_a_comma_in_a_name_does_not_shift_the_columns(tmp_path):
    with pytest.raises(FactoryError, match="line 3: there are more cells"):
        load_identities(tmp_path, ["Lee,1,", "Lee, Ann,1,"], "path,subject,finger,note")


def test_an_unpacked_directory_is_read_by_its_table(tmp_path):
    load_identities(tmp_path, ["'=a,'-1,whorl,x", "'b,1,,y"], "path,subject,finger,pattern,generator")
    (tmp_path / "truth").mkdir()
    (tmp_path / "truth/0.mask.png").touch()
    (tmp_path / "recipe.json").write_text('{"hash": "0", "recipe": {"job": "unpack"}}')
    labels = [(entry.identity, entry.extra_labels) for entry in read_listing(str(tmp_path)).entries]
    assert labels == [(("=a", "-1"), (("pattern", "whorl"),)), (("'b", "1"), (("pattern", ""),))]


@pytest.mark.parametrize(
    ("name", "content", "expected_hint"),
    [
        ("a.PNG", b"\x89PNG", "is one image: give a folder"),
        ("a.zip", b"PK\x03\x04\xff", "is an archive: extract it"),
        ("a.tar.gz", b"\x1f\x8b", "is an archive: extract it"),
        ("a.eft", b"", "is an ANSI/NIST file"),
        ("a.dat", b"1.001:190\x1d\xff", "is an ANSI/NIST file"),
        ("a.xlsx", b"PK\x03\x04\xff", "is a workbook"),
    ],
)
def test_unsupported_file_gets_a_hint_for_its_type(tmp_path, name, content, expected_hint):
    (tmp_path / name).write_bytes(content)
    assert expected_hint in get_cli_error("ingest", tmp_path / name, "--out", tmp_path / "out")
    if "image" not in expected_hint:
        assert expected_hint in get_cli_error("ingest", tmp_path, "--out", tmp_path.with_name("out"))


@pytest.mark.parametrize("text", ['"1,000"', "1.000", "1 000 dpi", '"1,000.0"', '"1.000,0"', '"1000,000"'])
def test_a_dpi_with_a_thousands_separator(tmp_path, text):
    load_identities(tmp_path, [f"a,1,{text}", "b,1,500.000"], "path,subject,finger,dpi")
    assert [entry.dpi for entry in read_listing(str(tmp_path / "labels.csv")).entries] == [1000, 500]


def test_spellings_of_one_category_are_merged_and_a_single_spelling_is_unchanged(tmp_path):
    rows = ["a,1,Left Loop,Dry,Plain", "b,1,left-loop,Dry,plain", "c,1,LEFT_LOOP,Dry,PLAIN."]
    load_identities(tmp_path, rows, "path,subject,finger,pattern,skin,kind")
    labels = {entry.extra_labels for entry in read_listing(str(tmp_path / "labels.csv")).entries}
    assert labels == {(("pattern", "left-loop"), ("skin", "Dry"), ("kind", "plain"))}
