"""Errors that a user can fix. The command line prints them as one line, without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

_MIN_NAME_SIMILARITY = 0.8  # a lower cutoff suggests "out" for "count"
_MAX_LISTED_CHOICES = 30


class FactoryError(Exception):
    """An error whose message names the cause and the fix."""


class MissingFileError(FactoryError):
    """A stored file does not exist."""


class CorruptFileError(FactoryError):
    """A stored file cannot be parsed, or differs from what was written."""


def find_closest_name(name: str, valid_names: list[str]) -> str | None:
    """Return the item of `valid_names` of which `name` is a likely misspelling, or None."""
    return next(iter(difflib.get_close_matches(name.lower(), valid_names, n=1, cutoff=_MIN_NAME_SIMILARITY)), None)


def format_name_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Format the fix for an unknown `name`: the closest of `valid_names`, or a list of them if none is close."""
    choices = list(valid_names)
    if closest_name := find_closest_name(name, choices):
        return f"did you mean '{closest_name}'?"
    suffix = " and others" if len(choices) > _MAX_LISTED_CHOICES else ""
    return f"choose from {', '.join(choices[:_MAX_LISTED_CHOICES])}{suffix}"


def import_extra(module_name: str, extra_name: str) -> ModuleType:
    """Import an optional dependency.

    Args:
        module_name: The module to import.
        extra_name: The package extra that installs it.

    Returns:
        The module.

    Raises:
        FactoryError: The module is not installed.
    """
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError:
        raise FactoryError(f"{module_name} is not installed: install fpfactory with its [{extra_name}] extra") from None
