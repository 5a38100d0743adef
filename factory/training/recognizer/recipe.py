"""The recipe of `train-recognizer`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field

from fpfactory.config.recipes import ArtifactKind, FlagOptions
from fpfactory.training.recipe import OptimizerSchedule, PrintSourceRecipe

RECOGNIZER_NETWORK_KEYS = ("backbone", "reduction", "embedding", "first_subsampling")
CROP_KEYS = {"crop", "crops_per_print", "page_share", "mask_weight"}
_DEFAULT_REDUCTIONS = {"steered": 2, "narrow": 3}
_FINE_TUNING_DEFAULTS = {"steps": 300, "batch": 48, "learning_rate": 0.0003, "warmup_steps": 20, "snapshot_every": 100}


class RecognizerRecipe(PrintSourceRecipe, OptimizerSchedule):
    validation: str | None = None
    """A dataset of other subjects. The snapshot with the lowest EER on it is exported, with its thresholds."""
    backbone: Annotated[str | None, FlagOptions(default_text="dense if the data has truth, else narrow")] = None
    """`dense` or the smaller `steered`, which also learn local descriptors, `narrow`, or a timm ResNet, MobileNet or
    EfficientNet. `init` sets the network's defaults."""
    reduction: Literal[1, 2, 3] | None = None
    """The network sees 500 / reduction dpi; by default 2 for `steered`, 3 for `narrow` and 1 for the others."""
    embedding: int | None = Field(None, ge=8, le=4096)
    """The length of an embedding; by default 1,024 for `dense`, and 256 for the others."""
    shortlist: str | None = None
    """For `dense`: a recognizer whose embedding is appended to its own, such as `recognizer-fast`. It is not trained.
    By default that of `init`, if it has one."""
    first_subsampling: bool = False
    """Whether a timm network keeps its first sub-sampling, which the paper removes."""
    steps: int = Field(4000, ge=1, le=10**9)
    batch: int = Field(128, ge=2, le=2**16)
    scale: float = Field(32, gt=0, le=128)
    """CosFace's scale, s."""
    margin: float = Field(0.2, ge=0, lt=1)
    """CosFace's margin, m."""
    sampled_classes: int = Field(100_000, ge=1)
    """How many identities, beside the batch's, a step compares with."""
    centre_pull: float = Field(0.6, gt=0)
    """The head's learning rate: how far a misclassified sample moves its identity's centre."""
    pair_weight: float = Field(3.0, ge=0)
    """The weight of a contrastive loss within the batch, beside CosFace's. It makes short runs far better."""
    together: int = Field(3, ge=1, le=16)
    """How many of a finger's impressions come in one batch, for that loss."""
    augmentation: float = Field(1.0, ge=0, le=2)
    """The strength of the augmentations."""
    crop: int = Field(160, ge=64, le=512, multiple_of=16)
    """For `dense` with truth: the side of a training image, which is cut from a print."""
    crops_per_print: int = Field(2, ge=1, le=16)
    """For `dense` with truth: how many training images each print gives. `batch` counts these images."""
    page_share: float = Field(0.07, ge=0, lt=1)
    """For `dense` with truth: the fraction of training images that show text, lines or noise instead of a finger."""
    mask_weight: float = Field(1.0, gt=0)
    """For `dense` with truth: the weight of the loss that separates a print from everything else."""

    INPUT_ARTIFACTS = {
        "data": "dataset",
        "validation": "dataset",
        "generators": "generator",
        "init": "recognizer",
        "shortlist": "recognizer",
    }

    def get_output_artifacts(self) -> dict[str, ArtifactKind]:
        return {"": "recognizer"}

    def resolve_network_settings(self, inherited: dict[str, Any], has_truth: bool = False) -> dict[str, Any]:
        """Resolve the constructor arguments of `Recognizer`.

        Args:
            inherited: the settings of the initial model. They apply to the keys that the recipe does not set.
            has_truth: whether all the training data has ground truth, which selects the default backbone.

        Returns:
            The arguments by name.
        """
        settings = {name: getattr(self, name) for name in RECOGNIZER_NETWORK_KEYS}
        explicit_keys = self.model_fields_set & settings.keys()
        settings |= {name: value for name, value in inherited.items() if name not in explicit_keys}
        backbone = settings["backbone"] or ("dense" if has_truth else "narrow")
        reduction = settings["reduction"] or _DEFAULT_REDUCTIONS.get(backbone, 1)
        embedding = settings["embedding"] or (1024 if backbone == "dense" else 256)
        return settings | {"backbone": backbone, "reduction": reduction, "embedding": embedding}

    def get_resume_settings(self) -> dict[str, Any]:
        """Omit the crops and the shortlist, which only some runs record."""
        settings = super().get_resume_settings()
        return {key: value for key, value in settings.items() if key not in {*CROP_KEYS, "shortlist"}}

    def with_fine_tuning_defaults(self) -> Self:
        """Return a copy with the shorter, lower-rate default schedule for fine-tuning a recognizer with descriptors."""
        defaults = {key: value for key, value in _FINE_TUNING_DEFAULTS.items() if key not in self.model_fields_set}
        return self.model_copy(update=defaults)
