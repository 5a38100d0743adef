"""The ground truth's accuracy and the controls' effects: `python -m benchmarks.quality.controls [PART]...`

The parts are `truth`, `cost`, `patterns`, `quality`, `matching` and `density`. `density=DATASET` also measures the
minutia density of an ingested dataset.
"""

import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
from PIL import Image

from benchmarks.measure import measure_best_seconds
from fpfactory import Dataset, Sample, Synthesizer
from fpfactory.matching.nbis import MAX_MINUTIA_COUNT
from fpfactory.models.common.rendering_config import PATTERN_CLASSES
from fpfactory.runtime.process import configure_malloc
from tests.reference_measures import (
    classify_pattern,
    compute_interior_mask,
    compute_nfiq2_score,
    extract_nbis_minutiae,
    extract_nbis_template,
    measure_minutiae_agreement,
    read_true_minutiae,
    synthesize_samples,
)

_FINGER_COUNT = 60
_MIN_GOOD_NFIQ2 = 45


def report_truth_accuracy() -> None:
    for generators in (["cgan-w1", "cgan-w20"], ["procedural"]):
        samples = synthesize_samples(_FINGER_COUNT, truth=True, generators=generators)
        precision, recall, angle_error = measure_minutiae_agreement(samples)
        print(f"{generators}: {precision:.1%} of MINDTCT's, {recall:.1%} of the true ones, {angle_error:.1f}° apart")


def _time_synthesis(impression_count: int, truth: bool) -> float:
    synthesizer = Synthesizer(truth=truth, impressions=impression_count)
    return measure_best_seconds(lambda: [sample.encode_members(500) for sample in synthesizer.fingers(range(4))])


def report_truth_cost() -> None:
    for impression_count in (11, 1):
        baseline_seconds = _time_synthesis(impression_count, truth=False)
        truth_seconds = _time_synthesis(impression_count, truth=True)
        print(f"{impression_count} impressions: {truth_seconds / baseline_seconds:.2f}× the time with truth")


def report_pattern_agreement() -> None:
    for hardship in (0, 1):
        samples = synthesize_samples(100, kind="rolled", pattern=list(PATTERN_CLASSES), hardship=hardship)
        confusion = Counter((sample.labels["pattern"], classify_pattern(sample.image)) for sample in samples)
        errors = {(label, predicted): count for (label, predicted), count in confusion.items() if label != predicted}
        print(f"Hardship {hardship}: {100 - sum(errors.values())} of 100 agree; {errors}")


def report_quality() -> None:
    for control in ({"skin": "normal"}, {"skin": "dry"}, {"skin": "wet"}, {"skin": "worn"}, {"kind": "latent"}):
        scores = [compute_nfiq2_score(sample.image) for sample in synthesize_samples(40, **control)]
        print(f"{control}: NFIQ2 {np.mean(scores):.1f}")


def _count_true_minutiae(capture_type: str) -> int:
    return sum(len(read_true_minutiae(sample)) for sample in synthesize_samples(30, kind=capture_type, truth=True))


def report_matching() -> None:
    second_impressions = itertools.islice(synthesize_samples(30, impressions=2), 1, None, 2)
    plain_templates = [extract_nbis_template(sample.image) for sample in second_impressions]
    images_by_condition = {
        "rolled": [sample.image for sample in synthesize_samples(30, kind="rolled")],
        "1,000 dpi": [np.array(Image.fromarray(sample.image).reduce(2)) for sample in synthesize_samples(30, dpi=1000)],
        "latent": [sample.image for sample in synthesize_samples(30, kind="latent")],
    }
    for condition, images in images_by_condition.items():
        templates = list(map(extract_nbis_template, images))
        score = np.median([plain.compare(other) for plain, other in zip(plain_templates, templates, strict=True)])
        capped_count = sum(len(template.get()) >= MAX_MINUTIA_COUNT for template in templates)
        print(f"Plain against {condition}: a median score of {score:.0f}; {capped_count} templates at nbis-py's limit")
    ratio = _count_true_minutiae("rolled") / _count_true_minutiae("plain")
    print(f"A rolled print has {ratio:.2f}× the true minutiae of a plain one")


def _describe_density(samples: Iterable[Sample]) -> str:
    rows = []
    for sample in samples:
        if compute_nfiq2_score(sample.image) >= _MIN_GOOD_NFIQ2:
            minutiae, is_reliable = extract_nbis_minutiae(sample.image)
            interior = compute_interior_mask(sample.image)
            x, y = minutiae[is_reliable].positions.astype(int).T
            rows.append((len(minutiae), interior[y, x].sum(), interior.sum() * (2.54 / 500) ** 2))
    total_count, interior_count, area_cm2 = np.mean(rows, axis=0)
    return (
        f"{len(rows)} good prints, {total_count:.0f} minutiae; "
        f"inside, {interior_count / area_cm2:.1f} a cm² of {area_cm2:.2f}"
    )


def report_density(*real_dataset_paths: str) -> None:
    print(f"Generated: {_describe_density(synthesize_samples(_FINGER_COUNT))}")
    for dataset in map(Dataset, real_dataset_paths):
        step = max(1, dataset.manifest.identities // _FINGER_COUNT)
        first_impressions = (dataset.finger(identity)[0] for identity in range(0, dataset.manifest.identities, step))
        print(f"{dataset.store.name}: {_describe_density(first_impressions)}")


_REPORTS: dict[str, Callable[..., None]] = {
    "truth": report_truth_accuracy,
    "cost": report_truth_cost,
    "patterns": report_pattern_agreement,
    "quality": report_quality,
    "matching": report_matching,
    "density": report_density,
}

if __name__ == "__main__":
    configure_malloc()
    for argument in sys.argv[1:] or _REPORTS:
        report_name, *report_arguments = argument.split("=")
        _REPORTS[report_name](*report_arguments)
