"""The settings of `generate` and `Synthesizer`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from fpfactory.config.recipes import ArtifactKind, ConfigModel, FlagOptions, OneOrMany, OutputRecipe
from fpfactory.core.errors import format_name_suggestion
from fpfactory.core.frame import FrameSize, FrameSizeField
from fpfactory.models.common.rendering_config import CAPTURE_TYPES, PATTERN_CLASSES, RENDERING_VERSION, SKIN_CONDITIONS

MIN_FRAME_SIDE_PX = 32
MAX_FRAME_SIDE_PX = 1600
DEFAULT_CAPTURE_TYPE = CAPTURE_TYPES[0]
Precision = Literal["float32", "float16", "bfloat16"]


class GeneratorShare(ConfigModel):
    """A generator in the mix. `MODEL` and `MODEL=SHARE` are short for this."""

    model: str
    share: float = Field(1.0, gt=0, le=1e12)


def _parse_generator_share(value: Any) -> Any:
    if isinstance(value, dict | GeneratorShare):
        return value
    model, _, share = str(value).rpartition("=")
    return {"model": model, "share": share} if model and "/" not in share else {"model": str(value)}


GeneratorShareInput = Annotated[
    GeneratorShare, BeforeValidator(_parse_generator_share, json_schema_input_type=GeneratorShare | str)
]


def normalize_choice_name(name: Any) -> str:
    """Convert `name` to lower case, and replace its spaces and underscores with hyphens."""
    return re.sub(r"[\s_]+", "-", str(name).strip().lower())


def _parse_named_shares(value: Any) -> Any:
    """Parse `NAME`, `NAME=SHARE`, a list of those, or a mapping into shares by normalized name."""
    if value is None:
        return None
    entries = value if isinstance(value, list | tuple) else [value]
    pairs = value.items() if isinstance(value, dict) else [[*str(entry).split("=", 1), 1][:2] for entry in entries]
    shares = {normalize_choice_name(name): share for name, share in pairs}
    if len(shares) < len(pairs):
        raise ValueError("a name is given twice: give it once, as NAME=SHARE")
    return shares


def _create_share_validator(choices: tuple[str, ...] | None = None) -> AfterValidator:
    """Create a validator that scales shares to sum to 1, and accepts only the names in `choices`, if given."""

    def normalize_shares(shares: dict[str, float] | None) -> dict[str, float] | None:
        if shares is None:
            return None
        names = choices or sorted(shares)
        for name in shares:
            if name not in names:
                raise ValueError(f"there is no '{name}': {format_name_suggestion(name, names)}")
        total_share = sum(shares.values())
        if not total_share:
            raise ValueError("give a name a share above 0")
        return {name: round(shares[name] / total_share, 12) for name in names if shares.get(name)}

    return AfterValidator(normalize_shares)


NamedShares = Annotated[
    dict[str, Annotated[float, Field(ge=0, le=1e12)]] | None,
    BeforeValidator(_parse_named_shares, json_schema_input_type=dict[str, float] | list[str] | str | None),
]
_SHARES_METAVAR = "NAME[=SHARE]"


class ControlsConfig(ConfigModel):
    """The keys that control the fingers and their capture."""

    pattern: Annotated[
        NamedShares,
        _create_share_validator(PATTERN_CLASSES),
        FlagOptions(_SHARES_METAVAR, repeated_flag="--pattern", default_text="natural rates"),
    ] = None
    """The fingers' patterns: arch, tented-arch, left-loop, right-loop or whorl."""
    skin: Annotated[
        NamedShares,
        _create_share_validator(SKIN_CONDITIONS),
        FlagOptions(_SHARES_METAVAR, repeated_flag="--skin", default_text="as hardship has it"),
    ] = None
    """The impressions' skin: normal, dry, wet or worn. The shares also hold within each finger."""
    kind: Annotated[
        NamedShares,
        _create_share_validator(CAPTURE_TYPES),
        FlagOptions(_SHARES_METAVAR, repeated_flag="--kind", default_text=DEFAULT_CAPTURE_TYPE),
    ] = Field(
        None,
        description=f"The impressions' capture types: {', '.join(CAPTURE_TYPES[:-1])} or {CAPTURE_TYPES[-1]}. "
        "The shares also hold within each finger.",
    )
    sensor: Annotated[
        NamedShares,
        _create_share_validator(),
        FlagOptions(_SHARES_METAVAR, repeated_flag="--sensor", default_text="as in the training data"),
    ] = None
    """Which of the generators' fitted sensors take the impressions. The shares also hold within each finger."""
    size: Annotated[FrameSizeField | None, FlagOptions("N|WxH")] = None
    """The frame in pixels. By default it covers the generators' own frame, and a whole print of each capture type."""
    dpi: int | None = Field(None, ge=100, le=1000)
    """The resolution, from 250 to 1,000; by default the generators' own."""
    rotation: Annotated[float | None, FlagOptions("DEGREES")] = Field(None, ge=0, le=180)
    """Rotate each print by a uniform random angle of up to this size. By default the angles are as in real prints."""
    fingers_per_subject: int | None = Field(None, ge=1, le=10)
    """Group the fingers into subjects, with positions on their hands."""
    lookalikes: int | None = Field(None, ge=2, le=100)
    """This many consecutive fingers share one ridge flow, and differ only in their minutiae and creases."""
    hardship: float | None = Field(None, ge=0, le=4)
    """How often impressions are careless, wet, dry or dirty; by default 0 for a generator that was fitted to
    your prints, 1 for the bundled ones and `procedural`, or what the dataset at `out` has."""

    @field_validator("size")
    @classmethod
    def _check_size(cls, frame: FrameSize | None) -> FrameSize | None:
        if frame and not MIN_FRAME_SIDE_PX <= min(frame) <= max(frame) <= MAX_FRAME_SIDE_PX:
            raise ValueError(f"each side must be from {MIN_FRAME_SIDE_PX} to {MAX_FRAME_SIDE_PX:,} pixels")
        return frame


class _SamplingConfig(ConfigModel):
    impressions: int = Field(11, ge=1, le=100)
    """Images of each finger."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Datasets with different seeds hold different fingers."""
    generators: Annotated[
        OneOrMany[GeneratorShareInput],
        FlagOptions("MODEL[=SHARE]", repeated_flag="--generator", default_text="cgan-w1 and cgan-w20"),
    ] = Field([GeneratorShare(model="cgan-w1"), GeneratorShare(model="cgan-w20")], min_length=1, max_length=64)
    """The generators to mix: `procedural`, bundled names or URIs, each with an optional share."""
    truth: bool = False
    """Store each print's minutiae, mask, orientation, clean ridges and warp."""


class SynthesisConfig(ControlsConfig, _SamplingConfig):
    """The keys that define the samples."""

    enhance: Annotated[str | None, FlagOptions("MODEL", implicit_value="finger-unet")] = None
    """An enhancer that every image goes through. The flag alone means `finger-unet`."""
    keep_raw: bool = False
    """Keep the raw image beside the enhanced one, as .raw.png."""
    precision: Precision = "float32"
    """The networks' precision. The half precisions are for GPUs."""
    rendering_version: int | None = Field(None, ge=1, le=RENDERING_VERSION)
    """The version of the rendering code; by default the current one, or that of the dataset at `out`.
    All generators but `stylegan2` support only the current one."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if len({entry.model for entry in self.generators}) < len(self.generators):
            raise ValueError("a generator is named twice: name it once, as MODEL=SHARE")
        if self.lookalikes and self.fingers_per_subject:
            raise ValueError("a subject's fingers have flows of their own: give lookalikes or fingers_per_subject")
        if self.keep_raw and not self.enhance:
            raise ValueError("keep_raw needs an enhancer: give --enhance")
        return self


class _DatasetSizeConfig(ConfigModel):
    identities: int = Field(100, ge=1, le=100_000_000)
    """The number of fingers. A dataset at `out` that has fewer grows to this number."""
    shard_identities: int | None = Field(None, ge=1)
    """Fingers in each shard; by default about 2,000 images' worth, fewer in a small dataset and more in a huge one."""


class GenerateRecipe(OutputRecipe, SynthesisConfig, _DatasetSizeConfig):
    """The settings of `generate` and `plan`."""

    INPUT_ARTIFACTS = {"generators": "generator", "enhance": "enhancer"}

    def get_output_artifacts(self) -> dict[str, ArtifactKind]:
        return {"": "dataset"}
