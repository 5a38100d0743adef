"""The recipe of a pipeline."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field

from fpfactory.config.recipe_files import parse_yaml
from fpfactory.config.recipes import ConfigModel, FlagOptions, OneOrMany, OutputRecipe, merge_overrides
from fpfactory.core.errors import FactoryError, format_name_suggestion

PipelineIdentifier = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,59}$")]


class StageSettings(ConfigModel):
    """A job's name and any keys of its recipe except `out`. `$name` is an input, or an earlier stage's result."""

    model_config = ConfigDict(extra="allow")
    job: str
    recipe: Path | None = None
    """A file of the job's settings. The pipeline's `defaults` and the stage's keys override it."""


class PipelineRecipe(OutputRecipe):
    """A sequence of named stages, each of which runs one job."""

    inputs: Annotated[dict[PipelineIdentifier, str | None], FlagOptions(hidden=True)] = {}
    """Paths and URIs by name. `--input` must supply those that have no value."""
    defaults: Annotated[dict[str, dict[str, Any]], FlagOptions(hidden=True)] = {}
    """Settings for all the stages of a job, by the job's name."""
    stages: Annotated[dict[PipelineIdentifier, StageSettings], FlagOptions(hidden=True)] = Field(
        min_length=1, max_length=500
    )
    """The stages by name, in the order in which they run."""
    given: Annotated[OneOrMany[str], FlagOptions("NAME=PATH", repeated_flag="--input", default_text="none")] = []
    """Set one of the recipe's inputs."""
    only: Annotated[OneOrMany[str], FlagOptions("NAME", repeated_flag="--stage", default_text="all")] = []
    """Run only this stage and its dependencies."""
    changes: Annotated[OneOrMany[str], FlagOptions("NAME.KEY=VALUE", repeated_flag="--set", default_text="none")] = []
    """Override a key of one stage, or of all the stages of a job, as in train-generator.steps=10."""

    def parse_stage_overrides(self, stage_name: str) -> dict[str, Any]:
        """Parse the `--set` flags that apply to one stage.

        Args:
            stage_name: A key of `stages`.

        Returns:
            The nested recipe values. A later flag overrides an earlier one.

        Raises:
            FactoryError: A flag is malformed, or names neither a stage nor a stage's job.
        """
        valid_targets = dict.fromkeys([*self.stages, *(settings.job for settings in self.stages.values())])
        overrides: dict[str, Any] = {}
        for assignment in self.changes:
            path, separator, value_text = assignment.partition("=")
            target, *keys = path.split(".")
            if not (separator and keys):
                raise FactoryError(
                    f"--set {assignment} is malformed: give NAME.KEY=VALUE, where NAME is a stage or a job"
                )
            if target not in valid_targets:
                suggestion = format_name_suggestion(target, valid_targets)
                raise FactoryError(f"--set names '{target}', which is no stage or job of this recipe: {suggestion}")
            if target in (stage_name, self.stages[stage_name].job):
                value = parse_yaml(value_text, f"--set {path}")
                for key in reversed(keys):
                    value = {key.replace("-", "_"): value}
                overrides = merge_overrides(overrides, value)
        return overrides

    def resolve_inputs(self) -> Self:
        """Apply the `--input` flags.

        Returns:
            A copy in which every entry of `inputs` has a location.

        Raises:
            FactoryError: A flag is malformed or names an unknown input, or an input has no location.
        """
        inputs = dict(self.inputs)
        for assignment in self.given:
            name, _, location = assignment.partition("=")
            if name not in inputs or not location:
                hint = f"NAME is one of: {', '.join(inputs)}" if inputs else "this recipe has no inputs"
                raise FactoryError(f"--input {name} is invalid: give NAME=PATH; {hint}")
            inputs[name] = location
        for name in inputs:
            if not inputs[name]:
                raise FactoryError(f"the recipe needs its input '{name}': give --input {name}=PATH")
        return self.model_copy(update={"inputs": inputs})
