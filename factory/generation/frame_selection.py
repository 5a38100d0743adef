"""Selecting a plan's frame size and resolution from its recipe and generators."""

from collections.abc import Collection, Sequence

from fpfactory.core.errors import FactoryError
from fpfactory.core.frame import FrameSize
from fpfactory.generation.generator_cards import is_master_based, list_sensor_settings
from fpfactory.generation.recipe import DEFAULT_CAPTURE_TYPE, MAX_FRAME_SIDE_PX, SynthesisConfig, normalize_choice_name
from fpfactory.registry.catalog import StoredModel, create_procedural_model

_MIN_MASTER_DPI = 250


def _compute_bounding_frame(frames: Sequence[tuple[int, int]]) -> FrameSize:
    return FrameSize(max(width for width, _ in frames), max(height for _, height in frames))


def _get_native_frame(model: StoredModel, sensor_names: Collection[str] = ()) -> FrameSize:
    """Return the frame that covers the named sensors of `model`, or its default frame if none is named."""
    sensor_frames = [
        (sensor["width"], sensor["height"])
        for sensor in list_sensor_settings(model)
        if normalize_choice_name(sensor["name"]) in sensor_names
    ]
    return _compute_bounding_frame(sensor_frames) if sensor_frames else FrameSize.parse(model.card.settings["size"])


def _list_capture_frames(capture_type_names: Collection[str]) -> list[tuple[int, int]]:
    """Return the `min_frame_size` of each named capture type that has one."""
    names = [name for name in capture_type_names if name != DEFAULT_CAPTURE_TYPE]
    if not names:
        return []
    from fpfactory.models.capture.capture_types import get_capture_type  # imports torch, which takes seconds

    return [frame for name in names if (frame := get_capture_type(name).min_frame_size)]


def _compute_default_frame(recipe: SynthesisConfig, models: Sequence[StoredModel], dpi: int) -> FrameSize:
    """Return the frame at `dpi` that covers the native frame of `models[0]` and each requested capture type."""
    sensor_names = recipe.sensor or {}
    native_frame = _get_native_frame(models[0], sensor_names)
    capture_frames = _list_capture_frames(recipe.kind or {})
    if not capture_frames and all(map(is_master_based, models)):
        for model in models[1:]:
            frame = _get_native_frame(model, sensor_names)
            if frame != native_frame:
                raise FactoryError(f"{models[0].name} makes {native_frame}, and {model.name} {frame}: give --size")
    native_dpi = models[0].card.settings["dpi"]
    bounding_frame = _compute_bounding_frame([native_frame, *capture_frames])
    return FrameSize(*(min(MAX_FRAME_SIDE_PX, round(side * dpi / native_dpi)) for side in bounding_frame))


def select_frame_and_dpi(recipe: SynthesisConfig, trained_models: Sequence[StoredModel]) -> tuple[FrameSize, int]:
    """Select the frame and resolution. A `stylegan2` model supports only its own; the others support any.

    Args:
        recipe: the requested settings.
        trained_models: the recipe's generators, except `procedural`.

    Raises:
        FactoryError: if a generator does not support the result, or if the generators' default frames differ.
    """
    fixed_frame_models = [model for model in trained_models if not is_master_based(model)]
    reference_models = fixed_frame_models or trained_models or [create_procedural_model()]
    dpi = recipe.dpi or reference_models[0].card.settings["dpi"]
    frame = recipe.size or _compute_default_frame(recipe, reference_models, dpi)
    for model in fixed_frame_models:
        native_frame = _get_native_frame(model)
        native_dpi = model.card.settings["dpi"]
        if (native_frame, native_dpi) != (frame, dpi):
            raise FactoryError(
                f"{model.name} is a stylegan2 model, which makes only {native_frame} at {native_dpi} dpi, "
                f"but this dataset is {frame} at {dpi} dpi"
            )
    if dpi < _MIN_MASTER_DPI and len(fixed_frame_models) < len(recipe.generators):
        raise FactoryError(f"`cgan`, `ridge` and `procedural` render from {_MIN_MASTER_DPI} to 1,000 dpi, not at {dpi}")
    return frame, dpi
