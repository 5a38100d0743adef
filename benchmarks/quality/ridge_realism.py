"""Generated fingers against MINEX: `python -m benchmarks.quality.ridge_realism LABELS_CSV [--images DIRECTORY]`

Reports how well classifiers separate the orientation fields around the core, the distribution of the ridge period,
and the tail of the impostor scores. `--images` measures 384 px PNG files, one for each finger, instead of rendering.
"""

import argparse
from pathlib import Path

import numpy as np
from fpfactory.imaging.images import read_image
from sklearn.decomposition import PCA
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, cross_val_score
from sklearn.svm import SVC

from benchmarks.quality.ridge_measures import (
    LabelledPrint,
    estimate_orientation,
    find_cores,
    generate_prints,
    load_minex_prints,
    measure_block_periods,
)
from fpfactory import Matcher
from fpfactory.imaging.types import Uint8Image
from fpfactory.matching.backend import open_matcher_backend
from fpfactory.registry.catalog import FAST_RECOGNIZER_NAME

_WINDOW_SIDE_PX = 128
_WINDOW_STEP_PX = 8
_MIN_WINDOW_COVERAGE = 0.95
_COMPONENT_COUNT = 40
_FOLD_COUNT = 5
_MIN_BLOCK_COUNT = 8
_IMPOSTOR_FINGER_COUNT = 300


def extract_core_windows(prints: list[LabelledPrint], is_aligned: bool) -> tuple[np.ndarray, list[str]]:
    """Return the doubled orientation's cosines and sines around each print's top core, and the print's finger.

    `is_aligned` rotates each window to its core's axis, which removes the pose.
    """
    steps = np.arange(-_WINDOW_SIDE_PX / 2, _WINDOW_SIDE_PX / 2 + 1, _WINDOW_STEP_PX)
    offsets = (steps + 1j * steps[:, None]).ravel()
    disc = offsets[(abs(offsets) > 0) & (abs(offsets) <= _WINDOW_SIDE_PX / 2)]
    windows = []
    fingers = []
    for pixels, finger in prints:
        estimate = estimate_orientation(pixels)
        for core in find_cores(estimate)[:1]:
            axis = (estimate.sample_phasors(core + disc) * np.sign(disc).conj()).sum()
            rotation = np.sign(axis) / 1j if is_aligned else 1
            points = core + offsets * rotation
            if (estimate.sample_confidence(points) > 0).mean() >= _MIN_WINDOW_COVERAGE:
                windows.append((estimate.sample_phasors(points) / rotation**2).astype(np.complex64).view(np.float32))
                fingers.append(finger)
    return np.array(windows), fingers


def measure_separability(real: tuple[np.ndarray, list[str]], generated: tuple[np.ndarray, list[str]]) -> str:
    """Return each classifier's balanced accuracy, cross-validated by finger, on `extract_core_windows` results."""
    features = np.concatenate([real[0], generated[0]])
    labels = np.arange(len(features)) >= len(real[0])
    classifiers = {
        "linear": LogisticRegression(class_weight="balanced"),
        "RBF SVM": SVC(class_weight="balanced"),
        "trees": ExtraTreesClassifier(min_samples_leaf=3, class_weight="balanced", random_state=0),
    }
    folds = list(
        StratifiedGroupKFold(_FOLD_COUNT, shuffle=True, random_state=0).split(features, labels, real[1] + generated[1])
    )
    components = PCA(_COMPONENT_COUNT, whiten=True, random_state=0).fit_transform(features)  # uses no labels
    accuracies = [
        f"{name} {cross_val_score(classifier, components, labels, cv=folds, scoring='balanced_accuracy').mean():.1%}"
        for name, classifier in classifiers.items()
    ]
    return f"{', '.join(accuracies)} ({len(real[0])} real and {len(generated[0])} generated windows)"


def describe_periods(prints: list[LabelledPrint]) -> str:
    blocks = np.log([measure_block_periods(pixels, estimate_orientation(pixels)) for pixels, _ in prints])
    blocks = blocks[np.isfinite(blocks).sum((1, 2)) >= _MIN_BLOCK_COUNT]
    medians = np.nanmedian(blocks, axis=(1, 2))
    return (
        f"median {np.exp(np.median(medians)):.2f} px; standard deviation of the logarithm {medians.std():.3f} between "
        f"fingers and {np.median(np.nanstd(blocks, axis=(1, 2))):.3f} within one; "
        f"median difference of adjacent blocks {np.nanmedian(abs(np.diff(blocks))):.3f}"
    )


def compute_impostor_scores(prints: list[LabelledPrint]) -> np.ndarray:
    """Score all pairs among one print of each of the first _IMPOSTOR_FINGER_COUNT fingers."""
    matcher = Matcher(device="cpu")
    images: dict[str, Uint8Image] = {}
    for pixels, finger in prints:
        images.setdefault(finger, pixels)
    templates = [matcher.template(pixels, 500) for pixels in list(images.values())[:_IMPOSTOR_FINGER_COUNT]]
    backend = open_matcher_backend(FAST_RECOGNIZER_NAME)  # gives the scores of `Matcher.compare`, with less overhead
    return np.concatenate(
        [backend.compare_templates(template, templates[index + 1 :]) for index, template in enumerate(templates)]
    )


def describe_impostor_scores(scores: np.ndarray) -> str:
    percentiles = ", ".join(f"{np.percentile(scores, rank):.3f} at {rank}%" for rank in (50, 99, 99.9, 99.99))
    return f"{percentiles}, maximum {scores.max():.3f} ({len(scores)} pairs)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels_csv", type=Path)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--fingers", type=int, default=600)
    parser.add_argument("--seed", type=int, default=9001)
    arguments = parser.parse_args()
    real = load_minex_prints(arguments.labels_csv)
    if arguments.images:
        generated = [LabelledPrint(read_image(path)[0], path.stem) for path in sorted(arguments.images.glob("*.png"))]
    else:
        generated = generate_prints(arguments.fingers, arguments.seed)
    for name, is_aligned in (("as captured", False), ("aligned", True)):
        windows = (extract_core_windows(prints, is_aligned) for prints in (real, generated))
        print(f"Core windows, {name}: {measure_separability(*windows)}", flush=True)
    for name, prints in (("MINEX", real), ("Generated", generated)):
        print(f"{name} period: {describe_periods(prints)}")
        print(f"{name} impostors: {describe_impostor_scores(compute_impostor_scores(prints))}", flush=True)


if __name__ == "__main__":
    main()
