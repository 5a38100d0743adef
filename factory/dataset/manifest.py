"""manifest.json: the contents of a finished dataset. It is also a valid wids index."""

from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from fpfactory.core.errors import CorruptFileError
from fpfactory.core.frame import FrameSize
from fpfactory.registry.lineage import Lineage
from fpfactory.runtime.progress import format_count
from fpfactory.storage import Store
from fpfactory.storage.records import FORMAT_VERSION, JsonRecord

MANIFEST_KEY = "manifest.json"


def get_shard_key(number: int) -> str:
    """Return the key of the tar of shard `number`."""
    return f"shards/{number:06d}.tar"


def get_index_key(number: int) -> str:
    """Return the key of the index of shard `number`."""
    return f"index/{number:06d}.parquet"


def get_damage_marker_key(number: int) -> str:
    """Return the key of the empty file that marks shard `number` for rewriting."""
    return f"damaged/{number:06d}"


class Shard(BaseModel):
    url: str = Field(pattern=r"^shards/\d+\.tar$")
    nsamples: int
    filesize: int
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    number: int
    first_identity: int
    identities: int
    index_sha256: str = ""  # empty in the copy that the index's metadata holds


class DatasetDescription(BaseModel):
    """The manifest fields that are known before any shard is written."""

    kind: Literal["synthetic", "real"]
    width: int
    height: int
    dpi: int
    recipe: dict[str, Any]  # the settings that define the data
    earlier_recipes: list[dict[str, Any]] = []  # of the datasets that it was derived from, oldest first
    truth: bool = False  # whether its samples have the members of `generate --truth`
    license: Literal["mit", "other"] = "other"  # as Hugging Face names them
    models: dict[str, str] = {}  # the hash of each model, by name
    model_sources: dict[str, str] = {}  # each model's location: a URI, or a path inside the dataset
    fingers: list[str] = []  # the origins of its synthetic fingers, as "space/seed"
    enhancer: str | None = None  # the key in `models` of the enhancer applied to its .png images
    lineage: Lineage

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, values: Any) -> Any:
        """Convert the `size` of format 1, which had only square frames."""
        if isinstance(values, dict) and "size" in values:
            return values | {"width": values["size"], "height": values["size"], "format_version": FORMAT_VERSION}
        return values

    @property
    def frame(self) -> FrameSize:
        return FrameSize(self.width, self.height)

    def collect_settings(self) -> dict[str, Any]:
        """Return the settings of all recipes. A key of any recipe after the first is prefixed with its job's name."""
        recipes = [*self.earlier_recipes, self.recipe]
        return recipes[0] | {
            f"{recipe['job']}.{key}": value for recipe in recipes[1:] for key, value in recipe.items() if key != "job"
        }

    @property
    def enhancer_hash(self) -> str | None:
        return self.models[self.enhancer] if self.enhancer else None


class Manifest(DatasetDescription, JsonRecord):
    wids_version: Literal[1] = 1
    revision: int
    recipe_hash: str
    identities: int
    samples: int
    libraries: dict[str, str]
    shardlist: list[Shard]

    def format_summary(self) -> str:
        """Return the finger, image and shard counts as one line."""
        counts = {"finger": self.identities, "image": self.samples, "shard": len(self.shardlist)}
        return ", ".join(format_count(count, noun) for noun, count in counts.items())

    def to_description(self, **changes: Any) -> DatasetDescription:
        """Return the description fields of this manifest, with `changes` applied."""
        return DatasetDescription(**{name: getattr(self, name) for name in DatasetDescription.model_fields} | changes)

    def derive_description(self, recipe: dict[str, Any], **changes: Any) -> DatasetDescription:
        """Return the description of the dataset that `recipe` derives from this one, with `changes` applied."""
        return self.to_description(recipe=recipe, earlier_recipes=[*self.earlier_recipes, self.recipe], **changes)


def get_revision_key(revision: int) -> str:
    """Return the key of the immutable copy of the manifest with number `revision`."""
    return f"revisions/{revision:06d}.json"


def _find_latest_manifest(store: Store) -> tuple[str, Manifest] | None:
    """Return the key and content of the last revision or of manifest.json, whichever is later.

    Either file may be lost, and that must not hide the other.
    """
    last_revision_key = max(store.list_file_sizes("revisions"), default=None)
    try:
        published = Manifest.load_if_exists(store, MANIFEST_KEY)
    except CorruptFileError:
        if last_revision_key is None:
            raise
        published = None
    if published and (last_revision_key is None or get_revision_key(published.revision) > last_revision_key):
        return MANIFEST_KEY, published
    if last_revision_key is None:
        return None
    try:
        return last_revision_key, Manifest.load(store, last_revision_key)
    except CorruptFileError:
        if published and get_revision_key(published.revision) == last_revision_key:
            return MANIFEST_KEY, published
        raise


def load_latest_manifest(store: Store) -> Manifest | None:
    """Return the latest manifest in `store`, or None if it has none.

    Raises:
        CorruptFileError: if every copy of the latest manifest is corrupt.
    """
    key_and_manifest = _find_latest_manifest(store)
    return key_and_manifest[1] if key_and_manifest else None


def publish_manifest(store: Store, manifest: Manifest) -> Manifest:
    """Store `manifest` as a new revision unless the latest covers it, and copy the latest to manifest.json.

    Revisions are create-only, so neither of two concurrent jobs can shrink the dataset.

    Args:
        store: the dataset's location.
        manifest: the candidate. Its `revision` is modified in place.

    Returns:
        The manifest that manifest.json holds.
    """
    published = None
    while True:
        latest_key, latest = _find_latest_manifest(store) or ("", None)
        if latest is None or (latest.identities <= manifest.identities and latest.shardlist != manifest.shardlist):
            manifest.revision = latest.revision + 1 if latest else 1
            store.write_if_absent(get_revision_key(manifest.revision), manifest.encode())
        elif latest == published:
            return latest
        else:
            store.write(MANIFEST_KEY, store.read(latest_key))  # byte for byte, because an audit records its hash
            published = latest


def get_sample_origin(labels: dict[str, Any], manifest: Manifest) -> str:
    """Return a sample's origin as in a lineage: its original real file's hash, or each possible "space/seed"."""
    return labels.get("origin") or labels.get("source") or " ".join(manifest.fingers)
