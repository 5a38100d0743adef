"""Scoring a protocol's pairs with a matcher backend."""

import mmap
import tempfile
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fpfactory.dataset.manifest import Manifest
from fpfactory.dataset.sample import Sample
from fpfactory.evaluation.protocol import EvaluationProtocol
from fpfactory.matching.backend import MatcherBackend, Template
from fpfactory.runtime.progress import ProgressLogger, format_count

_MAX_BATCH_PAIR_COUNT = 1024


class ProtocolScores(NamedTuple):
    scores: np.ndarray  # one for each pair of the protocol
    failure_to_acquire_count: int  # images without usable ridges; their pairs are scored too

    @property
    def notes(self) -> list[str]:
        """The report's notes on these scores."""
        if not self.failure_to_acquire_count:
            return []
        return [
            f"Failure to acquire: no usable ridges in {format_count(self.failure_to_acquire_count, 'image')}. "
            "The error rates include every pair with such an image."
        ]


def _move_features_to_disk(templates: Iterable[Template]) -> list[Template]:
    """Move the local features into a memory-mapped temporary file: a million prints have 25 GB of descriptors."""
    entries = []
    with tempfile.TemporaryFile() as file:
        for template in templates:
            offset = file.tell()
            size = file.write(template.local_features)
            entries.append((template._replace(local_features=b""), offset, size))
        file.write(b"\0")  # an empty file cannot be mapped
        file.flush()
        content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return [template._replace(local_features=content[offset : offset + size]) for template, offset, size in entries]


def _split_pair_batches(probe_indices: np.ndarray) -> list[np.ndarray]:
    """Split the pair indices into batches of at most `_MAX_BATCH_PAIR_COUNT` pairs that share their probe."""
    order = np.argsort(probe_indices, kind="stable")
    probe_boundaries = np.flatnonzero(np.diff(probe_indices[order])) + 1
    size_boundaries = np.arange(_MAX_BATCH_PAIR_COUNT, len(order), _MAX_BATCH_PAIR_COUNT)
    return np.split(order, np.union1d(probe_boundaries, size_boundaries))


def score_protocol(
    backend: MatcherBackend, samples: Iterable[Sample], manifest: Manifest, protocol: EvaluationProtocol
) -> ProtocolScores:
    """Extract a template from each sample and score the protocol's pairs.

    Args:
        backend: the matcher.
        samples: all of the dataset's samples, in order.
        manifest: the dataset's manifest.
        protocol: the pairs to score.

    Returns:
        The scores, and the number of images without usable ridges.
    """
    images = (sample.image for sample in ProgressLogger(manifest.samples, "images").track_items(samples))
    templates = _move_features_to_disk(backend.acquire_templates(images, manifest.dpi, bool(manifest.enhancer)))
    probe_indices = protocol.pairs[0]
    reference_indices = protocol.pairs[1]
    scores = np.empty(len(protocol.genuine_mask))
    progress = ProgressLogger(len(scores), "pairs")
    for batch in _split_pair_batches(probe_indices):
        references = [templates[index] for index in reference_indices[batch].tolist()]
        scores[batch] = backend.compare_templates(templates[probe_indices[batch[0]]], references)
        progress.advance(len(batch))
    return ProtocolScores(scores, sum(template.failure_to_acquire for template in templates))


def score_pairs(
    backend: MatcherBackend, samples: Iterable[Sample], manifest: Manifest, protocol: EvaluationProtocol
) -> np.ndarray:
    """Return only the scores of `score_protocol`."""
    return score_protocol(backend, samples, manifest, protocol).scores
