"""Parses the command line. pydantic-settings derives a flag from each key of a command's recipe."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from fpfactory import __version__
from fpfactory.cli.commands import COMMANDS, Command
from fpfactory.core.errors import find_closest_name

_METAVAR_BY_TYPE = {"int": "N", "float": "X", "str": "TEXT"}
_NUMBER_PATTERN = re.compile(r"[-+]?[\d.,]*\d\.?(e[-+]?\d+)?", re.IGNORECASE)


class ParsedArguments(NamedTuple):
    """A parsed command line."""

    command: Command
    recipe_path: Path | None
    flags: dict[str, Any]  # only those on the command line, as text that the recipe validates
    json_output: bool


class _OneLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def _add_flags(parser: argparse.ArgumentParser, command: Command) -> set[str]:
    """Add the command's arguments to `parser`, and return the flags that take a list of numbers."""
    from pydantic_settings import CliSettingsSource

    from fpfactory.config.recipes import FlagOptions

    recipe_class = command.load_recipe_class()
    numeric_list_flags: set[str] = set()
    # Positionals follow the command's order, not the recipe's. They are optional because a recipe file may set them.
    positional_actions = {
        key: parser.add_argument(key, nargs="?", default=argparse.SUPPRESS) for key in command.positional_keys
    }

    def add_argument(group: argparse.ArgumentParser, *names: str, **options: Any) -> None:
        key = options["dest"]
        field = recipe_class.model_fields.get(key)
        metadata = field.metadata if field else []
        flag_options = next((item for item in metadata if isinstance(item, FlagOptions)), FlagOptions())
        if flag_options.hidden or options["help"] == argparse.SUPPRESS:
            return
        options["help"] = options["help"].removesuffix("(default: None)")
        if flag_options.default_text:
            options["help"] = f"{options['help'].partition('(default:')[0]} (default: {flag_options.default_text})"
        if options.get("action") == "append":  # pydantic-settings uses it for tuples and mappings too
            options |= {"action": "extend", "nargs": "+"} if "list[" in options["metavar"] else {"action": "store"}
        if "metavar" in options:
            type_name = options["metavar"].removeprefix("list[").removesuffix("]")
            options["metavar"] = flag_options.metavar or _METAVAR_BY_TYPE.get(type_name, type_name)
            if type_name in ("int", "float") and options.get("nargs") == "+":
                numeric_list_flags.update(names)
        if key in positional_actions:
            positional_actions[key].help = options["help"]
            return
        if flag_options.repeated_flag:
            names = (flag_options.repeated_flag,)
            options |= {"action": "append", "nargs": None}
        elif flag_options.implicit_value:
            options |= {"nargs": "?", "const": flag_options.implicit_value}
        group.add_argument(*names, **options)

    CliSettingsSource(
        recipe_class,
        root_parser=parser,
        add_argument_method=add_argument,
        cli_implicit_flags="toggle",
        cli_kebab_case=True,
        cli_avoid_json=True,
        cli_hide_none_type=True,
    )
    recipe_options: dict[str, Any] = {"type": Path, "metavar": "RECIPE", "help": "A YAML recipe, which flags override."}
    if command.positional_keys:
        parser.add_argument("--recipe", **recipe_options)
    else:
        parser.add_argument("recipe", nargs="?", **recipe_options)
    if command.supports_json:
        parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    return numeric_list_flags


def _bind_numeric_lists(arguments: Sequence[str], flags: set[str]) -> list[str]:
    """Rewrite `--dpi 500 1000 a.png` as `--dpi=500 --dpi=1000 a.png`, so that a list consumes no positional."""
    bound_arguments: list[str] = []
    active_flag = None
    for argument in arguments:
        if active_flag and _NUMBER_PATTERN.fullmatch(argument):
            if bound_arguments[-1] == active_flag:
                bound_arguments.pop()
            bound_arguments.append(f"{active_flag}={argument}")
        else:
            active_flag = argument if argument in flags else None
            bound_arguments.append(argument)
    return bound_arguments


def _reject_argument(parser: argparse.ArgumentParser, argument: str) -> NoReturn:
    """Exit with an error for the unrecognized `argument`, and suggest a similar flag if there is one."""
    if not argument.startswith("--"):
        parser.error(f"unrecognized argument: {argument}")
    flag = argument.partition("=")[0]
    valid_names = re.findall(r"--([\w.-]+)", parser.format_usage())
    closest_name = find_closest_name(flag.removeprefix("--"), valid_names)
    suggestion = f"; did you mean --{closest_name}?" if closest_name else ""
    parser.error(f"unrecognized argument: {flag}{suggestion}")


def _expand_dotted_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Convert `{"a.b": 1}` to `{"a": {"b": 1}}`."""
    nested_values: dict[str, Any] = {}
    for path, value in values.items():
        *section_names, key = path.split(".")
        section = nested_values
        for section_name in section_names:
            section = section.setdefault(section_name, {})
        section[key] = value
    return nested_values


def parse_arguments(arguments: Sequence[str]) -> ParsedArguments:
    """Parse a command line. The command's recipe validates the values later.

    Args:
        arguments: The command line without the program name.

    Returns:
        The command, its recipe file and its flags.

    Raises:
        SystemExit: The command or an argument is unrecognized, or `--help` or `--version` was printed.
    """
    root_parser = _OneLineErrorParser(
        prog="fpfactory", description="A distributed factory for synthetic fingerprint datasets."
    )
    root_parser.add_argument("--version", action="version", version=f"fpfactory {__version__}")
    subparsers = root_parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        example = f"Example: fpfactory {name} {command.example}"
        parser = subparsers.add_parser(
            name, help=command.summary, description=command.summary, epilog=example, allow_abbrev=False
        )
        if name in arguments[:1]:  # import only the selected command's recipe
            numeric_list_flags = _add_flags(parser, command)
            if command.positional_keys:
                arguments = _bind_numeric_lists(arguments, numeric_list_flags)
    namespace, unrecognized_arguments = root_parser.parse_known_args(arguments)
    if unrecognized_arguments:
        _reject_argument(subparsers.choices[namespace.command], unrecognized_arguments[0])
    values = vars(namespace)
    command = COMMANDS[values.pop("command")]
    recipe_path = values.pop("recipe")
    json_output = values.pop("json", False)
    return ParsedArguments(command, recipe_path, _expand_dotted_keys(values), json_output)
