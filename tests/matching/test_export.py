import json
import pickle
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import fpfactory
from fpfactory.matching.backend import open_matcher_backend
from fpfactory.storage import open_store
from tests.helpers import evaluate_matcher, generate_tiny_dataset, get_cli_error, run_cli, run_subprocess

pytestmark = pytest.mark.slow
SCORE_TOLERANCE = 2e-3  # a descriptor's component may round to the adjacent int8 value


@pytest.fixture(scope="module")
def images(images):
    """Two impressions each of two fingers."""
    return [*images[0][:2], *images[1][:2]]


@pytest.fixture(scope="module", params=["recognizer-fast", "recognizer"])
def exported(request, tmp_path_factory):
    """The bundled model of each backbone, and its ONNX file."""
    model = request.param
    directory = tmp_path_factory.mktemp(model)
    run_cli("export", model, "--out", directory / "model.onnx")
    return model, directory / "model.onnx"


def test_an_export_has_the_models_scores_thresholds_and_failures_to_acquire(exported, images):
    model_matcher, onnx_matcher = map(fpfactory.Matcher, exported)
    assert onnx_matcher.thresholds == model_matcher.thresholds != {}
    probes = [
        (images[1], 500),
        (images[1][31:308, 90:281], 500),
        (images[1][150:247, 150:231], 500),
        (images[1][180:201, 180:213], 500),
        (images[2], 569),
        (np.zeros((3, 5), np.uint8), 500),
    ]
    scores = []
    failures = []
    for matcher in (model_matcher, onnx_matcher):
        templates = [matcher.template(*probe) for probe in probes]
        references = [templates[0], matcher.template(images[0], 500)]
        scores.append([[matcher.compare(template, reference) for reference in references] for template in templates])
        failures.append([template.failure_to_acquire for template in templates])
    np.testing.assert_allclose(scores[1], scores[0], atol=SCORE_TOLERANCE)
    assert scores[0][0][0] > 0.5
    assert failures[1] == failures[0]
    assert set(failures[0]) == {False, True}
    rotations = [matcher.align(images[0], images[0].T[::-1], 500).rotation for matcher in (model_matcher, onnx_matcher)]
    assert rotations[1] == pytest.approx(rotations[0], abs=0.5)


@pytest.mark.parametrize("dpi", [500, 569])
def test_batches_give_the_models_templates(exported, images, dpi):
    crops = [pixels[120:251, 130:247] for pixels in images]
    model_backend = open_matcher_backend(exported[0])
    onnx_backend = pickle.loads(pickle.dumps(open_matcher_backend(str(exported[1]))))
    expected = [model_backend.extract_template(pixels, dpi) for pixels in crops]
    templates = list(onnx_backend.extract_templates(crops, dpi))
    for template, expected_template in zip(templates, expected, strict=True):
        np.testing.assert_allclose(template.embedding, expected_template.embedding, atol=1e-4)
        assert len(template.local_features) == len(expected_template.local_features) > 0
        np.testing.assert_allclose(
            onnx_backend.compare_templates(template, templates),
            model_backend.compare_templates(expected_template, expected),
            atol=SCORE_TOLERANCE,
        )


def test_commands_take_an_export_on_s3(exported, images, bucket, tmp_path, capsys):
    open_store(bucket).write("model.onnx", exported[1].read_bytes())
    models = (exported[0], f"{bucket}/model.onnx")
    dataset = generate_tiny_dataset(tmp_path / "set", 3, 2, "--size", 128)
    expected_report, report = (evaluate_matcher(model, dataset) for model in models)
    assert report.genuine_mean == pytest.approx(expected_report.genuine_mean, abs=SCORE_TOLERANCE)
    assert report.impostor_mean == pytest.approx(expected_report.impostor_mean, abs=SCORE_TOLERANCE)
    paths = [tmp_path / "a.png", tmp_path / "b.png"]
    for pixels, path in zip(images, paths, strict=False):
        Image.fromarray(pixels).save(path)
    decisions = []
    for model in models:
        capsys.readouterr()
        run_cli("compare", *paths, "--model", model, "--dpi", 500, "--json")
        decisions.append(json.loads(capsys.readouterr().out))
    assert decisions[1] == decisions[0] | {"score": pytest.approx(decisions[0]["score"], abs=SCORE_TOLERANCE)}


def test_an_export_is_scored_without_torch(exported, images, tmp_path):
    np.save(tmp_path / "print.npy", images[0])
    program = f"""
import sys, numpy, fpfactory
pixels = numpy.load({str(tmp_path / "print.npy")!r})
print(fpfactory.Matcher({str(exported[1])!r}).matches(pixels, pixels), "torch" in sys.modules)
"""
    assert run_subprocess("-c", program, program=sys.executable).stdout.split() == ["True", "False"]


@pytest.mark.parametrize(
    ("key", "message"),
    [("fpfactory_backbone", "unknown backbone other"), ("threshold_at_far_0.1", "invalid threshold")],
)
def test_invalid_metadata_is_refused(exported, tmp_path, key, message):
    graph = onnx.load(exported[1])
    next(entry for entry in graph.metadata_props if entry.key == key).value = "other"
    onnx.save(graph, tmp_path / "edited.onnx")
    assert message in get_cli_error("compare", "a.png", "b.png", "--model", tmp_path / "edited.onnx")
