"""`enhance` for a directory of images: it writes PNGs with the same relative paths and sizes."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fpfactory.cluster.data import run_tasks
from fpfactory.cluster.session import connect_cluster
from fpfactory.core.errors import FactoryError
from fpfactory.enhancement.recipe import EnhanceRecipe
from fpfactory.formats import png
from fpfactory.imaging.decoding import UnusableImageError, decode_image
from fpfactory.imaging.image_files import is_small_workload, list_images
from fpfactory.imaging.resampling import check_scaled_size
from fpfactory.imaging.resolution import Resolution, log_resolution_warnings, resolve_dpi
from fpfactory.imaging.types import Uint8Image
from fpfactory.registry.catalog import StoredModel
from fpfactory.runtime.progress import FileOutputResult, ProgressLogger, format_count, log
from fpfactory.storage import Store
from fpfactory.storage.outputs import mark_complete, mark_incomplete
from fpfactory.storage.records import RecipeLock

MAX_IN_PROCESS_IMAGE_COUNT = 300  # these take less time to enhance than Ray takes to start
_FILES_PER_TASK = 16


class _EnhancedDirectoryLock(RecipeLock):
    KEY = ".fpfactory.json"


class _FileEnhancementResult(NamedTuple):
    file: PurePosixPath
    error: str | None = None
    is_blank: bool = False
    resolution: Resolution | None = None


class _FileEnhancementWorker:
    def __init__(self, root: Path, output_store: Store, model: StoredModel, dpi: float | None, device: str) -> None:
        from fpfactory.enhancement.enhancer import Enhancer  # imports torch, which the driver does not need

        self._root = root
        self._output_store = output_store
        self._dpi = dpi
        self._enhancer = Enhancer(model.load_network(), device)

    def __call__(self, files: Sequence[PurePosixPath]) -> list[_FileEnhancementResult]:
        from fpfactory.enhancement.enhancer import is_blank

        results: list[_FileEnhancementResult] = []
        for (file, resolution), enhanced, dpi in self._enhancer.enhance_images(self._read_images(files, results)):
            self._output_store.write(str(file.with_suffix(".png")), png.encode_png(enhanced, dpi))
            results.append(_FileEnhancementResult(file, is_blank=is_blank(enhanced), resolution=resolution))
        return results

    def _read_images(
        self, files: Sequence[PurePosixPath], results: list[_FileEnhancementResult]
    ) -> Iterator[tuple[tuple[PurePosixPath, Resolution], Uint8Image, float]]:
        """Yield each usable file as an input of `enhance_images`, and append the others' errors to `results`."""
        for file in files:
            try:
                pixels, tagged_dpi = decode_image(self._root / file)
                resolution = resolve_dpi(pixels, self._dpi, tagged_dpi)
                check_scaled_size(pixels, resolution.dpi)
            except UnusableImageError as error:
                results.append(_FileEnhancementResult(file, error=f"{file}: {error}"))
            else:
                yield (file, resolution), pixels, resolution.dpi


def _check_distinct_outputs(files: list[PurePosixPath]) -> None:
    sources_by_output: dict[PurePosixPath, PurePosixPath] = {}
    for file in files:
        output_file = file.with_suffix(".png")
        first_source = sources_by_output.setdefault(output_file, file)
        if first_source != file:
            raise FactoryError(f"{first_source} and {file} would both become {output_file}: rename one")


def _report_results(results: list[_FileEnhancementResult], output_store: Store) -> FileOutputResult:
    """Log the warnings and errors in `results`, and raise if any file failed."""
    log_resolution_warnings({str(result.file): result.resolution for result in results if result.resolution})
    blank_files = sorted(result.file for result in results if result.is_blank)
    for file in blank_files:
        log.info(f"No ridges found: {file}")
    errors = sorted(result.error for result in results if result.error)
    for error in errors[1:]:
        log.info(f"Not enhanced: {error}")
    if errors:
        raise FactoryError(f"{len(errors):,} of {len(results):,} images were not enhanced, first {errors[0]}")
    summary = format_count(len(results), "image")
    if blank_files:
        summary += f", with no ridges found in {len(blank_files):,}"
    return FileOutputResult(str(output_store), summary)


def enhance_directory(root: Path, output_store: Store, model: StoredModel, recipe: EnhanceRecipe) -> FileOutputResult:
    """Enhance every image under `root`.

    Args:
        root: a local directory.
        output_store: where the PNGs go. It must be empty or hold the output of the same job.
        model: the enhancer.
        recipe: the resolution and the compute resources.

    Returns:
        The output's location and a summary.

    Raises:
        FactoryError: if two files would have the same output path, or if an image is unusable. The usable images
            are still written in the second case.
    """
    files, skipped_files = list_images(root)
    _check_distinct_outputs(files)
    lock = _EnhancedDirectoryLock.from_recipe(
        {"job": "enhance", "source": str(root), "enhancer": model.hash, "dpi": recipe.dpi}
    )
    lock.check_store(output_store)
    if skipped_files:
        log.info(f"Skipping {len(skipped_files):,} files that are not images, such as {min(skipped_files)}")
    tasks = list(itertools.batched(files, _FILES_PER_TASK, strict=False))
    progress = ProgressLogger(len(files), "images")
    results: list[_FileEnhancementResult] = []
    is_small_job = is_small_workload(root, files, MAX_IN_PROCESS_IMAGE_COUNT)
    with connect_cluster(recipe, is_small_job=is_small_job, pin_to_driver=True) as cluster:
        lock.acquire(output_store)
        mark_incomplete(output_store)
        create_worker = functools.partial(_FileEnhancementWorker, root, output_store, model, recipe.dpi, cluster.device)
        for task_results in run_tasks(cluster, create_worker, tasks):
            results += task_results
            progress.advance(len(task_results))
    mark_complete(output_store)
    return _report_results(results, output_store)
