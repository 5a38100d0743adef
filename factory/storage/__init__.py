"""One interface to directories at a local path or an s3:// URI."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from fpfactory.core.errors import FactoryError
from fpfactory.storage.base import Store
from fpfactory.storage.local import LocalStore

__all__ = ["Store", "StoreLocation", "fetch_file", "open_output_file", "open_output_store", "open_store"]

StoreLocation = str | os.PathLike[str] | Store
_MISTYPED_SCHEME = re.compile(r"\s*((s3[an]?|gs|file|https?)\s*[:;]|s3[/\\]{2})", re.IGNORECASE)


def open_store(location: StoreLocation) -> Store:
    """Open a directory, which need not exist yet.

    Args:
        location: A local path, an s3:// URI, a file:// URI of a path that every cluster node mounts, or a store.

    Returns:
        The store.

    Raises:
        FactoryError: `location` is empty, malformed, unsupported or a file, or its bucket cannot be listed.
    """
    if isinstance(location, Store):
        return location
    uri = os.fspath(location)
    scheme, separator, remainder = uri.partition("://")
    if not uri.strip():
        raise FactoryError("a path is empty: give a directory or an s3:// URI")
    if not separator:
        if _MISTYPED_SCHEME.match(uri):
            raise FactoryError(f"{uri} is a mistyped URI: write s3://BUCKET/PATH, or ./{uri} for a directory")
        return LocalStore(Path(uri))
    if scheme.lower() == "file":
        path = remainder.removeprefix("localhost")
        if not path.startswith(("/", "~")):
            raise FactoryError(f"{uri} is not an absolute path: write file:///{remainder}")
        return LocalStore(Path(unquote(path)), is_shared=True)
    if scheme.lower() == "s3":
        from fpfactory.storage.s3 import S3Store  # boto3 is slow to import

        return S3Store(f"s3://{remainder}")
    raise FactoryError(f"{scheme}:// is not supported: give a local path or an s3:// URI")


def open_output_store(location: StoreLocation) -> Store:
    """Open a directory whose content must persist after the job.

    Args:
        location: As for `open_store`.

    Returns:
        The store.

    Raises:
        FactoryError: `location` is invalid, or is inside Ray's temporary copy of the working directory.
    """
    store = open_store(location)
    if isinstance(store, LocalStore) and "working_dir_files" in store.path.parts:
        raise FactoryError(
            f"{location} would be lost: it is inside Ray's temporary copy of --working-dir. "
            "Give an s3:// URI or an absolute path"
        )
    return store


def _split_file_uri(uri: str) -> tuple[str, str]:
    """Return the directory and the file name of `uri`."""
    directory, slash, name = uri.rpartition("/")
    if directory.endswith(":/") and not uri.startswith("file:"):
        raise FactoryError(f"{uri} names no bucket: write s3://BUCKET/{name}")
    return directory + slash or (uri if _MISTYPED_SCHEME.match(uri) else "."), name


def open_output_file(uri: str) -> tuple[Store, str]:
    """Open the directory of one output file.

    Args:
        uri: The local path or URI of the file.

    Returns:
        The directory and the file name.

    Raises:
        FactoryError: `open_output_store` rejects the directory.
    """
    directory, name = _split_file_uri(uri)
    return open_output_store(directory), name


@contextlib.contextmanager
def fetch_file(uri: str) -> Iterator[Path]:
    """Make an input file available locally.

    Args:
        uri: The local path or URI of the file.

    Yields:
        The path of the file, or of a temporary copy if it is on S3.

    Raises:
        FactoryError: `uri` is invalid, or the file does not exist.
    """
    directory, name = _split_file_uri(uri)
    store = open_store(directory)
    if isinstance(store, LocalStore):
        if not (store.path / name).is_file():
            raise FactoryError(f"there is no file {uri}")
        yield store.path / name
    else:
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(store.read(name))
            yield Path(file.name)
