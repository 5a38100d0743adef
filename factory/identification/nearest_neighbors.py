"""Finds each unit vector's nearest neighbour among the preceding vectors, with an inverted index.

Faiss was slower at the same recall (docs/benchmarks.md): it probes cells for each query, whereas this multiplies each
cell with itself once.
"""

import math

import numpy as np

_CELLS_PER_VECTOR = 8  # two vectors are compared if they share any of their nearest cells
_CELL_COUNT_FACTOR = 4  # the number of cells is this times the square root of the number of vectors
_BLOCK_ROW_COUNT = 1024  # rows of the cosine matrix in memory at a time
_MAX_EXHAUSTIVE_VECTOR_COUNT = 4096  # up to this size, all pairs are compared


def _assign_cells(vectors: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return the indices [N, _CELLS_PER_VECTOR] of the `centres` nearest to each vector."""
    cell_indices = np.empty((len(vectors), _CELLS_PER_VECTOR), np.int32)
    for start in range(0, len(vectors), _BLOCK_ROW_COUNT):
        block = slice(start, start + _BLOCK_ROW_COUNT)
        cosines = vectors[block].astype(np.float32) @ centres.T
        for rank in range(_CELLS_PER_VECTOR):
            nearest_cells = cosines.argmax(1)
            cell_indices[block, rank] = nearest_cells
            cosines[np.arange(len(nearest_cells)), nearest_cells] = -np.inf
    return cell_indices


def _build_inverted_index(vectors: np.ndarray) -> list[np.ndarray]:
    """Return the ascending vector indices of each cell."""
    if len(vectors) <= _MAX_EXHAUSTIVE_VECTOR_COUNT:
        return [np.arange(len(vectors))]
    cell_count = round(_CELL_COUNT_FACTOR * math.sqrt(len(vectors)))
    centres = vectors[np.random.default_rng(0).choice(len(vectors), cell_count, replace=False)].astype(np.float32)
    # Projecting out the mean direction balances the cell sizes.
    mean = centres.mean(0)
    centres -= np.outer(centres @ mean, mean / max(mean @ mean, 1e-12))
    centres /= np.linalg.norm(centres, axis=1, keepdims=True).clip(1e-6)
    cell_indices = _assign_cells(vectors, centres).ravel()
    vector_indices = np.argsort(cell_indices, kind="stable") // _CELLS_PER_VECTOR
    return np.split(vector_indices, np.cumsum(np.bincount(cell_indices))[:-1])


def find_nearest_predecessors(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find each vector's nearest neighbour among those with a lower index, in O(N^1.5) time.

    The search is exact for up to 4,096 vectors, and approximate for more.

    Args:
        vectors: Unit vectors [N, D].

    Returns:
        The neighbours' indices [N] and cosines [N]. The cosine is -inf for a vector that has no neighbour.
    """
    neighbours = np.zeros(len(vectors), np.int64)
    cosines = np.full(len(vectors), -np.inf, np.float32)
    causal_mask = np.triu(np.full((_BLOCK_ROW_COUNT, _BLOCK_ROW_COUNT), -np.inf, np.float32))
    for member_indices in _build_inverted_index(vectors):
        member_vectors = vectors[member_indices].astype(np.float32)
        for start in range(0, len(member_indices), _BLOCK_ROW_COUNT):
            stop = start + _BLOCK_ROW_COUNT
            rows = member_indices[start:stop]
            block_cosines = member_vectors[start:stop] @ member_vectors[:stop].T
            block_cosines[:, start:] += causal_mask[: len(rows), : len(rows)]
            best_columns = block_cosines.argmax(1)
            best_cosines = block_cosines[np.arange(len(rows)), best_columns]
            is_closer = best_cosines > cosines[rows]
            neighbours[rows[is_closer]] = member_indices[best_columns[is_closer]]
            cosines[rows[is_closer]] = best_cosines[is_closer]
    return neighbours, cosines
