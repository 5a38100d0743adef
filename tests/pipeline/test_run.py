import html
import json
import os
import shutil

import jsonschema
import pytest
import yaml

from fpfactory.cli.commands import COMMANDS
from fpfactory.cli.schemas import build_json_schema
from fpfactory.dataset.dataset import Dataset
from fpfactory.pipeline.recipe import PipelineRecipe
from fpfactory.pipeline.stages import plan_stages
from tests.helpers import (
    REPOSITORY_ROOT,
    evaluate_matcher,
    get_cli_error,
    read_matching_files,
    run_cli,
    save_finger_images,
)

PIPELINE = """
inputs: {prints: null}
defaults:
  train-recognizer: {steps: 2, batch: 4}
stages:
  real: {job: ingest, source: $prints, dpi: 500, size: 64, split: [2, 0, 1]}
  identity: {job: train-recognizer, data: $real/train}
  sweep: {job: train-generator, data: $real/train, recognizer: $identity, w_app: [1, 20], steps: 1, batch: 4}
  mix: {job: generate, generators: [$sweep/w1, $sweep/w20=2], identities: 6, impressions: 2}
  enhanced: {job: enhance, source: $mix}
  synthetic: {job: train-recognizer, data: $mix}
  score-real: {job: evaluate, model: $identity, dataset: $real/test}
  score: {job: evaluate, model: $synthetic, dataset: $real/test}
"""


def build_run_arguments(directory, recipe_text=PIPELINE, *flags):
    (directory / "pipeline.yaml").write_text(recipe_text)
    input_flags = ["--input", f"prints={directory / 'scans'}"] if "inputs:" in recipe_text else []
    return "run", directory / "pipeline.yaml", "--out", directory / "<b>out", "--no-ray", *input_flags, *flags


def read_report(directory):
    return json.loads((directory / "<b>out/report.json").read_text())


def run_stages(directory, recipe_text=PIPELINE, *flags):
    """Run the pipeline, and return the names of the stages that were executed."""
    run_cli(*build_run_arguments(directory, recipe_text, *flags))
    return [name for name, stage in read_report(directory)["stages"].items() if stage["ran"]]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, prints):
    directory = tmp_path_factory.mktemp("pipeline")
    save_finger_images(directory / "scans", prints)
    assert run_stages(directory) == list(yaml.safe_load(PIPELINE)["stages"])
    return directory


@pytest.fixture
def run_copy(finished_run, tmp_path):
    """A copy of `finished_run` at another path, which changes no stage key."""
    return shutil.copytree(finished_run, tmp_path / "moved")


def test_the_report_has_the_results_of_every_stage(finished_run):
    report = read_report(finished_run)
    output_directory = finished_run / "<b>out"
    jsonschema.validate(report, build_json_schema("run-report"))
    directories = {name: output_directory / stage["folder"] for name, stage in report["stages"].items()}
    evaluation = report["evaluations"]["score"]
    assert (evaluation["model"], evaluation["dataset"]) == ("synthetic", "real/test")
    assert evaluation["training"]["identities"] == Dataset(directories["mix"]).manifest.identities
    assert evaluation["figures"]["eer"] == evaluate_matcher(directories["synthetic"], directories["real"] / "test").eer
    assert Dataset(directories["mix"]).table("generator")["generator"].to_pylist().count("w20") == 8
    page = (output_directory / "report.html").read_text()
    assert "<b>" not in page
    assert f"Results in {output_directory}" in html.unescape(page)
    assert all(stage["summary"] for stage in report["stages"].values())
    assert f"{evaluation['figures']['eer']:.1%}" in page
    assert "data:image/png" in page


def test_a_rerun_executes_only_the_affected_stages_and_preserves_earlier_results(run_copy):
    original_files = read_matching_files(run_copy, "<b>out/*/**/*")
    assert run_stages(run_copy) == []
    assert run_stages(run_copy, PIPELINE.replace("steps: 2,", "steps: 2, checkpoint_every: 1, seed: 0,")) == []
    assert run_stages(run_copy, PIPELINE.replace("data: $mix", "data: $mix, margin: 0.3")) == ["synthetic", "score"]
    executed_stages = run_stages(run_copy, PIPELINE.replace("identities: 6", "identities: 5"))
    assert executed_stages == ["mix", "enhanced", "synthetic", "score"]
    assert run_stages(run_copy) == []
    assert original_files.items() <= read_matching_files(run_copy, "<b>out/*/**/*").items()


def test_flags_override_a_job_or_a_stage_as_the_recipe_would(run_copy):
    assert run_stages(run_copy, PIPELINE, "--set", "synthetic.margin=0.3") == ["synthetic", "score"]
    assert run_stages(run_copy, PIPELINE.replace("data: $mix", "data: $mix, margin: 0.3")) == []
    assert run_stages(run_copy, PIPELINE, "--set", "train-recognizer.margin=0.3", "--set", "identity.margin=0.2") == []
    for override, message in {
        "steps=1": "give NAME.KEY=VALUE",
        "swep.steps=1": "did you mean 'sweep'?",
        "generate.identites=1": "stage mix: unknown recipe key 'identites'",
        "sweep.w_app=[1": "--set sweep.w_app is not valid YAML",
    }.items():
        assert message in get_cli_error(*build_run_arguments(run_copy, PIPELINE, "--set", override))


def test_a_rerun_detects_changed_prints_and_deleted_results(run_copy):
    image_paths = sorted(run_copy.glob("scans/*/*.png"))
    os.utime(image_paths[0], (1, 1))
    assert run_stages(run_copy) == ["real"]
    shutil.rmtree(run_copy / "<b>out" / read_report(run_copy)["stages"]["mix"]["folder"])
    assert run_stages(run_copy) == ["mix"]
    for path in run_copy.glob(f"scans/*/{image_paths[1].name}"):
        path.unlink()
    assert run_stages(run_copy, PIPELINE, "--stage", "score-real") == ["real", "identity", "score-real"]
    assert read_report(run_copy)["unfinished"] == ["sweep", "mix", "enhanced", "synthetic", "score"]


def test_a_failed_audit_stops_the_pipeline_every_time(tmp_path):
    recipe_text = """
stages:
  mix: {job: generate, generators: procedural, identities: 2, impressions: 1}
  scans: {job: unpack, dataset: $mix}
  real: {job: ingest, source: $scans}
  audit: {job: audit, dataset: $mix, real: $real, sample: 8}
  model: {job: train-recognizer, data: $mix, steps: 1, batch: 2}
"""
    for _ in range(2):
        assert "stage audit: 2 fingers" in get_cli_error(*build_run_arguments(tmp_path, recipe_text))
    assert read_report(tmp_path)["unfinished"] == ["audit", "model"]
    assert "Stopped" in (tmp_path / "<b>out/report.html").read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("job: enhance", "job: enhanse", "stage enhanced: unknown job 'enhanse': did you mean 'enhance'?"),
        ("job: enhance", "job: plan", "stage enhanced: unknown job 'plan'"),
        ("  train-recognizer: {", "  train_recognizer: {", "did you mean 'train-recognizer'?"),
        ("identities: 6", "identites: 6", "stage mix: unknown recipe key 'identites'"),
        ("$sweep/w20", "$sweep/w5", "Earlier stages make $sweep/w1, $sweep/w20"),
        ("source: $mix", "source: $identity", "no earlier stage's dataset"),
        ("recognizer: $identity", "recognizer: $synthetic", "stage sweep: recognizer is $synthetic"),
        ("data: $real/train}", "data: $real/validation}", "Earlier stages make $real/train, $real/test"),
        ("model: $synthetic", "model: nowhere", "stage score: no model at nowhere"),
        ("job: enhance, source: $mix", "job: audit, dataset: $mix, clean: here", "clean is true or false"),
        ("source: $mix", "source: $mix, out: x", "a stage has no `out`"),
        ("  enhanced:", "  ../up:", "should match pattern"),
        ("{prints: null}", "{prints: null, more: null}", "give --input more=PATH"),
        ("{prints: null}", "{scans: null}", "NAME is one of: scans"),
        ("{prints: null}", "{prints: null, mix: x}", "an input has the same name"),
    ],
)
def test_an_error_in_any_stage_is_rejected_before_the_first_stage(tmp_path, prints, old, new, message):
    save_finger_images(tmp_path / "scans", prints[:2])
    assert message in get_cli_error(*build_run_arguments(tmp_path, PIPELINE.replace(old, new)))
    assert not (tmp_path / "<b>out").exists()


@pytest.mark.parametrize("name", ["cpu", "your-prints", "paper", "experiment"])
def test_the_stages_of_committed_pipelines_are_consistent(name, monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)
    pipeline = PipelineRecipe.from_file_and_flags(REPOSITORY_ROOT / f"manifests/{name}.yaml", {"out": "x"})
    pipeline.given = [f"{input_name}=unused" for input_name in pipeline.inputs]
    stages = plan_stages(pipeline.resolve_inputs(), COMMANDS)
    assert list(stages.values())[-1].job_name == "evaluate"
