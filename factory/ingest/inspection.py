"""The first pass of `ingest`: decode each listed file, decide whether it is usable, and locate its print."""

import functools
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from fpfactory.cluster.data import run_tasks
from fpfactory.cluster.session import Cluster
from fpfactory.core.errors import FactoryError
from fpfactory.core.frame import FrameSize
from fpfactory.core.label_names import escape_filename
from fpfactory.imaging.cropping import INGEST_DPI, CropPosition, choose_crop_position
from fpfactory.imaging.decoding import UnusableImageError, decode_image
from fpfactory.imaging.hashing import hash_pixels
from fpfactory.imaging.resampling import check_scaled_size, resample_image
from fpfactory.imaging.resolution import Resolution, log_resolution_warnings, resolve_dpi
from fpfactory.imaging.ridge_detection import detect_ridge_cells
from fpfactory.imaging.types import Uint8Image
from fpfactory.ingest.label_validation import LabelCheckSample
from fpfactory.ingest.listing import PrintEntry, SourceListing
from fpfactory.ingest.recipe import IngestSize
from fpfactory.ingest.sampling import select_label_check_files

_FILES_PER_TASK = 64
_MAX_CONTRADICTED_TAG_FRACTION = 0.25  # above it no tag is trusted, including those that fit the ridge period
_LABEL_CHECK_FRAME = FrameSize(384, 384)


class InspectedPrint(NamedTuple):
    """A usable print."""

    entry: PrintEntry
    pixel_hash: str  # of the decoded image, before resampling
    dpi: float
    native_size: FrameSize  # of the uncropped image at 500 dpi
    crop_position: CropPosition
    label_check_sample: LabelCheckSample | None


class Inspection(NamedTuple):
    """The outcome for one file."""

    result: InspectedPrint | str  # the print, or the exclusion reason
    resolution: Resolution | None = None  # None if the file cannot be decoded or is blank


FingerImpressions = list[InspectedPrint]


class PrintInspector(NamedTuple):
    """A worker that inspects files.

    Args:
        root: The directory to which the entries' paths are relative.
        size: The output frame size.
        label_check_files: The result of `select_label_check_files`. These files also get a `LabelCheckSample`.
    """

    root: Path
    size: IngestSize
    label_check_files: dict[str, bool]

    def inspect_print(self, entry: PrintEntry) -> Inspection:
        """Decode a file, resolve its dpi and locate its print.

        Args:
            entry: The file and its labels.

        Returns:
            The print or the exclusion reason, and the resolution.

        Raises:
            FactoryError: Neither `entry` nor a credible tag gives the dpi.
        """
        try:
            source_pixels, dpi_tag = decode_image(self.root / entry.file)
        except UnusableImageError as error:
            return Inspection(str(error))
        if source_pixels.min() == source_pixels.max():
            return Inspection("it is blank")
        resolution = resolve_dpi(source_pixels, entry.dpi, dpi_tag)
        if not resolution.is_assumed:
            return Inspection(self._locate_print(entry, source_pixels, resolution.dpi), resolution)
        if resolution.is_tag_contradicted:
            return Inspection(f"{resolution.warning}: give its dpi", resolution)
        details = f" ({resolution.warning})" if resolution.warning else ""
        raise FactoryError(f"{entry.file} has no dpi in a CSV, its name or a credible tag{details}: give --dpi")

    def _locate_print(self, entry: PrintEntry, source_pixels: Uint8Image, dpi: float) -> InspectedPrint | str:
        """Return the print with its crop position, or the exclusion reason."""
        frame = _LABEL_CHECK_FRAME if self.size == "native" else self.size
        try:
            check_scaled_size(source_pixels, dpi)
            pixels = resample_image(source_pixels, INGEST_DPI / dpi)
            ridges = detect_ridge_cells(pixels, INGEST_DPI)
            crop_position = choose_crop_position(pixels, ridges, *frame)
        except UnusableImageError as error:
            return str(error)
        sample = None
        if entry.file in self.label_check_files:
            image = crop_position.crop_frame(pixels, *_LABEL_CHECK_FRAME)
            sample = LabelCheckSample(entry, image, ridges.clear_area_mm2, self.label_check_files[entry.file])
        native_size = FrameSize(*pixels.shape[::-1])
        return InspectedPrint(entry, hash_pixels(source_pixels), float(dpi), native_size, crop_position, sample)

    def __call__(self, entries: list[PrintEntry]) -> dict[str, Inspection]:
        return {entry.file: self.inspect_print(entry) for entry in entries}


def _check_dpi_tags(entries: list[PrintEntry], inspections: dict[str, Inspection]) -> None:
    """Log each doubtful dpi tag that is used. Raise FactoryError if the ridge periods contradict too many tags."""
    resolutions = {}
    for entry in entries:
        resolution = inspections[entry.file].resolution
        if entry.dpi is None and resolution:
            resolutions[escape_filename(entry.file)] = resolution
    contradicted = [file for file, resolution in resolutions.items() if resolution.is_tag_contradicted]
    if len(contradicted) > _MAX_CONTRADICTED_TAG_FRACTION * len(resolutions):
        raise FactoryError(
            f"the ridges contradict the dpi tags of {len(contradicted):,} of {len(resolutions):,} images, first "
            f"{contradicted[0]} ({resolutions[contradicted[0]].warning}): give --dpi, or a dpi column in a CSV"
        )
    log_resolution_warnings({file: resolution for file, resolution in resolutions.items() if not resolution.is_assumed})


def collect_usable_fingers(
    cluster: Cluster, listing: SourceListing, size: IngestSize
) -> tuple[list[FingerImpressions], list[LabelCheckSample]]:
    """Inspect every listed file, drop unusable and duplicate images, and group the rest by finger.

    Args:
        cluster: Runs the inspection tasks.
        listing: The files. Those that are dropped are added to `listing.excluded_files`.
        size: The output frame size.

    Returns:
        The fingers, in an order independent of the listing's, and the samples for the label check.

    Raises:
        FactoryError: A file has no dpi, or the ridge periods contradict too many dpi tags.
    """
    entries = sorted(listing.entries, key=lambda entry: (*entry.identity, entry.sensor, entry.file))
    tasks = [entries[start : start + _FILES_PER_TASK] for start in range(0, len(entries), _FILES_PER_TASK)]
    create_inspector = functools.partial(PrintInspector, listing.root, size, select_label_check_files(entries))
    inspections: dict[str, Inspection] = {}
    for task_inspections in run_tasks(cluster, create_inspector, tasks):
        inspections |= task_inspections
    _check_dpi_tags(entries, inspections)

    prints_by_hash = defaultdict(list)
    for entry in entries:
        result = inspections[entry.file].result
        if isinstance(result, str):
            listing.excluded_files[entry.file] = result
        else:
            prints_by_hash[result.pixel_hash].append(result)

    prints_by_identity = defaultdict(list)
    samples = []
    for first, *duplicates in prints_by_hash.values():
        for duplicate in duplicates:
            listing.excluded_files[duplicate.entry.file] = f"it is the same image as {first.entry.file}"
        conflicts = [duplicate.entry for duplicate in duplicates if duplicate.entry.identity != first.entry.identity]
        if conflicts:
            reason = f"it is the same image as {conflicts[0].file}, labelled as another finger"
            listing.excluded_files[first.entry.file] = reason
            continue
        prints_by_identity[first.entry.identity].append(first._replace(label_check_sample=None))
        if first.label_check_sample:
            samples.append(first.label_check_sample)
    return list(prints_by_identity.values()), samples
