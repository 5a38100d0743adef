"""Conversion of samples to dicts of tensors, which torch's default collation can stack."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.sample import MISSING_LABEL_VALUES, Sample, decode_member

MAX_MINUTIAE = 384
MAX_SINGULARITIES = 4
MAX_STRING_BYTES = 256

# Minutia types, as in ISO/IEC 19794-2.
ENDING_TYPE = 1
BIFURCATION_TYPE = 2


def _pad_rows(rows: NDArray[np.float64], row_count: int) -> torch.Tensor:
    """Return `rows` as float32 [row_count, columns], padded with -1."""
    padded = np.full((row_count, rows.shape[1]), -1, np.float32)
    padded[: len(rows)] = rows
    return torch.from_numpy(padded)


def _pad_singularities(points: Sequence[Mapping[str, Any]]) -> torch.Tensor:
    positions = np.reshape([[point["x"], point["y"]] for point in points[:MAX_SINGULARITIES]], (-1, 2))
    return _pad_rows(positions, MAX_SINGULARITIES)


def _convert_ground_truth(sample: Sample) -> dict[str, Any]:
    from fpfactory.models.common.minutiae import Minutiae  # a reader without truth=True imports nothing from `models`

    members = sample.members
    truth = members["truth.json"]
    minutiae = Minutiae.from_records(truth["minutiae"])
    type_codes = np.where(minutiae.is_ending, ENDING_TYPE, BIFURCATION_TYPE)
    minutia_rows = np.column_stack([minutiae.ids, minutiae.positions, minutiae.angles, type_codes])
    return {
        **{name: torch.from_numpy(members[f"{name}.png"])[None] for name in ("mask", "orientation", "clean")},
        "warp": torch.from_numpy(members["warp.npy"]),
        "minutiae": _pad_rows(minutia_rows, MAX_MINUTIAE),
        "minutiae_count": len(minutiae),
        "cores": _pad_singularities(truth["cores"]),
        "deltas": _pad_singularities(truth["deltas"]),
        "pose": torch.tensor([truth["pose"][name] for name in ("x", "y", "angle")]),
    }


def to_tensor_dict(
    sample: Sample, label: int, truth: bool, labels: Sequence[str] = (), members: Sequence[str] = ()
) -> dict[str, Any]:
    """Convert `sample` to the dict that `ShardStream` and `Synthesizer` yield.

    Args:
        sample: the sample, encoded or not.
        label: its class label.
        truth: whether to add its ground truth.
        labels: the names of labels to add. A missing label is "", or its value in `MISSING_LABEL_VALUES`, so that
            datasets of any release and capture type can be mixed.
        members: the names of members to add, decoded.

    Returns:
        "image" as uint8 [1, H, W], "__key__", "label", "finger_id" and the requested values.

    Raises:
        FactoryError: if `sample` lacks one of `members`.
    """
    if missing_members := [name for name in members if name not in sample.contents]:
        raise FactoryError(
            f"the sample {sample.key} has no member {missing_members[0]}: it has {', '.join(sample.contents)}"
        )
    return {
        "image": torch.from_numpy(sample.image)[None],  # Accelerate reads the batch size from the first value
        **{name: sample.labels.get(name, MISSING_LABEL_VALUES.get(name, "")) for name in labels},
        **{name: decode_member(name, sample.contents[name]) for name in members},
        "__key__": sample.key,
        "label": label,
        "finger_id": sample.labels["finger_id"],
        **(_convert_ground_truth(sample) if truth else {}),
    }


def encode_strings(value: Any) -> Any:
    """Replace each string in `value` with its UTF-8 bytes, zero-padded to uint8 [MAX_STRING_BYTES].

    Raises:
        FactoryError: if `value` contains bytes, or a longer string.
    """
    if isinstance(value, Mapping):
        return {name: encode_strings(item) for name, item in value.items()}
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return torch.stack([encode_strings(item) for item in value])  # a column from `.batched`
    if type(value) in (list, tuple):
        return type(value)(map(encode_strings, value))
    if not isinstance(value, str | bytes):
        return value
    if isinstance(value, bytes) or len(value.encode()) > MAX_STRING_BYTES:
        raise FactoryError(
            f"Accelerate broadcasts only tensors, and {value[:40]!r} is not a string of at most {MAX_STRING_BYTES} "
            "bytes: use DataLoaderConfiguration(dispatch_batches=False)"
        )
    return torch.frombuffer(bytearray(value.encode().ljust(MAX_STRING_BYTES, b"\0")), dtype=torch.uint8)
