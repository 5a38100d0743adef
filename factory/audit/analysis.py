"""Runs the measurements of an audit in order: realism, calibration, the scan, leakage and identity."""

from typing import NamedTuple

from fpfactory.audit.calibration import VERIFIER_PROFILES, VerifierName
from fpfactory.audit.features import AuditFeatureExtractor
from fpfactory.audit.gallery import enroll_real_prints
from fpfactory.audit.identity import evaluate_identities
from fpfactory.audit.leakage import count_missing_real_prints, evaluate_leakage
from fpfactory.audit.mislabels import CalibrationResult, calibrate_verifier
from fpfactory.audit.nbis_verification import list_leaks
from fpfactory.audit.positive_controls import evaluate_positive_controls, run_probe_searches
from fpfactory.audit.realism import measure_realism, sample_fingers
from fpfactory.audit.recipe import AuditRecipe
from fpfactory.audit.report import IdentityReport, LeakageReport, RealismReport, RealPrintFaultCounts
from fpfactory.audit.scan import ScanContext, scan_shards
from fpfactory.cluster.session import Cluster
from fpfactory.dataset.dataset import Dataset
from fpfactory.storage import Store

MAX_AUDIT_FINGER_COUNT = 10_000_000
_DEFAULT_SAME_FINGER_COSINE = 0.5  # for a dataset whose realism sample has no impostor pairs


class AuditFindings(NamedTuple):
    """The measured fields of an `AuditReport`."""

    leakage: LeakageReport
    identity: IdentityReport
    realism: dict[str, RealismReport]
    real: RealismReport | None


def get_shortlist_size(recipe: AuditRecipe, verifier_name: VerifierName) -> int:
    """Return `recipe.shortlist`, or the verifier's default."""
    return recipe.shortlist or VERIFIER_PROFILES[verifier_name].default_shortlist_size


def _estimate_same_finger_cosine(groups: list[RealismReport]) -> float:
    """Return a cosine twice as far above the impostors' median as their 99th percentile, averaged over `groups`.

    That percentile alone would accept 1% of wrong impressions, and far more if it comes from a few pairs.
    """
    distributions = [group.measures["cosine_impostor"] for group in groups]
    cosines = [
        2 * impostors.percentiles[99] - impostors.percentiles[50] for impostors in distributions if impostors.count
    ]
    return sum(cosines) / len(cosines) if cosines else _DEFAULT_SAME_FINGER_COSINE


def analyze_dataset(
    cluster: Cluster,
    recipe: AuditRecipe,
    dataset: Dataset,
    real_datasets: list[Dataset],
    extractor: AuditFeatureExtractor,
    partial_results_store: Store,
) -> AuditFindings:
    """Measure the realism, leakage and duplicates of a dataset.

    Args:
        cluster: The workers.
        recipe: The audit's settings.
        dataset: The audited dataset.
        real_datasets: The real prints to search for; may be empty.
        extractor: The feature extractor for `dataset`.
        partial_results_store: The directory of per-shard results, from which an interrupted scan resumes.

    Returns:
        The findings.
    """
    verifier_name = extractor.verifier_name
    real_fingers = sample_fingers(real_datasets, recipe.sample, "real").get("real")
    fingers_by_generator = sample_fingers([dataset], recipe.sample)
    realism, real_group = measure_realism(cluster, extractor, fingers_by_generator, real_fingers)

    finger_limit = recipe.fingers or MAX_AUDIT_FINGER_COUNT
    shards = [shard for shard in dataset.manifest.shardlist if shard.first_identity < finger_limit]
    image_count = sum(shard.nsamples for shard in shards)
    gallery = enroll_real_prints(cluster, extractor, real_datasets) if real_datasets else None
    gallery_size = len(gallery or ())
    if image_count * gallery_size <= recipe.budget:
        shortlist_size = gallery_size
    else:
        shortlist_size = min(get_shortlist_size(recipe, verifier_name), gallery_size)

    if gallery:
        probe_results = run_probe_searches(cluster, extractor, gallery, shortlist_size)
        calibration_result = calibrate_verifier(verifier_name, gallery, probe_results)
    else:
        default_calibration = VERIFIER_PROFILES[verifier_name].default_calibration
        calibration_result = CalibrationResult(default_calibration, [], RealPrintFaultCounts())
    calibration = calibration_result.calibration
    evidence_threshold = calibration.compute_threshold(image_count * shortlist_size, recipe.false_alarm)

    scan = ScanContext(
        dataset=dataset,
        feature_extractor=extractor,
        gallery=gallery,
        shortlist_size=shortlist_size,
        calibration=calibration,
        evidence_threshold=evidence_threshold,
        same_finger_cosine=_estimate_same_finger_cosine(list(realism.values())),
        partial_results_store=partial_results_store,
    )
    finger_table = scan_shards(cluster, scan, shards)
    leakage = evaluate_leakage(
        scan,
        finger_table,
        leaks=list_leaks(cluster, scan, finger_table),
        controls=evaluate_positive_controls(calibration_result.probe_results, calibration, evidence_threshold),
        fault_counts=calibration_result.fault_counts,
        image_count=image_count,
        missing_print_count=count_missing_real_prints(dataset, real_datasets),
    )
    identity = evaluate_identities(cluster, scan, finger_table, recipe.false_alarm)
    return AuditFindings(leakage, identity, realism, real_group)
