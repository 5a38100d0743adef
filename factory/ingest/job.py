"""`ingest`: inspect every file, check the labels against the prints, then write the usable ones as a dataset."""

import functools
import itertools
import json
from collections import Counter
from collections.abc import Callable

from fpfactory.cluster.session import Cluster, connect_cluster, is_private_ray_implicit
from fpfactory.core.errors import FactoryError
from fpfactory.core.frame import FrameSize
from fpfactory.core.label_names import escape_filename
from fpfactory.dataset.build import DatasetBuilder, compute_default_shard_identities
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.manifest import DatasetDescription
from fpfactory.imaging.cropping import INGEST_DPI
from fpfactory.imaging.image_files import check_output_outside_source, is_small_workload
from fpfactory.ingest.framing import FRAMING_VERSION, PrintFramer, apply_native_frame
from fpfactory.ingest.inspection import FingerImpressions, InspectedPrint, PrintInspector, collect_usable_fingers
from fpfactory.ingest.label_validation import LabelCheckResult, LabelCheckSample, validate_labels
from fpfactory.ingest.listing import SourceListing
from fpfactory.ingest.recipe import IngestRecipe
from fpfactory.ingest.source import read_listing, resolve_local_path
from fpfactory.ingest.split import split_subjects
from fpfactory.registry.lineage import Lineage, SaltedImageHashes
from fpfactory.runtime.progress import format_count, log
from fpfactory.storage import Store, open_output_store, open_store
from fpfactory.storage.records import hash_json

EXCLUDED_FILES_KEY = "left-out.json"
LABEL_WARNINGS_KEY = "doubts.json"
_MAX_IN_PROCESS_FILE_COUNT = 1000  # reading this many files takes less time than starting Ray
_MAX_LOGGED_FILE_COUNT = 20

MessagesByFile = dict[str, str]


def _get_hashed_values(inspected: InspectedPrint) -> list[object]:
    """Return the values of a print that enter the recipe hash.

    Extra labels and a recentred crop are appended only where present, so that other prints keep their stored hashes.
    """
    entry = inspected.entry
    values: list[object] = [entry.file, entry.subject, entry.finger, entry.sensor, inspected.pixel_hash, inspected.dpi]
    values.extend(entry.extra_labels)
    if inspected.crop_position.is_recentered:
        values.append(inspected.crop_position.centre)
    return values


def _create_builder(store: Store, fingers: list[FingerImpressions], frame: FrameSize) -> DatasetBuilder:
    prints = [inspected for finger in fingers for inspected in finger]
    recipe = {
        "job": "ingest",
        "framing_version": FRAMING_VERSION,
        "size": frame.recipe_value,
        "dpi": INGEST_DPI,
        "prints": hash_json(list(map(_get_hashed_values, prints))),
    }
    lineage = Lineage(real=[SaltedImageHashes.from_pixel_hashes(inspected.pixel_hash for inspected in prints)])
    description = DatasetDescription(kind="real", **frame._asdict(), dpi=INGEST_DPI, recipe=recipe, lineage=lineage)
    shard_identity_count = compute_default_shard_identities(len(fingers), len(prints) / len(fingers))
    return DatasetBuilder(store, description, len(fingers), shard_identity_count)


def _write_dataset(
    cluster: Cluster,
    builder: DatasetBuilder,
    fingers: list[FingerImpressions],
    create_framer: Callable[[], PrintFramer],
    reports: dict[str, MessagesByFile],
) -> Dataset:
    """Write `reports`, each under its storage key, and then the missing shards and the manifest."""
    builder.acquire_output()
    for key, messages in reports.items():
        escaped = {escape_filename(file): escape_filename(message) for file, message in messages.items()}
        builder.store.write(key, json.dumps(escaped, indent=1, sort_keys=True).encode())
    builder.write_missing_shards(
        cluster,
        create_framer,
        get_source_argument=lambda identities: {identity: fingers[identity] for identity in identities},
        count_images=lambda identities: sum(len(fingers[identity]) for identity in identities),
    )
    return builder.publish_dataset()


def _log_file_messages(prefix: str, messages: MessagesByFile, report_key: str) -> None:
    for file, message in itertools.islice(sorted(messages.items()), _MAX_LOGGED_FILE_COUNT):
        log.info(escape_filename(f"{prefix} {file}: {message}"))
    if len(messages) > _MAX_LOGGED_FILE_COUNT:
        log.info(f"{prefix} {len(messages):,} files in total; {report_key} in the dataset gives each reason")


def _describe_labels(listing: SourceListing, fingers: list[FingerImpressions]) -> str:
    """Return the layout, the counts and one example of the inferred labels."""
    entries = [inspected.entry for finger in fingers for inspected in finger]
    counts = {
        "subject": len({entry.subject for entry in entries}),
        "finger": len(fingers),
        "sensor": len({entry.sensor for entry in entries}),
        "image": len(entries),
    }
    example = entries[0]
    sensor_text = f", sensor '{example.sensor}'" if example.sensor else ""
    return escape_filename(
        f"{listing.layout_description} ({', '.join(format_count(count, noun) for noun, count in counts.items())}), "
        f"where {example.file} is subject '{example.subject}', finger '{example.finger}'{sensor_text}"
    )


def _check_labels(
    listing: SourceListing, label_description: str, samples: list[LabelCheckSample], is_split: bool
) -> LabelCheckResult:
    """Run the label check and log its warnings. Raise FactoryError if the prints contradict the labels."""
    result = validate_labels(samples, listing.may_repeat_across_sensors)
    if result is None:
        log.info("Skipped the label check: there are too few prints or fingers")
        return LabelCheckResult()
    if result.error_message:
        raise FactoryError(
            f"the prints contradict their labels: {escape_filename(result.error_message)}. "
            f"They were read as {label_description}. "
            f"{listing.fix_hint}. If the labels and the dpi are correct, give --no-check-labels"
        )
    if result.has_cross_sensor_duplicates:
        cause = "some sensors' directories hold the same fingers, which their names do not show"
        if is_split:
            raise FactoryError(f"{cause}, so --split would put a subject in two splits: list the files in a CSV")
        log.warning(f"Warning: {cause}. Each counts as one finger per sensor; a CSV can give them the same labels")
    _log_file_messages("Doubtful, but kept:", result.warnings_by_file, LABEL_WARNINGS_KEY)
    log.info(
        f"Checked the labels of {len(samples):,} prints against their ridges: {len(result.warnings_by_file):,} doubtful"
    )
    return result


def ingest_prints(recipe: IngestRecipe) -> list[Dataset]:
    """Convert a directory of prints, or the files that a CSV lists, to a dataset.

    Args:
        recipe: The source, the output and the options.

    Returns:
        One dataset, or with `recipe.split` one for each split whose share is above 0.

    Raises:
        FactoryError: The source has no usable prints, its labels or dpi are missing, ambiguous or contradicted, a
            split has too few subjects, or the output lies inside the source or holds a different dataset.
    """
    source_path = resolve_local_path(recipe.source)
    output_store = open_output_store(recipe.out)
    if source_path.is_dir():
        check_output_outside_source(open_store(source_path), output_store)
    listing = read_listing(recipe.source, recipe.names)
    listing.entries = [entry._replace(dpi=entry.dpi or recipe.dpi) for entry in listing.entries]
    if listing.entries:  # report a missing dpi before Ray starts
        PrintInspector(listing.root, recipe.size, {}).inspect_print(listing.entries[0])
    runs_in_process = is_private_ray_implicit(recipe) and is_small_workload(
        listing.root, [entry.file for entry in listing.entries], _MAX_IN_PROCESS_FILE_COUNT
    )
    compute_config = recipe.model_copy(update={"gpus": 0, "ray": recipe.ray and not runs_in_process})
    with connect_cluster(compute_config, pin_to_driver=True) as cluster:
        fingers, samples = collect_usable_fingers(cluster, listing, recipe.size)
        _log_file_messages("Left out", listing.excluded_files, EXCLUDED_FILES_KEY)
        if not fingers:
            reason_counts = Counter(listing.excluded_files.values())
            details = "".join(f" (mostly: {reason})" for reason, _ in reason_counts.most_common(1))
            raise FactoryError(f"{source_path} has no usable prints{details}")
        label_description = _describe_labels(listing, fingers)
        log.info(f"Read as {label_description}")
        label_check = LabelCheckResult()
        if recipe.check_labels:
            label_check = _check_labels(listing, label_description, samples, bool(recipe.split))

        frame = apply_native_frame(fingers) if recipe.size == "native" else recipe.size
        splits = {"": fingers}
        if recipe.split:
            splits = split_subjects(fingers, recipe.split, recipe.seed, label_check.duplicate_finger_pairs)
        builders = {
            name: _create_builder(output_store.get_substore(name) if name else output_store, split_fingers, frame)
            for name, split_fingers in splits.items()
        }
        create_framer = functools.partial(PrintFramer, listing.root, frame)
        reports = {EXCLUDED_FILES_KEY: listing.excluded_files}
        if label_check.warnings_by_file:
            reports[LABEL_WARNINGS_KEY] = label_check.warnings_by_file
        return [_write_dataset(cluster, builders[name], splits[name], create_framer, reports) for name in splits]
