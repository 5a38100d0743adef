"""Selecting the pairs of a dataset's images that an evaluation compares."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fpfactory.core.errors import FactoryError
from fpfactory.core.label_names import merge_spellings
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.sample import format_sample_key

MAX_EVALUATION_IMAGE_COUNT = 1_000_000
MAX_GENUINE_PAIR_COUNT = 10_000_000
_CONDITION_LABELS = ("pattern", "skin", "kind")


class CategoricalLabels(NamedTuple):
    """One label of every image, encoded as integers."""

    names: list[str]
    codes: np.ndarray  # [images]: indices into `names`

    @classmethod
    def from_column(cls, column: pa.ChunkedArray) -> CategoricalLabels:
        """Encode a string column that has no nulls."""
        names, codes = np.unique(column.to_numpy(), return_inverse=True)
        return cls(names.tolist(), codes)

    def merge_spellings(self) -> CategoricalLabels:
        """Return labels in which names such as `Plain` and `plain` share one code."""
        spellings = merge_spellings(self.names)
        names, codes = np.unique([spellings[name] for name in self.names], return_inverse=True)
        return CategoricalLabels(names.tolist(), codes[self.codes])


@dataclass(frozen=True)
class EvaluationProtocol:
    """The pairs to compare, and the labels that group them.

    Attributes:
        pairs: [2, pairs], image indices in the dataset's order.
        genuine_mask: [pairs], true where both images show the same finger.
        subject_indices: [images], numbered consecutively from 0.
        sample_keys: [images].
        labels: each image's sensor, pattern, skin and kind.
        is_subsampled: whether the impostor pairs are a sample of the eligible ones.
    """

    pairs: np.ndarray
    genuine_mask: np.ndarray
    subject_indices: np.ndarray
    sample_keys: np.ndarray
    labels: dict[str, CategoricalLabels]
    is_subsampled: bool


def _list_genuine_pairs(identities: np.ndarray) -> np.ndarray:
    """Return [2, pairs]. A finger's images are adjacent, so each lag yields the pairs at that distance."""
    pairs = [np.empty((2, 0), np.int64)]
    for lag in range(1, np.bincount(identities).max()):
        first = np.flatnonzero(identities[:-lag] == identities[lag:])
        pairs.append(np.stack([first, first + lag]))
    return np.concatenate(pairs, axis=1)


def _count_pairs(first: np.ndarray, second: np.ndarray) -> int:
    """Count the pairs between two groups of images, or within one group if `first is second`."""
    return len(first) * (len(first) - 1) // 2 if first is second else len(first) * len(second)


def _sample_pairs(first: np.ndarray, second: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Sample `fraction` of the pairs that `_count_pairs` counts, as [2, pairs]."""
    pair_count = _count_pairs(first, second)
    sample_count = min(pair_count, round(pair_count * fraction))
    # Take one pair from each stratum, since a shuffle would hold every pair in memory.
    stratum_edges = np.arange(sample_count + 1) * pair_count // max(sample_count, 1)
    pair_indices = rng.integers(stratum_edges[:-1], stratum_edges[1:])
    if first is second:  # the pairs (row, column) with column < row are numbered in row-major order
        rows = ((1 + np.sqrt(1 + 8.0 * pair_indices)) // 2).astype(np.int64)
        return np.stack([first[pair_indices - rows * (rows - 1) // 2], first[rows]])
    return np.stack([first[pair_indices // len(second)], second[pair_indices % len(second)]])


def _list_group_pairings(
    labels: dict[str, CategoricalLabels], genuine_pairs: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Group images by sensor and kind. Return the image indices of every two groups that a genuine pair joins."""
    combined_codes = labels["sensor"].codes * len(labels["kind"].names) + labels["kind"].codes
    group_codes = np.unique(combined_codes, return_inverse=True)[1]
    groups = np.split(np.argsort(group_codes, kind="stable"), np.cumsum(np.bincount(group_codes))[:-1])
    code_pairs = np.unique(np.sort(group_codes[genuine_pairs], axis=0), axis=1).T
    return [(groups[first], groups[second]) for first, second in code_pairs]


def _compute_subject_indices(table: pa.Table) -> np.ndarray:
    """Number the subjects consecutively. A finger without a subject counts as a separate subject."""
    names, codes = np.unique(pc.fill_null(table["subject"], "").to_numpy(), return_inverse=True)
    codes = np.where(names[codes] == "", len(names) + table["identity"].to_numpy(), codes)
    return np.unique(codes, return_inverse=True)[1]


def build_protocol(dataset: Dataset, impostor_pairs: int) -> EvaluationProtocol:
    """Select all genuine pairs, and impostor pairs from only those sensor pairings that also have genuine pairs.

    A matcher therefore gains nothing by distinguishing sensors. A synthetic image's sensor is its generator. If there
    are several kinds of impression, each kind counts as a separate sensor.

    Args:
        dataset: labelled prints.
        impostor_pairs: the approximate limit on impostor pairs, above which they are sampled with a fixed seed.

    Returns:
        The protocol, with the genuine pairs first.

    Raises:
        FactoryError: the dataset is too large, or has no genuine pairs or no impostor pairs.
    """
    if dataset.manifest.samples > MAX_EVALUATION_IMAGE_COUNT:
        raise FactoryError(
            f"{dataset.store} has over {MAX_EVALUATION_IMAGE_COUNT:,} images: evaluate on a smaller dataset"
        )
    sensor_column = "sensor" if dataset.manifest.kind == "real" else "generator"
    table = dataset.table("identity", "impression", "subject", sensor_column, *_CONDITION_LABELS)
    labels = {
        name: CategoricalLabels.from_column(pc.fill_null(table[name], "")).merge_spellings()
        for name in _CONDITION_LABELS
    }
    labels["sensor"] = CategoricalLabels.from_column(table[sensor_column])
    identities = table["identity"].to_numpy()

    impression_counts = np.bincount(identities)
    if (impression_counts * (impression_counts - 1) // 2).sum() > MAX_GENUINE_PAIR_COUNT:
        raise FactoryError(f"{dataset.store} has over {MAX_GENUINE_PAIR_COUNT:,} genuine pairs: use a smaller dataset")
    genuine_pairs = _list_genuine_pairs(identities)
    genuine_count = genuine_pairs.shape[1]
    if not genuine_count:
        raise FactoryError(f"{dataset.store} has no genuine pairs: it needs two or more impressions of a finger")

    pairings = _list_group_pairings(labels, genuine_pairs)
    eligible_count = sum(_count_pairs(*pairing) for pairing in pairings) - genuine_count
    if not eligible_count:
        raise FactoryError(f"{dataset.store} has no impostor pairs: it needs two or more fingers on one sensor")
    fraction = impostor_pairs / eligible_count
    rng = np.random.default_rng(0)
    sampled_pairs = np.concatenate([_sample_pairs(*pairing, fraction, rng) for pairing in pairings], axis=1)
    impostor_mask = identities[sampled_pairs[0]] != identities[sampled_pairs[1]]
    pairs = np.concatenate([genuine_pairs, sampled_pairs[:, impostor_mask]], axis=1)

    sample_keys = list(map(format_sample_key, identities.tolist(), table["impression"].to_pylist(), strict=True))
    return EvaluationProtocol(
        pairs=pairs,
        genuine_mask=np.arange(pairs.shape[1]) < genuine_count,
        subject_indices=_compute_subject_indices(table),
        sample_keys=np.array(sample_keys, object),
        labels=labels,
        is_subsampled=fraction < 1,
    )
