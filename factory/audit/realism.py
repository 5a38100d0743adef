"""Measures a sample of each generator's prints, and a sample of the real prints."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from fpfactory.audit.features import AuditFeatureExtractor
from fpfactory.audit.realism_verdict import assign_realism_verdict
from fpfactory.audit.report import DistributionSummary, RealismReport
from fpfactory.cluster.data import map_tasks
from fpfactory.cluster.session import Cluster
from fpfactory.dataset.dataset import Dataset
from fpfactory.imaging.contrast import compute_ridge_presence
from fpfactory.imaging.types import Uint8Image
from fpfactory.matching.backend import Template
from fpfactory.matching.nbis import MAX_MINUTIA_COUNT
from fpfactory.matching.preprocessing import prepare_for_matching
from fpfactory.models.common.rendering_config import REFERENCE_DPI

# The size of a sample.
_MAX_SHARD_COUNT = 64
_MAX_IMPRESSION_COUNT = 3  # of each finger
_MAX_NBIS_PAIR_COUNT = 100
_NBIS_IMAGE_FRACTION = 0.25  # NFIQ2 takes ten times as long as all other measurements together
_MIN_NBIS_IMAGE_COUNT = 8

_MIN_FOREGROUND_RIDGE_PRESENCE = 0.5
_MIN_RIDGE_PERIOD_MM = 0.25  # human ridge periods lie between this and the next
_MAX_RIDGE_PERIOD_MM = 0.9
_METRIC_UPPER_LIMITS = {"minutiae": MAX_MINUTIA_COUNT}
_MM_PER_INCH = 25.4

FingerReference = tuple[Dataset, int]  # a dataset and an identity


def estimate_ridge_period_mm(pixels: Uint8Image, dpi: float) -> float:
    """Return the period at the centroid of the spectrum's ridge band, or NaN if the band has no power."""
    height, width = pixels.shape
    window = np.outer(np.hanning(height), np.hanning(width))
    power = np.abs(np.fft.rfft2((pixels - pixels.mean()) * window)) ** 2
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) * dpi / _MM_PER_INCH
    is_in_band = (frequency > 1 / _MAX_RIDGE_PERIOD_MM) & (frequency < 1 / _MIN_RIDGE_PERIOD_MM)
    weights = (power * frequency)[is_in_band] ** 2  # squaring suppresses the noise around the peak
    return float(weights.sum() / (weights @ frequency[is_in_band])) if weights.any() else np.nan


def measure_foreground_area_mm2(pixels: Uint8Image, dpi: float) -> float:
    """Return the area of the blocks of `pixels` that contain ridges."""
    presence, block_size = compute_ridge_presence(pixels, dpi)
    return float((presence > _MIN_FOREGROUND_RIDGE_PRESENCE).sum() * (block_size * _MM_PER_INCH / dpi) ** 2)


def sample_fingers(
    datasets: list[Dataset], image_count: int, group_name: str | None = None
) -> dict[str, list[FingerReference]]:
    """Draw a seeded random sample of fingers.

    Args:
        datasets: The datasets to sample from.
        image_count: The approximate number of images in each group.
        group_name: The name of a single group for all fingers. By default there is one group for each generator.

    Returns:
        The fingers of each group, sorted by group name.
    """
    rng = np.random.default_rng(0)
    shards = [(dataset, shard) for dataset in datasets for shard in dataset.manifest.shardlist]
    fingers = []
    for shard_index in rng.permutation(len(shards))[:_MAX_SHARD_COUNT]:
        dataset, shard = shards[shard_index]
        rows_by_finger = dataset.read_index(shard).group_by(["identity", "generator"], use_threads=False)
        fingers += [(dataset, row) for row in rows_by_finger.aggregate([([], "count_all")]).to_pylist()]

    groups = defaultdict(list)
    sampled_image_counts = Counter[str]()
    for finger_index in rng.permutation(len(fingers)):
        dataset, row = fingers[finger_index]
        name = group_name or row["generator"]
        if sampled_image_counts[name] < image_count:
            groups[name].append((dataset, row["identity"]))
            sampled_image_counts[name] += min(row["count_all"], _MAX_IMPRESSION_COUNT)
    return dict(sorted(groups.items()))


class _PrintMeasurement(NamedTuple):
    finger_index: int
    minutiae_template: Template | None
    embedding: np.ndarray
    appearance_features: np.ndarray
    metrics: dict[str, float]


class _RealismMeasurer(NamedTuple):
    """A worker that returns the report of one group of fingers, and the appearance features [N, D] of its images."""

    feature_extractor: AuditFeatureExtractor

    def _measure_print(self, finger_index: int, pixels: Uint8Image, uses_nbis: bool) -> _PrintMeasurement:
        import torch  # the driver of a cluster job never needs it

        from fpfactory.models.common.appearance_features import extract_appearance_features
        from fpfactory.models.common.generator import from_uint8

        metrics = {
            "ridge_period_mm": estimate_ridge_period_mm(pixels, REFERENCE_DPI),
            "foreground_mm2": measure_foreground_area_mm2(pixels, REFERENCE_DPI),
        }
        minutiae_template = None
        if uses_nbis:
            nbis = self.feature_extractor.nbis
            minutiae_template, quality = nbis.extract_template_and_quality(pixels, REFERENCE_DPI)
            metrics |= {"nfiq2": quality, "minutiae": nbis.count_minutiae(minutiae_template)}
        crop = prepare_for_matching(pixels, REFERENCE_DPI, keep_full_region=True)
        appearance_features = extract_appearance_features(from_uint8(torch.from_numpy(crop))[None])[0].numpy()
        embedding = self.feature_extractor.embed_images([pixels])[0].embedding
        return _PrintMeasurement(finger_index, minutiae_template, embedding, appearance_features, metrics)

    def _compute_nbis_scores(self, pairs: list[tuple[_PrintMeasurement, _PrintMeasurement]]) -> list[float]:
        """Score an evenly spaced subset of the `pairs` in which both prints have minutiae templates."""
        template_pairs = [
            (first.minutiae_template, second.minutiae_template)
            for first, second in pairs
            if first.minutiae_template and second.minutiae_template
        ]
        stride = max(1, math.ceil(len(template_pairs) / _MAX_NBIS_PAIR_COUNT))
        nbis = self.feature_extractor.nbis
        return [nbis.compare_templates(first, [second])[0] for first, second in template_pairs[::stride]]

    def __call__(self, fingers: list[FingerReference]) -> tuple[RealismReport, np.ndarray]:
        images = [
            (finger_index, self.feature_extractor.simulate_leaked_image(sample.image, dataset.manifest))
            for finger_index, (dataset, identity) in enumerate(fingers)
            for sample in dataset.finger(identity)[:_MAX_IMPRESSION_COUNT]
        ]
        nbis_image_count = max(_MIN_NBIS_IMAGE_COUNT, len(images) * _NBIS_IMAGE_FRACTION)
        measurements = [
            self._measure_print(finger_index, pixels, uses_nbis=image_index < nbis_image_count)
            for image_index, (finger_index, pixels) in enumerate(images)
        ]
        values_by_metric = {
            name: [measurement.metrics[name] for measurement in measurements if name in measurement.metrics]
            for name in measurements[0].metrics
        }
        for pair_kind, is_genuine in (("genuine", True), ("impostor", False)):
            pairs = [
                (first, second)
                for first, second in itertools.combinations(measurements, 2)
                if (first.finger_index == second.finger_index) == is_genuine
            ]
            values_by_metric[f"cosine_{pair_kind}"] = [first.embedding @ second.embedding for first, second in pairs]
            values_by_metric[f"nbis_{pair_kind}"] = self._compute_nbis_scores(pairs)
        summaries = {
            name: DistributionSummary.from_values(values, _METRIC_UPPER_LIMITS.get(name, np.inf))
            for name, values in values_by_metric.items()
        }
        appearance_features = np.array([measurement.appearance_features for measurement in measurements])
        return RealismReport(images=len(measurements), measures=summaries), appearance_features


def measure_realism(
    cluster: Cluster,
    extractor: AuditFeatureExtractor,
    groups: dict[str, list[FingerReference]],
    real_fingers: list[FingerReference] | None,
) -> tuple[dict[str, RealismReport], RealismReport | None]:
    """Measure each group of fingers, and compare it with the real fingers.

    Args:
        cluster: The workers.
        extractor: The audit's feature extractor.
        groups: The sampled fingers of each generator.
        real_fingers: The sampled real fingers. Without them, the groups get no verdict.

    Returns:
        The report of each group, and that of `real_fingers` or None.
    """
    tasks = list(groups.values())
    if real_fingers:
        tasks.append(real_fingers)
    results = map_tasks(cluster, functools.partial(_RealismMeasurer, extractor), tasks, "samples measured")
    real_report = None
    if real_fingers:
        real_report, real_features = results.pop()
        for report, features in results:
            assign_realism_verdict(report, features, real_report, real_features)
    return {name: report for name, (report, _) in zip(groups, results, strict=True)}, real_report
