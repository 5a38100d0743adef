"""The public matcher."""

import heapq
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.sample import Sample
from fpfactory.matching.acquisition import FailureToAcquireError
from fpfactory.matching.alignment import Alignment
from fpfactory.matching.backend import NBIS_MATCHER_NAME, Template, is_recognizer_model, open_matcher_backend
from fpfactory.matching.captures import Capture, PrintInput, load_captures, require_acquired
from fpfactory.matching.comparison import Comparison, compare_captures
from fpfactory.matching.inputs import ImageInput, check_image_collection
from fpfactory.matching.preprocessing import (
    check_backend_compatibility,
    check_enhancer_compatibility,
    prepare_for_matching,
)
from fpfactory.matching.thresholds import DEFAULT_FAR, check_far, compute_decision_threshold, compute_search_threshold
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.registry.catalog import open_model
from fpfactory.runtime.process import check_gpu_support, prepare_local_device
from fpfactory.runtime.progress import ProgressLogger, log
from fpfactory.storage import StoreLocation

_SHORTLIST_SIZE = 2000  # a search scores only this many images: those nearest to the probe by embedding

type PairDpi = float | Sequence[float | None] | None


class SearchCandidate(NamedTuple):
    """One result of a search. `subject`, `finger` and `file` are empty where the dataset has no such label."""

    key: str
    identity: int
    score: float
    subject: str
    finger: str
    file: str
    match: bool | None  # None if the matcher carries no threshold
    threshold: float | None  # for the whole search
    comparison_count: int  # the dataset's images with usable ridges
    failure_to_acquire_count: int  # the dataset's other images


def _split_pair_dpi(dpi: PairDpi) -> tuple[float | None, float | None]:
    values = np.ravel(np.array(dpi, dtype=object)).tolist()
    if len(values) not in (1, 2):
        raise FactoryError(f"dpi has {len(values)} values: give one for both images, or one for each")
    return values[0], values[-1]


class Matcher:
    """Compares prints of any frame. The bundled recognizer also takes them at any angle.

    A print is a path or s3:// URI, encoded bytes, a binary file object, a Pillow image, a `Sample`, a template, or an
    array or tensor (grey, RGB or RGBA; integers from 0 to 255 or floats from 0 to 1). Its resolution is `dpi` if that
    is given, or else a sample's own, or else an image's tag if the ridge period allows it, or else 500.

    Args:
        model: a recognizer's bundled name or URI, an ONNX file, or `nbis`.
        device: by default a GPU if there is one.

    Raises:
        FactoryError: the model cannot be opened, or `device` is not supported.
    """

    def __init__(self, model: str | os.PathLike[str] = "recognizer", device: str | None = None) -> None:
        self._name = os.fspath(model)
        self._card = open_model(self._name, "recognizer").card if is_recognizer_model(self._name) else None
        if device and str(device).startswith("cuda"):
            check_gpu_support(str(device))
        self._backend = open_matcher_backend(self._name, device or (prepare_local_device() if self._card else "cpu"))
        self.thresholds = dict(self._backend.thresholds)

    def _load_impressions(self, images: Iterable[PrintInput], dpi: float | None) -> list[Capture]:
        check_image_collection(images)
        return [
            capture
            for index, image in enumerate(images)
            for capture in load_captures(self._backend, image, dpi, f"the image at index {index}")
        ]

    def _require_thresholds(self) -> None:
        if not self.thresholds:
            raise FactoryError(
                f"{self._name} carries no threshold: train it with --validation, or take one from `evaluate`"
            )

    def require_descriptors(self) -> None:
        """Check that this matcher can align prints.

        Raises:
            FactoryError: it has no descriptors.
        """
        if not self._backend.descriptor_backbone:
            raise FactoryError(
                f"{self._name} has no descriptors, so it cannot align prints: use a model such as `recognizer`"
            )

    def template(self, image: PrintInput, dpi: float | None = None) -> Template:
        """Extract a template, to compare one print with many.

        Args:
            image: the print.
            dpi: its resolution.

        Returns:
            The template. If the image has no usable ridges, `failure_to_acquire` is true and it matches nothing.

        Raises:
            FactoryError: `image` cannot be read, or `dpi` is out of range.
        """
        if isinstance(image, Template):
            return image
        return load_captures(self._backend, image, dpi, "the image")[0].template

    def enroll(self, images: Iterable[PrintInput], dpi: float | None = None) -> Template:
        """Extract one template from several impressions of a finger. Its score is the best of their scores.

        Args:
            images: the impressions, or templates to extend. One without usable ridges is skipped with a warning.
            dpi: the resolution of all of them.

        Returns:
            The template. `matches`, `verify` and `search` divide their FAR among its impressions.

        Raises:
            FailureToAcquireError: no impression has usable ridges.
            FactoryError: `images` is empty or a single print, an image cannot be read, or `dpi` is out of range.
        """
        captures = self._load_impressions(images, dpi)
        if not captures:
            raise FactoryError("images is empty: give at least one impression to enroll")
        template, *extra_impressions = (capture.template for capture in require_acquired(captures))
        return template._replace(extra_impressions=tuple(extra_impressions))

    def verify(
        self,
        first: PrintInput,
        second: PrintInput,
        dpi: PairDpi = None,
        far: float = DEFAULT_FAR,
        enroll: Iterable[PrintInput] = (),
    ) -> Comparison:
        """Compare two prints, and return everything that `compare`, `matches` and `align` select from.

        If they do not match, their ridge periods differ and an image's dpi was not given, that image is tried at the
        dpi that the periods suggest, against a stricter threshold. A template is never rescaled.

        Args:
            first: a print.
            second: another print.
            dpi: one resolution for both, or a pair with one for each, of which either may be None.
            far: the fraction of pairs of different fingers that may match.
            enroll: more impressions of the finger of `second`, with its `dpi`.

        Returns:
            The score, the decision, any estimated dpi and the alignment.

        Raises:
            FailureToAcquireError: an image has no usable ridges, and neither has any that is enrolled with it.
            FactoryError: an image cannot be read, or `dpi` or `far` is out of range.
        """
        check_far(far)
        first_dpi, second_dpi = _split_pair_dpi(dpi)
        first_captures = load_captures(self._backend, first, first_dpi, "the first image")
        second_captures = load_captures(self._backend, second, second_dpi, "the second image")
        second_captures += self._load_impressions(enroll, second_dpi)
        return compare_captures(self._backend, (first_captures, second_captures), self.thresholds, far)

    def compare(self, first: PrintInput, second: PrintInput, dpi: PairDpi = None) -> float:
        """Score two prints, as `verify` does at the default FAR.

        Args:
            first: a print.
            second: another print.
            dpi: one resolution for both, or a pair with one for each, of which either may be None.

        Returns:
            The score; higher is more similar. A template with `failure_to_acquire` scores 0.

        Raises:
            FailureToAcquireError: an image has no usable ridges.
            FactoryError: an image cannot be read, or `dpi` is out of range.
        """
        return self.verify(first, second, dpi).score

    def align(self, first: ImageInput, second: ImageInput, dpi: PairDpi = None) -> Alignment:
        """Find the corresponding points of two prints.

        Args:
            first: a print, but not a template.
            second: another.
            dpi: as for `compare`.

        Returns:
            The points in each image's own pixels, with the score of `compare`.

        Raises:
            FailureToAcquireError: an image has no usable ridges.
            FactoryError: as for `compare`, or the matcher has no descriptors, or a print is a template.
        """
        self.require_descriptors()
        alignment = self.verify(first, second, dpi).alignment
        if alignment is None:
            raise FactoryError("a template has no pixels to align: give both prints as images")
        return alignment

    def threshold(self, far: float = DEFAULT_FAR, comparison_count: int = 1) -> float:
        """Return the decision threshold for one comparison, or for the best of several.

        Args:
            far: the fraction of pairs of different fingers that may match.
            comparison_count: the number of scores, such as `len(template.impressions)` for an enrolled finger.

        Returns:
            The score that this fraction of impostor pairs reach, estimated on the model's validation prints.

        Raises:
            FactoryError: the model carries no threshold, or `far` or `comparison_count` is out of range.
        """
        self._require_thresholds()
        if comparison_count < 1:
            raise FactoryError(f"comparison_count is {comparison_count}: give 1 or more")
        return compute_decision_threshold(self.thresholds, far, comparison_count)

    def matches(self, first: PrintInput, second: PrintInput, dpi: PairDpi = None, far: float = DEFAULT_FAR) -> bool:
        """Decide whether two prints are of one finger.

        Args:
            first: a print.
            second: another print.
            dpi: as for `compare`.
            far: the fraction of pairs of different fingers that may match.

        Returns:
            The decision of `verify`. False for a template with `failure_to_acquire`.

        Raises:
            FailureToAcquireError: an image has no usable ridges.
            FactoryError: as for `compare`, or the model carries no threshold.
        """
        self._require_thresholds()
        return bool(self.verify(first, second, dpi, far).match)

    def _extract_gallery(self, dataset: Dataset, failed_keys: list[str]) -> Iterator[tuple[Sample, Template]]:
        """Yield the labels and template of each usable image, and append the others' keys to `failed_keys`."""
        manifest = dataset.manifest
        samples, buffered_samples = itertools.tee(ProgressLogger(len(dataset), "images").track_items(dataset))
        images = (
            prepare_for_matching(sample.image, manifest.dpi, self._backend.has_local_features) for sample in samples
        )
        templates = self._backend.acquire_templates(images, REFERENCE_DPI, bool(manifest.enhancer))
        for sample, template in zip(buffered_samples, templates, strict=True):
            if template.failure_to_acquire:
                failed_keys.append(sample.key)
            else:
                yield Sample(sample.labels, {}), template

    def _rank_gallery(
        self, probes: list[Template], gallery: Iterable[tuple[Sample, Template]], top: int
    ) -> list[tuple[Sample, float]]:
        """Return the `top` samples with their scores, in descending order. Consumes all of `gallery`."""
        if self._name != NBIS_MATCHER_NAME:  # NBIS has no embedding to shortlist by
            shortlist_size = max(top, _SHORTLIST_SIZE)
            gallery = heapq.nlargest(
                shortlist_size, gallery, key=lambda entry: max(entry[1].embedding @ probe.embedding for probe in probes)
            )
        scored_samples = (
            (sample, max(float(self._backend.compare_templates(probe, [template])[0]) for probe in probes))
            for sample, template in gallery
        )
        return heapq.nlargest(top, scored_samples, key=lambda entry: entry[1])

    def search(
        self,
        image: PrintInput,
        dataset: StoreLocation | Dataset,
        dpi: float | None = None,
        top: int = 5,
        far: float = DEFAULT_FAR,
    ) -> list[SearchCandidate]:
        """Find the dataset's images that are most similar to `image`. It reads the dataset once.

        Args:
            image: the probe, which may be an enrolled finger.
            dataset: the gallery. Its images without usable ridges are counted and skipped.
            dpi: the probe's resolution.
            top: the maximum number of candidates.
            far: the fraction of searches for an absent finger that may return any match.

        Returns:
            The candidates, in descending order of score.

        Raises:
            FailureToAcquireError: the probe, or every image of the dataset, has no usable ridges.
            FactoryError: the probe or the dataset cannot be read, or `dpi` or `far` is out of range.
        """
        dataset = dataset if isinstance(dataset, Dataset) else Dataset(dataset)
        check_far(far)
        captures = require_acquired(load_captures(self._backend, image, dpi, "the probe"))
        probes = [capture.template for capture in captures]
        check_backend_compatibility(self._backend, dataset)
        if self._card:
            check_enhancer_compatibility(self._card.training.get("enhancer"), dataset)
        failed_keys: list[str] = []
        gallery = self._extract_gallery(dataset, failed_keys)
        ranked_samples = self._rank_gallery(probes, gallery, top)
        comparison_count = len(dataset) - len(failed_keys)
        if not comparison_count:
            raise FailureToAcquireError(f"failure to acquire: no image of {dataset.store} has usable ridges")
        if failed_keys:
            log.warning(
                f"Failure to acquire: {len(failed_keys):,} of {len(dataset):,} images have no usable ridges "
                f"and were skipped, first {failed_keys[0]}"
            )
        pair_count = comparison_count * len(probes)
        threshold = compute_search_threshold(self.thresholds, far, pair_count) if self.thresholds else None
        return [
            SearchCandidate(
                key=sample.key,
                identity=sample.identity,
                score=score,
                subject=str(sample.labels.get("subject", "")),
                finger=str(sample.labels.get("finger", "")),
                file=str(sample.labels.get("file", "")),
                match=None if threshold is None else score >= threshold,
                threshold=threshold,
                comparison_count=comparison_count,
                failure_to_acquire_count=len(failed_keys),
            )
            for sample, score in ranked_samples
        ]
