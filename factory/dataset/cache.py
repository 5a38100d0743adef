"""A bounded disk cache of shards, which several processes may share."""

import contextlib
import fcntl
import os
import re
from pathlib import Path
from typing import IO

from fpfactory.core.errors import MissingFileError
from fpfactory.dataset.dataset import Dataset, is_shard_intact
from fpfactory.dataset.manifest import Shard
from fpfactory.storage.local import LocalStore

_ENTRY_PATTERN = re.compile(r"[0-9a-f]{64}\.shard")  # no other file in the directory is ever deleted


class ShardCache:
    """Stores shards under their SHA-256, and evicts the least recently used.

    Args:
        directory: the cache directory, which is created on the first write.
        max_bytes: the limit on the total size of the cached shards.
    """

    def __init__(self, directory: str | os.PathLike[str], max_bytes: int) -> None:
        self._store = LocalStore(Path(directory))
        self._max_bytes = max_bytes

    def open_shard(self, dataset: Dataset, shard: Shard) -> IO[bytes]:
        """Open the verified tar of `shard`. On a miss or a corrupt entry, fetch it from `dataset` and cache it."""
        key = f"{shard.sha256}.shard"
        with contextlib.suppress(MissingFileError):
            file = self._store.open_file(key)
            if is_shard_intact(file, shard):
                os.utime(file.fileno())
                return file
            file.close()
        file = dataset.open_shard(shard)
        if shard.filesize <= self._max_bytes:
            self._store.path.mkdir(parents=True, exist_ok=True)
            with (self._store.path / ".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                self._prune_entries(self._max_bytes - shard.filesize)
                self._store.write(key, file)
        return file

    def _prune_entries(self, budget_bytes: int) -> None:
        """Keep the most recently used entries that fit in `budget_bytes`, and delete the others."""
        file_stats = {path: path.stat() for path in self._store.path.iterdir() if _ENTRY_PATTERN.fullmatch(path.name)}
        for path in sorted(file_stats, key=lambda path: file_stats[path].st_mtime_ns, reverse=True):
            budget_bytes -= file_stats[path].st_size
            if budget_bytes < 0:
                path.unlink()
