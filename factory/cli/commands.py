"""The command registry. A command's flags, help, script, schema and stage hooks come from its row and its recipe.

Rows refer to recipes, jobs and hooks as `module:name` within `fpfactory`, so that a command imports only what it runs.
"""

import pkgutil
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from fpfactory.config.stage_interface import StageHooks


def _resolve_reference(reference: str) -> Any:
    return pkgutil.resolve_name(f"fpfactory.{reference}")


class Command(NamedTuple):
    """A row of the registry. It implements the `StageCommand` protocol.

    Args:
        summary: The description in `--help`.
        example: The arguments of the example in `--help`.
        recipe_reference: The recipe class.
        job_reference: A function of the recipe. It returns an object with `format_summary()`, or a list of them.
        positional_keys: The recipe keys that are positional arguments.
        supports_json: Whether `--json` prints the result's fields.
        result_check_reference: A function of the recipe and the printed result. It raises `FactoryError` if the
            command must not exit with 0.
        stage_hooks_reference: The `StageHooks` class, or None if the command is never a pipeline stage.
        receives_registry: Whether the job takes `COMMANDS` as its second argument.
    """

    summary: str
    example: str
    recipe_reference: str
    job_reference: str
    positional_keys: tuple[str, ...] = ()
    supports_json: bool = False
    result_check_reference: str | None = None
    stage_hooks_reference: str | None = "config.stage_interface:StageHooks"
    receives_registry: bool = False

    def load_recipe_class(self) -> Any:
        """Import and return the recipe class."""
        return _resolve_reference(self.recipe_reference)

    def load_stage_hooks(self) -> StageHooks | None:
        """Return the pipeline hooks, or None if the row has none or the recipe declares no `INPUT_ARTIFACTS`."""
        if not self.stage_hooks_reference or getattr(self.load_recipe_class(), "INPUT_ARTIFACTS", None) is None:
            return None
        return _resolve_reference(self.stage_hooks_reference)()

    def run(self, recipe: Any) -> Any:
        """Run the job on `recipe` and return its result."""
        job = _resolve_reference(self.job_reference)
        return job(recipe, COMMANDS) if self.receives_registry else job(recipe)

    def check_result(self, recipe: Any, result: Any) -> None:
        """Raise `FactoryError` if `result` requires a non-zero exit code."""
        if self.result_check_reference:
            _resolve_reference(self.result_check_reference)(recipe, result)


COMMANDS = {
    "generate": Command(
        "Render synthetic fingers into a dataset. The same command resumes or grows it.",
        "--identities 1000 --truth --pattern whorl --skin normal=3 --skin dry --out data/mix",
        "generation.recipe:GenerateRecipe",
        "generation.job:generate_dataset",
        stage_hooks_reference="generation.stage_hooks:GeneratorShareStageHooks",
    ),
    "plan": Command(
        "Estimate the time, bytes and requests of `generate`, and check that every node could do it.",
        "--identities 1000000 --workers 8 --out s3://BUCKET/million",
        "generation.recipe:GenerateRecipe",
        "generation.cost_estimate:estimate_generation_cost",
        supports_json=True,
        stage_hooks_reference=None,
    ),
    "status": Command(
        "Show the progress of a dataset.",
        "s3://BUCKET/million",
        "dataset.status:StatusRecipe",
        "dataset.status:get_dataset_status",
        positional_keys=("dataset",),
        supports_json=True,
    ),
    "verify": Command(
        "Check a dataset's files against its manifest, and optionally repair them.",
        "data/mix --repair",
        "audit.dataset_verification:VerifyRecipe",
        "audit.dataset_verification:verify_dataset",
        positional_keys=("dataset",),
        result_check_reference="audit.dataset_verification:require_audit_pass",
    ),
    "ingest": Command(
        "Make a dataset of real prints from a directory or a CSV file.",
        "scans/ --dpi 500 --split 0.8 0.1 0.1 --out data/real",
        "ingest.recipe:IngestRecipe",
        "ingest.job:ingest_prints",
        positional_keys=("source",),
    ),
    "train-generator": Command(
        "Train FPGAN-Control generators, one for each w_app.",
        "--data data/real/train --w-app 1 20 --out out/mine",
        "training.generator.recipe:GeneratorRecipe",
        "training.generator_job:train_generator",
    ),
    "train-recognizer": Command(
        "Train a recognizer on datasets, or on fingers that it renders.",
        "--data data/mix --validation data/real/validation --out out/recognizer",
        "training.recognizer.recipe:RecognizerRecipe",
        "training.recognizer.job:train_recognizer",
        stage_hooks_reference="training.recognizer.stage_hooks:RecognizerStageHooks",
    ),
    "train-enhancer": Command(
        "Train Finger-UNet on pairs made from the procedural finger.",
        "--validation data/real/validation --out out/enhancer",
        "training.enhancer.recipe:EnhancerRecipe",
        "training.enhancer.job:train_enhancer",
        stage_hooks_reference="generation.stage_hooks:GeneratorShareStageHooks",
    ),
    "enhance": Command(
        "Enhance a dataset, or a directory of images.",
        "scans/ --out enhanced/",
        "enhancement.recipe:EnhanceRecipe",
        "enhancement.job:run_enhancement",
        positional_keys=("source",),
    ),
    "evaluate": Command(
        "Measure a matcher's error rates on a dataset.",
        "recognizer data/real/test --out out/report",
        "evaluation.recipe:EvaluateRecipe",
        "evaluation.job:run_evaluation",
        positional_keys=("model", "dataset"),
        supports_json=True,
        stage_hooks_reference="evaluation.stage_hooks:EvaluateStageHooks",
    ),
    "pairs": Command(
        "List the pairs that `evaluate` scores, for your own matcher to score.",
        "data/real/test --out pairs.csv",
        "evaluation.score_files:PairsRecipe",
        "evaluation.score_files:write_pairs",
        positional_keys=("dataset",),
    ),
    "compare": Command(
        "Score two images, and say whether they are of one finger.",
        "a.png b.png --dpi 500 1000 --plot match.png",
        "matching.jobs:CompareRecipe",
        "matching.jobs:run_comparison",
        positional_keys=("first", "second"),
        supports_json=True,
    ),
    "search": Command(
        "Find the images of a dataset that are most similar to one image.",
        "a.png data/real/test --top 5",
        "matching.jobs:SearchRecipe",
        "matching.jobs:run_search",
        positional_keys=("image", "dataset"),
        supports_json=True,
    ),
    "audit": Command(
        "Report whether a dataset is realistic, distinct, and free of some real fingers.",
        "data/mine --real data/real/train --out out/audit --clean data/mine-clean",
        "audit.recipe:AuditRecipe",
        "audit.job:run_audit",
        positional_keys=("dataset",),
        result_check_reference="audit.job:check_audit_result",
        stage_hooks_reference="audit.stage_hooks:AuditStageHooks",
    ),
    "run": Command(
        "Run a recipe's pipeline of jobs, and write one report. The same command redoes only what has changed.",
        "manifests/your-prints.yaml --input prints=scans/ --out out/run",
        "pipeline.recipe:PipelineRecipe",
        "pipeline.job:run_pipeline",
        receives_registry=True,
    ),
    "unpack": Command(
        "Write a dataset as plain files: images or minutiae templates, their labels and their truth.",
        "data/mix --format wsq --out images",
        "export.job:UnpackRecipe",
        "export.job:unpack_dataset",
        positional_keys=("dataset",),
    ),
    "export": Command(
        "Write a recognizer, with its preprocessing, descriptors and thresholds, as an ONNX file.",
        "recognizer --out recognizer.onnx",
        "registry.onnx_export:ExportRecipe",
        "registry.onnx_export:export_onnx",
        positional_keys=("model",),
    ),
    "import-fpgan": Command(
        "Convert a model of the FPGAN-Control authors' release. Their weights are non-commercial.",
        "downloads/model --out out/imported",
        "registry.fpgan_import:FpganImportRecipe",
        "registry.fpgan_import:import_fpgan",
        positional_keys=("folder",),
    ),
}
