import json

import pytest

from fpfactory import Dataset
from tests.helpers import REPOSITORY_ROOT, generate_tiny_dataset, run_cli

OVERRIDES = """
real.dpi=500 real.split=[12,3,3] real.check_labels=false sweep.steps=2 sweep.batch=4
mix.identities=4 mix.impressions=3 audit.sample=8 audit.judge=nbis audit.budget=0 tuned.steps=1 tuned.batch=6
"""


@pytest.mark.slow
def test_the_pipeline_for_your_prints_runs_from_end_to_end(tmp_path):
    """The audit passes with only the user's prints, although the generators are initialized from a bundled one."""
    generate_flags = ["--size", "288x320", "--hardship", 0, "--seed", 84]
    run_cli("unpack", generate_tiny_dataset(tmp_path / "prints", 18, 2, *generate_flags), "--out", tmp_path / "scans")
    labels_path = tmp_path / "scans/labels.csv"
    flags = [argument for override in OVERRIDES.split() for argument in ("--set", override)]
    flags += ["--input", f"prints={labels_path}", "--out", tmp_path / "out", "--no-ray"]
    run_cli("run", REPOSITORY_ROOT / "manifests/your-prints.yaml", *flags)

    report = json.loads((tmp_path / "out/report.json").read_text())
    assert not report["unfinished"]
    assert Dataset(tmp_path / "out" / report["stages"]["mix"]["folder"]).finger(0)[0].image.shape == (320, 288)
    bundled = report["evaluations"]["score-bundled"]
    tuned = report["evaluations"]["score-tuned"]
    assert (bundled["training"], tuned["training"]["fine_tuned"]) == (None, True)
    assert bundled["figures"]["genuine_pairs"] == tuned["figures"]["genuine_pairs"] == 3
