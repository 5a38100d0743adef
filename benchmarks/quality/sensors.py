"""The benefit of fitting a sensor: `python -m benchmarks.quality.sensors PART DIRECTORY...`

PART is appearance, nbis, tuning or picture. Each directory holds one sensor's `train` and `test` prints, and the
`model` fitted to `train`:

    fpfactory ingest sensor.csv --size native --split 1 0 1 --out DIRECTORY
    fpfactory train-generator --data DIRECTORY/train --out DIRECTORY/model
"""

import argparse
import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from matplotlib.figure import Figure
from torch.nn import functional as F

from benchmarks.quality.paired_bootstrap import (
    average_over_datasets,
    average_over_seeds,
    bootstrap_equal_error_rates,
    format_with_interval,
)
from fpfactory import Dataset, Sample, Synthesizer, cli
from fpfactory.evaluation.protocol import build_protocol
from fpfactory.imaging.types import Uint8Image
from fpfactory.matching.nbis import NbisBackend
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.runtime.process import configure_malloc
from tests.reference_measures import measure_minutiae_agreement

_SEED = 9002
_IMAGE_COUNT = 80
_IMPOSTOR_PAIR_COUNT = 2000
_GOOD_QUALITY_QUANTILE = 0.75
_IMAGENET_MEAN = 0.45
_IMAGENET_STD = 0.225
_KERNEL_WIDTH = 64


def _run_command(*arguments: object) -> None:
    cli.main([*map(str, arguments), "--no-ray"])


@torch.inference_mode()
def _extract_features(network: torch.nn.Module, images: list[Uint8Image]) -> torch.Tensor:
    """Return a row for each image: the pooled and normalized output of every stage of `network`."""
    rows = []
    for image in images:
        normalized = (torch.from_numpy(np.array(image)) / 255 - _IMAGENET_MEAN) / _IMAGENET_STD
        stages = network(normalized.expand(1, 3, -1, -1))
        rows.append(torch.cat([F.normalize(stage.mean((2, 3))) for stage in stages], 1))
    return torch.cat(rows).double()


def _compute_kernel_distance(real: torch.Tensor, other: torch.Tensor) -> float:
    """Return the unbiased distance with a cubic kernel, as in KID, in units of the variance of `real`."""
    features = torch.cat([real, other]) - real.mean(0)
    kernel = (features @ features.T / (real.var(0, correction=0).sum() * _KERNEL_WIDTH) + 1) ** 3
    kernel.fill_diagonal_(torch.nan)
    real_count = len(real)
    within_sets = kernel[:real_count, :real_count].nanmean() + kernel[real_count:, real_count:].nanmean()
    return float(within_sets - 2 * kernel[:real_count, real_count:].mean()) * _KERNEL_WIDTH / 3


def report_appearance(arguments: argparse.Namespace) -> None:
    network = timm.create_model(arguments.network, pretrained=True, features_only=True).eval()

    def extract_real_features(dataset_directory: Path) -> torch.Tensor:
        images = [sample.image for sample in Dataset(dataset_directory)]
        return _extract_features(network, images[:: math.ceil(len(images) / _IMAGE_COUNT)])

    def extract_generated_features(**settings: Any) -> torch.Tensor:
        samples = Synthesizer(seed=_SEED, impressions=1, **settings).fingers(range(_IMAGE_COUNT))
        return _extract_features(network, [sample.image for sample in samples])

    bundled_features = extract_generated_features(generators=["ridge-w1", "ridge-w20"])
    for directory in arguments.directories:
        test_features = extract_real_features(directory / "test")
        fitted_features = extract_generated_features(generators=str(directory / "model"))
        bundled_distance = _compute_kernel_distance(test_features, bundled_features)
        train_distance = _compute_kernel_distance(test_features, extract_real_features(directory / "train"))
        fitted_distance = _compute_kernel_distance(test_features, fitted_features)
        gap_reduction = (bundled_distance - fitted_distance) / (bundled_distance - train_distance)
        print(
            f"{directory.name}: bundled {bundled_distance:.2f}, fitted {fitted_distance:.2f}, "
            f"train {train_distance:.2f}: {gap_reduction:.0%}",
            flush=True,
        )


def format_nbis_measures(samples: list[Sample]) -> str:
    """Return the means of NFIQ2, of BOZORTH3's genuine scores and, with ground truth, its agreement on good prints."""
    backend = NbisBackend()
    results = [backend.extract_template_and_quality(sample.image, REFERENCE_DPI) for sample in samples]
    qualities = np.array([quality for _, quality in results])
    genuine_scores = [
        backend.compare_templates(results[first][0], [results[second][0]])[0]
        for first, second in itertools.combinations(range(len(samples)), 2)
        if samples[first].identity == samples[second].identity
    ]
    summary = f"NFIQ2 {np.nanmean(qualities):.1f}, genuine mean {np.mean(genuine_scores):.0f}"
    if "truth.json" not in samples[0].members:
        return summary
    good_samples = itertools.compress(samples, qualities >= np.nanquantile(qualities, _GOOD_QUALITY_QUANTILE))
    agreement = measure_minutiae_agreement(good_samples)
    return f"{summary}, {agreement.precision:.0%} of MINDTCT's minutiae true, {agreement.recall:.0%} of true ones found"


def report_nbis_measures(arguments: argparse.Namespace) -> None:
    for directory in arguments.directories:
        synthesizer = Synthesizer(generators=str(directory / "model"), seed=_SEED, impressions=3, truth=True)
        print(f"{directory.name}, real: {format_nbis_measures(list(Dataset(directory / 'test')))}")
        print(f"{directory.name}, generated: {format_nbis_measures(list(synthesizer.fingers(range(40))))}", flush=True)


def _train_recognizers(arguments: argparse.Namespace, name: str, *generator_flags: object) -> list[Path]:
    """Fine-tune a recognizer for each seed. The data and the models stay in `--out`, so that a rerun resumes."""
    dataset = arguments.out / name / "data"
    models = [arguments.out / name / str(seed) for seed in range(arguments.seeds)]
    size_flags = ["--identities", arguments.fingers, "--impressions", 6, "--seed", _SEED]
    training_flags = ["--init", arguments.init, "--steps", arguments.steps, "--batch", arguments.batch]
    for seed, model in enumerate(models):
        if not (model / "model.json").exists():
            _run_command("generate", *generator_flags, *size_flags, "--truth", "--out", dataset)
            _run_command("train-recognizer", "--data", dataset, *training_flags, "--seed", seed, "--out", model)
    return models


def _print_tuning_rates(name: str, untuned: np.ndarray, bundled: np.ndarray, fitted: np.ndarray) -> None:
    print(
        f"{name}: EER {untuned[0]:.2f} untuned, {bundled[0]:.2f} on bundled data, {fitted[0]:.2f} on fitted; "
        f"difference {format_with_interval(fitted - bundled)}",
        flush=True,
    )


def report_fine_tuning(arguments: argparse.Namespace) -> None:
    bundled_models = _train_recognizers(arguments, "bundled")
    rng = np.random.default_rng(0)
    rates_by_sensor = []
    for directory in arguments.directories:
        fitted_models = _train_recognizers(arguments, directory.name, "--generator", directory / "model")
        test_dataset = Dataset(directory / "test")
        protocol = build_protocol(test_dataset, _IMPOSTOR_PAIR_COUNT)
        rates = [
            average_over_seeds(bootstrap_equal_error_rates(models, test_dataset, protocol), rng)
            for models in ([arguments.init], bundled_models, fitted_models)
        ]
        _print_tuning_rates(directory.name, *rates)
        rates_by_sensor.append(rates)
    _print_tuning_rates("Pooled", *map(average_over_datasets, zip(*rates_by_sensor, strict=True)))


def save_figure(arguments: argparse.Namespace) -> None:
    """Write docs/sensors.png: two impressions of one finger on each sensor."""
    fingers = [
        Synthesizer(generators=str(directory / "model"), seed=7, impressions=2).finger(42)
        for directory in arguments.directories
    ]
    widths = [finger[0].image.shape[1] for finger in fingers]
    figure = Figure((10, 6.6), layout="constrained")
    for column, finger in zip(figure.subplots(2, len(widths), width_ratios=widths).T, fingers, strict=True):
        column[0].set_title(finger[0].labels["sensor"], family="monospace", size=9)
        for axes, sample in zip(column, finger, strict=True):
            axes.imshow(sample.image, "gray", vmin=0, vmax=255)
            axes.set(xticks=[], yticks=[])
    figure.savefig("docs/sensors.png", dpi=130)


_REPORTS = {
    "appearance": report_appearance,
    "nbis": report_nbis_measures,
    "tuning": report_fine_tuning,
    "picture": save_figure,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=_REPORTS)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--network", default="resnet18.a1_in1k", help="the timm network that measures appearance")
    parser.add_argument("--fingers", type=int, default=300, help="the number of fingers to fine-tune on")
    parser.add_argument("--steps", type=int, default=300, help="the number of fine-tuning steps")
    parser.add_argument("--batch", type=int, default=48, help="the fine-tuning batch size")
    parser.add_argument("--seeds", type=int, default=3, help="the number of fine-tuning runs on each dataset")
    parser.add_argument("--out", type=Path, default="out/tuning", help="the directory for fine-tuning data and models")
    parser.add_argument("--init", type=Path, default="recognizer", help="the recognizer to fine-tune")
    arguments = parser.parse_args()
    configure_malloc()
    _REPORTS[arguments.part](arguments)


if __name__ == "__main__":
    main()
