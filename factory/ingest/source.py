"""Selection of the listing reader for a source, which is a directory or a CSV file."""

from pathlib import Path
from urllib.parse import unquote

from fpfactory.core.errors import FactoryError
from fpfactory.imaging.image_files import get_unsupported_file_hint
from fpfactory.ingest.filename_layouts import read_directory_listing
from fpfactory.ingest.listing import SourceListing
from fpfactory.ingest.path_template import read_template_listing
from fpfactory.ingest.table import read_csv_listing
from fpfactory.storage.outputs import UNPACK_LABELS, find_job_name


def resolve_local_path(source: str) -> Path:
    """Return the absolute path of `source`, a path or a file:// URI. Raise FactoryError if it does not exist."""
    path = Path(unquote(source[len("file://") :]) if source.lower().startswith("file://") else source).expanduser()
    if not path.exists():
        raise FactoryError(f"{source} does not exist: give a local directory of prints, or a CSV file")
    return path.absolute()


def read_listing(source: str, path_template: str | None = None) -> SourceListing:
    """List and label the images of a source, without decoding them.

    Args:
        source: A directory of prints, an output directory of `unpack`, or a CSV file.
        path_template: The value of `--names`. Only valid for a directory.

    Returns:
        The labelled entries and the excluded files.

    Raises:
        FactoryError: `source` is missing or of an unsupported type, or its labels are invalid or ambiguous.
    """
    path = resolve_local_path(source)
    if not path.is_dir():
        if hint := get_unsupported_file_hint(path):
            raise FactoryError(f"{source} is {hint}")
        if path_template:
            raise FactoryError(
                f"--names needs a directory, but {source} is a table: remove --names, or give a directory"
            )
        return read_csv_listing(path)
    if path_template:
        return read_template_listing(path, path_template)
    job_name = find_job_name(path)
    if job_name == "unpack" and (path / UNPACK_LABELS).is_file():
        return read_csv_listing(path / UNPACK_LABELS)
    if job_name and (path / "shards").is_dir():
        raise FactoryError(f"{source} is a dataset already: give it to other commands as it is, or `unpack` it")
    return read_directory_listing(path)
