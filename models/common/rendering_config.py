"""The immutable rendering settings that a recipe resolves to and that every generator receives."""

from dataclasses import dataclass

REFERENCE_DPI = 500  # lengths on a finger are pixels at this resolution
RENDERING_VERSION = 4  # increment it when a recipe's pixels change, which the golden test detects

PATTERN_CLASSES = ("arch", "tented-arch", "left-loop", "right-loop", "whorl")
SKIN_CONDITIONS = ("normal", "dry", "wet", "worn")
CAPTURE_TYPES = ("plain", "rolled", "latent")  # each names a module of `models.capture`


@dataclass(frozen=True)
class RenderingConfig:
    """Share tuples follow the order of the names above and sum to 1. None selects the default distribution."""

    width: int = 384
    height: int = 384
    dpi: int = REFERENCE_DPI
    version: int = RENDERING_VERSION
    hardship: float = 0.0
    truth: bool = False
    rotation: float | None = None  # the maximum, in degrees
    fingers_per_subject: int | None = None
    lookalikes: int | None = None
    pattern: tuple[float, ...] | None = None
    skin: tuple[float, ...] | None = None
    kind: tuple[float, ...] | None = None
    sensor: tuple[float, ...] | None = None  # in the order of one generator's sensors
