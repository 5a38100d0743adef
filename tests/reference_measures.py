"""Measures of a print that are independent of the generator: MINDTCT's minutiae, NFIQ2 and a Poincaré count."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import nbis
import numpy as np
from scipy import ndimage

from fpfactory import Sample, Synthesizer
from fpfactory.formats import png
from fpfactory.imaging.types import Uint8Image
from fpfactory.models.common.minutiae import Minutiae

MEASUREMENT_SEED = 9001
MIN_MINUTIA_RELIABILITY = 0.3
_MAX_PAIR_DISTANCE_PX = 10
_ORIENTATION_SIGMA_PX = 9
_CELL_SIZE_PX = 4
_EDGE_MARGIN_PX = 24
_MAX_TENTED_ARCH_ANGLE = 0.2  # in radians from the vertical; within it, a delta lies under its core


def synthesize_samples(finger_count: int, **settings: Any) -> Iterator[Sample]:
    """Render the prints to measure. By default each finger has one impression, without hardship."""
    settings = {"seed": MEASUREMENT_SEED, "hardship": 0, "impressions": 1} | settings
    return Synthesizer(**settings).fingers(range(finger_count))


@functools.cache
def get_nbis_extractor(quality: bool = False) -> Any:
    options = {"min_quality": 0.0, "get_center": False, "check_fingerprint": False, "ppi": None}
    return nbis.new_nbis_extractor(nbis.NbisExtractorSettings(compute_nfiq2=quality, **options))


def extract_nbis_template(pixels: Uint8Image) -> Any:
    return get_nbis_extractor().extract_minutiae(png.encode_png(pixels, 500))


def compute_nfiq2_score(pixels: Uint8Image) -> float:
    """Return the NFIQ2 score, or 0 if NFIQ2 rejects the print."""
    try:
        return get_nbis_extractor(quality=True).extract_minutiae(png.encode_png(pixels, 500)).quality().score
    except nbis.NbisError:
        return 0


def extract_nbis_minutiae(pixels: Uint8Image) -> tuple[Minutiae, np.ndarray]:
    """Return MINDTCT's minutiae, and a mask of the reliable ones."""
    detections = extract_nbis_template(pixels).get()
    minutiae = Minutiae(
        ids=np.arange(len(detections)),
        positions=np.array([(detection.x(), detection.y()) for detection in detections], float).reshape(-1, 2),
        angles=np.array([detection.angle() for detection in detections], float),
        is_ending=np.array(["ENDING" in detection.kind().name for detection in detections], bool),
    )
    return minutiae, np.array([detection.reliability() for detection in detections]) >= MIN_MINUTIA_RELIABILITY


def read_true_minutiae(sample: Sample) -> Minutiae:
    return Minutiae.from_records(sample.members["truth.json"]["minutiae"])


def compute_pair_differences(first: Minutiae, second: Minutiae) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances in pixels and the angle differences in degrees, each [len(first), len(second)]."""
    distances = np.linalg.norm(first.positions[:, None] - second.positions, axis=2)
    return distances, abs((first.angles[:, None] - second.angles + 180) % 360 - 180)


class MinutiaeAgreement(NamedTuple):
    precision: float  # the fraction of MINDTCT's reliable minutiae that are near a true one
    recall: float  # the fraction of the true minutiae that are near one of MINDTCT's
    median_angle_error: float  # in degrees


def measure_minutiae_agreement(samples: Iterable[Sample]) -> MinutiaeAgreement:
    """Compare MINDTCT's minutiae with the ground truth of `samples`."""
    detection_hits: list[bool] = []
    truth_hits: list[bool] = []
    angle_errors: list[float] = []
    for sample in samples:
        detected, is_reliable = extract_nbis_minutiae(sample.image)
        distances, angle_differences = compute_pair_differences(detected, read_true_minutiae(sample))
        is_paired = distances.min(1, initial=np.inf) <= _MAX_PAIR_DISTANCE_PX
        detection_hits.extend(is_paired[is_reliable])
        truth_hits.extend(distances.min(0, initial=np.inf) <= _MAX_PAIR_DISTANCE_PX)
        angle_errors.extend(
            angle_differences[row, distances[row].argmin()] for row in np.flatnonzero(is_reliable & is_paired)
        )
    return MinutiaeAgreement(float(np.mean(detection_hits)), float(np.mean(truth_hits)), float(np.median(angle_errors)))


def _compute_structure_tensor(pixels: Uint8Image, sigma: float) -> np.ndarray:
    """Return complex [H, W], whose angle is twice the gradient's and whose magnitude is its coherent strength."""
    dy = ndimage.gaussian_filter(pixels.astype(np.float32), 1, (1, 0))
    dx = ndimage.gaussian_filter(pixels.astype(np.float32), 1, (0, 1))
    return ndimage.gaussian_filter((dx + 1j * dy) ** 2, sigma)


def compute_interior_mask(pixels: Uint8Image) -> np.ndarray:
    """Return the mask of the ridge area, without a margin along its edge."""
    strength = np.sqrt(np.abs(_compute_structure_tensor(pixels, 5)))
    has_ridges = ndimage.binary_fill_holes(strength > 0.3 * np.quantile(strength, 0.9))
    return ndimage.distance_transform_edt(np.pad(has_ridges, 1))[1:-1, 1:-1] > _EDGE_MARGIN_PX


def classify_pattern(pixels: Uint8Image) -> str:
    """Return the pattern class of an upright print at 500 dpi, from the cores and deltas of its gradients."""
    cells = _compute_structure_tensor(pixels, _ORIENTATION_SIGMA_PX)[::_CELL_SIZE_PX, ::_CELL_SIZE_PX]
    corners = np.stack([cells[:-1, :-1], cells[:-1, 1:], cells[1:, 1:], cells[1:, :-1]])
    poincare_index = np.rint(np.angle(np.roll(corners, -1, 0) * corners.conj()).sum(0) / (2 * np.pi))
    poincare_index *= compute_interior_mask(pixels)[::_CELL_SIZE_PX, ::_CELL_SIZE_PX][:-1, :-1]
    cores = np.argwhere(poincare_index > 0)
    deltas = np.argwhere(poincare_index < 0)
    if (len(cores), len(deltas)) != (1, 1):
        return {(0, 0): "arch", (2, 2): "whorl"}.get((len(cores), len(deltas)), "unclear")
    delta_angle = np.arctan2(*(deltas[0] - cores[0])[::-1])
    if abs(delta_angle) < _MAX_TENTED_ARCH_ANGLE:
        return "tented-arch"
    return "left-loop" if delta_angle > 0 else "right-loop"
