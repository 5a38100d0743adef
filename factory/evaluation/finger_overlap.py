"""Detecting test fingers that a model trained on in other impressions or as edited copies.

`recognizer-fast` does the comparing, since the model under test may be too inaccurate.
"""

import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.dataset import Dataset
from fpfactory.imaging.types import Uint8Image
from fpfactory.matching.backend import MatcherBackend, Template, open_matcher_backend
from fpfactory.matching.preprocessing import prepare_for_matching, select_representative_impressions
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.models.recognition.matching import CONFIDENT_MATCH_SCORE
from fpfactory.registry.catalog import FAST_RECOGNIZER_NAME, StoredModel
from fpfactory.registry.lineage import TrainingDatasetReference
from fpfactory.runtime.progress import log

# These two limits apply to the test set, and to all training datasets together.
_MAX_ENROLLED_IMAGE_COUNT = 500
_MAX_READ_IMAGE_COUNT = 12_000

_MAX_IMPRESSIONS_PER_FINGER = 2
_OPEN_TIMEOUT_SECONDS = 10
_SHORTLIST_SIZE = 6  # the training images that each test image is compared with


class _EnrolledFingers(NamedTuple):
    identities: list[int]  # one for each template
    templates: list[Template]

    @property
    def finger_count(self) -> int:
        return len(set(self.identities))


def _enroll_fingers(
    backend: MatcherBackend, dataset: Dataset, finger_count: int, budget_fraction: float
) -> _EnrolledFingers:
    """Extract templates of the first `finger_count` fingers, within `budget_fraction` of the image limits."""
    manifest = dataset.manifest
    max_enrolled_count = max(1, round(budget_fraction * _MAX_ENROLLED_IMAGE_COUNT))
    max_read_count = round(budget_fraction * _MAX_READ_IMAGE_COUNT)
    impression_count = min(max(1, max_enrolled_count // finger_count), _MAX_IMPRESSIONS_PER_FINGER)
    identities = []

    def iter_prepared_images() -> Iterator[Uint8Image]:
        samples = dataset.iter_identity_samples(range(min(finger_count, max_enrolled_count)))
        samples_by_identity = itertools.groupby(itertools.islice(samples, max_read_count), lambda item: item.identity)
        for identity, group in samples_by_identity:
            impressions = list(group)
            for index in select_representative_impressions(impressions)[:impression_count]:
                identities.append(identity)
                yield prepare_for_matching(impressions[index].image, manifest.dpi, backend.has_local_features)

    templates = list(backend.extract_templates(iter_prepared_images(), REFERENCE_DPI, bool(manifest.enhancer)))
    return _EnrolledFingers(identities, templates)


def _find_matching_identities(
    backend: MatcherBackend, test_fingers: _EnrolledFingers, training_templates: list[Template]
) -> list[int]:
    """Return the sorted identities of `test_fingers` that match any of `training_templates`."""
    training_embeddings = np.array([template.embedding for template in training_templates])
    matching_identities = set()
    for identity, template in zip(test_fingers.identities, test_fingers.templates, strict=True):
        nearest_indices = np.argsort(-(training_embeddings @ template.embedding))[:_SHORTLIST_SIZE]
        scores = backend.compare_templates(template, [training_templates[index] for index in nearest_indices])
        if scores.max() >= CONFIDENT_MATCH_SCORE:
            matching_identities.add(identity)
    return sorted(matching_identities)


def _open_training_dataset(reference: TrainingDatasetReference) -> Dataset:
    """Open the dataset with a timeout, on a daemon thread, since a dead mount or server may never respond."""
    future = Future[Dataset]()

    def open_dataset() -> None:
        try:
            future.set_result(Dataset(reference.uri))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=open_dataset, daemon=True).start()
    try:
        dataset = future.result(_OPEN_TIMEOUT_SECONDS)
    except TimeoutError:
        raise FactoryError(f"opening it timed out after {_OPEN_TIMEOUT_SECONDS} s") from None
    if dataset.manifest.recipe_hash != reference.recipe_hash:
        raise FactoryError("the dataset at that location now has a different recipe hash")
    return dataset


def report_finger_overlap(model: StoredModel, dataset: Dataset, device: str) -> list[str]:
    """Compare a test set's fingers with a model's training fingers. Unreadable training data is logged and skipped.

    Args:
        model: the recognizer under test.
        dataset: the test set.
        device: the torch device of `recognizer-fast`.

    Returns:
        A note for the report if any finger matches, or else an empty list.
    """
    references = model.card.training_data
    if not references:
        return []
    backend = open_matcher_backend(FAST_RECOGNIZER_NAME, device)
    enrollments = []
    for reference in references:
        try:
            training_dataset = _open_training_dataset(reference)
            # The seeds already reveal any overlap between two synthetic datasets.
            if "real" in (training_dataset.manifest.kind, dataset.manifest.kind):
                enrollments.append(
                    _enroll_fingers(backend, training_dataset, reference.identities, 1 / len(references))
                )
        except (FactoryError, OSError) as error:
            log.info(f"The test fingers were not compared with the training data at {reference.uri}: {error}")
    if not enrollments:
        return []

    test_fingers = _enroll_fingers(backend, dataset, dataset.manifest.identities, 1)
    training_templates = [template for enrollment in enrollments for template in enrollment.templates]
    matches = _find_matching_identities(backend, test_fingers, training_templates)
    enrolled_training_count = sum(enrollment.finger_count for enrollment in enrollments)
    total_training_count = sum(reference.identities for reference in references)
    log.info(
        f"Compared {test_fingers.finger_count:,} of {dataset.manifest.identities:,} test fingers with "
        f"{enrolled_training_count:,} of {total_training_count:,} training fingers"
    )
    if not matches:
        return []
    return [
        f"{len(matches):,} of {test_fingers.finger_count:,} test fingers compared, such as identity {matches[0]}, "
        "match fingers that the model trained on, so the figures flatter it."
    ]
