"""A store on a local or mounted disk."""

import contextlib
import fcntl
import io
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

from fpfactory.core.errors import FactoryError, MissingFileError
from fpfactory.storage.base import FileContent, FileStat, Store


def _rename_if_absent(source: Path, target: Path) -> bool:
    """Rename `source` to `target` unless `target` exists, and return whether it was renamed."""
    directory_fd = os.open(target.parent, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # on a mount without locks, only the existence check applies
            fcntl.flock(directory_fd, fcntl.LOCK_EX)
        if target.exists():
            return False
        source.replace(target)
        return True
    finally:
        os.close(directory_fd)


class LocalStore(Store):
    """A local directory. Listings skip hidden files, which are metadata or the remains of interrupted writes.

    Args:
        path: The directory, which need not exist yet.
        is_shared: Whether every node of the cluster mounts `path`.

    Raises:
        FactoryError: `path` is a file.
    """

    def __init__(self, path: Path, is_shared: bool = False) -> None:
        self.path = path.expanduser().resolve()
        self.uri = self.path.as_uri() if is_shared else str(self.path)
        self.is_shared = is_shared
        if self.path.is_file():
            raise FactoryError(f"{self.path} is a file: give a directory")

    def get_substore(self, key: str) -> Self:
        return type(self)(self.path / key, self.is_shared)

    def open_file(self, key: str) -> IO[bytes]:
        try:
            return (self.path / key).open("rb")
        except FileNotFoundError, NotADirectoryError:
            raise MissingFileError(f"{self}/{key} does not exist") from None

    def read(self, key: str, byte_range: range | None = None) -> bytes:
        with self.open_file(key) as file:
            return file.read() if byte_range is None else os.pread(file.fileno(), len(byte_range), byte_range.start)

    @contextlib.contextmanager
    def _write_staged_file(self, key: str, content: FileContent) -> Iterator[Path]:
        """Write `content` to a hidden file beside `key`, and yield its path. The file is removed on exit."""
        staged_path = (self.path / key).with_name(f".{uuid.uuid4().hex}.partial")
        source = io.BytesIO(content) if isinstance(content, bytes) else content
        source.seek(0)
        try:
            staged_path.parent.mkdir(parents=True, exist_ok=True)
            with staged_path.open("wb") as file:
                shutil.copyfileobj(source, file, 1 << 20)
                file.flush()
                os.fsync(file.fileno())
            yield staged_path
        except OSError as error:
            raise FactoryError(f"cannot write {self}/{key}: {error.strerror}. Fix that and run again") from None
        finally:
            with contextlib.suppress(OSError):
                staged_path.unlink()

    def write(self, key: str, content: FileContent) -> None:
        with self._write_staged_file(key, content) as staged_path:
            staged_path.replace(self.path / key)

    def write_if_absent(self, key: str, content: FileContent) -> bool:
        with self._write_staged_file(key, content) as staged_path:
            try:
                os.link(staged_path, self.path / key)
            except FileExistsError:
                return False
            except OSError:  # the mount has no hard links; any other error recurs in the rename
                return _rename_if_absent(staged_path, self.path / key)
        return True

    def _iter_files(self, directory: str) -> Iterator[Path]:
        return (path for path in (self.path / directory).rglob("[!.]*") if path.is_file())

    def list_files(self, directory: str = "") -> dict[str, FileStat]:
        stats = ((path.relative_to(self.path).as_posix(), path.stat()) for path in self._iter_files(directory))
        return {key: FileStat(stat.st_size, stat.st_mtime) for key, stat in stats}

    def is_empty(self) -> bool:
        return next(self._iter_files(""), None) is None

    def delete_file(self, key: str) -> None:
        path = self.path / key
        path.unlink(missing_ok=True)
        if path.parent != self.path:
            with contextlib.suppress(OSError):
                path.parent.rmdir()
