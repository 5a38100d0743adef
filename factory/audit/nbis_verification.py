"""Rescores with NBIS the leaks that the descriptors flag. The scores are reported, and do not change the verdict."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from fpfactory.audit.features import AuditFeatureExtractor
from fpfactory.audit.gallery import ImpressionReference
from fpfactory.audit.report import LeakedFinger
from fpfactory.audit.scan import ScanContext
from fpfactory.cluster.data import map_tasks
from fpfactory.cluster.session import Cluster
from fpfactory.matching.backend import Template

_MAX_RESCORED_LEAK_COUNT = 200
_PAIRS_PER_TASK = 10


class _NbisRescorer(NamedTuple):
    """A worker that returns the NBIS score of each pair of images."""

    feature_extractor: AuditFeatureExtractor

    def _extract_template(self, reference: ImpressionReference) -> Template:
        sample = reference.dataset.finger(reference.identity)[reference.impression_index]
        pixels = self.feature_extractor.prepare_full_image(sample.image, reference.dataset.manifest)
        return self.feature_extractor.extract_minutiae_template(pixels)

    def __call__(self, pairs: Sequence[tuple[ImpressionReference, ImpressionReference]]) -> list[float]:
        nbis = self.feature_extractor.nbis
        return [
            float(nbis.compare_templates(self._extract_template(probe), [self._extract_template(candidate)])[0])
            for probe, candidate in pairs
        ]


def list_leaks(cluster: Cluster, scan: ScanContext, finger_table: pa.Table) -> list[LeakedFinger]:
    """List the fingers that the scan flagged as leaks.

    Args:
        cluster: The workers.
        scan: The settings of the scan.
        finger_table: The result of `scan_shards`.

    Returns:
        The leaks in order of identity. All have an `nbis` score if NBIS is the verifier; otherwise the first 200 do.
    """
    if scan.gallery is None:
        return []
    identities = finger_table["leak"].to_numpy().nonzero()[0]
    rows = finger_table.select(["impression", "score", "cosine", "evidence", "print"]).take(identities).to_pylist()
    leaks = [LeakedFinger(identity=identity, **row) for identity, row in zip(identities.tolist(), rows, strict=True)]
    if scan.feature_extractor.verifier_name == "nbis":
        nbis_scores = [leak.score for leak in leaks]
    else:
        pairs = [
            (
                ImpressionReference(scan.dataset, leak.identity, leak.impression),
                scan.gallery.get_impression_reference(row["print"]),
            )
            for leak, row in zip(leaks[:_MAX_RESCORED_LEAK_COUNT], rows, strict=False)
        ]
        tasks = list(itertools.batched(pairs, _PAIRS_PER_TASK, strict=False))
        create_worker = functools.partial(_NbisRescorer, scan.feature_extractor)
        results = map_tasks(cluster, create_worker, tasks, "batches of NBIS comparisons")
        nbis_scores = list(itertools.chain.from_iterable(results))
    for leak, nbis_score in zip(leaks, nbis_scores, strict=False):
        leak.nbis = nbis_score
    return leaks
