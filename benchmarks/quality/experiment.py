"""The tables of docs/experiment.md: `python -m benchmarks.quality.experiment RUN`.

RUN is the output directory of manifests/experiment.yaml.
"""

import sys
from pathlib import Path

import numpy as np

from benchmarks.quality.paired_bootstrap import (
    average_over_datasets,
    average_over_seeds,
    bootstrap_equal_error_rates,
    format_with_interval,
)
from fpfactory.dataset.dataset import Dataset
from fpfactory.evaluation.protocol import build_protocol
from fpfactory.runtime.process import configure_malloc

_IMPOSTOR_PAIR_COUNT = 10_000
_DATASET_STAGES = ("validation-prints", "test-prints")
_ARM_COMPARISONS = (
    ("no-truth", "real"),
    ("mix", "real"),
    ("mix", "no-truth"),
    ("mix", "procedural"),
    ("w20", "w1"),
    ("mix", "w1"),
    ("mix", "w20"),
    ("fitted", "mix"),
    ("fitted", "procedural"),
    ("enhanced", "mix"),
)


def _list_stage_directories(run_directory: Path, stage: str, marker_file: str) -> list[Path]:
    """Return the directories of `stage` that hold `marker_file`. There is one for each seed."""
    return sorted(path.parent for path in run_directory.glob(f"{stage}-{'?' * 10}/{marker_file}"))


def _print_row(name: str, rates: list[np.ndarray]) -> None:
    print("|", " | ".join([name, *map(format_with_interval, [*rates, average_over_datasets(rates)])]), "|", flush=True)


def main(run_directory: Path) -> None:
    datasets = [Dataset(_list_stage_directories(run_directory, stage, "manifest.json")[0]) for stage in _DATASET_STAGES]
    evaluations = [(dataset, build_protocol(dataset, _IMPOSTOR_PAIR_COUNT)) for dataset in datasets]
    print("| EER, % |", " | ".join(_DATASET_STAGES), "| both |")
    rates_by_arm = {}
    for seed, arm in enumerate(dict.fromkeys(arm for comparison in _ARM_COMPARISONS for arm in comparison)):
        if models := _list_stage_directories(run_directory, arm, "model.json"):
            dataset_rates = [bootstrap_equal_error_rates(models, *evaluation) for evaluation in evaluations]
            rates_by_arm[arm] = [average_over_seeds(rates, np.random.default_rng(seed)) for rates in dataset_rates]
            _print_row(f"{arm}, by seed {np.mean(dataset_rates, axis=0)[:, 0].round(1)}", rates_by_arm[arm])
    for first, second in _ARM_COMPARISONS:
        if first in rates_by_arm and second in rates_by_arm:
            _print_row(f"{first} minus {second}", list(np.subtract(rates_by_arm[first], rates_by_arm[second])))


if __name__ == "__main__":
    configure_malloc()
    main(Path(sys.argv[1]))
