"""The immutable plan that defines a synthetic dataset's samples, resolved from a recipe or from recipe.json."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fpfactory.core.errors import FactoryError
from fpfactory.core.frame import FrameSize
from fpfactory.dataset.enhanced_truth import TRUTH_RESTRICTED_KEY
from fpfactory.dataset.models import open_model_for_dataset
from fpfactory.generation.controls import (
    CONTROL_NAMES,
    build_rendering_config,
    check_controls,
    check_sensors,
    serialize_controls,
)
from fpfactory.generation.frame_selection import select_frame_and_dpi
from fpfactory.generation.generator_cards import is_master_based, list_sensor_settings
from fpfactory.generation.recipe import Precision, SynthesisConfig, normalize_choice_name
from fpfactory.generation.rendering_versions import check_rendering_version
from fpfactory.models.common.rendering_config import REFERENCE_DPI, RENDERING_VERSION, RenderingConfig
from fpfactory.registry.catalog import ModelKind, StoredModel, create_procedural_model, open_model
from fpfactory.storage import Store
from fpfactory.storage.records import RecipeLock


@dataclass(frozen=True, kw_only=True)
class GenerationPlan:
    """Everything that determines the samples, validated and with its models opened. It is picklable.

    Attributes:
        generators: the generators, which are interleaved by identity.
        generator_shares: each generator's share of the identities. They sum to 1.
        generator_hardships: each generator's hardship, which overrides that of `rendering`.
        seed: selects the fingers.
        impressions: the number of images of each finger.
        rendering: the settings that all generators share.
        precision: the dtype for autocast.
        enhancer: the model that is applied to every image, if any.
        keep_raw: whether samples also hold the image before enhancement.
        sensor_shares: pairs of a normalized sensor name and its share; empty for the training data's shares.
        truth_restricted: whether the ground truth describes the enhanced image.
    """

    generators: tuple[StoredModel, ...]
    generator_shares: tuple[float, ...]
    generator_hardships: tuple[float, ...]
    seed: int
    impressions: int
    rendering: RenderingConfig
    precision: Precision
    enhancer: StoredModel | None
    keep_raw: bool
    sensor_shares: tuple[tuple[str, float], ...]
    truth_restricted: bool

    @property
    def frame(self) -> FrameSize:
        return FrameSize(self.rendering.width, self.rendering.height)

    @property
    def raster_pixel_count(self) -> float:
        """The pixels that a master-based generator renders for an image. It downsamples to a dpi under 500."""
        return self.frame.pixel_count * max(1, REFERENCE_DPI / self.rendering.dpi) ** 2

    @property
    def all_models(self) -> list[StoredModel]:
        return [*self.generators, *filter(None, [self.enhancer])]

    @property
    def finger_spaces(self) -> list[str]:
        """Each generator's finger space. Master-based generators share one, since a latent gives them one master."""
        master_space = f"master-{self.rendering.version}"
        return [master_space if is_master_based(model) else model.hash for model in self.generators]

    def get_rendering_config(self, generator_index: int) -> RenderingConfig:
        """Return `rendering` with the hardship and sensor shares of `generators[generator_index]`."""
        shares_by_name = dict(self.sensor_shares)
        sensors = list_sensor_settings(self.generators[generator_index]) if shares_by_name else []
        shares = tuple(shares_by_name.get(normalize_choice_name(sensor["name"]), 0.0) for sensor in sensors)
        hardship = self.generator_hardships[generator_index]
        return dataclasses.replace(self.rendering, hardship=hardship, sensor=shares or None)

    def to_stored_recipe(self) -> dict[str, Any]:
        """Serialize the plan for recipe.json. `parse_stored_recipe` is the inverse.

        Returns:
            The JSON value that the recipe's hash covers. Unused settings are omitted, so that adding a setting
            changes no existing hash.
        """
        rendering = self.rendering
        recipe: dict[str, Any] = {
            "job": "generate",
            "seed": self.seed,
            "impressions": self.impressions,
            "size": self.frame.recipe_value,
            "dpi": rendering.dpi,
            "precision": self.precision,
            "rendering_version": rendering.version,
        }
        if self.enhancer:
            recipe |= {"enhancer": self.enhancer.hash, "keep_raw": self.keep_raw}
        optional_settings = {
            "hardship": rendering.hardship,
            "truth": rendering.truth,
            TRUTH_RESTRICTED_KEY: self.truth_restricted,
        }
        recipe |= {key: value for key, value in optional_settings.items() if value}
        recipe |= serialize_controls(rendering)
        if self.sensor_shares:
            recipe["sensor"] = dict(self.sensor_shares)
        recipe["generators"] = [
            {"name": model.name, "sha256": model.hash, "share": share}
            | ({"hardship": hardship} if hardship != rendering.hardship else {})
            for model, share, hardship in zip(
                self.generators, self.generator_shares, self.generator_hardships, strict=True
            )
        ]
        return recipe


class _InheritedSettings(NamedTuple):
    """The settings that a stored dataset keeps when it grows, even if their defaults have changed since."""

    rendering_version: int
    hardship: float
    generator_hardships: tuple[float, ...]


def _parse_inherited_settings(recipe: Mapping[str, Any], generators: Sequence[StoredModel]) -> _InheritedSettings:
    """Read the inherited settings for `generators` from a stored `recipe`, which may be that of another job."""
    hardship = recipe.get("hardship", 0.0)
    overrides = {entry["name"]: entry["hardship"] for entry in recipe.get("generators", ()) if "hardship" in entry}
    return _InheritedSettings(
        rendering_version=recipe.get("rendering_version", RENDERING_VERSION),
        hardship=hardship,
        generator_hardships=tuple(overrides.get(model.name, hardship) for model in generators),
    )


def parse_stored_recipe(
    recipe: Mapping[str, Any], generators: Sequence[StoredModel], enhancer: StoredModel | None
) -> GenerationPlan:
    """Rebuild a plan from the result of `GenerationPlan.to_stored_recipe`.

    Args:
        recipe: the stored recipe.
        generators: the generators that it names, in order.
        enhancer: the enhancer that it names, if any.

    Returns:
        The plan. Its rendering version may be one that `check_rendering_version` rejects.
    """
    inherited = _parse_inherited_settings(recipe, generators)
    rendering = build_rendering_config(
        FrameSize.parse(recipe["size"]),
        recipe["dpi"],
        inherited.rendering_version,
        inherited.hardship,
        recipe.get("truth", False),
        controls=recipe,
    )
    return GenerationPlan(
        generators=tuple(generators),
        generator_shares=tuple(entry["share"] for entry in recipe["generators"]),
        generator_hardships=inherited.generator_hardships,
        seed=recipe["seed"],
        impressions=recipe["impressions"],
        rendering=rendering,
        precision=recipe["precision"],
        enhancer=enhancer,
        keep_raw=recipe.get("keep_raw", False),
        sensor_shares=tuple(recipe.get("sensor", {}).items()),
        truth_restricted=TRUTH_RESTRICTED_KEY in recipe,
    )


def _open_model(location: str, kind: ModelKind, output_store: Store | None) -> StoredModel:
    return open_model_for_dataset(location, kind, output_store) if output_store else open_model(location, kind)


def _deduplicate_names(models: Sequence[StoredModel]) -> list[StoredModel]:
    """Append a hash prefix to the name of each user's model that shares its name with another model."""
    names = [model.name for model in models]
    return [
        model
        if model.is_bundled or not model.store or names.count(model.name) == 1
        else dataclasses.replace(model, name=f"{model.name}-{model.hash[:8]}")
        for model in models
    ]


def _select_hardships(
    recipe: SynthesisConfig, inherited: _InheritedSettings | None, generators: Sequence[StoredModel]
) -> tuple[float, tuple[float, ...]]:
    """Return the shared hardship and each generator's.

    The default is in a model's card: a fitted model's is 0, since it already reproduces its data's difficulty.
    """
    if recipe.hardship is not None:
        return recipe.hardship, (recipe.hardship,) * len(generators)
    if inherited:
        return inherited.hardship, inherited.generator_hardships
    defaults = {
        model.name: float(model.card.settings.get("hardship", 1)) for model in generators if is_master_based(model)
    }
    max_hardship = max(defaults.values(), default=0.0)
    return max_hardship, tuple(defaults.get(model.name, max_hardship) for model in generators)


def _open_enhancer(
    location: str, dpi: int, generators: Sequence[StoredModel], output_store: Store | None
) -> StoredModel:
    enhancer = _open_model(location, "enhancer", output_store)
    if dpi != REFERENCE_DPI:
        raise FactoryError(f"--enhance needs {REFERENCE_DPI} dpi, not {dpi}: generate without it, then run `enhance`")
    if not enhancer.is_bundled and any(model.name == enhancer.name for model in generators):
        return dataclasses.replace(enhancer, name=f"{enhancer.name}-enhancer")
    return enhancer


def resolve_generation_plan(recipe: SynthesisConfig, output_store: Store | None = None) -> GenerationPlan:
    """Resolve `recipe` into a plan, without writing anything.

    Args:
        recipe: the requested settings.
        output_store: where the dataset goes. A dataset that is already there supplies its copies of bundled models,
            and the defaults for the rendering version and the hardship.

    Returns:
        The plan.

    Raises:
        FactoryError: if a model is missing or does not support a setting, or if the rendering version is retired.
    """
    generators = _deduplicate_names(
        [
            create_procedural_model()
            if entry.model == "procedural"
            else _open_model(entry.model, "generator", output_store)
            for entry in recipe.generators
        ]
    )
    lock = RecipeLock.load_if_exists(output_store, RecipeLock.KEY) if output_store else None
    inherited = _parse_inherited_settings(lock.recipe, generators) if lock else None
    version = recipe.rendering_version or (inherited.rendering_version if inherited else RENDERING_VERSION)
    check_rendering_version(version, generators)
    check_sensors(recipe, generators)
    check_controls(recipe, generators)

    frame, dpi = select_frame_and_dpi(recipe, [model for model in generators if model.store])
    # The procedural generator has no store, and its hash covers the frame.
    generators = [model if model.store else create_procedural_model(frame.recipe_value) for model in generators]
    hardship, generator_hardships = _select_hardships(recipe, inherited, generators)
    controls = {name: getattr(recipe, name) for name in CONTROL_NAMES}
    enhancer = _open_enhancer(recipe.enhance, dpi, generators, output_store) if recipe.enhance else None
    total_share = sum(entry.share for entry in recipe.generators)
    return GenerationPlan(
        generators=tuple(generators),
        generator_shares=tuple(round(entry.share / total_share, 12) for entry in recipe.generators),
        generator_hardships=generator_hardships,
        seed=recipe.seed,
        impressions=recipe.impressions,
        rendering=build_rendering_config(frame, dpi, version, hardship, recipe.truth, controls),
        precision=recipe.precision,
        enhancer=enhancer,
        keep_raw=recipe.keep_raw,
        sensor_shares=tuple((recipe.sensor or {}).items()),
        truth_restricted=bool(enhancer and recipe.truth),
    )
