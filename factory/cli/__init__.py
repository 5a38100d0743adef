"""The `fpfactory` command. Results go to standard output, and progress and errors to standard error."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from fpfactory.cli.arguments import parse_arguments
from fpfactory.core.errors import FactoryError
from fpfactory.runtime.progress import configure_stderr_logging

_INTERRUPTED_EXIT_CODE = 130  # 128 + SIGINT


def _print_result(result: Any, json_output: bool) -> None:
    if json_output:
        from pydantic_core import to_jsonable_python

        print(json.dumps(to_jsonable_python(result, inf_nan_mode="null"), indent=1))
    else:
        items = result if isinstance(result, list) else [result]
        print(*(item.format_summary() for item in items), sep="\n")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command and print its result.

    Args:
        arguments: The command line without the program name. Defaults to `sys.argv[1:]`.

    Raises:
        SystemExit: The arguments are invalid, or the command failed or was interrupted. `--help` and `--version`
            raise it too, with code 0.
    """
    try:
        command, recipe_path, flags, json_output = parse_arguments(sys.argv[1:] if arguments is None else arguments)
        configure_stderr_logging()
        recipe = command.load_recipe_class().from_file_and_flags(recipe_path, flags)
        result = command.run(recipe)
        _print_result(result, json_output)
        command.check_result(recipe, result)
    except FactoryError as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted: run the same command again to resume", file=sys.stderr)
        sys.exit(_INTERRUPTED_EXIT_CODE)
