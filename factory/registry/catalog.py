"""The model format, and lookup of a model by bundled name or URI. Only `load_network` imports torch."""

import hashlib
import operator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from fpfactory.core.errors import CorruptFileError, FactoryError
from fpfactory.registry.lineage import Lineage, TrainingDatasetReference
from fpfactory.storage import Store, StoreLocation, open_store
from fpfactory.storage.records import JsonRecord, hash_json

ModelKind = Literal["generator", "recognizer", "enhancer"]
_KINDS_WITH_ARTICLE = {"generator": "a generator", "recognizer": "a recognizer", "enhancer": "an enhancer"}
BUNDLED_MODELS_DIRECTORY = Path(__file__).parents[1] / "models" / "bundled"
MODEL_CARD_KEY = "model.json"
FAST_RECOGNIZER_NAME = "recognizer-fast"  # the bundled model for checks that compare many whole prints
MODEL_WEIGHTS_KEY = "model.safetensors"
SUPERSEDED_MODELS_PREFIX = "earlier"  # the subdirectory in which a continued run stores the models that it replaced


class ModelCard(JsonRecord):
    """model.json, written after the weights."""

    kind: ModelKind
    arch: str
    settings: dict[str, Any]  # the network's arguments
    weights_sha256: str
    training: dict[str, Any] = {}  # the resolved recipe, the data's hashes and the step
    metrics: dict[str, float] = {}
    lineage: Lineage = Lineage()
    # Only recognizers record this. No hash depends on it.
    training_data: list[TrainingDatasetReference] = Field([], exclude_if=operator.not_)
    libraries: dict[str, str] = {}


@dataclass(frozen=True)
class StoredModel:
    """A model card and the location of its weights.

    Args:
        name: The bundled name, or the name of the directory.
        card: The content of model.json.
        store: The model directory. None for the procedural generator, which has no files.
        is_bundled: Whether the model is part of the package.
    """

    name: str
    card: ModelCard
    store: Store | None
    is_bundled: bool = False

    @property
    def hash(self) -> str:
        """The SHA-256 of the architecture, its settings and the weights."""
        return hash_json([self.card.arch, self.card.settings, self.card.weights_sha256])

    @property
    def lineage(self) -> Lineage:
        """The lineage that a descendant of this model inherits."""
        return Lineage.merge([self.card.lineage, Lineage(models=[self.hash])])

    def format_summary(self) -> str:
        """Return the line that a command prints: the URI of the model."""
        return str(self.store)

    def read_weights(self) -> bytes:
        """Read and verify the weights.

        Returns:
            The content of model.safetensors.

        Raises:
            CorruptFileError: The content does not match `card.weights_sha256`.
        """
        content = self.store.read(MODEL_WEIGHTS_KEY) if self.store else b""
        if hashlib.sha256(content).hexdigest() != self.card.weights_sha256:
            raise CorruptFileError(
                f"{self.store}/{MODEL_WEIGHTS_KEY} does not match the hash in {MODEL_CARD_KEY}: restore the model"
            )
        return content

    def load_network(self) -> Any:
        """Build the network and load its weights.

        Returns:
            The frozen torch module, on the CPU and in evaluation mode.

        Raises:
            CorruptFileError: The weights do not match `card.weights_sha256`.
        """
        import safetensors.torch

        from fpfactory.models.architectures import build_network

        network = build_network(self.card.arch, self.card.settings)
        if self.store:
            network.load_state_dict(safetensors.torch.load(self.read_weights()))
        return network.eval().requires_grad_(False)

    def copy_to(self, store: Store) -> None:
        """Write the weights and the card to `store`."""
        save_model(store, self.card, self.read_weights())


def save_model(store: Store, card: ModelCard, weights: bytes) -> None:
    """Write `weights` and then `card` to `store`, so that a card implies a complete model."""
    store.write(MODEL_WEIGHTS_KEY, weights)
    store.write(MODEL_CARD_KEY, card.encode())


def create_procedural_model(size: int | str = 384) -> StoredModel:
    """Return the procedural generator for the frame size `size`, which is a side or "WxH"."""
    empty_sha256 = hashlib.sha256().hexdigest()
    card = ModelCard(
        kind="generator", arch="procedural", settings={"size": size, "dpi": 500}, weights_sha256=empty_sha256
    )
    return StoredModel("procedural", card, None)


def list_bundled_model_names() -> list[str]:
    """Return the sorted names of the models that are part of the package."""
    return sorted(path.parent.name for path in BUNDLED_MODELS_DIRECTORY.glob(f"*/{MODEL_CARD_KEY}"))


def open_model(location: StoreLocation, kind: ModelKind) -> StoredModel:
    """Open a model and verify its weights.

    Args:
        location: A bundled name or a directory. A bundled name takes precedence; `./name` selects the directory.
        kind: The required kind of model.

    Returns:
        The model.

    Raises:
        FactoryError: `location` has no model, or one of another kind.
        CorruptFileError: The card is invalid, or the weights do not match it.
    """
    is_bundled = location in list_bundled_model_names()
    store = open_store(BUNDLED_MODELS_DIRECTORY / str(location) if is_bundled else location)
    card = ModelCard.load_if_exists(store, MODEL_CARD_KEY)
    if card is None:
        names = ", ".join(
            name
            for name in list_bundled_model_names()
            if ModelCard.load(open_store(BUNDLED_MODELS_DIRECTORY / name), MODEL_CARD_KEY).kind == kind
        )
        raise FactoryError(
            f"no model at {location}: give a directory with a {MODEL_CARD_KEY}, or a bundled name ({names})"
        )
    if card.kind != kind:
        raise FactoryError(
            f"{location} is {_KINDS_WITH_ARTICLE[card.kind]}, where {_KINDS_WITH_ARTICLE[kind]} is needed"
        )
    model = StoredModel(store.name, card, store, is_bundled)
    model.read_weights()
    return model
