"""A recipe's controls: their validation, and their conversion to and from a `RenderingConfig`."""

from collections.abc import Mapping, Sequence
from typing import Any

from fpfactory.core.errors import FactoryError, format_name_suggestion
from fpfactory.core.frame import FrameSize
from fpfactory.generation.generator_cards import is_master_based, list_sensor_settings
from fpfactory.generation.recipe import SynthesisConfig, normalize_choice_name
from fpfactory.models.common.rendering_config import CAPTURE_TYPES, PATTERN_CLASSES, SKIN_CONDITIONS, RenderingConfig
from fpfactory.registry.catalog import StoredModel

_CHOICES_BY_CONTROL = {"pattern": PATTERN_CLASSES, "skin": SKIN_CONDITIONS, "kind": CAPTURE_TYPES}
CONTROL_NAMES = ("rotation", "fingers_per_subject", "lookalikes", *_CHOICES_BY_CONTROL)


def check_sensors(recipe: SynthesisConfig, generators: Sequence[StoredModel]) -> None:
    """Reject a sensor name that one of `generators` was not fitted to."""
    if not recipe.sensor:
        return
    for model in generators:
        names = [normalize_choice_name(sensor["name"]) for sensor in list_sensor_settings(model) if sensor["name"]]
        if not names:
            raise FactoryError(
                f"{model.name} knows no sensor by name: leave out --sensor, "
                "or give generators that were fitted to prints with a sensor label"
            )
        if unknown_names := recipe.sensor.keys() - set(names):
            name = min(unknown_names)
            raise FactoryError(f"{model.name} has no sensor '{name}': {format_name_suggestion(name, names)}")


def check_controls(recipe: SynthesisConfig, generators: Sequence[StoredModel]) -> None:
    """Reject the settings that only master-based generators support."""
    requested_controls = [name for name in CONTROL_NAMES if getattr(recipe, name) is not None]
    requested_settings = ["truth"] if recipe.truth else requested_controls
    for model in generators:
        if requested_settings and not is_master_based(model):
            raise FactoryError(
                f"{model.name} is a stylegan2 model, which has no {requested_settings[0]} to give or control, "
                "since it renders no master print: use `cgan`, `ridge` or `procedural` generators"
            )
    if recipe.hardship and not any(map(is_master_based, generators)):
        raise FactoryError("hardship applies only to `cgan`, `ridge` and `procedural` generators: leave it out")


def serialize_controls(rendering: RenderingConfig) -> dict[str, Any]:
    """Return the stored recipe's entries for the controls that `rendering` sets, with shares by name."""
    controls = {}
    for control in CONTROL_NAMES:
        value = getattr(rendering, control)
        if value is None:
            continue
        if choices := _CHOICES_BY_CONTROL.get(control):
            value = {choice: share for choice, share in zip(choices, value, strict=True) if share}
        controls[control] = value
    return controls


def build_rendering_config(
    frame: FrameSize, dpi: int, version: int, hardship: float, truth: bool, controls: Mapping[str, Any]
) -> RenderingConfig:
    """Build the shared rendering settings. `controls` has keys of `CONTROL_NAMES`, and gives shares by name."""
    fields: dict[str, Any] = {control: controls.get(control) for control in CONTROL_NAMES}
    for control, choices in _CHOICES_BY_CONTROL.items():
        if shares := fields[control]:
            fields[control] = tuple(shares.get(choice, 0.0) for choice in choices)
    return RenderingConfig(frame.width, frame.height, dpi, version, hardship, truth, **fields)
