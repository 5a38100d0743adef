"""Comparing enhancers: `python -m benchmarks.quality.enhancement [PART]... [--model MODEL]... [--real DATASET]`.

The parts are `pages`, `faint`, `latents`, `errors`, `speed` and `matching`. `faint` and `matching` need `--real`.
The model `pyfing` is that package's SNFEN pipeline, if it is installed.
"""

import argparse
import functools
import itertools
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np
import torch
from scipy import ndimage, optimize

from fpfactory import Dataset, Sample, Synthesizer
from fpfactory.enhancement.enhancer import Enhancer, normalize_polarity
from fpfactory.evaluation.protocol import build_protocol
from fpfactory.evaluation.rates import RocCurve
from fpfactory.imaging.types import Uint8Image
from fpfactory.matching.nbis import NbisBackend
from fpfactory.registry.catalog import open_model
from fpfactory.runtime.process import configure_malloc
from tests.enhancement.non_fingerprint_images import generate_non_fingerprint_images
from tests.reference_measures import compute_pair_differences, extract_nbis_minutiae, read_true_minutiae

EnhanceFunction = Callable[[Uint8Image], Uint8Image]
NamedEnhancers = dict[str, EnhanceFunction]

_SEED = 9002
_PRINT_COUNT = 60
_MAX_PAIR_DISTANCE_PX = 12
_MAX_PAIR_ANGLE_DEGREES = 30
_EDGE_MARGIN_PX = 16
_CORE_RADIUS_PX = 40
_FAINT_CONTRAST = 0.08
_IMPOSTOR_PAIR_COUNT = 10_000
_RAW_BASELINE: NamedEnhancers = {"raw": lambda pixels: pixels}


@torch.no_grad()
def _enhance_with_pyfing(pixels: Uint8Image) -> Uint8Image:
    """Return dark ridges, and white outside pyfing's mask, which suits NBIS far better than its own output there."""
    os.environ.setdefault("KERAS_BACKEND", "torch")
    import pyfing

    mask = pyfing.fingerprint_segmentation(pixels)
    orientation = pyfing.orientation_field_estimation(pixels, mask)
    periods = pyfing.frequency_estimation(pixels, orientation, mask)
    enhanced = pyfing.fingerprint_enhancement(pixels, orientation, periods, mask)
    return np.where(mask, 255 - enhanced, 255).astype(np.uint8)


def _load_enhancer(name: str) -> EnhanceFunction:
    if name == "pyfing":
        return _enhance_with_pyfing
    enhancer = Enhancer(open_model(name, "enhancer").load_network(), "cpu")
    return lambda pixels: enhancer.enhance_image(pixels, 500)


def report_false_ridges(enhancers: NamedEnhancers) -> None:
    for name, enhance in enhancers.items():
        ridge_fractions = defaultdict(list)
        for category, page in generate_non_fingerprint_images():
            ridge_fractions[category].append((enhance(page) < 128).mean())
        summaries = [
            f"{category} {np.mean(fractions):.2%} (worst {max(fractions):.2%})"
            for category, fractions in ridge_fractions.items()
        ]
        print(f"{name}, ridge on pages: {', '.join(summaries)}")


def report_faint_prints(enhancers: NamedEnhancers, real_dataset: Dataset) -> None:
    """Print the fraction of a print's ridge pixels that are still ridge after it fades to white or to grey."""
    step = max(1, len(real_dataset) // _PRINT_COUNT)
    images = [sample.image for sample in itertools.islice(real_dataset, 0, None, step)]
    for name, enhance in enhancers.items():
        ridge_masks = [enhance(image) < 128 for image in images]
        for background in (255, 128):
            recalls = []
            for image, ridge_mask in zip(images, ridge_masks, strict=True):
                faded = np.rint(background + (image - float(background)) * _FAINT_CONTRAST).astype(np.uint8)
                recalls.append((enhance(faded)[ridge_mask] < 128).mean())
            print(
                f"{name}, faded to {background}: keeps {np.mean(recalls):.1%}, "
                f"and {min(recalls):.1%} of the worst print"
            )


def _count_errors(sample: Sample, pixels: Uint8Image) -> Counter[str]:
    """Pair all of MINDTCT's minutiae in `pixels` one to one with true ones, by position and angle, and count errors."""
    detected, _ = extract_nbis_minutiae(pixels)
    expected = read_true_minutiae(sample)
    distances, angle_differences = compute_pair_differences(detected, expected)
    is_near = (distances <= _MAX_PAIR_DISTANCE_PX) & (angle_differences <= _MAX_PAIR_ANGLE_DEGREES)
    rows, columns = optimize.linear_sum_assignment(np.where(is_near, distances, 1e6))
    is_paired = is_near[rows, columns]
    rows = rows[is_paired]
    columns = columns[is_paired]
    edge_distance = ndimage.distance_transform_edt(np.pad(sample.members["mask.png"], 1))[1:-1, 1:-1]
    cores = sample.members["truth.json"]["cores"]

    def describe_location(x: float, y: float) -> str:
        if ndimage.map_coordinates(edge_distance, [[y], [x]], order=0)[0] < _EDGE_MARGIN_PX:
            return "at the edge"
        is_near_core = any(np.hypot(x - core["x"], y - core["y"]) < _CORE_RADIUS_PX for core in cores)
        return "at a core" if is_near_core else "elsewhere"

    counts = Counter(
        found=len(detected),
        true=len(expected),
        paired=len(rows),
        swapped=int((detected.is_ending[rows] != expected.is_ending[columns]).sum()),
        moved=int((distances[rows, columns] > _MAX_PAIR_DISTANCE_PX / 2).sum()),
    )
    counts.update(f"false {describe_location(x, y)}" for x, y in np.delete(detected.positions, rows, 0))
    counts.update(f"missed {describe_location(x, y)}" for x, y in np.delete(expected.positions, columns, 0))
    return counts


def report_minutiae_errors(enhancers: NamedEnhancers, capture_type: str) -> None:
    samples = list(Synthesizer(seed=_SEED, impressions=1, truth=True, kind=capture_type).fingers(range(_PRINT_COUNT)))
    for name, enhance in (_RAW_BASELINE | enhancers).items():
        counts = sum((_count_errors(sample, enhance(normalize_polarity(sample))) for sample in samples), Counter[str]())
        precision = counts["paired"] / max(1, counts["found"])
        recall = counts["paired"] / max(1, counts["true"])
        mean_counts = ", ".join(f"{error} {count / _PRINT_COUNT:.1f}" for error, count in sorted(counts.items()))
        print(f"{name}, {capture_type}: precision {precision:.1%}, recall {recall:.1%}; in a print: {mean_counts}")


def report_speed(enhancers: NamedEnhancers) -> None:
    """Time the enhancers on one core, alternating between them."""
    images = [sample.image for sample in Synthesizer(seed=_SEED).finger(0)]
    durations = defaultdict(list)
    for image, (name, enhance) in itertools.product(images * 5, enhancers.items()):
        start_time = time.process_time()
        enhance(image)
        durations[name].append(time.process_time() - start_time)
    for name, seconds in durations.items():
        print(f"{name}: {1 / np.median(seconds):.1f} images/s on a core")


def report_matching(enhancers: NamedEnhancers, real_dataset: Dataset) -> None:
    protocol = build_protocol(real_dataset, _IMPOSTOR_PAIR_COUNT)
    nbis = NbisBackend()
    for name, enhance in (_RAW_BASELINE | enhancers).items():
        templates = [nbis.extract_template(enhance(sample.image), real_dataset.manifest.dpi) for sample in real_dataset]
        scores = [nbis.compare_templates(templates[first], [templates[second]]) for first, second in protocol.pairs.T]
        curve = RocCurve(np.concatenate(scores), protocol.genuine_mask)
        print(f"{name}: EER {curve.compute_eer():.2%}, TAR at FAR 1% {curve.compute_tar(0.01):.1%}")


_SYNTHETIC_REPORTS: dict[str, Callable[[NamedEnhancers], None]] = {
    "pages": report_false_ridges,
    "latents": functools.partial(report_minutiae_errors, capture_type="latent"),
    "errors": functools.partial(report_minutiae_errors, capture_type="plain"),
    "speed": report_speed,
}
_REAL_REPORTS = {"faint": report_faint_prints, "matching": report_matching}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*_SYNTHETIC_REPORTS, *_REAL_REPORTS])
    parser.add_argument("--model", action="append")
    parser.add_argument("--real", type=Dataset, help="real prints, ingested at 500 dpi")
    arguments = parser.parse_args()
    configure_malloc()
    torch.set_num_threads(1)
    enhancers = {name: _load_enhancer(name) for name in arguments.model or ["finger-unet"]}
    for report_name in arguments.parts or [*_SYNTHETIC_REPORTS, *(_REAL_REPORTS if arguments.real else ())]:
        if report_name in _SYNTHETIC_REPORTS:
            _SYNTHETIC_REPORTS[report_name](enhancers)
        elif arguments.real:
            _REAL_REPORTS[report_name](enhancers, arguments.real)
        else:
            parser.error(f"{report_name} needs --real")


if __name__ == "__main__":
    main()
