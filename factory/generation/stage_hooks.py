"""Pipeline hooks for the commands whose recipes list generators with shares."""

from typing import Any

from fpfactory.config.stage_interface import StageHooks
from fpfactory.generation.recipe import GeneratorShare


class GeneratorShareStageHooks(StageHooks):
    """Reads and replaces the model location inside a `GeneratorShare`."""

    def get_input_location(self, value: Any) -> str:
        return value.model if isinstance(value, GeneratorShare) else value

    def replace_input_location(self, value: Any, location: str) -> Any:
        return value.model_copy(update={"model": location}) if isinstance(value, GeneratorShare) else location
