"""Parsing of recipe YAML files."""

import re
from pathlib import Path
from typing import Any

import yaml

from fpfactory.core.errors import FactoryError

MAX_RECIPE_BYTES = 64 << 10
MAX_RECIPE_DEPTH = 10


class _RecipeYamlLoader(yaml.SafeLoader):
    """Keeps numbers as strings, which the recipe parses by field type. YAML would read 010 as 8 and 1:30 as 90."""

    yaml_implicit_resolvers: dict[Any, Any] = {}

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value) for key, _ in node.value]
        if len(set(keys)) < len(keys):
            raise yaml.YAMLError(f"the key '{max(keys, key=keys.count)}' is given twice")
        return super().construct_mapping(node, deep)


_RecipeYamlLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(~|null|Null|NULL|)$"), None)
_RecipeYamlLoader.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile(r"^(true|false)$", re.IGNORECASE), None)


def parse_yaml(text: str | bytes, origin: object) -> Any:
    """Parse the subset of YAML that recipes use.

    Args:
        text: The YAML document.
        origin: The file or flag that error messages name.

    Returns:
        The parsed value. Every scalar except a null or a boolean is a string.

    Raises:
        FactoryError: `text` is invalid, has a duplicate key, an alias or a tag, or is deeper than `MAX_RECIPE_DEPTH`.
    """
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if isinstance(event, yaml.AliasEvent) or getattr(event, "tag", None) or depth > MAX_RECIPE_DEPTH:
                raise FactoryError(f"{origin}: a recipe has no aliases or !tags, and at most {MAX_RECIPE_DEPTH} levels")
        return yaml.load(text, _RecipeYamlLoader)
    except yaml.YAMLError as error:
        raise FactoryError(f"{origin} is not valid YAML: {error}") from None


def read_recipe(path: Path) -> dict[str, Any]:
    """Read a recipe file.

    Args:
        path: A local YAML file.

    Returns:
        The unvalidated values, by key.

    Raises:
        FactoryError: The file exceeds `MAX_RECIPE_BYTES`, or is not a YAML mapping.
    """
    with path.open("rb") as file:
        text = file.read(MAX_RECIPE_BYTES + 1)
    if len(text) > MAX_RECIPE_BYTES:
        raise FactoryError(f"{path} is over {MAX_RECIPE_BYTES >> 10} KiB, too large for a recipe")
    values = parse_yaml(text, path)
    if not isinstance(values, dict | None):
        raise FactoryError(f"{path} is not a recipe: it must be a mapping of `key: value` lines")
    return values or {}
