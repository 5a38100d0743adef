"""Pipeline hooks for `evaluate`."""

from fpfactory.config.stage_interface import StageEvaluation, StageHooks
from fpfactory.evaluation.recipe import EvaluateRecipe
from fpfactory.evaluation.report import EvaluationReport
from fpfactory.storage import open_store


class EvaluateStageHooks(StageHooks):
    """Adds the stored error rates to the pipeline's report."""

    def summarize_result(self, recipe: EvaluateRecipe) -> list[str]:
        return [self.load_evaluation(recipe).report.format_headline()]

    def load_evaluation(self, recipe: EvaluateRecipe) -> StageEvaluation:
        assert recipe.out, "`assign_output` sets the output directory of every stage"
        report = EvaluationReport.model_validate_json(open_store(recipe.out).read(EvaluationReport.KEY))
        return StageEvaluation(recipe.model, recipe.dataset, report)
