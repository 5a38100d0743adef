"""A sample: one impression, with its labels and members."""

import functools
import io
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fpfactory.formats import png

IMAGE_MEMBER = "png"
RAW_IMAGE_MEMBER = "raw.png"
BLANK_LABEL = "blank"  # an enhanced sample's label: whether the enhancer found no ridges
REVERSED_LABEL = "reversed"  # whether the raw image has light ridges on a dark surface
USABLE_MINUTIAE_LABEL = "usable_minutiae"  # negative if they were not counted
# What a reader gives for a label that a sample lacks, if not "". A batch needs one type for each label.
MISSING_LABEL_VALUES = {REVERSED_LABEL: False, "overlapped": False, USABLE_MINUTIAE_LABEL: -1}
TRUTH_MEMBERS = ("truth.json", "mask.png", "orientation.png", "clean.png", "warp.npy")
_STANDARD_STRING_LABELS = ("generator", "subject", "finger", "sensor", "file", "source")


def create_sample_labels(identity: int, impression: int, finger_id: str, **extra_labels: Any) -> dict[str, Any]:
    """Return a sample's .json. A standard string label defaults to "", so that all samples share one schema."""
    required_labels = {"identity": identity, "impression": impression, "finger_id": finger_id}
    return required_labels | dict.fromkeys(_STANDARD_STRING_LABELS, "") | extra_labels


def count_usable_minutiae(truth: Mapping[str, Any]) -> int:
    """Count the minutiae that the content of a truth.json marks as usable."""
    return sum(minutia.get("usable", False) for minutia in truth["minutiae"])


def format_sample_key(identity: int, impression: int) -> str:
    """Return the prefix of a sample's member names in a tar."""
    return f"{identity:010d}_{impression:02d}"


def _encode_npy(array: np.ndarray, _dpi: float) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


class _MemberCodec(NamedTuple):
    encode: Callable[[Any, float], bytes]  # takes the value and the dpi
    decode: Callable[[bytes], Any]


_CODECS = {
    ".png": _MemberCodec(png.encode_png, png.decode_png),
    ".json": _MemberCodec(lambda value, _dpi: json.dumps(value).encode(), json.loads),
    ".npy": _MemberCodec(_encode_npy, lambda content: np.load(io.BytesIO(content), allow_pickle=False)),
}


def _get_suffix(member_name: str) -> str:
    return "." + member_name.rpartition(".")[2]


def decode_member(name: str, content: Any) -> Any:
    """Decode `content` if it is bytes and `name` is a PNG, JSON or NPY member. Otherwise return it unchanged."""
    codec = _CODECS.get(_get_suffix(name))
    return codec.decode(content) if codec and isinstance(content, bytes) else content


@dataclass(frozen=True)
class Sample:
    """One impression. Labels and members that fpfactory does not define pass through unchanged.

    Attributes:
        labels: its .json: `identity`, `impression`, `finger_id`, `generator`, `pattern` and so on.
        contents: its other members by extension, as stored bytes or as values that are not yet encoded.
        dpi: the resolution of its image, which a `Dataset` and a `Synthesizer` set.
    """

    labels: dict[str, Any]
    contents: Mapping[str, Any]
    dpi: float | None = field(default=None, compare=False)

    @property
    def identity(self) -> int:
        """The number of its finger."""
        return self.labels["identity"]

    @property
    def key(self) -> str:
        """Its name in a shard, such as "0000000042_01"."""
        return format_sample_key(self.identity, self.labels["impression"])

    @functools.cached_property
    def image(self) -> png.Uint8Image:
        """The decoded image, uint8 [height, width]."""
        return decode_member(IMAGE_MEMBER, self.contents[IMAGE_MEMBER])

    @functools.cached_property
    def members(self) -> dict[str, Any]:
        """The decoded members by extension: PNG and NPY as arrays, JSON as values, and others as bytes."""
        return {
            name: self.image if name == IMAGE_MEMBER else decode_member(name, content)
            for name, content in self.contents.items()
        }

    def encode_members(self, dpi: float) -> Sample:
        """Encode the members that are not yet bytes.

        Args:
            dpi: the resolution to record in PNG members.

        Returns:
            A copy whose `contents` are the bytes to store.
        """
        contents = {
            name: content if isinstance(content, bytes) else _CODECS[_get_suffix(name)].encode(content, dpi)
            for name, content in self.contents.items()
        }
        return Sample(self.labels, contents, dpi)

    def with_labels(self, **labels: Any) -> Sample:
        """Return a copy with `labels` added or replaced."""
        return Sample(self.labels | labels, self.contents, self.dpi)

    def with_contents(self, contents: Mapping[str, Any]) -> Sample:
        """Return a copy with the members in `contents` added or replaced."""
        return Sample(self.labels, {**self.contents, **contents}, self.dpi)
