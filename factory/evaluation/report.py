"""An evaluation's metrics and confidence intervals."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from pydantic import BaseModel

from fpfactory.evaluation.protocol import CategoricalLabels, EvaluationProtocol
from fpfactory.evaluation.rates import RocCurve, find_thresholds

REPORTED_FARS = (0.01, 0.001, 0.0001)
BOOTSTRAP_RESAMPLE_COUNT = 400
_INVERTED_SCORES_EER = 0.6  # a higher EER suggests that the scores are distances
_INTERVAL_QUANTILES = (0.025, 0.975)
_MAX_LABEL_PAIRING_COUNT = 100  # the pairings of one label's values that are reported separately

ConfidenceInterval = tuple[float, float]


def _format_rate(value: float | None, interval: ConfidenceInterval | None = None) -> str:
    if value is None:
        return "withheld: too few impostor pairs"
    return f"{value:.1%}" + (f" (95% interval {interval[0]:.1%} to {interval[1]:.1%})" if interval else "")


class VerificationMetrics(BaseModel):
    """Rates are fractions. A TAR and its threshold are None where there are too few impostor pairs for its FAR."""

    eer: float
    tar_at_far: dict[str, float | None]
    threshold_at_far: dict[str, float | None] = {}  # a pair is accepted when its score reaches it
    genuine_pairs: int
    impostor_pairs: int
    genuine_mean: float
    impostor_mean: float


class EvaluationReport(VerificationMetrics):
    """The contents of evaluation.json."""

    KEY: ClassVar[str] = "evaluation.json"
    eer_interval: ConfidenceInterval | None  # 95%, from resampling subjects; None with a single subject
    tar_at_far_interval: dict[str, ConfidenceInterval | None]
    by_sensor: dict[str, VerificationMetrics]
    by_pattern: dict[str, VerificationMetrics] = {}
    by_skin: dict[str, VerificationMetrics] = {}
    by_kind: dict[str, VerificationMetrics] = {}
    subjects: int
    model: str  # its hash, or "nbis"
    dataset: str  # its hash
    notes: list[str]

    def format_headline(self) -> str:
        """Return the TAR at FAR 1% and the EER on one line."""
        tar = _format_rate(self.tar_at_far["0.01"], self.tar_at_far_interval["0.01"])
        return f"TAR at FAR 1% {tar}, EER {_format_rate(self.eer, self.eer_interval)}"

    def _format_operating_point(self, far: str) -> str:
        line = f"TAR at FAR {float(far) * 100:g}% {_format_rate(self.tar_at_far[far], self.tar_at_far_interval[far])}"
        threshold = self.threshold_at_far.get(far)
        return line if threshold is None else f"{line}, from a score of {threshold:.5g}"

    def format_summary(self) -> str:
        """Return the text that `evaluate` prints."""
        lines = [
            f"{self.genuine_pairs:,} genuine and {self.impostor_pairs:,} impostor pairs, of {self.subjects:,} subjects",
            f"EER {_format_rate(self.eer, self.eer_interval)}",
            *map(self._format_operating_point, self.tar_at_far),
            f"Mean score {self.genuine_mean:.3g} genuine, {self.impostor_mean:.3g} impostor",
        ]
        for label in ("sensor", "pattern", "skin", "kind"):
            metrics_by_value = getattr(self, f"by_{label}")
            if len(metrics_by_value) > 1:
                lines += [
                    f"  {label} {value!r}: EER {_format_rate(metrics.eer)}, "
                    f"TAR at FAR 1% {_format_rate(metrics.tar_at_far['0.01'])}"
                    for value, metrics in metrics_by_value.items()
                ]
        return "\n".join(lines + self.notes)


def _compute_metrics(scores: np.ndarray, genuine_mask: np.ndarray) -> VerificationMetrics:
    curve = RocCurve(scores, genuine_mask)
    thresholds = find_thresholds(scores, genuine_mask, REPORTED_FARS)
    return VerificationMetrics(
        eer=curve.compute_eer(),
        tar_at_far={str(far): curve.compute_tar(far) if far in thresholds else None for far in REPORTED_FARS},
        threshold_at_far={str(far): thresholds.get(far) for far in REPORTED_FARS},
        genuine_pairs=int(genuine_mask.sum()),
        impostor_pairs=int((~genuine_mask).sum()),
        genuine_mean=scores[genuine_mask].mean(),
        impostor_mean=scores[~genuine_mask].mean(),
    )


def iter_bootstrap_weights(protocol: EvaluationProtocol) -> Iterator[np.ndarray]:
    """Yield each pair's weight in each resample. Subjects are resampled, since pairs are far from independent."""
    rng = np.random.default_rng(0)
    subject_count = protocol.subject_indices.max() + 1
    first_subjects = protocol.subject_indices[protocol.pairs[0]]
    second_subjects = protocol.subject_indices[protocol.pairs[1]]
    # A pair within one subject has that subject's weight, so its second factor is an appended weight of 1.
    second_subjects = np.where(first_subjects == second_subjects, subject_count, second_subjects)
    for _ in range(BOOTSTRAP_RESAMPLE_COUNT if subject_count > 1 else 0):
        resampled_subjects = rng.integers(subject_count, size=subject_count)
        subject_weights = np.append(np.bincount(resampled_subjects, minlength=subject_count), 1.0)
        yield subject_weights[first_subjects] * subject_weights[second_subjects]


def _compute_intervals(scores: np.ndarray, protocol: EvaluationProtocol) -> list[ConfidenceInterval | None]:
    """Return the 95% interval of the EER, followed by that of the TAR at each of `REPORTED_FARS`."""
    resampled_rates = []
    for curve in map(RocCurve(scores, protocol.genuine_mask).with_weights, iter_bootstrap_weights(protocol)):
        if np.isfinite(curve.false_accept_rates[-1] + curve.true_accept_rates[-1]):
            resampled_rates.append([curve.compute_eer(), *map(curve.compute_tar, REPORTED_FARS)])
    if not resampled_rates:
        return [None] * (1 + len(REPORTED_FARS))
    # Resampling error-free pairs never yields an error, yet even independent pairs could all succeed at this error
    # rate (Clopper and Pearson).
    undetectable_rate = 1 - _INTERVAL_QUANTILES[0] ** (1 / protocol.genuine_mask.sum())
    (eer_low, eer_high), *tar_intervals = np.quantile(resampled_rates, _INTERVAL_QUANTILES, axis=0).T
    return [
        (eer_low, max(eer_high, undetectable_rate)),
        *((min(low, 1 - undetectable_rate), high) for low, high in tar_intervals),
    ]


def _compute_metrics_by_label(
    scores: np.ndarray, protocol: EvaluationProtocol, labels: CategoricalLabels
) -> dict[str, VerificationMetrics]:
    """Return metrics for each label value, and each pairing of two values, that has genuine and impostor pairs."""
    low_codes, high_codes = np.sort(labels.codes[protocol.pairs], axis=0)
    pairings = low_codes * len(labels.names) + high_codes
    measurable_pairings = np.intersect1d(pairings[protocol.genuine_mask], pairings[~protocol.genuine_mask])
    metrics = {}
    for pairing in measurable_pairings[:_MAX_LABEL_PAIRING_COUNT]:
        names = dict.fromkeys(labels.names[code] for code in divmod(pairing, len(labels.names)))
        mask = pairings == pairing
        metrics[" × ".join(names)] = _compute_metrics(scores[mask], protocol.genuine_mask[mask])
    return metrics


def build_evaluation_report(
    scores: np.ndarray, protocol: EvaluationProtocol, model_hash: str, dataset_hash: str, notes: list[str]
) -> EvaluationReport:
    """Compute the error rates, overall and by label, with confidence intervals.

    Args:
        scores: one for each pair of `protocol`.
        protocol: the pairs and their labels.
        model_hash: identifies the matcher.
        dataset_hash: identifies the dataset.
        notes: caveats to include in the report.

    Returns:
        The report.
    """
    metrics = _compute_metrics(scores, protocol.genuine_mask)
    eer_interval, *tar_intervals = _compute_intervals(scores, protocol)
    if protocol.is_subsampled:
        notes = [*notes, "The impostor pairs are a seeded random sample of all."]
    if metrics.eer > _INVERTED_SCORES_EER:
        notes = [*notes, "Genuine pairs score lower than impostors. If these scores are distances, negate them."]
    return EvaluationReport(
        **dict(metrics),
        eer_interval=eer_interval,
        tar_at_far_interval={
            far: None if tar is None else interval
            for (far, tar), interval in zip(metrics.tar_at_far.items(), tar_intervals, strict=True)
        },
        by_sensor=_compute_metrics_by_label(scores, protocol, protocol.labels["sensor"]),
        **{
            f"by_{name}": _compute_metrics_by_label(scores, protocol, labels)
            for name, labels in protocol.labels.items()
            if name != "sensor" and any(labels.names)
        },
        subjects=protocol.subject_indices.max() + 1,
        model=model_hash,
        dataset=dataset_hash,
        notes=notes,
    )
