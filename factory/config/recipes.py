"""Base classes of recipes. Flags override a YAML file, which overrides the defaults in code."""

import re
import typing
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from fpfactory.config.recipe_files import read_recipe
from fpfactory.core.errors import FactoryError, format_name_suggestion

_MAX_INTEGER_DIGITS = 30

ArtifactKind = Literal["generator", "recognizer", "enhancer", "dataset", "files"]
T = TypeVar("T")


@dataclass(frozen=True)
class FlagOptions:
    """Command-line properties of a recipe field that do not follow from its name and type.

    Args:
        metavar: The placeholder for the value in the help.
        repeated_flag: The name of the flag, if it is repeated once per list item.
        implicit_value: The value of the flag when it has no argument.
        default_text: The default, as the help shows it.
        hidden: Whether the field has no flag, so that only a recipe file can set it.
    """

    metavar: str | None = None
    repeated_flag: str | None = None
    implicit_value: str | None = None
    default_text: str | None = None
    hidden: bool = False


class _ListOrItemSchema:
    """Makes the JSON Schema of a list also accept a single item."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        list_schema = handler(schema)
        return {"anyOf": [list_schema, list_schema["items"]]}


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


OneOrMany = Annotated[list[T], BeforeValidator(_to_list), _ListOrItemSchema()]
"""A list field that also accepts a single item."""


def _collect_leaf_types(annotation: Any) -> set[Any]:
    """Return the types, except None, that `annotation` allows for a value or for the items of a list."""
    origin = typing.get_origin(annotation)
    type_arguments = typing.get_args(annotation)
    if origin is Literal:
        return set(map(type, type_arguments))
    if origin is None:
        return {annotation} - {type(None)}
    return set().union(*map(_collect_leaf_types, type_arguments[:1] if origin is Annotated else type_arguments))


def _parse_integer(text: str) -> int | str:
    """Parse `text` in base 10. Return it unchanged if it is not an integer, so that pydantic reports the error."""
    if re.fullmatch(r"\s*[1-9]\d{0,2}([.,]\d{3})+\s*", text):
        raise ValueError(f"write an integer without separators, such as {re.sub(r'[.,\s]', '', text)}")
    try:
        number = Decimal(text)
        is_integer = number.is_finite() and number.adjusted() < _MAX_INTEGER_DIGITS and number % 1 == 0
    except InvalidOperation:
        return text
    return int(number) if is_integer else text


def _convert_scalar(value: Any, leaf_types: set[Any]) -> Any:
    if isinstance(value, bool) and leaf_types <= {int, float}:
        raise ValueError("give a number")
    if isinstance(value, Path) and str in leaf_types:
        return str(value)
    return _parse_integer(value) if isinstance(value, str) and leaf_types == {int} else value


class ConfigModel(BaseModel):
    """A recipe or one of its sections. Rejects unknown keys, and uses each field's docstring as its help text."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _convert_scalars(cls, value: Any, info: ValidationInfo) -> Any:
        """Parse 010 as 10 and 1e6 as 1,000,000 in an integer field, and reject 10.000 as ambiguous."""
        leaf_types = _collect_leaf_types(cls.model_fields[str(info.field_name)].annotation)
        if isinstance(value, list):
            return [_convert_scalar(item, leaf_types) for item in value]
        return _convert_scalar(value, leaf_types)

    @classmethod
    def from_file_and_flags(cls, path: Path | None, flags: dict[str, Any]) -> Self:
        """Build and validate a recipe.

        Args:
            path: A YAML file, or None.
            flags: Values that override those of the file, by key.

        Returns:
            The recipe.

        Raises:
            FactoryError: The file or a value is invalid. An unknown key is reported before any other error.
        """
        try:
            return cls.model_validate(merge_overrides(read_recipe(path) if path else {}, flags))
        except ValidationError as error:
            first_error = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
            raise FactoryError(_format_validation_error(cls, first_error)) from None


class ComputeConfig(ConfigModel):
    """The compute resources of a job. They do not affect its result."""

    workers: int | None = Field(None, ge=1, le=100_000)
    """The number of workers; by default one for each GPU or, in jobs that write datasets, for each CPU."""
    gpus: int | None = Field(None, ge=0, le=100_000)
    """The number of GPUs, one for each worker; 0 runs the job on CPUs. By default all available GPUs."""
    ray: Annotated[bool, FlagOptions(default_text="on Ray")] = True
    """Whether to run on Ray. Without it the job runs in one process."""

    INPUT_ARTIFACTS: ClassVar[dict[str, ArtifactKind] | None] = None
    """The kind of artifact that each input key refers to. None if the job cannot be a pipeline stage."""

    def get_output_artifacts(self) -> dict[str, ArtifactKind]:
        """List the artifacts that later pipeline stages can read.

        Returns:
            The kind of each artifact, by its subdirectory of `out`. The key "" is `out` itself.
        """
        return {}


class OutputRecipe(ComputeConfig):
    """The recipe of a job that writes a directory."""

    out: Annotated[str, FlagOptions("URI")]
    """The output location: a local path or an s3:// URI."""


def merge_overrides(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `values` updated with `overrides`. Nested mappings are merged key by key."""
    section_keys = {key for key in overrides if isinstance(overrides[key], dict) and isinstance(values.get(key), dict)}
    return values | overrides | {key: merge_overrides(values[key], overrides[key]) for key in section_keys}


def _list_field_names(annotation: Any, path: list[str]) -> list[str]:
    """Return the field names of the section at the key `path` inside `annotation`."""
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return [name for argument in typing.get_args(annotation) for name in _list_field_names(argument, path)]
    fields = annotation.model_fields
    return _list_field_names(fields[path[0]].annotation, path[1:]) if path else list(fields)


def _format_validation_error(recipe_class: type[ConfigModel], details: Any) -> str:
    """Format one item of `ValidationError.errors()` as a single line."""
    path = [component for component in details["loc"] if isinstance(component, str)]
    key = ".".join(path)
    if details["type"] == "extra_forbidden":
        suggestion = format_name_suggestion(path[-1], _list_field_names(recipe_class, path[:-1]))
        return f"unknown recipe key '{key}': {suggestion}"
    if details["type"] == "missing":
        return f"{key} is required: give it in the recipe, or on the command line (see --help)"
    message = details["msg"].removeprefix("Value error, ")
    return f"{key} is {details['input']!s:.60}: {message[0].lower()}{message[1:]}" if key else message
