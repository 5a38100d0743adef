"""The `compare` and `search` commands."""

import io
from typing import Annotated

from pydantic import BaseModel, Field

from fpfactory.config.recipes import ConfigModel, FlagOptions, OneOrMany
from fpfactory.core.errors import FactoryError
from fpfactory.dataset.dataset import Dataset
from fpfactory.imaging.resolution import MAX_DPI, MIN_DPI
from fpfactory.matching.matcher import Matcher
from fpfactory.matching.thresholds import DEFAULT_FAR
from fpfactory.storage import open_output_file
from fpfactory.storage.outputs import OutputConflictError, OutputFiles

Dpi = Annotated[float, Field(ge=MIN_DPI, le=MAX_DPI)]


class _MatchRecipe(ConfigModel):
    model: Annotated[str, FlagOptions("MODEL")] = "recognizer"
    """A recognizer, an ONNX file, or `nbis`."""
    far: float = Field(DEFAULT_FAR, ge=1e-6, le=0.1)
    """The fraction of comparisons of different fingers, or of searches for an absent finger, that may give a match."""


class CompareRecipe(_MatchRecipe):
    first: Annotated[str, FlagOptions("IMAGE")]
    """An image file, at a local path or an s3:// URI."""
    second: Annotated[str, FlagOptions("IMAGE")]
    """The image file to compare it with."""
    dpi: Annotated[OneOrMany[Dpi] | None, FlagOptions("N")] = Field(None, min_length=1, max_length=2)
    """One resolution for both images, or one for each; by default a file's tag, or else 500."""
    enroll: Annotated[OneOrMany[str] | None, FlagOptions("IMAGE", repeated_flag="--enroll")] = None
    """Another impression of the second image's finger, with the same --dpi. The best score counts. Repeatable."""
    plot: Annotated[str | None, FlagOptions("FILE.png")] = None
    """Draw the aligned prints and their correspondences in this file, at a local path or an s3:// URI."""


class SearchRecipe(_MatchRecipe):
    image: str
    """An image file, at a local path or an s3:// URI."""
    dataset: str
    """The dataset to search."""
    dpi: Dpi | None = None
    """The resolution of the image; by default its tag, or else 500."""
    top: int = Field(5, ge=1, le=10_000)
    """How many images to list."""


class MatchDecision(BaseModel):
    """The result of one comparison. `match` and `threshold` are None if the matcher has no thresholds."""

    score: float
    match: bool | None
    threshold: float | None
    far: float

    def format_summary(self) -> str:
        if self.threshold is None:
            return f"Score {self.score:.3g}. This matcher carries no threshold: `evaluate` gives one for each FAR"
        verdict = "Match" if self.match else "No match"
        return f"{verdict}: score {self.score:.3g}, where FAR {self.far * 100:g}% needs {self.threshold:.3g}"


class CompareResult(MatchDecision):
    """A `Comparison` as the command prints it."""

    comparison_count: int
    estimated_dpi: tuple[float | None, float | None] | None

    def format_summary(self) -> str:
        summary = super().format_summary()
        if self.comparison_count > 1:
            summary += f" (the best of {self.comparison_count:,} impressions)"
        if self.estimated_dpi:
            summary += f", at an estimated {' and '.join(f'{dpi:g}' for dpi in self.estimated_dpi if dpi)} dpi"
        return summary


class SearchHit(MatchDecision):
    """A `SearchCandidate` as the command prints it."""

    key: str
    identity: int
    subject: str
    finger: str
    file: str
    comparison_count: int
    failure_to_acquire_count: int

    def format_summary(self) -> str:
        labels = {"subject": self.subject, "finger": self.finger, "file": self.file}
        source = "".join(f"  {name} {value}" for name, value in labels.items() if value)
        return f"{self.key}  identity {self.identity}{source}  score {self.score:.3g}{'  match' if self.match else ''}"


def _open_plot_output(uri: str) -> tuple[OutputFiles, str]:
    """Return the directory and the name of the plot, after checking that it may be written."""
    if not uri.lower().endswith(".png"):
        raise FactoryError(f"{uri} does not end in .png: give --plot the name of the file to write")
    store, file_name = open_output_file(uri)
    output_files = OutputFiles(store)
    try:
        output_files.check(file_name)
    except OutputConflictError:
        raise FactoryError(
            f"{uri} exists, and this command did not write it or it was edited since: choose another --plot"
        ) from None
    return output_files, file_name


def run_comparison(recipe: CompareRecipe) -> CompareResult:
    """Compare an image file with one or several impressions of a finger, and write the plot if there is one.

    Args:
        recipe: the images, the matcher, the FAR and the plot's location.

    Returns:
        The score, and the decision if the matcher has thresholds.

    Raises:
        FactoryError: the model or an image cannot be read, an image has no usable ridges, or the plot cannot be drawn
            or would replace another file.
    """
    plot_output = _open_plot_output(recipe.plot) if recipe.plot else None
    matcher = Matcher(recipe.model)
    if plot_output:
        matcher.require_descriptors()
    comparison = matcher.verify(recipe.first, recipe.second, recipe.dpi, recipe.far, recipe.enroll or ())
    if plot_output and comparison.alignment:
        output_files, file_name = plot_output
        content = io.BytesIO()
        comparison.alignment.draw().save(content, "PNG")
        output_files.write({file_name: content.getvalue()})
    return CompareResult(
        score=comparison.score,
        match=comparison.match,
        threshold=comparison.threshold,
        far=recipe.far,
        comparison_count=comparison.comparison_count,
        estimated_dpi=comparison.estimated_dpi,
    )


def run_search(recipe: SearchRecipe) -> list[SearchHit]:
    """Search a dataset for an image file.

    Args:
        recipe: the probe, the dataset, the matcher and the FAR.

    Returns:
        At most `recipe.top` hits, in descending order of score.

    Raises:
        FactoryError: the model, the probe or the dataset cannot be read, or the probe has no usable ridges.
    """
    dataset = Dataset(recipe.dataset)
    matcher = Matcher(recipe.model)
    candidates = matcher.search(recipe.image, dataset, recipe.dpi, recipe.top, recipe.far)
    return [SearchHit(**candidate._asdict(), far=recipe.far) for candidate in candidates]
