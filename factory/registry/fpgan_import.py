"""`import-fpgan`: conversion of a model directory of the FPGAN-Control authors' release to this model format."""

import hashlib
import json
import pickle
from pathlib import Path
from typing import Annotated, Any

import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor

from fpfactory.config.recipes import ConfigModel, FlagOptions
from fpfactory.core.errors import FactoryError
from fpfactory.models.stylegan2.generator import StyleGAN2, list_level_resolutions
from fpfactory.registry.catalog import MODEL_CARD_KEY, MODEL_WEIGHTS_KEY, ModelCard, StoredModel, open_model
from fpfactory.registry.lineage import Lineage
from fpfactory.runtime.progress import log
from fpfactory.storage import open_output_store
from fpfactory.storage.outputs import OutputFiles
from fpfactory.storage.records import RecipeLock, get_library_versions

FPGAN_LICENSE_NOTICE = (
    "Weights imported from the FPGAN-Control authors' release are under their non-commercial licence, "
    "and the real prints that they trained on are not recorded."
)


class FpganImportRecipe(ConfigModel):
    folder: Path
    """The local directory that contains args.json and checkpoint/."""
    out: Annotated[str, FlagOptions("URI")]
    """The output location of the model: a local path or an s3:// URI."""
    dpi: int = Field(500, ge=100, le=1000)
    """The resolution of the model's images."""


def _read_model_config(directory: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """Return the network settings in args.json, and the length of each latent group in order of offset."""
    try:
        arguments = json.loads((directory / "args.json").read_bytes())
        model_config = arguments["model_config"]
        groups = arguments["training_config"]["sub_groups_dict"]
        group_ranges = sorted((*group["place_in_latent"], name) for name, group in groups.items())
        if (
            model_config.get("vanilla")
            or not model_config["split_fc"]
            or "id" not in groups
            or not list_level_resolutions(model_config["size"])
        ):
            raise FactoryError(f"{directory} is not an FPGAN-Control model of up to 512 px with an `id` latent group")
        return model_config, {name: stop - start for start, stop, name in group_ranges}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FactoryError(f"{directory}/args.json is not in the authors' layout ({error!r})") from None


def _read_weights(directory: Path) -> dict[str, Tensor]:
    """Return the averaged generator weights of the latest checkpoint."""
    path = max((directory / "checkpoint").glob("[!.]*.pt"), default=None)
    if path is None:
        raise FactoryError(
            f"{directory} has no checkpoint/*.pt: give the directory that contains args.json and checkpoint/"
        )
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)["g_ema"]
        return {name.removeprefix("module."): value.float() for name, value in weights.items()}
    except pickle.UnpicklingError:
        raise FactoryError(f"{path} holds more than tensors, or is damaged: loading it could run code") from None
    except RuntimeError, EOFError, KeyError, TypeError, AttributeError, IndexError:
        raise FactoryError(f"{path} is damaged, or has no weights under g_ema") from None


def _convert_weights(
    source: dict[str, Tensor], group_names: list[str], level_count: int, mapping_depth: int
) -> dict[str, Tensor]:
    """Convert the authors' state dict `source` to that of `StyleGAN2`."""
    converted = {"start": source["input.input"]}
    for parameter in ("weight", "bias"):
        for index, name in enumerate(group_names):
            for layer in range(mapping_depth):
                source_key = f"style.{name}.{layer + 1}.{parameter}"  # the source's layer 0 is the pixel norm
                converted[f"mappings.{index}.layers.{layer}.{parameter}"] = source[source_key]
    layer_names = ["conv1", *(f"convs.{index}" for index in range(2 * level_count - 2))]
    output_names = ["to_rgb1", *(f"to_rgbs.{index}" for index in range(level_count - 1))]
    for prefix, source_names in (("layers", layer_names), ("outputs", output_names)):
        for index, name in enumerate(source_names):
            parameters = {f"style.{key}": source[f"{name}.conv.modulation.{key}"] for key in ("weight", "bias")}
            weight = source[f"{name}.conv.weight"][0]
            if prefix == "layers":
                parameters["weight"] = weight
                parameters["noise"] = source[f"{name}.noise.weight"]
                parameters["bias"] = source[f"{name}.activate.bias"]
            else:  # the output is linear in these, so their mean gives the mean of three image channels
                parameters["weight"] = weight.mean(0, keepdim=True)
                parameters["bias"] = source[f"{name}.bias"].mean().view(1)
            converted |= {f"{prefix}.{index}.{key}": value for key, value in parameters.items()}
    return {name: value.clone(memory_format=torch.contiguous_format) for name, value in converted.items()}


def import_fpgan(recipe: FpganImportRecipe) -> StoredModel:
    """Convert an FPGAN-Control model and store it as a `stylegan2` generator.

    Args:
        recipe: The source directory, the output location and the resolution.

    Returns:
        The stored generator, whose lineage has `FPGAN_LICENSE_NOTICE`.

    Raises:
        FactoryError: The source is invalid or unsupported, or the output location has other content.
    """
    directory = recipe.folder
    store = open_output_store(recipe.out)
    model_config, group_lengths = _read_model_config(directory)
    level_count = len(list_level_resolutions(model_config["size"]))
    try:
        weights = _convert_weights(_read_weights(directory), list(group_lengths), level_count, model_config["n_mlp"])
        settings = {
            "size": model_config["size"],
            "dpi": recipe.dpi,
            "channels": [len(weights[f"layers.{2 * level}.weight"]) for level in range(level_count)],
            "groups": [("id" if name == "id" else "app", length) for name, length in group_lengths.items()],
            "mapping_depth": model_config["n_mlp"],
        }
        with torch.device("meta"):
            StyleGAN2(**settings).load_state_dict(weights, assign=True)
    except (KeyError, RuntimeError) as error:
        raise FactoryError(f"the checkpoint in {directory} does not match its args.json: {error!s:.200}") from None
    content = safetensors.torch.save(weights)
    card = ModelCard(
        kind="generator",
        arch="stylegan2",
        settings=settings,
        weights_sha256=hashlib.sha256(content).hexdigest(),
        lineage=Lineage(notices=[FPGAN_LICENSE_NOTICE]),
        libraries=get_library_versions(),
    )
    recipe_lock = RecipeLock.from_recipe(
        {"job": "import-fpgan", "weights_sha256": card.weights_sha256, "dpi": recipe.dpi}
    )
    recipe_lock.acquire(store)
    OutputFiles(store, owns_unrecorded=True).write({MODEL_WEIGHTS_KEY: content, MODEL_CARD_KEY: card.encode()})
    log.info(FPGAN_LICENSE_NOTICE)
    return open_model(store, "generator")
