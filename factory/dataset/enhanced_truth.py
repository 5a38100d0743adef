"""Ground truth of an enhanced sample: only the region of the finger that the enhancer reproduced."""

import itertools

import cv2
import numpy as np

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.manifest import load_latest_manifest
from fpfactory.dataset.sample import (
    BLANK_LABEL,
    TRUTH_MEMBERS,
    USABLE_MINUTIAE_LABEL,
    Sample,
    count_usable_minutiae,
    decode_member,
)
from fpfactory.imaging.types import Uint8Image
from fpfactory.models.common.minutiae import Minutiae
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.runtime.progress import log
from fpfactory.storage import Store
from fpfactory.storage.records import RecipeLock

# Absent from the recipes of release 0.3.0, which stored the raw image's ground truth.
TRUTH_RESTRICTED_KEY = "truth_restricted"

_RIDGE_THRESHOLD = 128  # darker pixels are ridge
_MAX_ORIENTATION_DISTANCE = 1.0  # between doubled-angle vectors: 30 degrees where both are fully coherent
_EDGE_WIDTH_PX = 2  # at any resolution
# Lengths are at 500 dpi.
_CLOSING_RADIUS_PX = 8  # bridges a valley
_OPENING_RADIUS_PX = 5  # removes an isolated ridge
_ORIENTATION_SIGMA_PX = 7
_POINT_MARGIN_PX = 5


def _create_disk(radius: float) -> np.ndarray:
    diameter = 2 * round(radius) + 1
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))


def _estimate_orientation(pixels: Uint8Image, is_inside: np.ndarray, sigma: float) -> np.ndarray:
    """Return the structure tensor over `is_inside` as doubled-angle vectors [2, H, W], of length the coherence."""
    dx = cv2.Sobel(pixels, cv2.CV_32F, 1, 0) * is_inside
    dy = cv2.Sobel(pixels, cv2.CV_32F, 0, 1) * is_inside
    xx, yy, xy = (cv2.GaussianBlur(product, (0, 0), sigma) for product in (dx * dx, dy * dy, dx * dy))
    return np.stack([xx - yy, 2 * xy]) / (xx + yy + 1)


def _find_reproduced_region(enhanced: Uint8Image, clean: Uint8Image, mask: Uint8Image, scale: float) -> np.ndarray:
    """Return bool [H, W]: where `enhanced` has ridges, with the orientation of those in `clean`."""
    ridges = (enhanced < _RIDGE_THRESHOLD).astype(np.uint8)
    region = cv2.morphologyEx(ridges, cv2.MORPH_CLOSE, _create_disk(_CLOSING_RADIUS_PX * scale))
    sigma = _ORIENTATION_SIGMA_PX * scale
    is_inside = cv2.erode(mask, _create_disk(_EDGE_WIDTH_PX)) > 0  # the outline's gradient would read as a ridge
    difference = _estimate_orientation(enhanced, is_inside, sigma) - _estimate_orientation(clean, is_inside, sigma)
    region[np.linalg.norm(difference, axis=0) > _MAX_ORIENTATION_DISTANCE] = 0
    return cv2.morphologyEx(region, cv2.MORPH_OPEN, _create_disk(_OPENING_RADIUS_PX * scale)) > 0


def restrict_truth(sample: Sample, dpi: float) -> Sample:
    """Remove from the ground truth what the enhancer erased, or replaced with ridges of another orientation.

    The pose and the warp describe the finger's placement, so they are unchanged.

    Args:
        sample: an enhanced sample that has the ground truth of its raw image.
        dpi: its resolution.

    Returns:
        The sample with its points, mask, orientation and clean image restricted, and its usable minutiae recounted.
    """
    truth, mask, orientation, clean = (decode_member(name, sample.contents[name]) for name in TRUTH_MEMBERS[:4])
    scale = dpi / REFERENCE_DPI
    region = _find_reproduced_region(sample.image, clean, mask, scale) & (not sample.labels.get(BLANK_LABEL))
    interior = cv2.erode(region.astype(np.uint8), _create_disk(_POINT_MARGIN_PX * scale))
    # Filter the stored records instead of serializing `Minutiae`, so that unknown keys pass through.
    columns, rows = np.rint(Minutiae.from_records(truth["minutiae"]).positions).astype(np.intp).T
    points = {"minutiae": list(itertools.compress(truth["minutiae"], interior[rows, columns]))}
    for name in ("cores", "deltas"):
        points[name] = [point for point in truth[name] if interior[round(point["y"]), round(point["x"])]]
    members = (truth | points, mask * region, orientation * region, np.where(region, clean, np.uint8(255)))
    if sample.labels.get(USABLE_MINUTIAE_LABEL, 0) > 0:
        sample = sample.with_labels(**{USABLE_MINUTIAE_LABEL: count_usable_minutiae(points)})
    return sample.with_contents(dict(zip(TRUTH_MEMBERS[:4], members, strict=True)))


def should_restrict_truth(output_store: Store, identity_count: int) -> bool:
    """Decide which ground truth a job writes to an enhanced dataset, so that no dataset holds both kinds.

    Args:
        output_store: where the job writes enhanced samples with ground truth.
        identity_count: the requested size of the dataset.

    Returns:
        False only for a finished dataset of that size from an earlier release, whose shards are restored unchanged.

    Raises:
        FactoryError: if the job would add samples to a dataset from an earlier release.
    """
    recipe_lock = RecipeLock.load_if_exists(output_store, RecipeLock.KEY)
    if recipe_lock is None or "enhancer" not in recipe_lock.recipe or TRUTH_RESTRICTED_KEY in recipe_lock.recipe:
        return True
    manifest = load_latest_manifest(output_store)
    if manifest and not manifest.truth:
        return True  # another recipe, which `RecipeLock.check_store` reports
    cause = f"{output_store} has the ground truth of its images before enhancement, as release 0.3.0 stored it"
    if manifest is None or manifest.identities != identity_count:
        raise FactoryError(f"{cause}, so no samples can be added: run the command with a new --out")
    log.warning(f"{cause}. For the ground truth of the enhanced images, run the command with a new --out")
    return False
