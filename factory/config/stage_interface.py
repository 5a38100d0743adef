"""The interface between `pipeline/` and the commands that it runs as stages."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

from pydantic import BaseModel


class TrainingSummary(BaseModel):
    """The training data and duration of a recognizer."""

    data: str
    identities: int
    steps: int
    fine_tuned: bool


class StageEvaluation(NamedTuple):
    """The error rates that a stage measured."""

    model_location: str
    dataset_location: str
    report: Any  # an `EvaluationReport`, which is defined in a higher layer


class StageHooks:
    """Customizes how a command runs as a pipeline stage. The defaults suit most commands.

    A command's recipe declares its inputs and outputs, with `INPUT_ARTIFACTS` and `get_output_artifacts`. The hooks
    that take a `recipe` after `assign_output` find the stage's directory in `recipe.out`.
    """

    KEY_SUFFIX: ClassVar[str] = ""  # appended to the stage key; changing it invalidates finished stages
    PAGE_KEY: ClassVar[str] = ""  # the file in the stage's directory to which the pipeline's page links
    PRINTS_SUMMARY: ClassVar[bool] = False  # whether the stage's summary also goes to standard output

    def resolve_settings(self, stage_name: str, settings: dict[str, Any]) -> dict[str, Any]:
        """Convert a stage's settings to the keys of the command's recipe.

        Args:
            stage_name: The stage's name, for error messages.
            settings: The stage's keys, merged with the pipeline's defaults and overrides.

        Returns:
            The values with which to validate the recipe.

        Raises:
            FactoryError: A setting is invalid in a stage.
        """
        return settings

    def get_input_location(self, value: Any) -> str:
        """Return the path, URI or reference in `value`, which is one value of a key in `INPUT_ARTIFACTS`."""
        return value

    def replace_input_location(self, value: Any, location: str) -> Any:
        """Return a copy of `value` for which `get_input_location` gives `location`."""
        return location

    def assign_output(self, recipe: Any, directory_uri: str) -> None:
        """Point the outputs of `recipe` at the stage's directory. Modifies `recipe` in place."""
        recipe.out = directory_uri

    def check_result(self, recipe: Any, result: Any) -> None:
        """Check that later stages may run.

        Args:
            recipe: The stage's recipe.
            result: The return value of the command's job.

        Raises:
            FactoryError: The pipeline must stop at this stage.
        """

    def summarize_result(self, recipe: Any) -> list[str] | None:
        """Return the report lines of a finished stage, or None to describe each of its output artifacts."""
        return None

    def describe_training(self, recipe: Any) -> TrainingSummary | None:
        """Return how a finished stage trained its recognizer, or None if it trained none."""
        return None

    def load_evaluation(self, recipe: Any) -> StageEvaluation | None:
        """Return the error rates that a finished stage measured, or None if it measured none."""
        return None


class StageCommand(Protocol):
    """The operations that a pipeline requires of a command."""

    def load_recipe_class(self) -> Any:
        """Import and return the command's recipe class."""

    def load_stage_hooks(self) -> StageHooks | None:
        """Return the command's hooks, or None if it cannot be a stage."""

    def run(self, recipe: Any) -> Any:
        """Run the command's job on `recipe` and return its result."""


CommandRegistry = Mapping[str, StageCommand]
