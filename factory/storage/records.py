"""The JSON files that describe stored datasets, models and training runs."""

import hashlib
import importlib.metadata
import json
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError

from fpfactory.core.errors import CorruptFileError, FactoryError, MissingFileError
from fpfactory.storage import Store

FORMAT_VERSION = 2
_RECORDED_DISTRIBUTIONS = (
    "fingerprint-factory",
    "isal",
    "numpy",
    "opencv-python-headless",
    "pillow",
    "pyarrow",
    "ray",
    "timm",
    "torch",
)


def hash_json(value: Any) -> str:
    """Return the SHA-256 of a JSON value. The order of its keys has no effect."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def get_library_versions() -> dict[str, str]:
    """Return the installed version of each distribution that records list, in order of name."""
    return {
        name: distribution.version
        for name in _RECORDED_DISTRIBUTIONS
        for distribution in importlib.metadata.distributions(name=name)
    }


class JsonRecord(BaseModel):
    """A versioned JSON file in a store."""

    format_version: int = FORMAT_VERSION

    def encode(self) -> bytes:
        """Return the content of the file."""
        return self.model_dump_json(indent=1).encode() + b"\n"

    @classmethod
    def load(cls, store: Store, key: str) -> Self:
        """Read and validate a record.

        Args:
            store: The directory that contains the file.
            key: The key of the file.

        Returns:
            The record.

        Raises:
            MissingFileError: The file does not exist.
            CorruptFileError: The file is not a valid record of this class.
            FactoryError: Its `format_version` is above `FORMAT_VERSION`.
        """
        content = store.read(key)
        try:
            if JsonRecord.model_validate_json(content).format_version > FORMAT_VERSION:
                raise FactoryError(f"{store}/{key} was written by a newer fpfactory: upgrade to open it")
            return cls.model_validate_json(content)
        except ValidationError as error:
            details = error.errors()[0]
            cause = " ".join([*map(str, details["loc"]), details["msg"]])
            raise CorruptFileError(f"{store}/{key} is damaged, or was not written by fpfactory ({cause})") from None

    @classmethod
    def load_if_exists(cls, store: Store, key: str) -> Self | None:
        """Call `load`, but return None if the file does not exist."""
        try:
            return cls.load(store, key)
        except MissingFileError:
            return None


class ReportRecord(JsonRecord):
    """The data from which an HTML report is rendered."""

    KEY: ClassVar[str] = "report.json"
    HTML_KEY: ClassVar[str] = "report.html"


def _describe_first_difference(stored: Any, requested: Any, path: str) -> str:
    """Name the first key at which two unequal JSON values differ. `path` is the dotted key of both values."""
    if isinstance(stored, list) and isinstance(requested, list) and len(stored) == len(requested):
        stored = dict(enumerate(stored))
        requested = dict(enumerate(requested))
    if isinstance(stored, dict) and isinstance(requested, dict):
        for key in stored | requested:
            if stored.get(key) != requested.get(key):
                return _describe_first_difference(stored.get(key), requested.get(key), f"{path}.{key}")
    values = "" if isinstance(stored, list | dict) else f": {stored!s:.20} stored, {requested!s:.20} requested"
    return f"{path.lstrip('.')} differs{values}"


class RecipeLock(JsonRecord):
    """recipe.json, which binds a directory to the settings of one job. It is written first and never changed."""

    KEY: ClassVar[str] = "recipe.json"
    hash: str
    recipe: dict[str, Any]

    @classmethod
    def from_recipe(cls, recipe: dict[str, Any]) -> Self:
        """Create the lock for `recipe`, the JSON settings that determine a job's result."""
        return cls(hash=hash_json(recipe), recipe=recipe)

    def check_store(self, store: Store) -> None:
        """Check that a directory is empty or locked by this recipe.

        Args:
            store: The output directory.

        Raises:
            FactoryError: `store` has files but no lock, or the lock of another recipe.
        """
        is_empty = store.is_empty()
        stored_lock = self.load_if_exists(store, self.KEY)
        if stored_lock is None:
            if is_empty:
                return
            raise FactoryError(f"{store} already holds other files: choose an empty or new --out")
        if stored_lock.hash != self.hash:
            difference = _describe_first_difference(stored_lock.recipe, self.recipe, "")
            raise FactoryError(f"{store} was made with another recipe ({difference}): choose another --out")

    def acquire(self, store: Store) -> None:
        """Write the lock, unless it exists.

        Args:
            store: The output directory.

        Raises:
            FactoryError: `store` fails `check_store`.
        """
        self.check_store(store)
        store.write_if_absent(self.KEY, self.encode())
        self.check_store(store)  # a concurrent job may have written its lock first
