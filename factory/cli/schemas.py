"""Generates the JSON Schemas and the scripts in jobs/ from the registry. `make schemas` writes them."""

import json
import sys
from pathlib import Path

from pydantic import BaseModel

from fpfactory.audit.report import AuditReport
from fpfactory.cli.commands import COMMANDS
from fpfactory.config.recipes import ConfigModel
from fpfactory.dataset.manifest import Manifest
from fpfactory.pipeline.report import PipelineReport
from fpfactory.registry.catalog import ModelCard
from fpfactory.storage.records import RecipeLock

SCHEMA_MODELS: dict[str, type[BaseModel]] = {
    "manifest": Manifest,
    "model": ModelCard,
    "stored-recipe": RecipeLock,
    "audit-report": AuditReport,
    "run-report": PipelineReport,
    **{f"{name}-recipe": command.load_recipe_class() for name, command in COMMANDS.items() if name != "plan"},
}

_SCRIPT_TEMPLATE = '''#!/usr/bin/env python3
"""`fpfactory {name}`, as a script for `ray job submit`."""

import sys

from fpfactory.cli import main

if __name__ == "__main__":
    main(["{name}", *sys.argv[1:]])
'''


def build_json_schema(name: str) -> dict:
    """Return the JSON Schema of `SCHEMA_MODELS[name]`."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **SCHEMA_MODELS[name].model_json_schema()}
    if issubclass(SCHEMA_MODELS[name], ConfigModel):
        schema.pop("required", None)  # a flag may supply any key of a recipe file
    return schema


def render_generated_files() -> dict[str, str]:
    """Return the text of each schema and script, by its path in the repository."""
    schemas = {
        f"manifests/schemas/{name}.schema.json": json.dumps(build_json_schema(name), indent=1) + "\n"
        for name in SCHEMA_MODELS
    }
    return schemas | {f"jobs/{name.replace('-', '_')}.py": _SCRIPT_TEMPLATE.format(name=name) for name in COMMANDS}


if __name__ == "__main__":
    if not Path("manifests").is_dir():
        sys.exit("manifests/ is missing: run this in the repository root")
    for path, text in render_generated_files().items():
        Path(path).write_text(text)
        Path(path).chmod(0o755 if text.startswith("#!") else 0o644)
