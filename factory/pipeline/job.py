"""Runs a pipeline. A stage's directory name contains its key, so no earlier result is ever overwritten."""

import contextlib
import time

from fpfactory.cluster.session import connect_cluster
from fpfactory.config.recipes import ComputeConfig
from fpfactory.config.stage_interface import CommandRegistry
from fpfactory.pipeline.recipe import PipelineRecipe
from fpfactory.pipeline.report import PipelineReport
from fpfactory.pipeline.stage_keys import compute_input_signature, compute_stage_key
from fpfactory.pipeline.stages import (
    PipelineStage,
    add_stage_context,
    collect_required_stages,
    plan_stages,
    split_reference,
)
from fpfactory.runtime.progress import log
from fpfactory.storage import Store, open_output_store
from fpfactory.storage.outputs import OutputFiles
from fpfactory.storage.records import JsonRecord, RecipeLock


class StageCompletionRecord(JsonRecord):
    """finished/<directory>.json, which is written after all of a stage's output."""

    seconds: float  # the duration of the run that finished the stage


def _resolve_locations(
    stage: PipelineStage, output_store: Store, finished_directories: dict[str, Store]
) -> tuple[PipelineStage, Store]:
    """Return a copy of `stage` whose references and outputs are URIs, and the stage's directory."""

    def resolve_reference(location: str) -> str:
        stage_name, subdirectory = split_reference(location)
        if not stage_name:
            return location
        store = finished_directories[stage_name]
        return store.get_substore(subdirectory).uri if subdirectory else store.uri

    resolved_stage = stage.map_input_locations(resolve_reference)
    directory = output_store.get_substore(f"{stage.name}-{compute_stage_key(resolved_stage)}")
    stage.hooks.assign_output(resolved_stage.recipe, directory.uri)
    return resolved_stage, directory


def _get_completion_key(directory: Store) -> str:
    return f"finished/{directory.name}.json"


def _load_completion(output_store: Store, directory: Store) -> StageCompletionRecord | None:
    """Return the stage's completion record, or None if the stage is unfinished or `directory` was deleted."""
    if directory.is_empty():
        return None
    return StageCompletionRecord.load_if_exists(output_store, _get_completion_key(directory))


def _run_stage(stage: PipelineStage, output_store: Store, directory: Store) -> StageCompletionRecord:
    """Run the stage's command, check its result, and write its completion record."""
    start_time = time.monotonic()
    result = stage.command.run(stage.recipe)
    stage.hooks.check_result(stage.recipe, result)
    completion = StageCompletionRecord(seconds=time.monotonic() - start_time)
    output_store.write(_get_completion_key(directory), completion.encode())
    return completion


def _check_external_inputs(stage: PipelineStage) -> None:
    """Open the inputs that no stage produces, so that a wrong path fails before the first stage runs."""
    with add_stage_context(stage.name):
        for _, location, artifact_kind in stage.list_inputs():
            if not split_reference(location).name:
                compute_input_signature(stage, location, artifact_kind)


def _write_report(report: PipelineReport, report_files: OutputFiles) -> None:
    from fpfactory.pipeline.html_report import render_pipeline_page

    report_files.write({PipelineReport.HTML_KEY: render_pipeline_page(report), PipelineReport.KEY: report.encode()})


def run_pipeline(pipeline: PipelineRecipe, commands: CommandRegistry) -> PipelineReport:
    """Run the unfinished stages of `pipeline` in order, and write its report even if one of them fails.

    Args:
        pipeline: The stages, their inputs and the output location.
        commands: The commands that a stage's `job` may name.

    Returns:
        The report, which covers every finished stage, including those that `pipeline.only` does not select.

    Raises:
        FactoryError: The recipe or an input is invalid, or a stage failed.
    """
    output_store = open_output_store(pipeline.out)
    stages = plan_stages(pipeline.resolve_inputs(), commands)
    required_names = collect_required_stages(stages, pipeline.only or list(stages))
    for stage in stages.values():
        _check_external_inputs(stage)
    RecipeLock.from_recipe({"job": "run"}).acquire(output_store)
    report_files = OutputFiles(output_store, owns_unrecorded=True)
    report_files.check(PipelineReport.HTML_KEY, PipelineReport.KEY)

    report = PipelineReport(out=output_store.uri, unfinished=list(stages))
    finished_directories: dict[str, Store] = {}
    with contextlib.ExitStack() as stack:
        stack.callback(_write_report, report, report_files)
        for name, planned_stage in stages.items():
            if not planned_stage.get_dependencies() <= set(finished_directories):
                continue
            report.stopped_at = name
            with add_stage_context(name):
                stage, directory = _resolve_locations(planned_stage, output_store, finished_directories)
                completion = _load_completion(output_store, directory)
                should_run = name in required_names and not completion
                if should_run:
                    log.info(f"Stage {name}: {stage.job_name}, into {directory}")
                    if pipeline.ray:  # the connection stays open, so all stages share one Ray instance
                        stack.enter_context(connect_cluster(ComputeConfig(), [output_store]))
                    completion = _run_stage(stage, output_store, directory)
                if completion:
                    finished_directories[name] = directory
                    report.add_stage(stage, directory, completion.seconds, should_run)
        report.stopped_at = None
    return report
