"""False and missed duplicates of the audit: `python -m benchmarks.quality.duplicates [calibration | CASE...]`"""

import itertools
import sys
import tempfile
from pathlib import Path
from typing import Any

from PIL import Image

from fpfactory import Synthesizer
from fpfactory.audit.job import run_audit
from fpfactory.audit.overlap import compute_overlap_threshold, score_overlap
from fpfactory.audit.recipe import AuditRecipe
from fpfactory.ingest.job import ingest_prints
from fpfactory.ingest.recipe import IngestRecipe
from fpfactory.matching.backend import create_recognizer_backend
from fpfactory.registry.catalog import FAST_RECOGNIZER_NAME, open_model

SEED = 2602
DUPLICATE_COUNT = 10
CASES: dict[str, tuple[int, dict[str, Any]]] = {  # the finger count and the Synthesizer's settings
    "ordinary": (400, {}),
    "plain": (100, {"lookalikes": 100}),
    "rolled": (60, {"lookalikes": 2, "kind": "rolled", "generators": "procedural"}),
    "latent": (60, {"lookalikes": 10, "kind": "latent"}),
    "192": (60, {"lookalikes": 30, "size": 192}),
    "nbis": (20, {"lookalikes": 10}),
}


def measure_audit(name: str, directory: Path) -> str:
    """Audit distinct fingers of two impressions, plus two further impressions of some under new identities."""
    finger_count, settings = CASES[name]
    synthesizer = Synthesizer(seed=SEED, impressions=4, **settings)
    for sample in synthesizer.fingers(range(finger_count)):
        copy_index = sample.labels["impression"] // 2
        if copy_index == 0 or sample.identity < DUPLICATE_COUNT:
            path = directory / f"images/{copy_index * finger_count + sample.identity:04d}/{sample.key}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(sample.image).save(path)
    dataset = str(directory / "dataset")
    ingest_settings = {"dpi": 500, "names": "{subject}/{}", "size": synthesizer.plan.frame.recipe_value, "ray": False}
    ingest_prints(
        IngestRecipe.from_file_and_flags(
            None, {"source": str(directory / "images"), "out": dataset, "check_labels": False} | ingest_settings
        )
    )
    audit_settings = {"judge": "nbis" if name == "nbis" else None, "sample": 8, "ray": False}
    report = run_audit(
        AuditRecipe.from_file_and_flags(None, {"dataset": dataset, "out": str(directory / "audit")} | audit_settings)
    )
    duplicates = report.identity.duplicates
    true_count = sum(pair.identity - pair.of == finger_count for pair in duplicates)
    return (
        f"{name}: {len(duplicates) - true_count} false duplicates among {finger_count} fingers; "
        f"{true_count} of {DUPLICATE_COUNT} true ones found; {report.identity.pairs_checked} pairs checked"
    )


def measure_calibration(settings: dict[str, Any]) -> str:
    """Compare the largest `score_overlap` in one group of lookalikes with the threshold for its pair count."""
    backend = create_recognizer_backend(open_model(FAST_RECOGNIZER_NAME, "recognizer"), "cpu")
    group_settings: dict[str, Any] = settings | {"lookalikes": 60}
    synthesizer = Synthesizer(seed=SEED, impressions=1, **group_settings)
    templates = backend.extract_templates((sample.image for sample in synthesizer.fingers(range(60))), 500)
    scores = list(itertools.starmap(score_overlap, itertools.combinations(templates, 2)))
    return f"{settings}: at most {max(scores):.2f}; threshold {compute_overlap_threshold(len(scores), 0.02):.2f}"


if __name__ == "__main__":
    if sys.argv[1:] == ["calibration"]:
        frames: list[dict[str, Any]] = [{}, {"size": 96}, {"size": 192}, {"kind": "rolled"}, {"kind": "latent"}]
        for frame_settings in frames:
            print(measure_calibration(frame_settings | {"hardship": 0}), flush=True)
    else:
        for case_name in sys.argv[1:] or CASES:
            with tempfile.TemporaryDirectory() as temporary_directory:
                print(measure_audit(case_name, Path(temporary_directory)), flush=True)
