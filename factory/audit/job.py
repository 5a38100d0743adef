"""The `audit` command: validates its inputs, runs the analysis, and writes the report and the clean copy."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace

from fpfactory.audit.analysis import MAX_AUDIT_FINGER_COUNT, analyze_dataset, get_shortlist_size
from fpfactory.audit.calibration import VerifierName
from fpfactory.audit.features import AuditFeatureExtractor
from fpfactory.audit.recipe import AuditRecipe
from fpfactory.audit.removal import remove_fingers
from fpfactory.audit.report import AuditedDataset, AuditReport
from fpfactory.audit.scan import PARTIAL_RESULTS_DIRECTORY
from fpfactory.cluster.session import Cluster, connect_cluster, is_private_ray_implicit
from fpfactory.config.recipes import ComputeConfig
from fpfactory.core.errors import FactoryError, import_extra
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.manifest import MANIFEST_KEY
from fpfactory.dataset.models import list_user_model_stores, open_recorded_model
from fpfactory.matching.backend import NBIS_MATCHER_NAME, is_recognizer_model, open_matcher_backend
from fpfactory.registry.catalog import FAST_RECOGNIZER_NAME, StoredModel, open_model
from fpfactory.runtime.process import use_single_blas_thread, use_single_torch_thread
from fpfactory.storage import Store, StoreLocation, open_output_store, open_store
from fpfactory.storage.outputs import OutputFiles
from fpfactory.storage.records import RecipeLock, get_library_versions, hash_json

MAX_REAL_PRINT_COUNT = 100_000
AUDIT_METHOD_VERSION = 3  # increment it when the same inputs give different findings
_MIN_VALID_METHOD_VERSION = 2  # the last version that changed the leakage verdict

# A private Ray instance is faster than threads only with more cores, and at least as many images, as these.
_MAX_THREAD_COUNT = 4
_MIN_RAY_IMAGE_COUNT = 4000
_VERIFIER_BY_BACKBONE: dict[str, VerifierName] = {"steered": "descriptors", "dense": "dense-descriptors"}


def _describe_dataset(dataset: Dataset) -> AuditedDataset:
    return AuditedDataset(
        name=dataset.store.name,
        manifest_sha256=hashlib.sha256(dataset.store.read(MANIFEST_KEY)).hexdigest(),
        hash=dataset.hash,
        **dataset.manifest.model_dump(include={"kind", "identities", "samples"}),
    )


def load_current_audit_report(dataset: Dataset, audit_location: StoreLocation) -> AuditReport:
    """Load an audit's report, and check that it is still valid.

    Args:
        dataset: The dataset that the report must describe.
        audit_location: The audit's output directory.

    Returns:
        The report.

    Raises:
        FactoryError: The report is missing, describes another manifest, or was made by an obsolete method.
    """
    report = AuditReport.load(open_store(audit_location), AuditReport.KEY)
    if report.dataset.manifest_sha256 != _describe_dataset(dataset).manifest_sha256:
        raise FactoryError(
            f"the audit in {audit_location} is void: it describes another dataset, or {dataset.store} has since "
            "grown or changed. Audit it again"
        )
    if report.settings["method_version"] < _MIN_VALID_METHOD_VERSION:
        raise FactoryError(
            f"the audit in {audit_location} is void: an earlier fpfactory made it with a weaker method. "
            "Run the same audit again"
        )
    return report


def _check_inputs(recipe: AuditRecipe, dataset: Dataset, real_datasets: list[Dataset]) -> None:
    import_extra("nbis", "nbis")
    if recipe.recognizer == NBIS_MATCHER_NAME:
        raise FactoryError("NBIS has no embedding to search with: drop --recognizer, and give --judge nbis")
    if min(dataset.manifest.identities, recipe.fingers or MAX_AUDIT_FINGER_COUNT + 1) > MAX_AUDIT_FINGER_COUNT:
        raise FactoryError(
            f"{dataset.store} has over {MAX_AUDIT_FINGER_COUNT:,} fingers: audit a part of it, with --fingers"
        )
    if sum(real_dataset.manifest.samples for real_dataset in real_datasets) > MAX_REAL_PRINT_COUNT:
        raise FactoryError(f"--real holds over {MAX_REAL_PRINT_COUNT:,} prints, more than an audit can search for")
    for real_dataset in real_datasets:
        if real_dataset.manifest.enhancer_hash not in (None, dataset.manifest.enhancer_hash):
            raise FactoryError(
                f"{real_dataset.store} is not enhanced as {dataset.store} is: give --real the raw prints"
            )
    if recipe.clean:
        if recipe.fingers and recipe.fingers < dataset.manifest.identities:
            raise FactoryError("--clean needs a search of every finger: drop --fingers")
        if not real_datasets and "leaks" in recipe.remove:
            raise FactoryError("--clean cannot remove leaks without --real: give that, or --remove duplicates")
        _check_clean_store(open_output_store(recipe.clean), open_store(recipe.out))


def _check_clean_store(clean_store: Store, output_store: Store) -> None:
    """Raise `FactoryError` unless `clean_store` is separate from the report, and is empty or holds a clean copy."""
    stored_lock = RecipeLock.load_if_exists(clean_store, RecipeLock.KEY)
    holds_clean_copy = stored_lock is not None and "removed" in stored_lock.recipe
    if clean_store.uri == output_store.uri or not (clean_store.is_empty() or holds_clean_copy):
        raise FactoryError(f"{clean_store} is in use: give --clean an empty or new directory, other than --out")


def _select_verifier(recipe: AuditRecipe, dataset: Dataset, recognizer: StoredModel | None) -> VerifierName:
    """Return `recipe.judge`, or the default verifier.

    A generator that was trained with the recognizer in its loss may have learnt to evade it, which rules out the
    recognizer's descriptors.
    """
    descriptor_verifier = _VERIFIER_BY_BACKBONE.get(recognizer.card.settings["backbone"]) if recognizer else None
    has_descriptors = descriptor_verifier is not None
    is_in_lineage = recognizer is not None and recognizer.hash in dataset.lineage.models
    can_use_descriptors = has_descriptors and not is_in_lineage
    if recipe.judge == "descriptors" and not can_use_descriptors:
        cause = "a generator behind the dataset was trained with it" if has_descriptors else "it has no descriptors"
        raise FactoryError(f"{recipe.recognizer} cannot be the judge, since {cause}: drop --judge")
    return descriptor_verifier if descriptor_verifier and can_use_descriptors and recipe.judge != "nbis" else "nbis"


def _open_enhancer(dataset: Dataset) -> StoredModel:
    """Open the enhancer that `dataset` was made with, or else the bundled one."""
    if dataset.manifest.enhancer:
        return open_recorded_model(dataset, dataset.manifest.enhancer, "enhancer")
    return open_model("finger-unet", "enhancer")


@contextlib.contextmanager
def _connect_workers(
    recipe: AuditRecipe, stores: list[Store], verifier_name: VerifierName, image_count: int
) -> Iterator[Cluster]:
    """Yield CPU workers, because decoding and comparing take most of the time and need no GPU.

    Each step of the audit starts new workers, so threads replace a private Ray instance unless the job is large.
    """
    core_count = os.process_cpu_count() or 1
    is_small_job = core_count <= _MAX_THREAD_COUNT or image_count < _MIN_RAY_IMAGE_COUNT
    if is_private_ray_implicit(recipe) and verifier_name != "nbis" and is_small_job:
        with (
            connect_cluster(ComputeConfig(gpus=0, ray=False)) as cluster,
            use_single_torch_thread(),
            use_single_blas_thread(),
        ):
            yield replace(cluster, thread_count=min(core_count, _MAX_THREAD_COUNT))
    else:
        with connect_cluster(recipe, stores) as cluster:
            yield cluster.to_cpu_cluster()


def _can_write_clean_copy(recipe: AuditRecipe, report: AuditReport) -> bool:
    """Allow leak removal only after a sound search, since the copy would otherwise be mistaken for leak-free."""
    return report.leakage.sound or "leaks" not in recipe.remove


def _write_report(report: AuditReport, report_files: OutputFiles) -> None:
    """Write report.html and report.json, then delete the partial results, which contain embeddings."""
    from fpfactory.audit.html_report import render_audit_page

    report_files.write({AuditReport.HTML_KEY: render_audit_page(report), AuditReport.KEY: report.encode()})
    for key in report_files.store.list_file_sizes(PARTIAL_RESULTS_DIRECTORY):
        report_files.store.delete_file(key)


def run_audit(recipe: AuditRecipe) -> AuditReport:
    """Audit a dataset, and write the report and any clean copy. A finished audit of the same inputs is reused.

    Args:
        recipe: The datasets, the settings and the output locations.

    Returns:
        The report, whatever its verdict. `AuditReport.require_pass` enforces the verdict.

    Raises:
        FactoryError: An input is invalid, an output location holds other files, or the dataset changed meanwhile.
    """
    dataset = Dataset(recipe.dataset)
    real_datasets = [Dataset(location) for location in recipe.real]
    output_store = open_output_store(recipe.out)
    audited_dataset = _describe_dataset(dataset)
    recognizer = open_model(recipe.recognizer, "recognizer") if is_recognizer_model(recipe.recognizer) else None
    _check_inputs(recipe, dataset, real_datasets)
    enhancer = _open_enhancer(dataset)
    verifier_name = _select_verifier(recipe, dataset, recognizer)
    embedding_model = recognizer or open_matcher_backend(recipe.recognizer)
    overlap_recognizer = open_model(FAST_RECOGNIZER_NAME, "recognizer")
    settings = recipe.get_audit_settings() | {
        "method_version": AUDIT_METHOD_VERSION,
        "judge": verifier_name,
        "shortlist": get_shortlist_size(recipe, verifier_name),
        "real": [real_dataset.hash for real_dataset in real_datasets],
        "recognizer": embedding_model.hash,
        "enhancer": enhancer.hash,
        "verifier": overlap_recognizer.hash,
    }
    lock = RecipeLock.from_recipe({"job": "audit report"})
    lock.check_store(output_store)
    report_files = OutputFiles(output_store, owns_unrecorded=True)
    report_files.check(AuditReport.HTML_KEY, AuditReport.KEY)

    report = AuditReport.load_if_exists(output_store, AuditReport.KEY)
    with contextlib.ExitStack() as stack:  # keeps the cluster connected for `remove_fingers`
        if not (report and report.dataset == audited_dataset and report.settings == settings):
            datasets = [dataset, *real_datasets]
            stores = [
                output_store,
                *(input_dataset.store for input_dataset in datasets),
                *list_user_model_stores([recognizer] if recognizer else []),
            ]
            cluster = stack.enter_context(_connect_workers(recipe, stores, verifier_name, sum(map(len, datasets))))
            lock.acquire(output_store)
            extractor = AuditFeatureExtractor(
                frame=dataset.manifest.frame,
                dpi=dataset.manifest.dpi,
                recognizer=embedding_model,
                verifier_name=verifier_name,
                enhancer=enhancer,
                is_enhanced=bool(dataset.manifest.enhancer),
                device=cluster.device,
                overlap_recognizer=overlap_recognizer,
            )
            scan_key = hash_json([audited_dataset.manifest_sha256, settings])[:16]
            partial_results_store = output_store.get_substore(f"{PARTIAL_RESULTS_DIRECTORY}/{scan_key}")
            findings = analyze_dataset(cluster, recipe, dataset, real_datasets, extractor, partial_results_store)
            report = AuditReport(
                dataset=audited_dataset, settings=settings, libraries=get_library_versions(), **findings._asdict()
            )
        _write_report(report, report_files)
        load_current_audit_report(dataset, output_store)  # raises if the dataset changed during the audit
        if recipe.clean and _can_write_clean_copy(recipe, report):
            flagged_identities = report.get_flagged_identities(recipe.remove)
            remove_fingers(dataset, flagged_identities, open_output_store(recipe.clean), recipe)
    return report


def check_audit_result(recipe: AuditRecipe, report: AuditReport) -> None:
    """Print the outcome of `--clean`, and raise `FactoryError` unless the verdict of `report` is a pass."""
    if recipe.clean and _can_write_clean_copy(recipe, report):
        caveat = "" if report.is_leak_free_after_removal(recipe.remove) else ". It may hold real fingers"
        print(f"{Dataset(recipe.clean).format_summary()}, without the {' and '.join(recipe.remove)}{caveat}")
    elif recipe.clean:
        print(f"Nothing was written to {recipe.clean}, because the search is not sound and may have missed leaks")
    report.require_pass(recipe.out)
