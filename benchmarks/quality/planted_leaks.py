"""Whether `audit` finds 20 real fingers among 2,000 synthetic ones.

`python -m benchmarks.quality.planted_leaks REAL DIRECTORY`, where REAL is an ingested dataset. The two planted
impressions of each finger are removed from it, so the search never has those images.
"""

import csv
import itertools
import random
import sys
from pathlib import Path

from benchmarks.measure import time_command
from fpfactory.audit.job import run_audit
from fpfactory.audit.recipe import AuditRecipe
from fpfactory.dataset.dataset import Dataset

_PLANTED_FINGER_COUNT = 20
_SYNTHETIC_FINGER_COUNT = 2000
_IMPRESSION_COUNT = 2


def _unpack_rows(dataset: Path | str, output_directory: Path) -> list[dict[str, str]]:
    """Unpack `dataset`, and return the rows of its labels.csv with paths relative to the parent directory."""
    time_command("unpack", dataset, "--out", output_directory)
    with (output_directory / "labels.csv").open(newline="") as file:
        return [row | {"path": f"{output_directory.name}/{row['path']}"} for row in csv.DictReader(file)]


def _ingest_rows(rows: list[dict[str, str]], output_directory: Path) -> None:
    csv_path = output_directory.with_suffix(".csv")
    with csv_path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["path", "subject", "finger", "dpi"], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    time_command("ingest", csv_path, "--no-check-labels", "--out", output_directory)


def build_datasets(real_dataset: str, directory: Path) -> None:
    """Ingest the synthetic and planted prints as `directory`/mixed, and the other real ones as `directory`/gallery."""
    size_flags = ["--identities", _SYNTHETIC_FINGER_COUNT, "--impressions", _IMPRESSION_COUNT]
    time_command("generate", *size_flags, "--seed", 1, "--out", directory / "synthetic")
    synthetic_rows = _unpack_rows(directory / "synthetic", directory / "mixed-files")
    real_rows = _unpack_rows(real_dataset, directory / "real-files")
    fingers = [list(rows) for _, rows in itertools.groupby(real_rows, lambda row: row["identity"])]
    eligible_fingers = [rows for rows in fingers if len(rows) > _IMPRESSION_COUNT]
    rng = random.Random(0)
    planted_fingers = rng.sample(eligible_fingers, _PLANTED_FINGER_COUNT)
    planted_rows = [row for rows in planted_fingers for row in rng.sample(rows, _IMPRESSION_COUNT)]
    _ingest_rows(synthetic_rows + planted_rows, directory / "mixed")
    _ingest_rows([row for row in real_rows if row not in planted_rows], directory / "gallery")


def main(real_dataset: str, directory: Path) -> None:
    build_datasets(real_dataset, directory)
    recipe = AuditRecipe(dataset=f"{directory}/mixed", real=[f"{directory}/gallery"], out=f"{directory}/audit")
    report = run_audit(recipe)
    rows = Dataset(recipe.dataset).table("identity", "file").to_pylist()
    planted = {row["identity"] for row in rows if "real-files" in row["file"]}
    flagged = report.get_flagged_identities(["leaks"])
    print(report.format_summary())
    print(f"{len(flagged & planted)} of {len(planted)} planted fingers and {len(flagged - planted)} synthetic flagged")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).absolute())
