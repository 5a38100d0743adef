"""A training run's directory, as the pyarrow filesystem through which Ray Train and its users read checkpoints."""

import io
from typing import IO, Any

import fsspec
import pyarrow.fs

from fpfactory.storage import Store


class _RunFileSystem(fsspec.AbstractFileSystem):
    """Discards Ray's writes, which are run metadata, so that only the stored checkpoints decide where a run resumes."""

    protocol = "fpfactory"
    cachable = False

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self._root = get_filesystem_path(store)
        self._discarded_paths = set[str]()

    def _to_key(self, path: str) -> str:
        return path.removeprefix(self._root).strip("/")

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        directory = self._to_key(path)
        entries = {}
        for key, size in self._store.list_file_sizes(directory).items():
            name, separator, _remainder = key.removeprefix(directory).lstrip("/").partition("/")
            entries[name] = {
                "name": f"{path.rstrip('/')}/{name}",
                "size": size,
                "type": "directory" if separator else "file",
            }
        return [entry if detail else entry["name"] for entry in entries.values()]

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        if path in self._discarded_paths:
            return {"name": path, "size": 0, "type": "file"}
        return super().info(path, **options)

    def _open(self, path: str, mode: str = "rb", **_: Any) -> IO[bytes]:
        if mode == "rb":
            return self._store.open_file(self._to_key(path))
        self._discarded_paths.add(path)
        return io.BytesIO()


def get_filesystem_path(store: Store) -> str:
    """Return the URI of `store` without its scheme, as pyarrow names a directory."""
    return store.uri.rpartition("://")[2]


def create_run_filesystem(store: Store) -> pyarrow.fs.FileSystem:
    """Return a filesystem that reads from the run directory `store` and discards writes."""
    return pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(_RunFileSystem(store)))
