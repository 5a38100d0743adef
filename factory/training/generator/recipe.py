"""The recipe of `train-generator`."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from fpfactory.config.recipes import ArtifactKind, ConfigModel, FlagOptions, OneOrMany
from fpfactory.training.generator.fit_settings import CGAN_DEFAULTS, CganSettings, RidgeSettings, SensorFitSettings
from fpfactory.training.generator.stylegan2_settings import STYLEGAN2_DEFAULTS, StyleGAN2Settings
from fpfactory.training.recipe import StreamingRecipe

Architecture = Literal["cgan", "ridge", "stylegan2"]
_ARCHITECTURES = get_args(Architecture)


class ContrastiveMargins(ConfigModel):
    """τ⁺ and τ⁻ of equation 2."""

    same: float = Field(ge=0)
    other: float = Field(ge=0)


class GeneratorRecipe(StreamingRecipe):
    arch: Architecture = "cgan"
    """`cgan` is the most realistic, `ridge` the fastest, and `stylegan2` the paper's. A stored run or an `init` model
    keeps its own."""
    cgan: CganSettings = CganSettings()
    ridge: RidgeSettings = RidgeSettings()
    stylegan2: StyleGAN2Settings = StyleGAN2Settings()
    recognizer: str | None = None
    """A frozen recognizer, for d_id and for evaluating snapshots. `stylegan2` needs one."""
    w_app: OneOrMany[Annotated[float, Field(ge=0)]] = Field([1.0], min_length=1, max_length=32)
    """The appearance weight of equation 1. Several train a sweep, into `out`/w1, `out`/w20 and so on."""
    w_id: float = Field(2.0, ge=0)
    """The identity weight, which equation 1 fixes at 1."""
    identity_margins: ContrastiveMargins = ContrastiveMargins(same=0.25, other=0.9)
    """For d_id: the recognizer's cosine distance, or for `cgan` that between aligned crops."""
    ridge_margins: ContrastiveMargins = ContrastiveMargins(same=0.35, other=0.9)
    """Ignored. Only the `ridge` trainer of release 0.2.1 used it, and stored runs record it."""
    appearance_margins: ContrastiveMargins = ContrastiveMargins(same=0.001, other=0.03)
    steps: Annotated[int, FlagOptions(default_text="4,000 for cgan and 500 for ridge")] = Field(500, ge=1, le=10**9)
    batch: int = Field(8, ge=4, le=1024, multiple_of=4)
    accumulate: int = Field(1, ge=1, le=256)
    """Batches whose gradients are averaged in a step. The contrastive losses stay within each batch."""
    learning_rate: Annotated[float, FlagOptions(default_text="0.004 for cgan and 0.003 for ridge")] = Field(0.003, gt=0)
    r1: float = Field(0.1, ge=0)
    """The weight of the discriminator's gradient penalty."""
    r1_every: int = Field(8, ge=1)
    average_images: int = Field(2000, ge=1)
    """The half-life of the exported weights' moving average, in images."""

    INPUT_ARTIFACTS = {"data": "dataset", "recognizer": "recognizer", "init": "generator"}

    @property
    def ema_half_life_steps(self) -> float:
        """`average_images`, in training steps."""
        return self.average_images / self.batch / self.accumulate

    @property
    def fit_settings(self) -> SensorFitSettings:
        """The settings of `arch`, which is `cgan` or `ridge`."""
        return self.cgan if self.arch == "cgan" else self.ridge

    def resolve_arch(self, inherited_arch: str | None) -> Self:
        """Return the recipe with the defaults of its architecture, which is `inherited_arch` unless it names one."""
        values = self.model_dump(exclude_unset=True)
        values.setdefault("arch", inherited_arch or self.arch)
        return self.model_validate((CGAN_DEFAULTS if values["arch"] == "cgan" else {}) | values)

    def get_resume_settings(self) -> dict[str, Any]:
        """Omit the sections that runs of `arch` have never recorded, so that stored runs keep their hashes."""
        omitted_keys = {"cgan", "ridge"} - {self.arch}
        return {key: value for key, value in super().get_resume_settings().items() if key not in omitted_keys}

    def get_output_artifacts(self) -> dict[str, ArtifactKind]:
        """Return the kind of each output, by its directory within `out`."""
        return dict.fromkeys(self.get_sweep_weights(), "generator")

    def get_sweep_weights(self) -> dict[str, float]:
        """Return each w_app by its directory within `out`. The directory of a single one is ""."""
        weights = {f"w{w_app:g}": w_app for w_app in self.w_app}
        return weights if len(weights) > 1 else {"": self.w_app[0]}

    @model_validator(mode="before")
    @classmethod
    def _apply_arch_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        for arch in _ARCHITECTURES:
            if arch in values:
                values = {"arch": arch} | values
                if values["arch"] != arch:
                    raise ValueError(f"the {arch} settings apply only with arch: {arch}")
        return (STYLEGAN2_DEFAULTS if values.get("arch") == "stylegan2" else {}) | values
