"""Fit the distribution of orientation fields: `python -m benchmarks.quality.fit_orientation LABELS_CSV`

Fits the field's z-scores to each MINEX loop and whorl by mean-field variational inference, and overwrites
models/finger/orientation_distribution.json with each family's mean and covariance. No single print's field is stored.
Run `benchmarks.quality.calibrate_orientation` afterwards.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.quality.ridge_measures import LabelledPrint, estimate_orientation, find_cores, load_minex_prints
from fpfactory.models.common.rendering_config import PATTERN_CLASSES
from fpfactory.models.finger.orientation_field import compute_orientation, locate_singularity
from fpfactory.models.finger.orientation_parameters import (
    DISTRIBUTION_PATH,
    FACTOR_COUNT,
    SCORE_COUNT,
    SHAPE_SCORE_COUNT,
    decode_orientation_parameters,
)

_PATTERN_BY_FAMILY = {"loop": "left-loop", "whorl": "whorl"}
GRID_STEPS_PX = 50 * np.sinh(np.linspace(-2, 2, 20))  # densest at the core
_GRID_OFFSETS = GRID_STEPS_PX + 1j * GRID_STEPS_PX[:, None]
_AXIS_PROBE_OFFSETS = 1j * np.arange(30, 70, 8)  # below the core
_LAST_RIGHT_HAND_POSITION = 5
_ERROR_SCALE = 0.12  # in radians, of the Cauchy likelihood
_LIKELIHOOD_WEIGHT = 3.0
_ROTATION_STD = 0.08  # of a print's pose, in radians
_CORE_ERROR_STD_PX = 8
_STEP_COUNT = 120
_LEARNING_RATE = 0.15
_INITIAL_LOG_STD = -2.0
_RETAINED_FRACTION = 0.98  # the worst fits are misclassified or unreadable prints


def collect_fields(prints: list[LabelledPrint]) -> dict[str, list[np.ndarray]]:
    """Return the orientation and confidence [2, rows, columns] around each top core, by family, on one side."""
    fields = defaultdict(list)
    for pixels, finger in prints:
        estimate = estimate_orientation(pixels)
        cores = find_cores(estimate)
        if len(cores) == 1:
            family = "loop"
            is_mirrored = estimate.sample_phasors(cores[0] + _AXIS_PROBE_OFFSETS).sum().imag > 0
        elif len(cores) > 1:
            family = "whorl"
            is_mirrored = int(finger.rpartition("/")[2]) <= _LAST_RIGHT_HAND_POSITION
        else:
            continue
        points = cores[0] + (-_GRID_OFFSETS.conj() if is_mirrored else _GRID_OFFSETS)
        orientation = np.angle(estimate.sample_phasors(points)) / (-2 if is_mirrored else 2)
        fields[family].append(np.stack([orientation, estimate.sample_confidence(points)]))
    return fields


def fit_scores(fields: Tensor, pattern_name: str) -> tuple[Tensor, Tensor]:
    """Return the posterior means and variances [N, SCORE_COUNT] for the best-fitted of `fields`."""
    orientation, confidence = fields.unbind(1)
    pattern = torch.full((len(fields),), PATTERN_CLASSES.index(pattern_name))
    is_whorl = torch.tensor(pattern_name == "whorl")
    means = torch.zeros(len(fields), SCORE_COUNT, requires_grad=True)
    log_stds = torch.full_like(means, _INITIAL_LOG_STD, requires_grad=True)
    poses = torch.zeros(3, len(fields), 1, 1, requires_grad=True)  # z-scores of the rotation and the core's offset
    offsets = torch.from_numpy(_GRID_OFFSETS).to(torch.complex64)
    optimizer = torch.optim.Adam([means, log_stds, poses], _LEARNING_RATE, betas=(0.8, 0.95))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEP_COUNT)
    for _ in range(_STEP_COUNT):
        scores = means + log_stds.exp() * torch.randn_like(means)
        field = decode_orientation_parameters(scores, pattern, torch.zeros(1, 1, 1))
        core_x, core_y = locate_singularity(field, field.core)
        rotation = _ROTATION_STD * (poses[0] - poses[0].mean())
        points = offsets * torch.exp(1j * rotation)
        x = points.real + core_x + _CORE_ERROR_STD_PX * poses[1]
        y = points.imag + core_y + _CORE_ERROR_STD_PX * poses[2]
        errors = (compute_orientation(field, is_whorl, x, y) - rotation - orientation).sin()
        misfit = (confidence.square() * torch.log1p((errors / _ERROR_SCALE).square())).sum((1, 2))
        divergence = ((means.square() + (2 * log_stds).exp()) / 2 - log_stds).sum() + poses.square().sum() / 2
        optimizer.zero_grad()
        (_LIKELIHOOD_WEIGHT * misfit.sum() + divergence).backward()
        for parameter in (means, log_stds, poses):
            assert parameter.grad is not None
            parameter.grad.nan_to_num_(0, 0, 0)  # the gradient is undefined at a singularity
        optimizer.step()
        scheduler.step()
    mean_misfit = misfit.detach() / confidence.square().sum((1, 2))
    is_retained = mean_misfit <= mean_misfit.quantile(_RETAINED_FRACTION)
    median_error = errors.detach()[confidence > 0].abs().median().asin().rad2deg()
    print(f"{pattern_name}: {int(is_retained.sum())} prints, median error {median_error:.1f}°", flush=True)
    return means.detach()[is_retained], (2 * log_stds.detach()[is_retained]).exp()


def summarize_scores(means: Tensor, variances: Tensor) -> dict[str, list]:
    """Return the population's mean, and the FACTOR_COUNT leading factors of its covariance."""
    posterior_variance = variances.mean(0)
    posterior_variance[SHAPE_SCORE_COUNT:] = 0  # independent residual weights would make the periphery wavy
    eigenvalues, eigenvectors = torch.linalg.eigh(means.T.cov() + posterior_variance.diag())
    factors = (eigenvectors * eigenvalues.sqrt()).T.flip(0)[:FACTOR_COUNT]
    return {
        "mean": means.mean(0).double().round(decimals=2).tolist(),
        "factors": factors.double().round(decimals=2).tolist(),
    }


def write_distributions(distributions: dict[str, dict[str, list]]) -> None:
    DISTRIBUTION_PATH.write_text(json.dumps(distributions, separators=(",", ":")).replace("],", "],\n") + "\n")


def main(labels_path: Path) -> None:
    torch.manual_seed(0)
    fields = collect_fields(load_minex_prints(labels_path))
    distributions = {
        family: summarize_scores(*fit_scores(torch.tensor(np.array(fields[family]), dtype=torch.float32), pattern_name))
        for family, pattern_name in _PATTERN_BY_FAMILY.items()
    }
    write_distributions(distributions)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
