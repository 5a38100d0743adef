"""Measure how `Matcher.verify` treats prints whose dpi is not given, on a dataset of real prints at 500 dpi.

`python -m benchmarks.quality.scale_mismatch DATASET [MODEL] [--impostor-pairs N] [--genuine-pairs N]`
"""

import argparse
import itertools
import logging
import random
import time

import numpy as np

from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.sample import Sample
from fpfactory.imaging.resampling import resample_image
from fpfactory.matching.backend import MatcherBackend, open_matcher_backend
from fpfactory.matching.captures import load_captures
from fpfactory.matching.comparison import compare_captures
from fpfactory.matching.scale_mismatch import find_scale_mismatch
from fpfactory.matching.thresholds import DEFAULT_FAR
from fpfactory.runtime.progress import log

_TRUE_DPIS = (569, 750, 1000)
_IMPOSTOR_FAR = 0.01  # high enough for a small sample to have false matches

type SamplePair = tuple[Sample, Sample]


def _measure_impostors(backend: MatcherBackend, pairs: list[SamplePair]) -> None:
    samples = {sample.key: sample for pair in pairs for sample in pair}
    start = time.process_time()
    captures = {key: load_captures(backend, sample.image, None, key) for key, sample in samples.items()}
    load_ms = 2000 * (time.process_time() - start) / len(samples)
    sides = [(captures[first.key], captures[second.key]) for first, second in pairs]
    sides = [pair for pair in sides if not any(side[0].template.failure_to_acquire for side in pair)]
    start = time.process_time()
    comparisons = [compare_captures(backend, pair, backend.thresholds, _IMPOSTOR_FAR) for pair in sides]
    compare_ms = 1000 * (time.process_time() - start) / len(sides)
    mismatches = [mismatch for pair in sides if (mismatch := find_scale_mismatch(pair))]
    retry_match_count = sum(comparison.estimated_dpi is not None for comparison in comparisons)
    given_match_count = sum(bool(comparison.match) for comparison in comparisons) - retry_match_count
    print(
        f"{len(sides):,} impostor pairs at FAR {_IMPOSTOR_FAR}: {given_match_count} match as given and "
        f"{retry_match_count} by a retry; {sum(bool(mismatch.retry_scales) for mismatch in mismatches)} are retried "
        f"and {sum(mismatch.is_strong for mismatch in mismatches)} get a warning. "
        f"Loading a pair takes {load_ms:.0f} ms, and comparing it {compare_ms:.0f} ms"
    )


def _measure_genuine(backend: MatcherBackend, pairs: list[SamplePair]) -> None:
    references = [load_captures(backend, first.image, None, first.key) for first, _ in pairs]
    for dpi in _TRUE_DPIS:
        comparisons = []
        for reference, (_, second) in zip(references, pairs, strict=True):
            probe = load_captures(backend, resample_image(second.image, dpi / 500), None, second.key)
            comparisons.append(compare_captures(backend, (reference, probe), backend.thresholds, DEFAULT_FAR))
        estimates = np.array(
            [comparison.estimated_dpi for comparison in comparisons if comparison.estimated_dpi], float
        )
        error = np.median(np.abs(estimates[:, 1] / estimates[:, 0] * 500 / dpi - 1)) if len(estimates) else np.nan
        print(
            f"500 against {dpi} dpi: {sum(bool(comparison.match) for comparison in comparisons)} of {len(pairs)} "
            f"mated pairs match, {len(estimates)} by a retry, with a median error of scale of {error:.1%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("model", nargs="?", default="recognizer")
    parser.add_argument("--impostor-pairs", type=int, default=1500)
    parser.add_argument("--genuine-pairs", type=int, default=30)
    arguments = parser.parse_args()
    log.setLevel(logging.ERROR)
    backend = open_matcher_backend(arguments.model)
    pairs = list(itertools.combinations(Dataset(arguments.dataset), 2))
    random.Random(0).shuffle(pairs)
    pairs = [(first, second) for first, second in pairs if first.labels.get("sensor") == second.labels.get("sensor")]
    _measure_genuine(
        backend, [pair for pair in pairs if pair[0].identity == pair[1].identity][: arguments.genuine_pairs]
    )
    _measure_impostors(
        backend, [pair for pair in pairs if pair[0].identity != pair[1].identity][: arguments.impostor_pairs]
    )


if __name__ == "__main__":
    main()
