"""A pipeline's report.json: the result of each stage, and the error rates of each recognizer."""

from pydantic import BaseModel, Field
from pydantic.json_schema import SkipJsonSchema

from fpfactory.config.recipes import ArtifactKind
from fpfactory.config.stage_interface import TrainingSummary
from fpfactory.dataset.dataset import Dataset
from fpfactory.evaluation.report import EvaluationReport
from fpfactory.pipeline.stages import PipelineStage
from fpfactory.registry.catalog import open_model
from fpfactory.runtime.progress import format_count
from fpfactory.storage import Store
from fpfactory.storage.records import ReportRecord


class StageSummary(BaseModel):
    """The result of a finished stage."""

    job: str
    folder: str  # relative to the pipeline's output directory
    seconds: float
    ran: bool  # False if an earlier run finished the stage
    summary: list[str]

    # Copied from the command's `StageHooks` for presentation, and not stored.
    page_key: SkipJsonSchema[str] = Field(default="", exclude=True)
    prints_summary: SkipJsonSchema[bool] = Field(default=False, exclude=True)


class EvaluationSummary(BaseModel):
    """The error rates of one model on one dataset."""

    model: str
    dataset: str
    training: TrainingSummary | None  # None unless the pipeline trained the model
    figures: EvaluationReport


def _summarize_artifact(directory: Store, subdirectory: str, artifact_kind: ArtifactKind) -> str:
    store = directory.get_substore(subdirectory) if subdirectory else directory
    prefix = f"{subdirectory}: " if subdirectory else ""
    if artifact_kind == "dataset":
        return prefix + Dataset(store).manifest.format_summary()
    if artifact_kind == "files":
        file_count = sum(not key.startswith(".") for key in store.list_file_sizes())  # S3 lists hidden files too
        return f"{file_count:,} files"
    card = open_model(store, artifact_kind).card
    metrics = "".join(f", {name} {value:.3g}" for name, value in card.metrics.items())
    return f"{prefix}{card.arch} from step {card.training['exported_step']:,}{metrics}"


def _summarize_stage(stage: PipelineStage, directory: Store) -> list[str]:
    lines = stage.hooks.summarize_result(stage.recipe)
    if lines is not None:
        return lines
    return [
        _summarize_artifact(directory, subdirectory, artifact_kind)
        for subdirectory, artifact_kind in stage.recipe.get_output_artifacts().items()
    ]


class PipelineReport(ReportRecord):
    """The finished and unfinished stages of a pipeline."""

    out: str
    stages: dict[str, StageSummary] = {}
    unfinished: list[str]
    stopped_at: str | None = None  # the stage in which an error or an interrupt ended the run
    trainings: dict[str, TrainingSummary] = {}  # by the name of the stage that trained the recognizer
    evaluations: dict[str, EvaluationSummary] = {}

    def _get_display_name(self, location: str) -> str:
        """Return `stage` or `stage/subdirectory` if a stage produced `location`, and otherwise `location`."""
        directory_name, separator, subdirectory = location.removeprefix(f"{self.out}/").partition("/")
        for name, stage in self.stages.items():
            if stage.folder == directory_name:
                return name + separator + subdirectory
        return location

    def add_stage(self, stage: PipelineStage, directory: Store, duration_seconds: float, has_run: bool) -> None:
        """Record a finished stage.

        Args:
            stage: The stage, with its inputs and outputs resolved to URIs.
            directory: The stage's output directory.
            duration_seconds: The duration of the run that finished the stage.
            has_run: Whether that run is the current one.
        """
        self.stages[stage.name] = StageSummary(
            job=stage.job_name,
            folder=directory.name,
            seconds=duration_seconds,
            ran=has_run,
            summary=_summarize_stage(stage, directory),
            page_key=stage.hooks.PAGE_KEY,
            prints_summary=stage.hooks.PRINTS_SUMMARY,
        )
        self.unfinished.remove(stage.name)
        if training := stage.hooks.describe_training(stage.recipe):
            self.trainings[stage.name] = training
        if evaluation := stage.hooks.load_evaluation(stage.recipe):
            model_name = self._get_display_name(evaluation.model_location)
            self.evaluations[stage.name] = EvaluationSummary(
                model=model_name,
                dataset=self._get_display_name(evaluation.dataset_location),
                training=self.trainings.get(model_name),
                figures=evaluation.report,
            )

    def format_summary(self) -> str:
        """Return the text for standard output."""
        lines = [
            f"{name}: {line}" for name, stage in self.stages.items() if stage.prints_summary for line in stage.summary
        ]
        for evaluation in self.evaluations.values():
            lines.append(f"{evaluation.model} on {evaluation.dataset}: {evaluation.figures.format_headline()}")
        run_count = sum(stage.ran for stage in self.stages.values())
        counts = f"{format_count(run_count, 'stage')} run, {len(self.stages) - run_count} already finished"
        if self.unfinished:
            counts += f", {len(self.unfinished)} left"
        return "\n".join([*lines, f"{counts}: see {self.out}/{self.HTML_KEY}"])
