"""The settings of `enhance`."""

from pydantic import Field

from fpfactory.config.recipes import ArtifactKind, OutputRecipe
from fpfactory.imaging.resolution import MAX_DPI, MIN_DPI


class EnhanceRecipe(OutputRecipe):
    source: str
    """A dataset, or a local directory of images."""
    model: str = "finger-unet"
    """The enhancer: a bundled name or a URI."""
    dpi: float | None = Field(None, ge=MIN_DPI, le=MAX_DPI)
    """The resolution of a directory's images; by default a file's tag if the ridge period allows it, or else 500."""
    keep_raw: bool = False
    """Whether a dataset's samples keep the raw image too, as .raw.png."""

    INPUT_ARTIFACTS = {"source": "dataset", "model": "enhancer"}

    def get_output_artifacts(self) -> dict[str, ArtifactKind]:
        return {"": "dataset"}
