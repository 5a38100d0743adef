"""The shard format: a tar of whole identities, and a Parquet index whose metadata is the shard's receipt."""

import contextlib
import hashlib
import io
import itertools
import json
import tarfile
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from fpfactory.core.errors import CorruptFileError
from fpfactory.dataset.manifest import Shard, get_index_key
from fpfactory.dataset.sample import IMAGE_MEMBER, Sample
from fpfactory.storage import Store

TAR_BLOCK_BYTES = tarfile.BLOCKSIZE
_END_OF_ARCHIVE = bytes(2 * TAR_BLOCK_BYTES)

# The USTAR header. Its numeric fields are octal digits.
_HEADER_TEMPLATE = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)  # of an empty file with an empty name
_MAX_NAME_BYTES = 100
_SIZE_FIELD = slice(124, 135)
_CHECKSUM_FIELD = slice(148, 154)
_BASE_CHECKSUM = int(_HEADER_TEMPLATE[_CHECKSUM_FIELD], 8) - sum(_HEADER_TEMPLATE[_SIZE_FIELD])


class ShardSpan(NamedTuple):
    """The number and the identities of one shard."""

    number: int
    identities: range


def _build_index(rows: list[tuple[Sample, int, int]]) -> pa.Table:
    """Build an index from (sample, image offset, image size) rows. A nested or mixed-type label gets no column."""
    samples, offsets, sizes = zip(*rows, strict=True)
    columns = {"key": pa.array([sample.key for sample in samples])}
    for name in dict.fromkeys(name for sample in samples for name in sample.labels):
        values = [sample.labels.get(name) for sample in samples]
        with contextlib.suppress(pa.ArrowException, OverflowError):
            column = pa.array(values)
            if not pa.types.is_nested(column.type):
                columns.setdefault(name, column)
    return pa.table(columns | {"offset": offsets, "size": sizes})


def _encode_tar_header(name: str, size: int) -> bytes:
    """Return the same bytes as `tarfile` in a tenth of its time, which would otherwise dominate a GPU's idle time."""
    encoded_name = name.encode()
    if len(encoded_name) > _MAX_NAME_BYTES:
        raise ValueError(f"the tar member name {name} is longer than {_MAX_NAME_BYTES} bytes")
    size_digits = b"%011o" % size
    checksum_digits = b"%06o" % (_BASE_CHECKSUM + sum(encoded_name) + sum(size_digits))
    return (
        encoded_name
        + _HEADER_TEMPLATE[len(encoded_name) : _SIZE_FIELD.start]
        + size_digits
        + _HEADER_TEMPLATE[_SIZE_FIELD.stop : _CHECKSUM_FIELD.start]
        + checksum_digits
        + _HEADER_TEMPLATE[_CHECKSUM_FIELD.stop :]
    )


def write_shard_tar(samples: Iterable[Sample], file: IO[bytes]) -> pa.Table:
    """Write the tar of encoded `samples` to `file`, and return its index. The bytes depend only on `samples`."""
    rows = []
    offset = 0
    for sample in samples:
        image = sample.contents[IMAGE_MEMBER]
        key = sample.key
        rows.append((Sample(sample.labels, {}), offset + TAR_BLOCK_BYTES, len(image)))
        standard_members = {
            IMAGE_MEMBER: image,
            "cls": str(sample.identity).encode(),
            "json": json.dumps(sample.labels).encode(),
        }
        for extension, content in {**standard_members, **sample.contents}.items():
            header = _encode_tar_header(f"{key}.{extension}", len(content))
            offset += file.write(header) + file.write(content) + file.write(bytes(-len(content) % TAR_BLOCK_BYTES))
    file.write(_END_OF_ARCHIVE)
    return _build_index(rows)


def _parse_tar(file: IO[bytes], key_prefix: str = "") -> Iterator[tuple[Sample, tarfile.TarInfo]]:
    """Yield each sample whose key starts with `key_prefix`, and the header of its image."""
    file.seek(0)
    with tarfile.open(fileobj=file, mode="r:") as tar:
        matching_members = (member for member in tar if member.name.startswith(key_prefix))
        for key, members in itertools.groupby(matching_members, lambda member: member.name.partition(".")[0]):
            headers = {member.name.removeprefix(f"{key}."): member for member in members}
            contents = {}
            for extension, header in headers.items():
                if member_file := tar.extractfile(header):
                    contents[extension] = member_file.read()
            contents.pop("cls", None)
            yield Sample(json.loads(contents.pop("json")), contents), headers[IMAGE_MEMBER]


def iter_tar_samples(file: IO[bytes]) -> Iterator[Sample]:
    """Yield the encoded samples of the tar in `file`."""
    return (sample for sample, _ in _parse_tar(file))


def build_tar_index(file: IO[bytes]) -> pa.Table:
    """Rebuild the index of the tar in `file`."""
    return _build_index(
        [(Sample(sample.labels, {}), header.offset_data, header.size) for sample, header in _parse_tar(file)]
    )


def get_sample_byte_ranges(index: pa.Table, tar_size: int) -> tuple[list[int], list[int]]:
    """Return each row's start and stop offsets: the bytes between its neighbours' images, which hold its members."""
    image_offsets = index["offset"].to_numpy()
    padded_sizes = -(-index["size"].to_numpy() // TAR_BLOCK_BYTES) * TAR_BLOCK_BYTES
    start_offsets = [0, *(image_offsets + padded_sizes)[:-1].tolist()]
    stop_offsets = [*(image_offsets[1:] - TAR_BLOCK_BYTES).tolist(), tar_size]
    return start_offsets, stop_offsets


def parse_tar_fragment(content: bytes, key_prefix: str) -> list[Sample]:
    """Return the samples whose keys start with `key_prefix`. `content` is a range from `get_sample_byte_ranges`."""
    return [sample for sample, _ in _parse_tar(io.BytesIO(content + _END_OF_ARCHIVE), key_prefix)]


def hash_file(file: Any) -> str:
    """Return the hexadecimal SHA-256 of the whole of a seekable binary `file`."""
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()


def parse_index(content: bytes) -> pa.Table:
    """Parse the Parquet file in `content` on the calling thread."""
    return pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)


def write_shard_index(store: Store, shard: Shard, index: pa.Table, recipe_hash: str) -> Shard:
    """Store `index` with `shard` and `recipe_hash` as its metadata, and return `shard` with its `index_sha256`."""
    metadata = {"recipe_hash": recipe_hash, "shard": shard.model_dump_json()}
    buffer = io.BytesIO()
    pq.write_table(index.replace_schema_metadata(metadata), buffer, compression="zstd")
    store.write(get_index_key(shard.number), buffer)
    return shard.model_copy(update={"index_sha256": hash_file(buffer)})


def read_shard_metadata(store: Store, shard_number: int, recipe_hash: str) -> Shard:
    """Return the `Shard` that `write_shard_index` stored.

    Raises:
        CorruptFileError: if the index cannot be parsed, or records another `shard_number` or `recipe_hash`.
    """
    index_key = get_index_key(shard_number)
    content = store.read(index_key)
    try:
        metadata = parse_index(content).schema.metadata
        shard = Shard.model_validate_json(metadata[b"shard"])
    except pa.ArrowException, OSError, ValueError, KeyError, TypeError:
        raise CorruptFileError(f"{store}/{index_key} is damaged") from None
    if metadata[b"recipe_hash"].decode() != recipe_hash or shard.number != shard_number:
        raise CorruptFileError(f"{store}/{index_key} belongs to another shard or recipe")
    return shard.model_copy(update={"index_sha256": hashlib.sha256(content).hexdigest()})
