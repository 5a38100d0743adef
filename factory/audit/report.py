"""An audit's report.json. It contains no image, and nothing that identifies a matched real finger."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import AliasChoices, BaseModel, Field

from fpfactory.audit.calibration import VERIFIER_PROFILES, ImpostorCalibration
from fpfactory.audit.recipe import FindingCategory
from fpfactory.core.errors import FactoryError
from fpfactory.runtime.progress import format_count
from fpfactory.storage.records import ReportRecord


class DistributionSummary(BaseModel):
    """The mean and percentiles of one metric."""

    count: int
    failed: int  # values that could not be measured, as when NFIQ2 rejects a print
    censored: int = 0  # values at the measurement's upper limit; if any, the mean and percentiles are lower bounds
    mean: float | None
    percentiles: list[float]  # the 0th to the 100th

    @classmethod
    def from_values(cls, values: Sequence[float] | np.ndarray, upper_limit: float = np.inf) -> Self:
        """Summarize `values`. Non-finite ones count as failed, and those that reach `upper_limit` as censored."""
        array = np.asarray(values, np.float64)
        finite_values = array[np.isfinite(array)]
        return cls(
            count=len(finite_values),
            failed=len(values) - len(finite_values),
            censored=np.count_nonzero(finite_values >= upper_limit),
            mean=finite_values.mean() if len(finite_values) else None,
            percentiles=np.percentile(finite_values, range(101)).round(4).tolist() if len(finite_values) else [],
        )


class RealismReport(BaseModel):
    """The measurements of a sample of one generator's prints, or of the real prints."""

    images: int
    measures: dict[str, DistributionSummary]
    look_distance: float | None = None  # to the real sample; another sample of the same prints gives about 0
    verdict: str = ""


class DuplicateFinger(BaseModel):
    """A finger that matches an earlier finger of the dataset."""

    identity: int
    of: int  # the earlier finger's identity
    score: float | None = Field(None, validation_alias=AliasChoices("score", "nbis"))  # None for an identical image
    cosine: float | None = None


class GeneratorIdentityCounts(BaseModel):
    """The number of mismatched and duplicate fingers of one generator."""

    fingers: int
    mismatched: int
    duplicates_within: int  # duplicates of a finger from the same generator
    duplicates_across: int


class IdentityReport(BaseModel):
    """The fingers whose impressions do not match each other, and the duplicate fingers."""

    fingers: int
    mismatched: list[int]
    duplicates: list[DuplicateFinger]
    pairs_checked: int  # by the verifier
    by_generator: dict[str, GeneratorIdentityCounts]
    duplicate_rate: list[tuple[int, float]]  # N, and the rate among the first N fingers


class PositiveControlCounts(BaseModel):
    """The outcome of the simulated leaks."""

    planted: int = 0
    matchable: int = 0  # those that an exhaustive search would detect
    caught: int = 0


class RealPrintFaultCounts(BaseModel):
    """The number of faults in the real prints. Only standard error names the prints."""

    split_labels: int = 0  # labels that hold the same finger as another label
    merged_labels: int = 0  # labels that appear to hold two fingers
    unusable_prints: int = 0  # prints with too few ridges to be matched

    def format_summary(self) -> str:
        """Return the non-zero counts as one line, which is empty if there are no faults."""
        counts = {
            "labels that repeat another's finger": self.split_labels,
            "labels that seem to hold two fingers": self.merged_labels,
            "prints with no usable ridges": self.unusable_prints,
        }
        return "; ".join(f"{fault}: {count:,}" for fault, count in counts.items() if count)


class LeakedFinger(BaseModel):
    """A finger that matches a real print, with the scores of its best match."""

    identity: int
    impression: int
    score: float | None = None  # from the verifier
    nbis: float | None = None  # from the rescoring, or equal to `score` if NBIS is the verifier
    cosine: float
    evidence: float


class LeakageReport(BaseModel):
    """The result of the search for real fingers."""

    verdict: Literal["pass", "fail", "inconclusive"]
    reasons: list[str]
    sound: bool = False  # whether the fingers that are not flagged count as leak-free
    flagged: list[LeakedFinger]
    real_faults: RealPrintFaultCounts = RealPrintFaultCounts()
    controls: PositiveControlCounts
    images_searched: int
    real_prints: int
    real_prints_missing: int  # of those that the dataset's lineage names
    exhaustive: bool
    comparisons: int
    calibration: ImpostorCalibration
    threshold: float
    best_evidence: DistributionSummary  # of each finger

    def format_nbis_verification(self) -> str:
        """Return a line with the number of leaks that NBIS confirms, which is empty if NBIS rescored none."""
        scores = [leak.nbis for leak in self.flagged if leak.nbis is not None]
        if self.calibration.judge == "nbis" or not scores:
            return ""
        confirmed_count = sum(score >= VERIFIER_PROFILES["nbis"].min_match_score for score in scores)
        return f"Second opinion: NBIS also matches {confirmed_count:,} of the {len(scores):,} that it was shown"


class AuditedDataset(BaseModel):
    """The identity and size of the audited dataset."""

    name: str
    kind: str
    manifest_sha256: str
    hash: str
    identities: int
    samples: int


class AuditReport(ReportRecord):
    """The findings of an audit, with the dataset and the settings that they depend on."""

    dataset: AuditedDataset
    settings: dict[str, Any]  # includes the hashes of the real datasets and the models
    leakage: LeakageReport
    identity: IdentityReport
    realism: dict[str, RealismReport]  # by generator
    real: RealismReport | None
    libraries: dict[str, str]

    def list_realism_groups(self) -> list[tuple[str, RealismReport]]:
        """Return the display name and the report of each generator, followed by those of the real prints."""
        groups = [("ingested" if name == "real" else name, group) for name, group in self.realism.items()]
        if self.real:
            groups.append(("real prints", self.real))
        return groups

    def get_flagged_identities(self, categories: list[FindingCategory]) -> set[int]:
        """Return the identities that are flagged in any of `categories`."""
        identities_by_category = {
            "leaks": [leak.identity for leak in self.leakage.flagged],
            "duplicates": [duplicate.identity for duplicate in self.identity.duplicates],
            "mismatched": self.identity.mismatched,
        }
        return {identity for category in categories for identity in identities_by_category[category]}

    def is_leak_free_after_removal(self, categories: list[FindingCategory]) -> bool:
        """Return whether the search is sound and no leak remains after removing the fingers in `categories`."""
        return self.leakage.sound and ("leaks" in categories or not self.leakage.flagged)

    def require_pass(self, report_location: object) -> None:
        """Enforce the leakage verdict.

        Args:
            report_location: The report's directory, for the error message.

        Raises:
            FactoryError: The verdict is `fail` or `inconclusive`.
        """
        leakage = self.leakage
        if leakage.verdict == "inconclusive":
            raise FactoryError(f"the audit of {self.dataset.name} is inconclusive. {' '.join(leakage.reasons)}")
        if leakage.verdict == "fail":
            if leakage.sound:
                advice = "Share only a copy without them, which `audit --clean` writes"
            else:
                advice = f"There may be more, so no copy can be called clean. {' '.join(leakage.reasons[1:])}"
            raise FactoryError(
                f"{format_count(len(leakage.flagged), 'finger')} of {self.dataset.name} matched real prints: "
                f"see {report_location}/{self.KEY}. {advice}"
            )

    def format_summary(self) -> str:
        """Return the text for standard output."""
        leakage = self.leakage
        identity = self.identity
        lines = [f"Leakage: {leakage.verdict}. {' '.join(leakage.reasons)}"]
        if nbis_verification := leakage.format_nbis_verification():
            lines.append(nbis_verification)
        lines.append(f"Controls: {leakage.controls.caught:,} of {leakage.controls.planted:,} caught")
        if fault_summary := leakage.real_faults.format_summary():
            lines.append(f"Faults of the real prints: {fault_summary}")
        lines.append(
            f"Identity: {len(identity.duplicates):,} duplicated and {len(identity.mismatched):,} mismatched, "
            f"of {identity.fingers:,} fingers"
        )
        lines += [f"Realism of {name}: {group.verdict}" for name, group in self.realism.items() if group.verdict]
        quality_means = [(name, group.measures["nfiq2"].mean) for name, group in self.list_realism_groups()]
        quality_text = ", ".join(f"{mean:.0f} for {name}" for name, mean in quality_means if mean)
        lines.append(f"Mean NFIQ2: {quality_text or 'not measurable'}")
        return "\n".join(lines)
