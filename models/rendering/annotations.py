"""The landmarks and the pose of a batch of impressions, as tensors and as the content of truth.json."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fpfactory.models.common.minutiae import Minutiae


class Annotations(NamedTuple):
    """The M minutiae and S singularities of the fingers of N impressions, with masks of the visible ones.

    Positions are x and y in the frame's pixels. They and the angles are float64, rounded as truth.json stores them.
    """

    minutiae: Tensor  # [N, M, 2]; a minutia's index is its id
    angles: Tensor  # [N, M], as in `Minutiae`
    is_ending: Tensor  # [N, M]
    is_visible: Tensor  # [N, M]
    is_usable: Tensor | None  # [N, M], a subset of `is_visible`; None unless a capture type postprocesses its images
    singularities: Tensor  # [N, S, 2]
    is_core: Tensor  # [N, S], true for a visible core
    is_delta: Tensor
    pose: Tensor  # [N, 3]: x and y of the finger's centre, and its angle

    def to_records(self) -> list[dict[str, Any]]:
        """Return the content of each impression's truth.json."""
        columns = ([None] * len(self.pose) if field is None else field.cpu().numpy() for field in self)
        return [_create_record(*row) for row in zip(*columns, strict=True)]


def _create_record(
    positions: np.ndarray,
    angles: np.ndarray,
    is_ending: np.ndarray,
    is_visible: np.ndarray,
    is_usable: np.ndarray | None,
    singularities: np.ndarray,
    is_core: np.ndarray,
    is_delta: np.ndarray,
    pose: np.ndarray,
) -> dict[str, Any]:
    """Return the content of truth.json from one row of `Annotations`."""
    minutiae = Minutiae(np.arange(len(positions)), positions, angles, is_ending)[is_visible].to_records()
    if is_usable is not None:
        for minutia, flag in zip(minutiae, is_usable[is_visible].tolist(), strict=True):
            minutia["usable"] = flag
    return {
        "minutiae": minutiae,
        "cores": [{"x": x, "y": y} for x, y in singularities[is_core].tolist()],
        "deltas": [{"x": x, "y": y} for x, y in singularities[is_delta].tolist()],
        "pose": dict(zip(("x", "y", "angle"), pose.tolist(), strict=True)),
    }
