"""The one in-memory type for a set of minutiae."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Minutiae:
    """M minutiae as parallel arrays.

    Attributes:
        ids: [M]. A minutia has the same id in every impression of its finger.
        positions: [M, 2], x and y in pixels, with y pointing down.
        angles: [M], in degrees anticlockwise from the x axis as the image is displayed.
        is_ending: [M], true for a ridge ending and false for a bifurcation.
    """

    ids: NDArray[np.int64]
    positions: NDArray[np.float64]
    angles: NDArray[np.float64]
    is_ending: NDArray[np.bool_]

    @classmethod
    def from_records(cls, records: Sequence[Mapping[str, Any]]) -> Self:
        """Parse the `minutiae` list of truth.json. A record without an `id` gets its index."""
        return cls(
            ids=np.array([record.get("id", index) for index, record in enumerate(records)], np.int64),
            positions=np.array([(record["x"], record["y"]) for record in records], np.float64).reshape(-1, 2),
            angles=np.array([record["angle"] for record in records], np.float64),
            is_ending=np.array([record["type"] == "ending" for record in records], np.bool_),
        )

    def to_records(self) -> list[dict[str, Any]]:
        """Return the `minutiae` list of truth.json."""
        columns = (self.ids, self.positions, self.angles, self.is_ending)
        return [
            {"id": minutia_id, "x": x, "y": y, "angle": angle, "type": "ending" if is_ending else "bifurcation"}
            for minutia_id, (x, y), angle, is_ending in zip(*(column.tolist() for column in columns), strict=True)
        ]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: NDArray[Any] | slice) -> Self:
        """Select minutiae by a boolean mask, an index array or a slice."""
        return type(self)(self.ids[rows], self.positions[rows], self.angles[rows], self.is_ending[rows])
