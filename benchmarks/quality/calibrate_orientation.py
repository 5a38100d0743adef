"""Correct the mean orientation field: `python -m benchmarks.quality.calibrate_orientation LABELS_CSV`

The estimator smooths the field and displaces the core, and an impression distorts it, so rendered prints differ from
the prints that `fit_orientation` fitted. Each run adds the difference of the mean fields to the mean residual in
models/finger/orientation_distribution.json. The committed file is the result of two runs.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.quality.fit_orientation import GRID_STEPS_PX, collect_fields, write_distributions
from benchmarks.quality.ridge_measures import generate_prints, load_minex_prints
from fpfactory.models.finger.orientation_field import evaluate_knots
from fpfactory.models.finger.orientation_parameters import DISTRIBUTION_PATH, RESIDUAL_WEIGHT_STD, SHAPE_SCORE_COUNT

FINGER_COUNT = 400
SEED = 1
_RIDGE_PENALTY = 0.05


def _compute_mean_phasors(fields: list[np.ndarray]) -> np.ndarray:
    orientation, confidence = np.swapaxes(fields, 0, 1)
    return (confidence * np.exp(2j * orientation)).mean(0)


def calibrate_distributions(real: dict[str, list[np.ndarray]], generated: dict[str, list[np.ndarray]]) -> None:
    """Update the stored means from two results of `collect_fields`."""
    distributions = json.loads(DISTRIBUTION_PATH.read_text())
    knots = evaluate_knots(torch.from_numpy(GRID_STEPS_PX)).numpy()
    basis = np.kron(knots, knots)
    for family, distribution in distributions.items():
        real_mean = _compute_mean_phasors(real[family])
        generated_mean = _compute_mean_phasors(generated[family])
        if family == "whorl":  # a generated whorl's hand is unknown, so only the symmetric part is comparable
            real_mean += real_mean[:, ::-1].conj()
            generated_mean += generated_mean[:, ::-1].conj()
        product = (real_mean * generated_mean.conj()).ravel()
        weighted_basis = basis.T * abs(product) / abs(product).max()
        normal_matrix = weighted_basis @ basis + _RIDGE_PENALTY * np.eye(basis.shape[1])
        correction = np.linalg.solve(normal_matrix, weighted_basis @ np.angle(product) / 2)
        mean = np.array(distribution["mean"])
        mean[SHAPE_SCORE_COUNT:] += correction / RESIDUAL_WEIGHT_STD
        distribution["mean"] = mean.round(2).tolist()
    write_distributions(distributions)


if __name__ == "__main__":
    calibrate_distributions(
        collect_fields(load_minex_prints(Path(sys.argv[1]))), collect_fields(generate_prints(FINGER_COUNT, SEED))
    )
