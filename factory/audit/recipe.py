"""The recipe of `audit`."""

from typing import Any, Literal

from pydantic import Field

from fpfactory.config.recipes import ArtifactKind, OneOrMany, OutputRecipe
from fpfactory.registry.catalog import FAST_RECOGNIZER_NAME

FindingCategory = Literal["leaks", "duplicates", "mismatched"]


class AuditRecipe(OutputRecipe):
    dataset: str
    """The dataset to audit."""
    real: OneOrMany[str] = Field([], max_length=64)
    """The ingested real prints to search for: all that the dataset's generators were trained on."""
    recognizer: str = FAST_RECOGNIZER_NAME
    """A recognizer or an ONNX file, whose embeddings select the shortlists."""
    judge: Literal["descriptors", "nbis"] | None = None
    """The matcher that confirms a match. By default it is the recognizer's descriptors, if it has any and no
    generator behind the dataset was trained with it, and otherwise NBIS."""
    shortlist: int | None = Field(None, ge=1, le=1000)
    """The number of real prints that the judge compares with each image; by default 12, or 6 for NBIS."""
    budget: int = Field(20_000, ge=0)
    """If images times real prints is at most this, all pairs are compared and there is no shortlist."""
    false_alarm: float = Field(0.02, gt=0, lt=1)
    """The probability that a search of a clean dataset flags anything."""
    sample: int = Field(72, ge=8, le=2000)
    """The number of images of each generator, and of the real prints, whose realism is measured."""
    fingers: int | None = Field(None, ge=1)
    """Search only the shards of the first N fingers. Such a search cannot pass."""
    clean: str | None = None
    """Where to write a new dataset without the flagged fingers. Leaks are removed only after a sound search."""
    remove: OneOrMany[FindingCategory] = Field(["leaks", "duplicates"], min_length=1)
    """The fingers that `clean` omits. Most mismatched ones are only hard to match, so by default they stay."""

    INPUT_ARTIFACTS = {"dataset": "dataset", "real": "dataset", "recognizer": "recognizer"}

    def get_output_artifacts(self) -> dict[str, ArtifactKind]:
        """Return the clean copy, if there is one. In a pipeline, `clean` is its subdirectory."""
        return {self.clean: "dataset"} if self.clean else {}

    def get_audit_settings(self) -> dict[str, Any]:
        """Return the settings that affect the findings, except the datasets, models, verifier and shortlist."""
        return self.model_dump(include={"budget", "false_alarm", "sample", "fingers"})
