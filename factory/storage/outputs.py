"""The rule for every `--out`: a command never replaces a file that it did not write.

A job that writes a directory tree owns the directory through a `RecipeLock`. A file that may be among a user's files,
or that a user may edit, is written through `OutputFiles`.
"""

import hashlib
import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from fpfactory.core.errors import CorruptFileError, FactoryError, MissingFileError
from fpfactory.storage import Store, open_store
from fpfactory.storage.base import FileContent
from fpfactory.storage.records import JsonRecord, RecipeLock

UNPACK_LABELS = "labels.csv"
_INCOMPLETE_MARKER = ".fpfactory-incomplete"


class OutputConflictError(FactoryError):
    """An output path holds a file that the command did not write."""

    @classmethod
    def for_key(cls, store: Store, key: str) -> OutputConflictError:
        """Return the error for the file `key` in `store`."""
        return cls(
            f"{store}/{key} exists, and this command did not write it or it was edited since: "
            "move or delete it, or choose another --out"
        )


class _ChecksumRecord(JsonRecord):
    """.NAME.fpfactory: written before the file NAME, so it lists both the old and the new content."""

    sha256: list[str]


def _get_checksum_key(name: str) -> str:
    return f".{name}.fpfactory"


def _hash_content(content: FileContent) -> str:
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


@dataclass(frozen=True)
class OutputFiles:
    """Writes files in a directory, and replaces only those that still have the content that it wrote.

    Args:
        store: The output directory.
        owns_unrecorded: Whether a file with no recorded checksum counts as the command's own.
    """

    store: Store
    owns_unrecorded: bool = False

    def _check_file(self, name: str, new_hash: str | None = None) -> str | None:
        """Return the SHA-256 of the replaceable file `name`, or None if it does not exist."""
        try:
            with self.store.open_file(name) as file:
                stored_hash = _hash_content(file)
        except MissingFileError:
            return None
        except IsADirectoryError:
            raise OutputConflictError.for_key(self.store, name) from None
        if stored_hash == new_hash:
            return stored_hash
        checksums = _ChecksumRecord.load_if_exists(self.store, _get_checksum_key(name))
        if stored_hash in checksums.sha256 if checksums else self.owns_unrecorded:
            return stored_hash
        raise OutputConflictError.for_key(self.store, name)

    def check(self, *names: str) -> None:
        """Check `names` before the work that produces their content.

        Args:
            names: File names in the output directory.

        Raises:
            OutputConflictError: One of the files exists and is not the command's own.
        """
        for name in names:
            self._check_file(name)

    def write(self, contents: Mapping[str, FileContent]) -> None:
        """Check every file, then write them in order.

        Args:
            contents: The content of each file, by name.

        Raises:
            OutputConflictError: One of the files has other content and is not the command's own.
        """
        new_hashes = {name: _hash_content(content) for name, content in contents.items()}
        stored_hashes = {name: self._check_file(name, new_hash) for name, new_hash in new_hashes.items()}
        for name, content in contents.items():
            stored_hash = stored_hashes[name]
            checksums = _ChecksumRecord(sha256=sorted({new_hashes[name], stored_hash or new_hashes[name]}))
            self.store.write(_get_checksum_key(name), checksums.encode())
            if stored_hash is None:
                if not self.store.write_if_absent(name, content):
                    self._check_created_file(name, new_hashes[name])
            elif stored_hash != new_hashes[name]:
                self.store.write(name, content)

    def _check_created_file(self, name: str, new_hash: str) -> None:
        """Accept a file that appeared after the check only if it has the new content."""
        if self._check_file(name, new_hash) != new_hash:
            raise OutputConflictError.for_key(self.store, name)


def mark_incomplete(store: Store) -> None:
    """Make `check_complete` reject the directory `store` until `mark_complete` is called."""
    store.write(_INCOMPLETE_MARKER, b"")


def mark_complete(store: Store) -> None:
    """Undo `mark_incomplete`."""
    store.delete_file(_INCOMPLETE_MARKER)


def find_job_name(directory: Path) -> str | None:
    """Return the name of the job that holds the recipe lock of `directory`, or None."""
    if not (directory / RecipeLock.KEY).is_file():
        return None
    try:
        recipe_lock = RecipeLock.load(open_store(directory), RecipeLock.KEY)
    except CorruptFileError, PermissionError:  # an unrelated file of that name
        return None
    return recipe_lock.recipe.get("job")


def check_complete(directories: Iterable[Path]) -> None:
    """Reject input that is, or is inside, the output of an interrupted or running command.

    Args:
        directories: The local directories that hold the input files.

    Raises:
        FactoryError: One of `directories`, or one of their ancestors, is incomplete.
    """
    visited = set[Path]()
    for path in map(Path.resolve, directories):
        for directory in (path, *path.parents):
            if directory in visited:
                break
            visited.add(directory)
            job_name = find_job_name(directory)
            lacks_labels = job_name == "unpack" and not (directory / UNPACK_LABELS).is_file()
            if lacks_labels or (directory / _INCOMPLETE_MARKER).is_file():
                command = f"`{job_name}` command" if job_name else "command"
                cause = f"it has no {UNPACK_LABELS}" if lacks_labels else "it was interrupted or is still being written"
                raise FactoryError(f"{directory} is incomplete ({cause}): run the {command} that wrote it again")
