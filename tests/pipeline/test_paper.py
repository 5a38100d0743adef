import json

import pytest
import yaml

from fpfactory.cli.commands import COMMANDS
from fpfactory.pipeline.recipe import PipelineRecipe
from fpfactory.pipeline.stages import plan_stages
from fpfactory.registry.catalog import open_model
from tests.helpers import REPOSITORY_ROOT, generate_tiny_dataset, run_cli

# Generators trained for one step draw no minutiae, so the audit would reject their output. `mix` is procedural instead.
OVERRIDES = """
real.size=256 real.split=[12,2,2] real.check_labels=false
train-recognizer.steps=1 train-recognizer.batch=4 train-recognizer.backbone=narrow train-recognizer.embedding=8
train-generator.steps=1 train-generator.batch=4 train-generator.stylegan2.mapping_depth=1
train-generator.stylegan2.reduction=4 train-generator.stylegan2.channels=[4,4,4,4,4]
generate.identities=4 generate.impressions=2 generate.precision=float32 audit.sample=8 audit.recognizer=recognizer
mix.generators=procedural mix.size=256 mix.seed=1 mix.hardship=0 mix.skin=normal mix.identities=2
"""


def test_every_paper_recognizer_trains_with_cosface_alone_on_uncleaned_data(monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)
    pipeline = PipelineRecipe.from_file_and_flags(
        REPOSITORY_ROOT / "manifests/paper.yaml", {"out": "unused", "given": ["sd302=unused"]}
    )
    stages = plan_stages(pipeline.resolve_inputs(), COMMANDS)
    training_stages = [stage for stage in stages.values() if stage.job_name == "train-recognizer"]
    assert len(training_stages) == 14
    assert {stage.recipe.pair_weight for stage in training_stages} == {0}
    assert {stages[name].job_name for stage in training_stages for name in stage.get_dependencies()} == {
        "ingest",
        "generate",
    }


@pytest.mark.slow
def test_the_paper_pipeline_runs_from_end_to_end(tmp_path, monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)
    generate_flags = ["--size", 256, "--hardship", 0, "--skin", "normal"]
    run_cli("unpack", generate_tiny_dataset(tmp_path / "prints", 16, 2, *generate_flags), "--out", tmp_path / "scans")
    flags = [argument for override in OVERRIDES.split() for argument in ("--set", override)]
    flags += ["--input", f"sd302={tmp_path}/scans", "--out", tmp_path / "out", "--no-ray"]
    run_cli("run", "manifests/paper.yaml", *flags)

    report = json.loads((tmp_path / "out/report.json").read_text())
    stages = yaml.safe_load((REPOSITORY_ROOT / "manifests/paper.yaml").read_text())["stages"]
    assert list(report["stages"]) == list(stages)
    assert len(report["evaluations"]) == 14
    assert report["evaluations"]["score-w0_5"]["training"]["data"] == "w0.5"
    directories = {name: tmp_path / "out" / stage["folder"] for name, stage in report["stages"].items()}
    training = open_model(directories["fpgc"] / "w0.5", "generator").card.training
    recognizer = open_model(directories["identity"], "recognizer")
    assert (training["w_app"], training["w_id"], training["recognizer"]) == ([0.5], 1, recognizer.hash)
