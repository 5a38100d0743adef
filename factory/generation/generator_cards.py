"""What a generator's model card says about its capabilities."""

from typing import Any

from fpfactory.registry.catalog import StoredModel


def is_master_based(model: StoredModel) -> bool:
    """Return whether `model` takes its ridges from the procedural master print."""
    return model.card.arch in ("procedural", "ridge", "cgan")


def list_sensor_settings(model: StoredModel) -> list[dict[str, Any]]:
    """Return the settings of each sensor that `model` was fitted to."""
    return model.card.settings.get("sensors", [])
