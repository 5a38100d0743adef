"""Error rates whose differences are paired: every model is scored on the same pairs and the same resamples of them.

A rate is an array: the measured value, and then that of each resample.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fpfactory.dataset.dataset import Dataset
from fpfactory.evaluation.protocol import EvaluationProtocol
from fpfactory.evaluation.rates import RocCurve
from fpfactory.evaluation.report import iter_bootstrap_weights
from fpfactory.evaluation.scoring import score_pairs
from fpfactory.matching.backend import open_matcher_backend
from fpfactory.runtime.process import prepare_local_device


def bootstrap_equal_error_rates(models: Sequence[Path], dataset: Dataset, protocol: EvaluationProtocol) -> np.ndarray:
    """Return a row of rates in percent for each of `models`. The bootstrap resamples subjects."""
    rows = []
    for model in models:
        backend = open_matcher_backend(str(model), prepare_local_device())
        scores = score_pairs(backend, dataset, dataset.manifest, protocol)
        curve = RocCurve(scores, protocol.genuine_mask)
        resampled_rates = [curve.with_weights(weights).compute_eer() for weights in iter_bootstrap_weights(protocol)]
        rows.append([curve.compute_eer(), *resampled_rates])
    return 100 * np.array(rows)


def average_over_seeds(rates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Average `rates`, which has a row for each seed. The bootstrap resamples seeds too."""
    seed_count, column_count = rates.shape
    seed_indices = np.column_stack([range(seed_count), rng.integers(seed_count, size=(seed_count, column_count - 1))])
    return np.take_along_axis(rates, seed_indices, 0).mean(0)


def average_over_datasets(rates: Sequence[np.ndarray]) -> np.ndarray:
    """Average the rates of several datasets, whose resamples are shifted apart so that they are independent."""
    return np.mean([[rate[0], *np.roll(rate[1:], shift)] for shift, rate in enumerate(rates)], axis=0)


def format_with_interval(rate: np.ndarray) -> str:
    low, high = np.nanquantile(rate[1:], [0.025, 0.975])
    return f"{rate[0]:.2f} ({low:.2f} to {high:.2f})"
