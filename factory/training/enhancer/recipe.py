"""The recipe of `train-enhancer`."""

from typing import Annotated, Literal

from pydantic import Field

from fpfactory.config.recipes import ArtifactKind, OneOrMany
from fpfactory.training.recipe import OptimizerSchedule, PrintSourceRecipe

DEFAULT_GENERATORS = ("procedural", "ridge-w1", "ridge-w20")
ENHANCER_NETWORK_KEYS = {"widths", "wavelets", "separable", "multitask"}


class EnhancerRecipe(PrintSourceRecipe, OptimizerSchedule):
    data: OneOrMany[str] = Field([], max_length=64)
    """Datasets made with `generate --truth`. Without any, `generators` render prints during training."""
    validation: str | None = None
    """A dataset of real prints. The snapshot with the lowest NBIS EER on it is exported."""
    fingers: int | None = Field(None, ge=1, le=10**8)
    """Another name for `identities`."""
    crop: int = Field(128, ge=32, le=512, multiple_of=16)
    """The side of a training image. Each print gives four, and so a quarter of `batch` are read in a step."""
    widths: list[Annotated[int, Field(ge=4, le=1024)]] = Field([24, 64, 96, 160], min_length=3, max_length=5)
    """The channels at each level, from half resolution down; by default those of `init`, if there is one."""
    wavelets: bool = True
    """Whether to downsample with wavelets. False uses max pooling, the first of the paper's ablations."""
    separable: bool = True
    """Whether convolutions are depthwise separable. False uses full convolutions."""
    multitask: bool = True
    """Whether to train the minutiae and orientation decoders. False trains only the image decoder."""
    loss: Literal["l1", "l2"] = "l1"
    steps: int = Field(4000, ge=1, le=10**9)
    batch: int = Field(12, ge=1, le=2**12)

    INPUT_ARTIFACTS = {"data": "dataset", "generators": "generator", "validation": "dataset", "init": "enhancer"}

    def get_output_artifacts(self) -> dict[str, ArtifactKind]:
        return {"": "enhancer"}
