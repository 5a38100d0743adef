"""A stage's key identifies its result: it hashes the stage's settings and the content of its inputs."""

import hashlib
from pathlib import Path
from typing import Any, Literal

from fpfactory.config.recipes import ArtifactKind
from fpfactory.dataset.dataset import Dataset
from fpfactory.evaluation.score_files import is_score_file
from fpfactory.ingest.source import read_listing
from fpfactory.matching.backend import is_recognizer_model
from fpfactory.matching.onnx_model import read_onnx_model
from fpfactory.pipeline.stages import PipelineStage
from fpfactory.registry.catalog import open_model
from fpfactory.storage import fetch_file
from fpfactory.storage.records import hash_json

_KEY_LENGTH = 10  # hexadecimal digits
# Recipe keys that do not affect a result.
_UNHASHED_RECIPE_KEYS = {"out", "workers", "gpus", "ray", "checkpoint_every", "loaders", "cache", "cache_gb"}
_BUILT_IN_MODELS = {("procedural", "generator"), ("nbis", "recognizer")}


def _get_file_signature(path: Path) -> tuple[int, int] | Literal[False]:
    """Return the size and modification time of `path`, or False if it does not exist."""
    return path.exists() and (path.stat().st_size, path.stat().st_mtime_ns)


def _hash_source_files(source: str, name_pattern: str | None) -> str:
    """Hash the labels, sizes and modification times of the images in `source`, as a proxy for their content.

    If only a modification time changes, only the stage that reads the files runs again.
    """
    listing = read_listing(source, name_pattern)
    return hash_json(
        [
            ((*entry[:6], *entry.extra_labels), _get_file_signature(listing.root / entry.file))
            for entry in listing.entries
        ]
    )


def compute_input_signature(stage: PipelineStage, location: str, artifact_kind: ArtifactKind) -> Any:
    """Identify the content of one input of a stage.

    Args:
        stage: The stage that reads the input.
        location: The input's path, URI or built-in name.
        artifact_kind: The kind of artifact that is expected at `location`.

    Returns:
        A JSON value that changes when the content changes.

    Raises:
        FactoryError: `location` holds no artifact of that kind.
    """
    if (location, artifact_kind) in _BUILT_IN_MODELS:
        return location
    if artifact_kind == "files":
        return _hash_source_files(location, getattr(stage.recipe, "names", None))
    if artifact_kind == "dataset":
        return Dataset(location).hash
    if artifact_kind == "recognizer" and is_score_file(location):
        with fetch_file(location) as path:
            return hashlib.sha256(path.read_bytes()).hexdigest()
    if artifact_kind == "recognizer" and not is_recognizer_model(location):
        return read_onnx_model(location).hash
    model = open_model(location, artifact_kind)
    return model.name, model.hash  # a dataset's samples carry their generator's name


def compute_stage_key(stage: PipelineStage) -> str:
    """Return the key of `stage`, whose `$name` references must already be resolved to locations."""
    recipe_without_locations = stage.map_input_locations(lambda _: "").recipe
    settings = recipe_without_locations.model_dump(mode="json", exclude_defaults=True, exclude=_UNHASHED_RECIPE_KEYS)
    input_signatures = [
        (recipe_key, compute_input_signature(stage, location, artifact_kind))
        for recipe_key, location, artifact_kind in stage.list_inputs()
    ]
    return hash_json([stage.job_name, settings, input_signatures])[:_KEY_LENGTH] + stage.hooks.KEY_SUFFIX
