"""The recipe fields that all training jobs share."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fpfactory.config.recipes import ConfigModel, FlagOptions, OneOrMany, OutputRecipe
from fpfactory.generation.recipe import ControlsConfig, GeneratorShareInput

# A run may resume with other values of these fields. It records its data and models by their hashes instead.
_UNLOCKED_FIELDS = {
    "out",
    "workers",
    "gpus",
    "ray",
    "steps",
    "checkpoint_every",
    "loaders",
    "cache",
    "cache_gb",
    "data",
    "init",
}
_MIN_DECAY_FACTOR = 0.02


class TrainRecipe(OutputRecipe):
    steps: int = Field(ge=1, le=10**9)
    """Train until this step. A larger number continues a finished run."""
    batch: int = Field(ge=2, le=2**16)
    """Images in a step, over all workers."""
    seed: int = Field(0, ge=0, lt=2**32)
    init: str | None = None
    """A model whose weights to start from."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on GPUs of compute capability 8.0 or higher and, for recognizers and enhancers, on CPUs with
    bfloat16 instructions. Elsewhere it is float32."""
    snapshot_every: int = Field(500, ge=1)
    """Steps between evaluations of the model."""
    checkpoint_every: int = Field(250, ge=1)
    """Steps between checkpoints."""

    def get_resume_settings(self) -> dict[str, Any]:
        """Return the JSON values of the fields that a resumed run must not change."""
        return self.model_dump(mode="json", exclude=_UNLOCKED_FIELDS)


class StreamingRecipe(TrainRecipe):
    data: OneOrMany[str] = Field(min_length=1, max_length=64)
    """The datasets to train on."""
    window: int = Field(8, ge=1, le=256)
    """Shards that each reader shuffles together."""
    loaders: int | None = Field(None, ge=0, le=64)
    """Processes that read for each worker, or render for one on a CPU; by default 4 with a GPU, and none without."""
    cache: str | None = None
    """A directory on each node in which to cache shards from S3."""
    cache_gb: float = Field(20, gt=0)
    """The size limit of the cache, in GB."""


class GeneratedDataConfig(ControlsConfig):
    generators: Annotated[OneOrMany[GeneratorShareInput], FlagOptions("MODEL[=SHARE]", repeated_flag="--generator")] = (
        Field([], max_length=64)
    )
    """Instead of `data`: the generators that render fingers during training. The controls of `generate` apply, and by
    default give every skin and kind."""
    identities: int | None = Field(None, ge=2, le=10**9)
    """With `generators`, the number of distinct fingers. By default no finger comes twice."""


class PrintSourceRecipe(GeneratedDataConfig, StreamingRecipe):
    """The recipe of a job that trains on datasets, or on prints that it renders."""

    data: OneOrMany[str] = Field([], max_length=64)
    """The datasets to train on."""

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if self.data and (keys := [key for key in GeneratedDataConfig.model_fields if getattr(self, key)]):
            raise ValueError(
                f"{keys[0]} applies to prints that are rendered during training: give it or data, not both"
            )
        return self

    def get_resume_settings(self) -> dict[str, Any]:
        """Omit the generators and their controls, which a run records as its resolved plan."""
        settings = super().get_resume_settings()
        return {key: value for key, value in settings.items() if key not in GeneratedDataConfig.model_fields}


class OptimizerSchedule(ConfigModel):
    """The learning rate does not depend on `steps`, so a run that is continued equals one that never stopped."""

    learning_rate: float = Field(0.004, gt=0)
    weight_decay: float = Field(0.1, ge=0)
    warmup_steps: int = Field(100, ge=1)
    decay_until: int | None = Field(None, ge=1)
    """The step at which the learning rate has decayed linearly to 2% of its peak. By default it is constant."""
    average_steps: int = Field(200, ge=1)
    """The half-life of the exported weights' moving average, in steps."""

    def compute_decay_factor(self, step: int) -> float:
        """Return the fraction of the peak learning rate that the decay leaves at `step`."""
        return max(_MIN_DECAY_FACTOR, 1 - step / self.decay_until) if self.decay_until else 1

    def compute_learning_rate(self, step: int) -> float:
        """Return the learning rate at `step`, counted from 0, with warm-up and decay."""
        return self.learning_rate * min(1, (step + 1) / self.warmup_steps) * self.compute_decay_factor(step)
