"""The `verify` command: checks a dataset against its manifest, and optionally regenerates the damaged shards."""

import functools
from typing import Annotated, NamedTuple

from fpfactory.audit.report import AuditReport
from fpfactory.cluster.data import run_tasks
from fpfactory.cluster.session import connect_cluster
from fpfactory.config.recipes import ComputeConfig, FlagOptions
from fpfactory.core.errors import CorruptFileError, FactoryError, MissingFileError
from fpfactory.dataset.build import mark_shards_damaged
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.integrity import find_integrity_faults
from fpfactory.dataset.manifest import Shard, load_latest_manifest
from fpfactory.generation.repair import load_generation_plan, regenerate_missing_shards
from fpfactory.runtime.progress import ProgressLogger, format_count, log
from fpfactory.storage import open_store

_MIN_RAY_BYTE_COUNT = 4 << 30  # hashing less than this takes less time than starting Ray


class VerifyRecipe(ComputeConfig):
    dataset: str
    """The dataset's path or URI."""
    repair: bool = False
    """Regenerate the damaged files."""
    audit: Annotated[str | None, FlagOptions("DIRECTORY")] = None
    """Also check that this audit describes the current dataset, and that it passed."""


class VerificationResult(NamedTuple):
    """An intact dataset, with its audit's report if the recipe names one."""

    dataset: Dataset
    audit_report: AuditReport | None

    def format_summary(self) -> str:
        """Return the text for standard output."""
        lines = [f"{self.dataset.format_summary()}, all intact"]
        if self.audit_report:
            lines.append(self.audit_report.format_summary())
        return "\n".join(lines)


class _ShardChecker(NamedTuple):
    """A worker that returns a shard's number, and a description of its fault or None."""

    dataset: Dataset

    def __call__(self, shard: Shard) -> tuple[int, str | None]:
        try:
            self.dataset.open_shard(shard).close()
            identities = self.dataset.read_index(shard)["identity"]
        except (MissingFileError, CorruptFileError) as error:
            return shard.number, str(error)
        index_counts = (len(identities), len(identities.unique()), identities[0].as_py())
        if index_counts != (shard.nsamples, shard.identities, shard.first_identity):
            return shard.number, f"{self.dataset.store}/{shard.url} has other counts than the manifest"
        return shard.number, None


def _find_damaged_shards(dataset: Dataset, shards: list[Shard], compute: ComputeConfig) -> dict[int, str]:
    """Log and return the fault of each damaged shard among `shards`, by shard number."""
    is_small_job = not compute.workers and sum(shard.filesize for shard in shards) < _MIN_RAY_BYTE_COUNT
    cpu_compute = ComputeConfig(workers=compute.workers, gpus=0, ray=compute.ray and not is_small_job)
    progress = ProgressLogger(len(shards), "shards checked")
    faults: dict[int, str] = {}
    with connect_cluster(cpu_compute, [dataset.store]) as cluster:
        for shard_number, fault in run_tasks(cluster, functools.partial(_ShardChecker, dataset), shards):
            if fault:
                faults[shard_number] = fault
            progress.advance(1)
    for _, fault in sorted(faults.items()):
        log.info(fault)
    return faults


def _repair_shards(dataset: Dataset, faults: dict[int, str], compute: ComputeConfig) -> Dataset:
    """Regenerate the shards in `faults`, verify them, and return the dataset with its new manifest."""
    job_name = dataset.manifest.recipe["job"]
    if job_name != "generate":
        mark_shards_damaged(dataset.store, faults)
        raise FactoryError(
            f"only the source can restore these shards: run the same `{job_name}` again, and it remakes them"
        )
    plan = load_generation_plan(dataset)
    mark_shards_damaged(dataset.store, faults)
    repaired_dataset = regenerate_missing_shards(dataset, plan, compute)
    manifest = repaired_dataset.manifest
    if _find_damaged_shards(repaired_dataset, [manifest.shardlist[number] for number in faults], compute):
        raise CorruptFileError(f"the repaired shards read back damaged: check the storage behind {dataset.store}")
    log.info(f"Repaired {format_count(len(faults), 'shard')}; the manifest is at revision {manifest.revision}")
    return repaired_dataset


def _ensure_integrity(recipe: VerifyRecipe) -> Dataset:
    """Return the intact dataset. A fault is repaired if `recipe.repair` is set, and otherwise raises an error."""
    store = open_store(recipe.dataset)
    dataset = Dataset(store, load_latest_manifest(store))
    for key, repair_file in find_integrity_faults(dataset):
        if not recipe.repair:
            raise CorruptFileError(f"{store}/{key} is missing, altered or out of date: add --repair")
        repair_file()
        log.info(f"Restored {key}")
    shards = dataset.manifest.shardlist
    if faults := _find_damaged_shards(dataset, shards, recipe):
        if not recipe.repair:
            raise CorruptFileError(f"{len(faults):,} of {len(shards):,} shards are damaged: add --repair")
        return _repair_shards(dataset, faults, recipe)
    if recipe.repair:
        for key in store.list_file_sizes("damaged"):  # stale markers of `mark_shards_damaged`
            store.delete_file(key)
    return dataset


def verify_dataset(recipe: VerifyRecipe) -> VerificationResult:
    """Check every file of a dataset against its manifest.

    Args:
        recipe: The dataset, whether to repair it, and optionally its audit.

    Returns:
        The intact dataset, and the audit's report. `require_audit_pass` enforces that report's verdict.

    Raises:
        CorruptFileError: A file is damaged, and `recipe.repair` is not set or the repair failed.
        FactoryError: Only another command can restore the damaged shards, or the audit is no longer valid.
    """
    dataset = _ensure_integrity(recipe)
    if not recipe.audit:
        return VerificationResult(dataset, None)
    from fpfactory.audit.job import load_current_audit_report

    return VerificationResult(dataset, load_current_audit_report(dataset, recipe.audit))


def require_audit_pass(recipe: VerifyRecipe, result: VerificationResult) -> None:
    """Raise `FactoryError` if `result` has an audit report whose verdict is not a pass."""
    if result.audit_report:
        result.audit_report.require_pass(recipe.audit)
