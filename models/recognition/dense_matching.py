"""The match score of the `dense` backbone: the agreement of two prints' descriptors over all the skin that they share.

The best descriptor matches propose an alignment, which is bent to follow the skin. Every keypoint of the overlap then
counts for or against the match. Positions are complex numbers, x + iy, in pixels at 500 dpi.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from fpfactory.models.recognition.keypoints import (
    DESCRIPTOR_QUANTIZATION_SCALE,
    NO_MATCH,
    KeypointMatch,
    compute_descriptor_products,
)

LATTICE_SPACING_PX = 12  # both coordinates of a keypoint are multiples of this
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_CELL_CORNERS = np.array([0, 1, 1j, 1 + 1j], np.complex64)

# Counts of the smaller print's keypoints.
_MAX_QUERY_COUNT = 192  # that are compared after the alignment
_MAX_SEARCH_COUNT = 80  # that are searched for in the whole of the other print
_MAX_ANCHOR_COUNT = 32  # whose matches define the alignment

# Skin stretches, so the tolerance grows with the distance between two matches.
_TOLERANCE_PX = 12
_TOLERANCE_PER_PX = 0.16
_WARP_RADIUS_PX = 40
_REFINEMENT_COUNT = 2
# These are subtracted from a pair's similarity.
_DISTANCE_PENALTY = 0.0014  # for each square pixel between the keypoint and its predicted position
_ROTATION_PENALTY = 0.4  # times the sine of the angle between the ridges
_MIN_MARGIN = 0.01

# A pair's margin is its similarity less that of chance. A keypoint's reliability is the margin that it expects.
_MAX_DISAGREEMENT = -0.15  # a ruined part of a print counts against a match by no more than this margin
_MAX_MEAN_MARGIN = 0.75
_TYPICAL_RELIABILITY = 0.2
_PRIOR_POINT_COUNT = 4  # with a margin of 0; they dominate a tiny overlap

# The evidence that one impostor pair in 1,000 reaches, and the increase that makes it ten times as rare. The tail of a
# large overlap steepens above that point. The values are fitted to real validation prints, their crops, and generated
# rolled and latent prints. They are coefficients of: 1; the inverse square roots of the keypoints in the overlap, and
# of those in the larger print, since two small images resemble each other at their borders; and the mean reliability.
_CALIBRATED_DECADES = 3
_EVIDENCE_THRESHOLD = (-0.02, 2.38, 1.88, 0.08)
_EVIDENCE_PER_DECADE_BELOW = (0.08, 0.32, 0.48, 0)
_EVIDENCE_PER_DECADE_ABOVE = (0.02, 0.55, 0.6, 0)
_DECADES_PER_UNIT_SCORE = 18


class _Anchors(NamedTuple):
    """Matches that define an alignment."""

    sources: np.ndarray
    targets: np.ndarray
    rotations: np.ndarray  # unit complex numbers
    weights: np.ndarray


class _Overlap(NamedTuple):
    """The pairs of keypoints that an alignment brings together."""

    query: np.ndarray  # KEYPOINT_DTYPE
    reference: np.ndarray
    similarities: np.ndarray
    rotations: np.ndarray
    keypoints_per_query: float = 1


@functools.lru_cache(4096)
def _get_sampling_order(keypoint_count: int) -> np.ndarray:
    """Return indices of which every prefix samples a print evenly. A regular stride would select whole columns."""
    return np.argsort(np.arange(keypoint_count) * _GOLDEN_RATIO % 1, kind="stable")[:_MAX_QUERY_COUNT]


def _select_anchors(matches: _Overlap) -> _Anchors:
    """Return the matches that exceed chance by the most."""
    weights = np.maximum(matches.similarities - matches.query["chance_similarity"], _MIN_MARGIN) ** 2
    rows = np.argsort(-weights, kind="stable")[:_MAX_ANCHOR_COUNT]
    sources = matches.query["position"][rows]
    return _Anchors(sources, matches.reference["position"][rows], matches.rotations[rows], weights[rows])


def _search_keypoints(query: np.ndarray, reference: np.ndarray) -> _Overlap:
    """Pair each of `query` with the most similar keypoint anywhere in `reference`, for either ridge direction."""
    similarities, odd = compute_descriptor_products(query, reference)
    similarities += np.abs(odd)
    best = (np.arange(len(query)), similarities.argmax(1))
    matched = reference.take(best[1])
    rotations = matched["direction"] * query["direction"].conj() * np.sign(odd[best])
    return _Overlap(query, matched, similarities[best], rotations)


def _keep_consistent_anchors(anchors: _Anchors) -> _Anchors:
    """Scale each anchor's weight by its agreement with the rigid transform that has the most support."""
    sources, targets, rotations, weights = anchors
    offsets = sources - sources[:, None]
    errors = np.abs(targets - targets[:, None] - offsets * rotations)
    errors /= _TOLERANCE_PX + _TOLERANCE_PER_PX * np.abs(offsets)
    agreement = np.maximum(1 - np.maximum(errors, errors.T) ** 2, 0)
    support = agreement @ weights
    return anchors._replace(weights=weights * agreement[(agreement @ (support * weights)).argmax()])


def _predict_positions(positions: np.ndarray, anchors: _Anchors) -> tuple[np.ndarray, np.complex64]:
    """Return `positions` after the anchors' mean rotation and the shifts of the nearest ones, and that rotation."""
    rotation = np.complex64(np.exp(1j * np.angle(anchors.weights @ anchors.rotations)))
    offsets = positions[:, None] - anchors.sources
    kernel = (anchors.weights + 1e-9) / (_WARP_RADIUS_PX**2 + offsets.real**2 + offsets.imag**2) ** 2
    shifts = anchors.targets - anchors.sources * rotation
    return positions * rotation + kernel @ shifts / kernel.sum(1), rotation


class _Lattice:
    """Looks up the keypoints of one print by their position."""

    def __init__(self, keypoints: np.ndarray) -> None:
        self._keypoints = keypoints
        cells = keypoints["position"] / LATTICE_SPACING_PX + (1 + 1j)  # the table has an empty border
        rows = np.rint(cells.imag).astype(np.intp)
        columns = np.rint(cells.real).astype(np.intp)
        self._indices = np.full((rows.max() + 2, columns.max() + 2), -1)
        self._indices[rows, columns] = np.arange(len(keypoints))

    def _find_indices(self, cells: np.ndarray) -> np.ndarray:
        """Return the keypoint at each of `cells`, whose coordinates are whole numbers, or -1."""
        coordinates = (cells.imag.astype(np.intp) + 1, cells.real.astype(np.intp) + 1)
        return self._indices.take(np.ravel_multi_index(coordinates, self._indices.shape, "clip"))

    def match_near(self, query: np.ndarray, positions: np.ndarray, rotation: np.complex64) -> _Overlap:
        """Pair each of `query` whose predicted position is on the print with the best of the four keypoints there."""
        cells = positions / LATTICE_SPACING_PX
        is_inside = self._find_indices(np.rint(cells)) >= 0
        query = query.compress(is_inside)
        cells = cells[is_inside, None]
        corners = np.floor(cells.view(np.float32)).view(np.complex64) + _CELL_CORNERS
        indices = self._find_indices(corners)
        candidates = self._keypoints.take(indices)
        rotations = candidates["direction"] * query["direction"].conj()[:, None]
        rotation_errors = rotations * rotation.conj()
        signs = np.sign(rotation_errors.real)
        even, odd = (
            np.matvec(candidates[half].astype(np.float32), query[half].astype(np.float32)) for half in ("even", "odd")
        )
        similarities = (even + signs * odd) / DESCRIPTOR_QUANTIZATION_SCALE**2
        similarities -= _DISTANCE_PENALTY * LATTICE_SPACING_PX**2 * np.abs(corners - cells) ** 2
        similarities -= _ROTATION_PENALTY * np.abs(rotation_errors.imag)
        best = np.where(indices >= 0, similarities, -np.inf).argmax(1) + len(_CELL_CORNERS) * np.arange(len(query))
        return _Overlap(query, candidates.take(best), similarities.take(best), (rotations * signs).take(best))


def _find_overlap(first: np.ndarray, reference: np.ndarray) -> _Overlap:
    query = first.take(_get_sampling_order(len(first)))
    overlap = _search_keypoints(query[:_MAX_SEARCH_COUNT], reference)
    lattice = _Lattice(reference)
    for _ in range(_REFINEMENT_COUNT):
        anchors = _keep_consistent_anchors(_select_anchors(overlap))
        overlap = lattice.match_near(query, *_predict_positions(query["position"], anchors))
        if not len(overlap.query):
            break
    return overlap._replace(keypoints_per_query=len(first) / len(query))


def _score_overlap(overlap: _Overlap, reference_count: int) -> float:
    """Return the score, given the number of keypoints of the larger print."""
    pairs = (overlap.query, overlap.reference)
    chance = (overlap.query["chance_similarity"] + overlap.reference["chance_similarity"]) / 2
    first, second = (np.maximum(side["genuine_similarity"] - side["chance_similarity"], _MIN_MARGIN) for side in pairs)
    weights = np.sqrt(first * second) * overlap.keypoints_per_query
    weight_sum = float(weights.sum()) + _PRIOR_POINT_COUNT * _TYPICAL_RELIABILITY
    mean_margin = float(weights @ np.maximum(overlap.similarities - chance, _MAX_DISAGREEMENT)) / weight_sum
    evidence = -math.log1p(-min(mean_margin / _MAX_MEAN_MARGIN, 0.99))

    point_count = len(weights) * overlap.keypoints_per_query + _PRIOR_POINT_COUNT
    terms = (1, point_count**-0.5, (reference_count + _PRIOR_POINT_COUNT) ** -0.5, weight_sum / point_count)
    excess = evidence - math.sumprod(_EVIDENCE_THRESHOLD, terms)
    slope = math.sumprod(_EVIDENCE_PER_DECADE_ABOVE if excess > 0 else _EVIDENCE_PER_DECADE_BELOW, terms)
    decades = _CALIBRATED_DECADES + excess / slope
    return math.tanh(max(0, decades) / _DECADES_PER_UNIT_SCORE)


def match_dense_keypoints(first: np.ndarray, second: np.ndarray) -> KeypointMatch:
    """Compare two arrays of `KEYPOINT_DTYPE`. The score runs from 0 to 1, and is 0 if an array is empty."""
    if len(first) > len(second):
        return match_dense_keypoints(second, first).swap_prints()
    if not len(first):
        return NO_MATCH
    overlap = _find_overlap(first, second)
    if not len(overlap.similarities):
        return NO_MATCH
    is_matched = overlap.similarities > overlap.query["chance_similarity"]
    return KeypointMatch(
        _score_overlap(overlap, len(second)),
        overlap.query["position"][is_matched],
        overlap.reference["position"][is_matched],
        overlap.similarities[is_matched],
    )
