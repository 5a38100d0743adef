"""The `unpack` command."""

import csv
import io
import json
import tempfile
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, TYPE_CHECKING, Any, Literal

from pydantic import Field

from fpfactory.config.recipes import ArtifactKind, OutputRecipe
from fpfactory.core.errors import FactoryError
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.manifest import Manifest, get_sample_origin
from fpfactory.dataset.sample import IMAGE_MEMBER, Sample
from fpfactory.export.encoders import DEFAULT_EXPORT_FORMAT, EXPORT_FORMATS
from fpfactory.runtime.progress import FileOutputResult, ProgressLogger
from fpfactory.storage import Store, open_output_store
from fpfactory.storage.outputs import UNPACK_LABELS, OutputConflictError, OutputFiles, mark_complete, mark_incomplete
from fpfactory.storage.records import RecipeLock

_LEADING_COLUMNS = ("path", "subject", "finger", "sensor", "dpi", "pattern", "skin", "kind")
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_WRITER_THREAD_COUNT = 8
_MAX_PENDING_WRITE_COUNT = 256
_FORMAT_HELP = "; ".join(f"`{name}` writes {entry.description}" for name, entry in EXPORT_FORMATS.items()) + "."

if TYPE_CHECKING:  # a type checker cannot evaluate a computed Literal
    ExportFormatName = str
else:
    ExportFormatName = Literal[*EXPORT_FORMATS]


class UnpackRecipe(OutputRecipe):
    dataset: str
    """The dataset's path or URI."""
    format: ExportFormatName = Field(DEFAULT_EXPORT_FORMAT, description=_FORMAT_HELP)

    INPUT_ARTIFACTS = {"dataset": "dataset"}

    def get_output_artifacts(self) -> dict[str, ArtifactKind]:
        return {"": "files"}


class _MissingFileWriter:
    """Writes, on the threads of `executor`, the files that `store` does not have yet."""

    def __init__(self, store: Store, executor: ThreadPoolExecutor) -> None:
        self._store = store
        self._executor = executor
        self._existing_sizes = store.list_file_sizes()
        self._pending_writes = deque[Future[None]]()
        self._is_marked_incomplete = False

    def submit_files(self, contents: dict[str, bytes]) -> None:
        """Queue `contents` by key, and block while the queue is too long."""
        for key, content in contents.items():
            if key not in self._existing_sizes:
                if not self._is_marked_incomplete:  # a rerun that adds nothing leaves a complete directory complete
                    mark_incomplete(self._store)
                    self._is_marked_incomplete = True
                self._pending_writes.append(self._executor.submit(self._store.write, key, content))
            elif self._existing_sizes[key] != len(content):  # writes are atomic, so this is not a partial file
                raise OutputConflictError.for_key(self._store, key)
        self.wait_for_writes(_MAX_PENDING_WRITE_COUNT)

    def wait_for_writes(self, max_pending_count: int = 0) -> None:
        while len(self._pending_writes) > max_pending_count:
            self._pending_writes.popleft().result()


def _format_cell(value: Any) -> str:
    """Format a CSV cell. Text that a spreadsheet would run as a formula gets an apostrophe, which `ingest` removes."""
    if not isinstance(value, str):
        return json.dumps(value)
    return f"'{value}" if value.startswith(_FORMULA_PREFIXES) else value


def _build_label_row(sample: Sample, path: str, manifest: Manifest) -> dict[str, str]:
    """Return the sample's row of labels.csv. A synthetic finger without a subject gets a subject of its own."""
    labels = sample.labels
    derived_labels = {
        "subject": labels.get("subject") or f"s{sample.identity:08d}",
        "finger": labels.get("finger") or "1",
        "path": path,
        "key": sample.key,
        "dpi": manifest.dpi,
        "origin": get_sample_origin(labels, manifest),
    }
    return {name: _format_cell(value) for name, value in (labels | derived_labels).items()}


def _collect_truth_files(sample: Sample, stem: str) -> dict[str, bytes]:
    """Return every member of `sample` except its image, by output key."""
    if any("/" in name for name in sample.contents):
        raise FactoryError(f"a member of the sample {sample.key} has a slash in its name: rename it")
    return {f"truth/{stem}.{name}": content for name, content in sample.contents.items() if name != IMAGE_MEMBER}


def _write_samples(dataset: Dataset, format_name: str, store: Store, row_spool: IO[str]) -> list[str]:
    """Write each sample's files to `store` and its label row to `row_spool` as a JSON line. Return all column names."""
    manifest = dataset.manifest
    encode_sample = EXPORT_FORMATS[format_name].encode_sample
    columns = dict.fromkeys(_LEADING_COLUMNS)
    with ThreadPoolExecutor(_WRITER_THREAD_COUNT) as executor:
        writer = _MissingFileWriter(store, executor)
        progress = ProgressLogger(manifest.samples, "images")
        for sample in dataset:
            stem = f"finger-{sample.identity:08d}/impression-{sample.labels['impression']:02d}"
            path = f"{stem}.{format_name}"
            writer.submit_files(_collect_truth_files(sample, stem) | {path: encode_sample(sample, manifest)})
            row = _build_label_row(sample, path, manifest)
            columns |= dict.fromkeys(row)
            print(json.dumps(row), file=row_spool)
            progress.advance(1)
        writer.wait_for_writes()
    return list(columns)


def _write_label_table(store: Store, columns: list[str], rows: Iterable[dict[str, str]]) -> None:
    with io.TextIOWrapper(tempfile.TemporaryFile(), "utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writerow({name: _format_cell(name) for name in columns})
        writer.writerows(rows)
        file.flush()
        OutputFiles(store).write({UNPACK_LABELS: file.buffer})


def unpack_dataset(recipe: UnpackRecipe) -> FileOutputResult:
    """Write a dataset as plain files. A rerun writes only the missing ones.

    Each finger gets a directory of images or templates, and one under truth/ for its other members. The last file is
    labels.csv, which `ingest` reads.

    Args:
        recipe: the dataset, the format and the output location.

    Returns:
        The output location and the sample count.

    Raises:
        FactoryError: the format cannot represent the dataset, or the output location holds conflicting files.
    """
    dataset = Dataset(recipe.dataset)
    store = open_output_store(recipe.out)
    manifest = dataset.manifest
    export_format = EXPORT_FORMATS[recipe.format]
    if export_format.is_template and not manifest.truth:
        raise FactoryError(f"{dataset.store} has no true minutiae to write: generate it with --truth")
    export_format.check_manifest(manifest)

    settings = {} if recipe.format == DEFAULT_EXPORT_FORMAT else {"format": recipe.format}  # as in stored locks
    settings |= export_format.get_lock_settings(manifest)
    RecipeLock.from_recipe({"job": "unpack", "parent": manifest.recipe_hash, **settings}).acquire(store)
    OutputFiles(store, owns_unrecorded=True).check(UNPACK_LABELS)  # the final write checks a file without a checksum

    with tempfile.TemporaryFile("w+") as row_spool:  # the columns are known only after the last sample
        columns = _write_samples(dataset, recipe.format, store, row_spool)
        row_spool.seek(0)
        _write_label_table(store, columns, map(json.loads, row_spool))
    mark_complete(store)
    noun = "templates" if export_format.is_template else "images"
    return FileOutputResult(str(store), f"{manifest.samples:,} {noun}")
