"""The interface of a directory, on a local disk or on S3."""

from abc import ABC, abstractmethod
from typing import IO, NamedTuple, Self

FileContent = bytes | IO[bytes]


class FileStat(NamedTuple):
    """The metadata of a stored file."""

    size: int  # in bytes
    modified_time: float  # a Unix timestamp


class Store(ABC):
    """A directory of files. Keys are relative paths with forward slashes, and every write is atomic."""

    uri: str
    is_shared: bool  # whether every node of a cluster sees the same directory

    def __str__(self) -> str:
        return self.uri

    @property
    def name(self) -> str:
        """The last component of `uri`."""
        return self.uri.rsplit("/", 1)[-1]

    @abstractmethod
    def get_substore(self, key: str) -> Self:
        """Return the store of the subdirectory `key`, which need not exist."""

    @abstractmethod
    def open_file(self, key: str) -> IO[bytes]:
        """Open a file for reading.

        Args:
            key: The key of the file.

        Returns:
            A seekable file with a file descriptor, which the caller closes.

        Raises:
            MissingFileError: `key` does not exist.
        """

    @abstractmethod
    def read(self, key: str, byte_range: range | None = None) -> bytes:
        """Read a file.

        Args:
            key: The key of the file.
            byte_range: The offsets to read, or None for the entire file.

        Returns:
            The content.

        Raises:
            MissingFileError: `key` does not exist.
        """

    @abstractmethod
    def write(self, key: str, content: FileContent) -> None:
        """Create or replace a file.

        Args:
            key: The key of the file.
            content: Bytes, or a seekable file that is read from offset 0.

        Raises:
            FactoryError: The write failed.
        """

    @abstractmethod
    def write_if_absent(self, key: str, content: FileContent) -> bool:
        """Create a file, unless it exists.

        Args:
            key: The key of the file.
            content: Bytes, or a seekable file that is read from offset 0.

        Returns:
            Whether this call created the file.

        Raises:
            FactoryError: The write failed.
        """

    def count_write_requests(self, size: int) -> int:
        """Return the number of requests that writing a file of `size` bytes takes."""
        return 1

    @abstractmethod
    def list_files(self, directory: str = "") -> dict[str, FileStat]:
        """List files recursively.

        Args:
            directory: The subdirectory to list, or "" for the entire store.

        Returns:
            The metadata of each file, by its key in this store.
        """

    def list_file_sizes(self, directory: str = "") -> dict[str, int]:
        """Return the size in bytes of each file of `list_files(directory)`, by key."""
        return {key: stat.size for key, stat in self.list_files(directory).items()}

    @abstractmethod
    def is_empty(self) -> bool:
        """Return whether the store has no files, apart from hidden ones."""

    @abstractmethod
    def delete_file(self, key: str) -> None:
        """Delete the file `key`, if it exists."""
