"""The recipe of `ingest`."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer, PlainValidator

from fpfactory.config.recipes import ArtifactKind, FlagOptions, OutputRecipe
from fpfactory.core.frame import FrameSize
from fpfactory.imaging.resolution import MAX_DPI, MIN_DPI

SPLIT_NAMES = ("train", "validation", "test")
MIN_FRAME_SIDE = 32  # pixels
MAX_FRAME_SIDE = 1600


def _parse_size(value: Any) -> FrameSize | Literal["native"]:
    if str(value).strip().lower() == "native":
        return "native"
    frame = FrameSize.parse(value)
    if not all(MIN_FRAME_SIDE <= side <= MAX_FRAME_SIDE for side in frame):
        raise ValueError(f"give native, or sides from {MIN_FRAME_SIDE} to {MAX_FRAME_SIDE:,} pixels")
    return frame


IngestSize = Annotated[
    FrameSize | Literal["native"],
    PlainValidator(_parse_size, json_schema_input_type=int | str | tuple[int, int]),
    PlainSerializer(lambda size: size if size == "native" else size.recipe_value, return_type=int | str),
]


class IngestRecipe(OutputRecipe):
    source: str
    """A directory of prints, or a CSV file with the columns path, subject, finger, sensor and dpi."""
    names: Annotated[str | None, FlagOptions(metavar="TEMPLATE")] = Field(None, max_length=500)
    """A template for each path under the directory, without its extension, as in "visit {}/P{subject}-{finger}".
    The fields are subject, finger, sensor and dpi, and {} skips any text."""
    check_labels: Annotated[bool, FlagOptions(default_text="checked")] = True
    """Whether to refuse labels that the prints contradict."""
    dpi: float | None = Field(None, ge=MIN_DPI, le=MAX_DPI)
    """The resolution of files for which neither the CSV nor the name gives one."""
    size: Annotated[IngestSize, FlagOptions(metavar="native|N|WxH", default_text="384")] = FrameSize(384, 384)
    """The frame of the stored images, in pixels at 500 dpi. With native, the sensor's frame and the finger's position
    in it are kept."""
    split: list[Annotated[float, Field(ge=0)]] | None = Field(None, min_length=3, max_length=3)
    """The shares of the subjects for three datasets under `out`: train, validation and test."""
    seed: int = Field(0, ge=0)
    """The random seed that assigns the subjects to the splits."""

    INPUT_ARTIFACTS = {"source": "files"}

    def get_output_artifacts(self) -> dict[str, ArtifactKind]:
        names = [name for name, share in zip(SPLIT_NAMES, self.split, strict=True) if share] if self.split else [""]
        return dict.fromkeys(names, "dataset")
