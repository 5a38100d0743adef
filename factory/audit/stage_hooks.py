"""Pipeline hooks for `audit`."""

from typing import Any

from fpfactory.audit.job import AUDIT_METHOD_VERSION
from fpfactory.audit.recipe import AuditRecipe
from fpfactory.audit.report import AuditReport
from fpfactory.config.stage_interface import StageHooks
from fpfactory.core.errors import FactoryError
from fpfactory.runtime.progress import format_count
from fpfactory.storage import open_store

_CLEAN_DIRECTORY = "clean"  # within the stage's directory; holds the dataset without the flagged fingers


class AuditStageHooks(StageHooks):
    """Places the clean copy inside the stage's directory, and stops the pipeline unless its data is leak-free."""

    KEY_SUFFIX = f"-v{AUDIT_METHOD_VERSION}"  # the verdict of an earlier method is not reused
    PAGE_KEY = AuditReport.HTML_KEY
    PRINTS_SUMMARY = True

    def resolve_settings(self, stage_name: str, settings: dict[str, Any]) -> dict[str, Any]:
        writes_clean_copy = settings.get("clean", False)
        if not isinstance(writes_clean_copy, bool):
            raise FactoryError(
                f"in a stage, clean is true or false, and the dataset is ${stage_name}/{_CLEAN_DIRECTORY}"
            )
        return settings | {"clean": _CLEAN_DIRECTORY if writes_clean_copy else None}

    def assign_output(self, recipe: AuditRecipe, directory_uri: str) -> None:
        super().assign_output(recipe, directory_uri)
        if recipe.clean:
            recipe.clean = open_store(directory_uri).get_substore(_CLEAN_DIRECTORY).uri

    def check_result(self, recipe: AuditRecipe, result: AuditReport) -> None:
        """Accept a pass, or a clean copy from which a sound search has removed the leaks."""
        if not (recipe.clean and result.is_leak_free_after_removal(recipe.remove)):
            result.require_pass(recipe.out)

    def summarize_result(self, recipe: AuditRecipe) -> list[str]:
        report = AuditReport.load(open_store(recipe.out), AuditReport.KEY)
        lines = report.format_summary().splitlines()
        if recipe.clean:
            removed_count = len(report.get_flagged_identities(recipe.remove))
            lines.append(f"Removed: {format_count(removed_count, 'finger')}")
        return lines
