"""The recipes of `evaluate` and `pairs`."""

from pydantic import Field

from fpfactory.config.recipes import ComputeConfig, ConfigModel


class ProtocolRecipe(ConfigModel):
    dataset: str
    """Labelled prints, with two or more impressions of some fingers."""
    impostor_pairs: int | None = Field(None, ge=1, le=10_000_000)
    """Impostor pairs are sampled down to this count; by default 100,000, or 2,000,000 for embeddings alone."""


class EvaluateRecipe(ComputeConfig, ProtocolRecipe):
    """It runs in one process, on a GPU if there is one."""

    model: str
    """A recognizer, `nbis`, your own network as FILE.onnx, or your own scores as FILE.csv."""
    out: str | None = None
    """A directory for evaluation.json, det.png and scores.png."""

    INPUT_ARTIFACTS = {"model": "recognizer", "dataset": "dataset"}
