import csv
import json

import numpy as np
import onnx
import onnx.parser
import pytest

import fpfactory
from fpfactory.storage import open_store
from tests.helpers import evaluate_matcher, generate_tiny_dataset, get_cli_error, run_cli


@pytest.fixture(scope="module")
def scored_pairs(fingers, tmp_path_factory):
    """The rows of `pairs`, each with the score that a user's program gave it."""
    path = tmp_path_factory.mktemp("pairs") / "pairs.csv"
    run_cli("pairs", fingers, "--out", path)
    matcher = fpfactory.Matcher()
    templates = {sample.key: matcher.template(sample) for sample in fpfactory.Dataset(fingers)}
    rows = csv.DictReader(path.read_text().splitlines())
    return [row | {"score": matcher.compare(templates[row["a"]], templates[row["b"]])} for row in rows]


def save_scores(path, rows, line="{a},{b},{score}", header="a,b,score"):
    path.write_text("\n".join([header, *(line.format(**row) for row in rows)]))
    return path


def test_pairs_lists_all_pairs_and_their_scores_reproduce_the_models_report(fingers, scored_pairs, tmp_path):
    assert len({frozenset((row["a"], row["b"])) for row in scored_pairs}) == len(scored_pairs) == 18 * 17 // 2
    assert all(int(row["genuine"]) == (row["a"][:10] == row["b"][:10]) for row in scored_pairs)
    report = evaluate_matcher(save_scores(tmp_path / "scores.csv", scored_pairs), fingers)
    expected = evaluate_matcher("recognizer", fingers)
    assert report.model_dump(exclude={"model"}) == expected.model_dump(exclude={"model"})
    assert report.by_skin.keys() >= {"normal", "dry × normal"}
    genuine_pair_count = sum(metrics.genuine_pairs for metrics in report.by_skin.values())
    assert genuine_pair_count == report.by_kind["plain"].genuine_pairs == 18


def test_scores_as_a_spreadsheet_saves_them(fingers, scored_pairs, tmp_path):
    rows = [row | {"comma": str(row["score"]).replace(".", ",")} for row in reversed(scored_pairs)]
    spreadsheet_path = save_scores(
        tmp_path / "Scores.CSV", rows, '{comma};"{b}"; {a}\r\n;;', "\ufeffMy matcher;;\r\nScore;A;B\r"
    )
    assert evaluate_matcher(spreadsheet_path, fingers) == evaluate_matcher(
        save_scores(tmp_path / "clean.csv", scored_pairs), fingers
    )


def test_errors_name_the_invalid_scores(fingers, scored_pairs, tmp_path):
    def get_score_error(rows):
        return get_cli_error("evaluate", save_scores(tmp_path / "scores.csv", rows), fingers)

    first = f"{scored_pairs[0]['a']} with {scored_pairs[0]['b']}"
    assert f"1 missing pairs ({first})" in get_score_error(scored_pairs[1:])
    assert "1 unknown pairs (x.png with y.png)" in get_score_error(
        [*scored_pairs, {"a": "x.png", "b": "y.png", "score": 1}]
    )
    assert f"{first} is listed earlier with another score" in get_score_error(
        [*scored_pairs, scored_pairs[0] | {"score": 7}]
    )
    assert "line 2: the score is 'nan'" in get_score_error([scored_pairs[0] | {"score": "nan"}, *scored_pairs[1:]])
    distances = save_scores(tmp_path / "distances.csv", [row | {"score": 1 - row["score"]} for row in scored_pairs])
    assert "negate them" in evaluate_matcher(distances, fingers).notes[0]
    assert "perhaps your scores" in get_cli_error("pairs", fingers, "--out", distances)


def test_a_reports_threshold_gives_its_rates(tmp_path, bucket, capsys):
    dataset = generate_tiny_dataset(tmp_path / "set", 12, 3, "--size", 32)
    run_cli("pairs", dataset, "--out", f"{bucket}/pairs.csv")
    rows = list(csv.DictReader(open_store(bucket).read("pairs.csv").decode().splitlines()))
    genuine = np.array([row["genuine"] == "1" for row in rows])
    scores = np.random.default_rng(0).poisson(np.where(genuine, 20, 10))
    lines = [f"{row['a']},{row['b']},{score}" for row, score in zip(rows, scores, strict=True)]
    open_store(bucket).write("scores.csv", "\n".join(["a,b,score", *lines]).encode())
    capsys.readouterr()
    run_cli("evaluate", f"{bucket}/scores.csv", dataset, "--json")
    report = json.loads(capsys.readouterr().out)
    threshold = report["threshold_at_far"]["0.01"]
    assert (scores[~genuine] >= threshold).mean() <= 0.01 < (scores[~genuine] >= threshold - 1).mean()
    assert (scores[genuine] >= threshold).mean() == report["tar_at_far"]["0.01"]
    assert report["threshold_at_far"]["0.001"] is None


def save_flattening_network(path, input_type):
    text = f"""<ir_version: 9, opset_import: ["": 18]>
    flatten ({input_type} image) => (float[batch, width] vector)
    {{ floats = Cast<to = 1>(image) vector = Flatten(floats) }}"""
    onnx.save(onnx.parser.parse_model(text), path)
    return path


@pytest.mark.parametrize("input_type", ["uint8[batch, h, w]", "float[1, 3, 64, 64]", "float[4, 1, h, w]"])
def test_an_onnx_network_is_scored_by_the_cosine_of_its_output(tiny, tmp_path, input_type):
    embeddings = np.array([sample.image.ravel() / np.linalg.norm(sample.image) for sample in fpfactory.Dataset(tiny)])
    genuine_mask = np.triu(np.equal.outer(*[np.arange(21) // 3] * 2), 1)
    report = evaluate_matcher(save_flattening_network(tmp_path / "flatten.onnx", input_type), tiny)
    assert report.genuine_mean == pytest.approx((embeddings @ embeddings.T)[genuine_mask].mean(), abs=1e-5)


def test_an_unsupported_onnx_file_is_refused(tiny, tmp_path):
    (tmp_path / "text.onnx").write_text("hello")
    assert "is not an ONNX network" in get_cli_error("evaluate", tmp_path / "text.onnx", tiny)
    assert "export it with one input" in get_cli_error(
        "evaluate", save_flattening_network(tmp_path / "a.onnx", "float[n, 9]"), tiny
    )
