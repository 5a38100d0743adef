"""How well `usable_minutiae` predicts a latent print's score: `python -m benchmarks.quality.latents`

Each latent is compared with a plain print of its finger, and with one of another finger. Reversed latents are inverted
first, as an examiner would do.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from fpfactory import Matcher
from fpfactory.core.errors import FactoryError
from fpfactory.runtime.process import configure_malloc
from tests.reference_measures import extract_nbis_template, synthesize_samples

_FINGER_COUNT = 30
_LATENTS_PER_FINGER = 4
_COUNT_BIN_EDGES = (0, 5, 12, 20, 1000)


def _score_latents(
    plain_images: list[np.ndarray], latent_images: list[np.ndarray], extract: Callable, compare: Callable
) -> np.ndarray:
    """Return the genuine and the impostor score [2, N] of each latent. A failure to acquire scores 0."""
    references: list[Any] = list(map(extract, plain_images))
    scores = np.zeros((2, len(latent_images)))
    for index, image in enumerate(latent_images):
        finger = index // _LATENTS_PER_FINGER
        try:
            template = extract(image)
            scores[:, index] = [compare(references[row], template) for row in (finger, finger - 1)]
        except FactoryError:
            continue
    return scores


def report_usable_minutiae() -> None:
    plain_images = [sample.image for sample in synthesize_samples(_FINGER_COUNT)]
    samples = synthesize_samples(_FINGER_COUNT, kind="latent", truth=True, impressions=_LATENTS_PER_FINGER + 1)
    latents = [sample for sample in samples if sample.labels["impression"]]  # the first has the plain print's pose
    latent_images = [255 - sample.image if sample.labels["reversed"] else sample.image for sample in latents]
    usable_counts = np.array([sample.labels["usable_minutiae"] for sample in latents])
    visible_counts = [len(sample.members["truth.json"]["minutiae"]) for sample in latents]
    matcher = Matcher("recognizer-fast")
    matchers = {
        "NBIS": (extract_nbis_template, lambda first, second: first.compare(second)),
        "recognizer": (lambda image: matcher.template(image, 500), matcher.compare),
    }
    for name, functions in matchers.items():
        genuine, impostor = _score_latents(plain_images, latent_images, *functions)
        usable, visible = (spearmanr(counts, genuine).statistic for counts in (usable_counts, visible_counts))
        print(f"{name}: a rank correlation of {usable:.2f} with usable minutiae, and {visible:.2f} with visible ones")
        for low, high in itertools.pairwise(_COUNT_BIN_EDGES):
            rows = (usable_counts >= low) & (usable_counts < high)
            medians = f"genuine {np.median(genuine[rows]):.3g}, impostor {np.median(impostor[rows]):.3g}"
            print(f"  {low} to {high - 1} usable: {rows.sum()} latents; median scores: {medians}")


if __name__ == "__main__":
    configure_malloc()
    report_usable_minutiae()
