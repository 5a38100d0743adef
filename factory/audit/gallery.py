"""The in-memory gallery of the real prints that an audit searches for."""

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fpfactory.audit.features import AuditFeatureExtractor
from fpfactory.cluster.data import map_tasks
from fpfactory.cluster.session import Cluster
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.manifest import Shard
from fpfactory.dataset.sample import Sample
from fpfactory.imaging.hashing import hash_pixels
from fpfactory.imaging.ridge_detection import detect_ridge_cells
from fpfactory.imaging.types import Uint8Image
from fpfactory.matching.backend import MatcherBackend, Template

_MIN_RIDGE_AREA_MM2 = 5
_MIN_COHERENT_FRACTION = 0.05  # of the ridges, which run parallel to their neighbours; blurred noise is under 0.04


class GalleryComparisons(NamedTuple):
    """The comparisons of one print with N gallery prints."""

    gallery_indices: np.ndarray  # [N]
    scores: np.ndarray  # [N], from the verifier
    cosines: np.ndarray  # [N]


class ImpressionReference(NamedTuple):
    """The location of one image."""

    dataset: Dataset
    identity: int
    impression_index: int  # into `dataset.finger(identity)`


class EnrolledPrint(NamedTuple):
    """One real print in the gallery."""

    display_name: str  # identifies the print's file, so it must not appear in a report
    source_indices: tuple[int, int, int]  # the index into `RealPrintGallery.datasets`, identity and impression index
    image_hashes: list[str]  # of its source file, and of its stored pixels
    is_usable: bool  # whether it has enough ridges to be matched
    template: Template
    leaked_template: Template  # of `AuditFeatureExtractor.simulate_leaked_image`


@dataclass
class RealPrintGallery:
    """The templates of N real prints. They are biometric data, so they are never written to storage."""

    datasets: list[Dataset]
    prints: list[EnrolledPrint]
    finger_labels: np.ndarray  # [N]: dense labels
    embeddings: np.ndarray  # [N, angles, D]

    def __len__(self) -> int:
        return len(self.prints)

    @functools.cached_property
    def usable_mask(self) -> np.ndarray:
        """The `is_usable` flags [N]."""
        return np.array([enrolled_print.is_usable for enrolled_print in self.prints])

    def get_impression_reference(self, gallery_index: int) -> ImpressionReference:
        """Return the location of the image of the print at `gallery_index`."""
        dataset_index, identity, impression_index = self.prints[gallery_index].source_indices
        return ImpressionReference(self.datasets[dataset_index], identity, impression_index)

    def compute_cosines(self, template: Template) -> np.ndarray:
        """Return the cosine [N] of `template` with each print, maximized over the print's angles."""
        cosines = self.embeddings.reshape(-1, len(template.embedding)) @ template.embedding
        return cosines.reshape(len(self), -1).max(1)

    def compute_scores(self, verifier: MatcherBackend, template: Template, gallery_indices: np.ndarray) -> np.ndarray:
        """Return the verifier's score of `template` against each print in `gallery_indices`."""
        return verifier.compare_templates(template, [self.prints[index].template for index in gallery_indices])

    def compare_candidates(
        self, verifier: MatcherBackend, template: Template, cosines: np.ndarray, gallery_indices: np.ndarray
    ) -> GalleryComparisons:
        """Score `template` against the prints in `gallery_indices`. `cosines` [N] covers the entire gallery."""
        scores = self.compute_scores(verifier, template, gallery_indices)
        return GalleryComparisons(gallery_indices, scores, cosines[gallery_indices])


def select_shortlist(cosines: np.ndarray, shortlist_size: int) -> np.ndarray:
    """Return the indices of the `shortlist_size` highest `cosines`, unordered and without those that are -inf."""
    indices = np.argpartition(-cosines, min(shortlist_size, len(cosines)) - 1)[:shortlist_size]
    return indices[np.isfinite(cosines[indices])]


def compute_image_hashes(sample: Sample) -> list[str]:
    """Return the hash of the source file, if recorded, then of the pixels. Samples that share either are copies."""
    return list(filter(None, [sample.labels.get("source"), hash_pixels(sample.image)]))


def _has_ridges(pixels: Uint8Image, dpi: float) -> bool:
    """Check the image itself for ridges, because a verifier finds local features in noise too."""
    ridges = detect_ridge_cells(pixels, dpi)
    return ridges.clear_area_mm2 >= _MIN_RIDGE_AREA_MM2 and bool(
        ridges.oblique_coherence.sum() >= _MIN_COHERENT_FRACTION * ridges.clarity.sum()
    )


class _RealPrintEnroller(NamedTuple):
    """A worker that returns each print of a shard, with its embeddings [angles, D]."""

    feature_extractor: AuditFeatureExtractor
    datasets: list[Dataset]

    def _enroll_sample(
        self, sample: Sample, dataset_index: int, impression_index: int
    ) -> tuple[EnrolledPrint, np.ndarray]:
        extractor = self.feature_extractor
        dataset = self.datasets[dataset_index]
        manifest = dataset.manifest
        full_image = extractor.prepare_full_image(sample.image, manifest)
        template = extractor.extract_template(full_image)
        leaked_template = template
        if extractor.is_lossy_for(manifest):
            leaked_template = extractor.extract_template(extractor.simulate_leaked_image(sample.image, manifest))
        enrolled_print = EnrolledPrint(
            display_name=f"{sample.labels.get('file') or sample.key!r} of {dataset.store}",
            source_indices=(dataset_index, sample.identity, impression_index),
            image_hashes=compute_image_hashes(sample),
            is_usable=_has_ridges(sample.image, manifest.dpi) and extractor.has_enough_features(template),
            template=template,
            leaked_template=leaked_template,
        )
        return enrolled_print, extractor.embed_rotations(full_image, template)

    def __call__(self, task: tuple[int, Shard]) -> list[tuple[EnrolledPrint, np.ndarray]]:
        dataset_index, shard = task
        shard_samples = self.datasets[dataset_index].iter_shard_samples(shard)
        return [
            self._enroll_sample(sample, dataset_index, impression_index)
            for _, finger_samples in itertools.groupby(shard_samples, lambda sample: sample.identity)
            for impression_index, sample in enumerate(finger_samples)
        ]


def enroll_real_prints(cluster: Cluster, extractor: AuditFeatureExtractor, datasets: list[Dataset]) -> RealPrintGallery:
    """Build the gallery.

    Args:
        cluster: The workers.
        extractor: The audit's feature extractor.
        datasets: The real prints; at least one dataset.

    Returns:
        The gallery, which holds an image once even if several of `datasets` contain it.
    """
    from fpfactory.dataset.labels import assign_class_labels

    tasks = [(index, shard) for index, dataset in enumerate(datasets) for shard in dataset.manifest.shardlist]
    create_worker = functools.partial(_RealPrintEnroller, extractor, datasets)
    shard_results = map_tasks(cluster, create_worker, tasks, "shards of real prints")
    class_labels = assign_class_labels(datasets)
    prints = []
    finger_labels = []
    embeddings = []
    enrolled_hashes: set[str] = set()
    for enrolled_print, rotation_embeddings in itertools.chain.from_iterable(shard_results):
        if enrolled_hashes.isdisjoint(enrolled_print.image_hashes):
            dataset_index, identity, _ = enrolled_print.source_indices
            prints.append(enrolled_print)
            finger_labels.append(class_labels[dataset_index][identity])
            embeddings.append(rotation_embeddings)
        enrolled_hashes.update(enrolled_print.image_hashes)
    return RealPrintGallery(datasets, prints, np.array(finger_labels), np.stack(embeddings))
