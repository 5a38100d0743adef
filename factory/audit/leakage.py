"""Derives the leakage verdict from the search for real fingers."""

import numpy as np
import pyarrow as pa

from fpfactory.audit.report import (
    DistributionSummary,
    LeakageReport,
    LeakedFinger,
    PositiveControlCounts,
    RealPrintFaultCounts,
)
from fpfactory.audit.scan import ScanContext
from fpfactory.dataset.dataset import Dataset
from fpfactory.registry.lineage import count_missing_hashes

MIN_CONTROL_COUNT = 10
MIN_CONTROL_DETECTION_RATE = 0.5  # no verifier matches every genuine pair of real prints
MIN_SHORTLIST_RECALL = 0.85  # of the controls that the verifier can match
MAX_UNSEARCHABLE_FRACTION = 0.05  # of the images, and of the real prints


def count_missing_real_prints(dataset: Dataset, real_datasets: list[Dataset]) -> int:
    """Count the real prints in the lineage of `dataset` that are neither in `real_datasets` nor in `dataset` itself."""
    available_hashes = [
        source_hash
        for source_dataset in (dataset, *real_datasets)
        for source_hash in source_dataset.read_source_hashes()
    ]
    return count_missing_hashes(available_hashes, dataset.manifest.lineage.real)


def _list_soundness_failures(
    scan: ScanContext,
    controls: PositiveControlCounts,
    fault_counts: RealPrintFaultCounts,
    image_count: int,
    missing_print_count: int,
    unsearchable_count: int,
) -> list[str]:
    """Return a sentence for each condition of a sound search that does not hold."""
    if scan.gallery is None:
        return ["No real prints were searched for: give --real."]
    failures = []
    if missing_print_count:
        failures.append(
            f"{missing_print_count:,} real prints that the dataset's lineage names were not searched for: "
            "add them to --real."
        )
    if image_count < scan.dataset.manifest.samples:
        failures.append(f"Only {image_count:,} of {scan.dataset.manifest.samples:,} images were searched.")
    if fault_counts.unusable_prints > MAX_UNSEARCHABLE_FRACTION * len(scan.gallery):
        failures.append(
            f"{fault_counts.unusable_prints:,} of {len(scan.gallery):,} real prints have no usable ridges: "
            "check their images and their dpi."
        )
    if not scan.calibration.pairs:
        failures.append("There are too few real prints to learn what chance gives.")
    if controls.planted < MIN_CONTROL_COUNT:
        failures.append(
            f"There are {controls.planted} controls, and {MIN_CONTROL_COUNT} real fingers with two impressions "
            "are needed."
        )
    if controls.caught < MIN_CONTROL_DETECTION_RATE * controls.planted:
        failures.append(f"Only {controls.caught:,} of {controls.planted:,} controls were caught.")
    if controls.caught < MIN_SHORTLIST_RECALL * controls.matchable:
        failures.append(
            f"The shortlist lost {controls.matchable - controls.caught:,} of the {controls.matchable:,} controls that "
            "the judge can match: use a better --recognizer or a longer shortlist."
        )
    if unsearchable_count > MAX_UNSEARCHABLE_FRACTION * image_count:
        failures.append(f"{unsearchable_count:,} images show too few ridges to be compared.")
    return failures


def evaluate_leakage(
    scan: ScanContext,
    finger_table: pa.Table,
    leaks: list[LeakedFinger],
    controls: PositiveControlCounts,
    fault_counts: RealPrintFaultCounts,
    image_count: int,
    missing_print_count: int,
) -> LeakageReport:
    """Decide the verdict: fail if there are leaks, inconclusive if the search is not sound, and otherwise pass.

    Args:
        scan: The settings of the scan.
        finger_table: The result of `scan_shards`.
        leaks: The fingers that match a real print.
        controls: The outcome of the positive controls.
        fault_counts: The faults of the real prints.
        image_count: The number of scanned images.
        missing_print_count: The result of `count_missing_real_prints`.

    Returns:
        The leakage section of the audit's report.
    """
    gallery_size = len(scan.gallery or ())
    best_evidence = finger_table["evidence"].to_numpy() if scan.gallery else np.empty(0)
    unsearchable_count = finger_table["few"].to_numpy().sum() if scan.gallery else 0
    failures = _list_soundness_failures(
        scan, controls, fault_counts, image_count, missing_print_count, unsearchable_count
    )
    if leaks:
        reasons = [f"{len(leaks):,} of {len(finger_table):,} fingers match a real finger.", *failures]
    else:
        reasons = failures or [f"None of {image_count:,} images matches any of {gallery_size:,} real prints."]
    return LeakageReport(
        verdict="fail" if leaks else "inconclusive" if failures else "pass",
        reasons=reasons,
        sound=not failures,
        flagged=leaks,
        real_faults=fault_counts,
        controls=controls,
        images_searched=image_count,
        real_prints=gallery_size,
        real_prints_missing=missing_print_count,
        exhaustive=0 < gallery_size <= scan.shortlist_size,
        comparisons=image_count * min(scan.shortlist_size, gallery_size),
        calibration=scan.calibration,
        threshold=scan.evidence_threshold,
        best_evidence=DistributionSummary.from_values(best_evidence),
    )
