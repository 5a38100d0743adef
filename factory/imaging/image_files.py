"""Discovery of the image files under a directory, and hints for files of other types."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath, PurePosixPath

from fpfactory.core.errors import FactoryError
from fpfactory.imaging.decoding import get_image_formats
from fpfactory.storage import Store
from fpfactory.storage.local import LocalStore
from fpfactory.storage.outputs import check_complete

MAX_SOURCE_FILE_COUNT = 5_000_000
_TYPICAL_FILE_BYTES = 250_000
_SYSTEM_FILE_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "$recycle.bin", "system volume information", "@eadir"}
_ANSI_NIST_HINT = "an ANSI/NIST file: extract its images, as NBIS's an2k2txt does, and give their directory"
_HINTS_BY_SUFFIXES = {
    ".zip .tar .gz .tgz .bz2 .xz .zst .7z .rar": "an archive: extract it, and give the directory",
    ".an2 .an2k .eft .ebts .nist .nst .lffs": _ANSI_NIST_HINT,
    ".xlsx .xlsm .xls .ods .numbers": "a workbook: save its sheet as CSV UTF-8, and give that file",
    ".pdf": "a PDF: save each print in it as an image, and give their directory",
    ".raw .gray .grey": "raw pixel data, with no width or height: convert such files to PNG",
}


def get_unsupported_file_hint(path: Path) -> str | None:
    """Return the file type of `path` and how to make it a valid source, or None if it may be a CSV file."""
    suffix = path.suffix.lower()
    if suffix in get_image_formats():
        return "one image: give a folder of prints, with a subdirectory for each finger, or a CSV file that lists them"
    for suffixes, hint in _HINTS_BY_SUFFIXES.items():
        if suffix in suffixes.split():
            return hint
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return _ANSI_NIST_HINT if file.read(6).startswith((b"1.01:", b"1.001:")) else None


def _is_system_file(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILE_NAMES


def _raise_error(error: OSError) -> None:
    raise error


def _get_inode(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _walk_directories(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each directory under `root` once, with its sorted file names. Follows symbolic links."""
    visited_inodes = set()
    for directory, subdirectories, file_names in os.walk(root, onerror=_raise_error, followlinks=True):
        inode = _get_inode(Path(directory))
        if inode in visited_inodes:
            subdirectories.clear()
            continue
        visited_inodes.add(inode)
        subdirectories[:] = sorted(name for name in subdirectories if not _is_system_file(name))
        yield Path(directory), sorted(name for name in file_names if not _is_system_file(name))


def _has_image_suffix(name: str) -> bool:
    return PurePath(name).suffix.lower() in get_image_formats()


def _contains_path(root: Path, target: Path) -> bool:
    """Return whether a walk of `root` would reach `target`, which need not exist yet.

    Directories are compared by inode, which is independent of path spelling, symbolic links and mounts.
    """
    ancestor_inodes = {_get_inode(path) for path in (target, *target.parents) if path.exists()}
    for directory, file_names in _walk_directories(root):
        if _get_inode(directory) in ancestor_inodes:
            return True
        # A dangling symbolic link is listed as a file, and may point to a directory that the job will create.
        possible_links = (directory / name for name in file_names if not _has_image_suffix(name))
        if any(target.is_relative_to(os.path.realpath(link)) for link in possible_links):
            return True
    return False


def check_output_outside_source(source: Store, output: Store) -> None:
    """Raise FactoryError if `output` is inside `source`, where a rerun would read it as input."""
    if isinstance(source, LocalStore) and isinstance(output, LocalStore):
        is_inside = source.path.is_dir() and _contains_path(source.path, output.path)
    else:
        is_inside = f"{output.uri}/".startswith(f"{source.uri}/")
    if is_inside:
        raise FactoryError(f"{output} lies inside the input, {source}: choose an --out outside it")


def list_images(root: Path) -> tuple[list[PurePosixPath], dict[str, str]]:
    """List the image files under a directory, skipping hidden and system files.

    Args:
        root: The directory.

    Returns:
        The image paths, and the exclusion reason for each other file. All paths are relative to `root`.

    Raises:
        FactoryError: `root` contains no images, too many files, or the incomplete output of a job.
    """
    image_paths: list[PurePosixPath] = []
    excluded_files: dict[str, str] = {}
    directories = []
    for directory, file_names in _walk_directories(root):
        directories.append(directory)
        relative_directory = PurePosixPath(directory.relative_to(root).as_posix())
        for name in file_names:
            path = relative_directory / name
            if _has_image_suffix(name):
                image_paths.append(path)
            elif name.lower().endswith((".csv", ".tsv")):
                excluded_files[str(path)] = "it is a table: to use its labels, give it in place of the folder"
            else:
                excluded_files[str(path)] = "it does not have an image's extension"
        if len(image_paths) + len(excluded_files) > MAX_SOURCE_FILE_COUNT:
            raise FactoryError(f"{root} holds more than {MAX_SOURCE_FILE_COUNT:,} files: split it")
    check_complete(directories)
    if image_paths:
        return image_paths, excluded_files
    message = f"there are no PNG, TIFF, BMP, JPEG, WSQ or other images under {root}"
    for file in excluded_files:
        if hint := get_unsupported_file_hint(root / file):
            raise FactoryError(f"{message}: {file} is {hint}")
    raise FactoryError(message)


def is_small_workload(root: Path, files: Sequence[str | PurePath], max_file_count: int) -> bool:
    """Return whether `files` are at most `max_file_count` typical prints, both by count and by total size.

    Missing files are skipped here, and reported when they are read.
    """
    file_sizes = ((root / file).stat().st_size for file in files if (root / file).is_file())
    return len(files) <= max_file_count and sum(file_sizes) <= max_file_count * _TYPICAL_FILE_BYTES
