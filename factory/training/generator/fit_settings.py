"""The settings of `train-generator` for the architectures that are fitted to sensors: `cgan` and `ridge`."""

from pydantic import Field

from fpfactory.config.recipes import ConfigModel

DEFAULT_INIT_MODEL = "ridge-w1"  # the bundled model that `ridge` starts from
CGAN_DEFAULTS = {"steps": 4000, "learning_rate": 0.004, "snapshot_every": 2000, "checkpoint_every": 500}


class SensorFitSettings(ConfigModel):
    held_back: float = Field(0.1, ge=0, le=0.5)
    """The fraction of each sensor's prints that is held out of training, to measure `look_distance`."""
    hardship: float = Field(0.0, ge=0, le=4)
    """The hardship that `generate` applies to this model when it is given none."""


class CganSettings(SensorFitSettings):
    decay_until: int = Field(4000, ge=1)
    """The learning rate falls linearly from half this step to this step. Set it to `steps` for a longer fit."""


class RidgeSettings(SensorFitSettings):
    from_scratch: bool = False
    """Start from random weights, as the bundled generators did, and not from `ridge-w1`."""
