"""Builds a pipeline's stages, and validates their references to each other before any of them runs."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from fpfactory.config.recipes import ArtifactKind, ComputeConfig, merge_overrides
from fpfactory.config.stage_interface import CommandRegistry, StageCommand, StageHooks
from fpfactory.core.errors import FactoryError, format_name_suggestion
from fpfactory.pipeline.recipe import PipelineRecipe

_OutputsByStage = dict[str, dict[str, ArtifactKind]]  # by stage name, then by subdirectory


class StageInput(NamedTuple):
    """One location that a stage reads."""

    recipe_key: str
    location: str
    artifact_kind: ArtifactKind


class StageReference(NamedTuple):
    """The components of `$name/subdirectory`."""

    name: str  # of a stage or a pipeline input
    subdirectory: str


@dataclass(frozen=True)
class PipelineStage:
    """One command of a pipeline, with its validated recipe.

    Args:
        name: The stage's key in the pipeline's recipe.
        job_name: The command's key in the registry.
        command: The command.
        hooks: The command's pipeline hooks.
        recipe: The command's recipe, in which `$name` refers to the result of an earlier stage.
    """

    name: str
    job_name: str
    command: StageCommand
    hooks: StageHooks
    recipe: Any

    def list_inputs(self) -> list[StageInput]:
        """Return the locations that the stage reads, in the order of the recipe's `INPUT_ARTIFACTS`."""
        inputs = []
        for recipe_key, artifact_kind in self.recipe.INPUT_ARTIFACTS.items():
            setting = getattr(self.recipe, recipe_key)
            values = setting if isinstance(setting, list) else filter(None, [setting])
            inputs += [StageInput(recipe_key, self.hooks.get_input_location(value), artifact_kind) for value in values]
        return inputs

    def get_dependencies(self) -> set[str]:
        """Return the names of the stages whose results this stage reads."""
        return {split_reference(stage_input.location).name for stage_input in self.list_inputs()} - {""}

    def map_input_locations(self, transform: Callable[[str], str]) -> PipelineStage:
        """Return a copy of the stage in which each input location is replaced by `transform(location)`."""

        def transform_value(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(transform_value, value))
            if not value:
                return value
            return self.hooks.replace_input_location(value, transform(self.hooks.get_input_location(value)))

        update = {key: transform_value(getattr(self.recipe, key)) for key in self.recipe.INPUT_ARTIFACTS}
        return replace(self, recipe=self.recipe.model_copy(update=update))


def split_reference(location: str) -> StageReference:
    """Split `$name/subdirectory`. Both components are empty if `location` is a path or URI."""
    if not location.startswith("$"):
        return StageReference("", "")
    name, _, subdirectory = location[1:].partition("/")
    return StageReference(name, subdirectory.rstrip("/"))


@contextlib.contextmanager
def add_stage_context(stage_name: str) -> Iterator[None]:
    """Prefix the message of a `FactoryError` from the block with `stage_name`."""
    try:
        yield
    except FactoryError as error:
        raise FactoryError(f"stage {stage_name}: {error}") from None


def _load_hooks(commands: CommandRegistry, job_name: str) -> StageHooks:
    """Return the hooks of the command `job_name`, or raise `FactoryError` if it cannot be a stage."""
    hooks = commands[job_name].load_stage_hooks() if job_name in commands else None
    if hooks is None:
        valid_names = [name for name, command in commands.items() if command.load_stage_hooks()]
        raise FactoryError(f"unknown job '{job_name}': {format_name_suggestion(job_name, valid_names)}")
    return hooks


def _build_stage(
    pipeline: PipelineRecipe, commands: CommandRegistry, name: str, overrides: dict[str, Any]
) -> PipelineStage:
    """Validate the recipe of the stage `name`, and substitute the pipeline's inputs into it."""
    job_name = pipeline.stages[name].job
    hooks = _load_hooks(commands, job_name)
    stage_settings = pipeline.stages[name].model_dump(exclude={"job"}, exclude_unset=True)
    settings = merge_overrides(pipeline.defaults.get(job_name, {}) | stage_settings, overrides)
    recipe_path = Path(str(settings.pop("recipe"))) if settings.get("recipe") else None
    if "out" in settings:
        raise FactoryError("a stage has no `out`: its result is written under the pipeline's `out`")
    settings = hooks.resolve_settings(name, settings)
    if not {"workers", "gpus"} & set(settings):
        settings = pipeline.model_dump(include=set(ComputeConfig.model_fields)) | settings
    command = commands[job_name]
    recipe = command.load_recipe_class().from_file_and_flags(recipe_path, settings | {"ray": pipeline.ray, "out": ""})

    def substitute_input(location: str) -> str:
        input_name, subdirectory = split_reference(location)
        if input_location := pipeline.inputs.get(input_name):
            return f"{input_location}/{subdirectory}" if subdirectory else input_location
        return location

    return PipelineStage(name, job_name, command, hooks, recipe).map_input_locations(substitute_input)


def _check_references(stage: PipelineStage, earlier_outputs: _OutputsByStage) -> None:
    """Raise `FactoryError` unless each reference in `stage` names an earlier output of the expected kind."""
    for recipe_key, location, expected_kind in stage.list_inputs():
        reference = split_reference(location)
        if not reference.name or earlier_outputs.get(reference.name, {}).get(reference.subdirectory) == expected_kind:
            continue
        alternatives = [
            f"${stage_name}/{subdirectory}".rstrip("/")
            for stage_name, outputs in earlier_outputs.items()
            for subdirectory, artifact_kind in outputs.items()
            if artifact_kind == expected_kind
        ]
        hint = f"Earlier stages make {', '.join(alternatives)}" if alternatives else "Put the stage that makes it first"
        raise FactoryError(
            f"{recipe_key} is {location}, which is no input, and no earlier stage's {expected_kind}. {hint}"
        )


def plan_stages(pipeline: PipelineRecipe, commands: CommandRegistry) -> dict[str, PipelineStage]:
    """Build and validate every stage of a pipeline.

    Args:
        pipeline: A recipe returned by `PipelineRecipe.resolve_inputs`.
        commands: The commands that a stage's `job` may name.

    Returns:
        The stages by name, in execution order.

    Raises:
        FactoryError: A job name, a setting or a reference is invalid.
    """
    for job_name in pipeline.defaults:
        _load_hooks(commands, job_name)
    stages: dict[str, PipelineStage] = {}
    outputs: _OutputsByStage = {}
    for name in pipeline.stages:
        overrides = pipeline.parse_stage_overrides(name)
        with add_stage_context(name):
            if name in pipeline.inputs:
                raise FactoryError("an input has the same name: rename one")
            stages[name] = _build_stage(pipeline, commands, name, overrides)
            _check_references(stages[name], outputs)
        outputs[name] = stages[name].recipe.get_output_artifacts()
    return stages


def collect_required_stages(stages: dict[str, PipelineStage], selected_names: list[str]) -> set[str]:
    """Compute the transitive dependencies of some stages.

    Args:
        stages: All stages, in execution order.
        selected_names: The stages to run.

    Returns:
        `selected_names`, and the names of all stages that they depend on.

    Raises:
        FactoryError: A name in `selected_names` is not in `stages`.
    """
    for name in selected_names:
        if name not in stages:
            raise FactoryError(f"the recipe has no stage '{name}': {format_name_suggestion(name, stages)}")
    required_names = set(selected_names)
    for stage in reversed(stages.values()):
        if stage.name in required_names:
            required_names |= stage.get_dependencies()
    return required_names
