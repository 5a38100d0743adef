"""Class labels: one for each distinct finger of several datasets."""

import itertools
from collections.abc import Sequence

import numpy as np

from fpfactory.dataset.dataset import Dataset


def _read_finger_ids(datasets: Sequence[Dataset]) -> np.ndarray:
    """Return the `finger_id` of each identity of `datasets`, concatenated."""
    finger_ids = []
    for dataset in datasets:
        for shard in dataset.manifest.shardlist:
            index = dataset.read_index(shard)
            _, first_rows = np.unique(index["identity"].to_numpy(), return_index=True)
            finger_ids.append(np.array(index["finger_id"].take(first_rows).to_pylist(), dtype="S32"))
    return np.concatenate(finger_ids)


def assign_class_labels(datasets: Sequence[Dataset]) -> list[np.ndarray]:
    """Give identities the same label if they share a `finger_id` or a real image.

    Args:
        datasets: the datasets to mix.

    Returns:
        For each dataset, the label of each identity. Labels are consecutive from 0, in order of first appearance.
    """
    if len(datasets) == 1:
        return [np.arange(datasets[0].manifest.identities)]
    _, first_indices, inverse_indices = np.unique(_read_finger_ids(datasets), return_index=True, return_inverse=True)
    offsets = list(itertools.accumulate((dataset.manifest.identities for dataset in datasets), initial=0))
    roots = first_indices[inverse_indices]  # for each identity, the index of the first one that is the same finger

    # Two ingests of one real finger may hold different impressions, so identities that share an image are merged.
    first_index_by_image: dict[str, int] = {}
    for dataset, offset in zip(datasets, offsets, strict=False):
        if dataset.manifest.kind == "real":
            for row in dataset.table("identity", "source").to_pylist():
                identity_index = offset + row["identity"]
                root_pair = roots[[identity_index, first_index_by_image.setdefault(row["source"], identity_index)]]
                if root_pair[0] != root_pair[1]:
                    roots[roots == root_pair.max()] = root_pair.min()
    _, labels = np.unique(roots, return_inverse=True)
    return np.split(labels, offsets[1:-1])


def count_class_labels(labels: list[np.ndarray]) -> int:
    """Return the number of classes in a result of `assign_class_labels`."""
    return 1 + max(int(dataset_labels.max()) for dataset_labels in labels)


def count_distinct_fingers(datasets: Sequence[Dataset]) -> int:
    """Return the number of fingers in `datasets`. A finger that is in several counts once."""
    return count_class_labels(assign_class_labels(datasets))
