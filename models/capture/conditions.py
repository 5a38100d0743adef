"""Resolving a recipe's controls into the latents and conditions of each finger and impression."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpfactory.models.common import latent_layout
from fpfactory.models.common.random_streams import LATENT_DIM, compute_finger_id, create_rng, sample_finger_latent_array
from fpfactory.models.common.rendering_config import CAPTURE_TYPES, PATTERN_CLASSES, RenderingConfig
from fpfactory.models.common.share_assignment import assign_interleaved, assign_quasirandom
from fpfactory.models.finger import hands
from fpfactory.models.finger.traits import FingerTraits, sample_pattern

_MAX_SEQUENCE_OFFSET = 1 << 20
_PLAIN = "plain"  # the capture type whose latents come from the finger's main streams


class CaptureConditions(NamedTuple):
    """The conditions of impressions, as [F, I] or flattened to [N]."""

    capture_type: Tensor  # an index into CAPTURE_TYPES
    skin: Tensor  # an index into SKIN_CONDITIONS; ignored unless the rendering has shares of skin
    z_control: Tensor  # [..., LATENT_DIM]
    sensor: Tensor  # an index into the generator's sensors, or -1 to sample it from z_app

    def flatten_impressions(self) -> CaptureConditions:
        return CaptureConditions(*(field.flatten(0, 1) for field in self))


def create_plain_conditions(z_app: Tensor) -> CaptureConditions:
    """Return conditions that depend only on `z_app` [F, I, LATENT_DIM], for training."""
    zeros = torch.zeros(z_app.shape[:2], dtype=torch.long, device=z_app.device)
    return CaptureConditions(zeros, zeros, z_app.flip(-1), zeros - 1)


class FingerParameters(NamedTuple):
    """All random variables of F fingers with I impressions each."""

    labels: list[dict[str, str]]  # of each finger
    z_id: Tensor  # [F, LATENT_DIM]
    z_app: Tensor  # [F, I, LATENT_DIM]
    traits: FingerTraits
    conditions: CaptureConditions

    def move_to(self, device: torch.device) -> FingerParameters:
        """Return the same parameters on `device`."""
        traits = FingerTraits(*(field.to(device) for field in self.traits))
        conditions = CaptureConditions(*(field.to(device) for field in self.conditions))
        return FingerParameters(self.labels, self.z_id.to(device), self.z_app.to(device), traits, conditions)


def _assign_choices(
    shares: tuple[float, ...] | None, offset: int, impression_count: int, default: int = 0
) -> np.ndarray:
    """Return indices [impression_count] into `shares`, whose proportions hold within the finger."""
    if not shares:
        return np.full(impression_count, default)
    choices = [choice for choice, share in enumerate(shares) if share]
    weights = [shares[choice] for choice in choices]
    return np.array([choices[assign_interleaved(weights, offset + index)] for index in range(impression_count)])


def _sample_impressions(
    rendering: RenderingConfig, finger_key: tuple[str, int, int], impression_count: int
) -> tuple[np.ndarray, ...]:
    """Return z_app and then the fields of `CaptureConditions`, each [I, ...], for one (finger space, seed, identity).

    Each capture type has its own random streams, so two runs with one seed and different types are independent.
    """
    requested_types = [CAPTURE_TYPES[index] for index, share in enumerate(rendering.kind or ()) if share] or [_PLAIN]
    # The shares of skin and of sensors hold over all of a finger's impressions, so the types of one run share offsets.
    run_key = finger_key if _PLAIN in requested_types else (*finger_key, *requested_types)
    rng = create_rng(*run_key, "controls")
    capture_type_offset, skin_offset = rng.integers(_MAX_SEQUENCE_OFFSET, size=2).tolist()
    sensor_offset = int(create_rng(*run_key, "sensor").integers(_MAX_SEQUENCE_OFFSET)) if rendering.sensor else 0
    capture_types = _assign_choices(rendering.kind, capture_type_offset, impression_count)

    z_app = sample_finger_latent_array(*finger_key, impression_count)[1:]
    z_control = rng.standard_normal((impression_count, LATENT_DIM), dtype=np.float32)
    for name in requested_types:
        is_type = capture_types == CAPTURE_TYPES.index(name)
        if name != _PLAIN and is_type.any():
            type_rng = create_rng(*finger_key, "capture", name)
            latents = type_rng.standard_normal((impression_count, 2, LATENT_DIM), dtype=np.float32)
            z_app[is_type] = latents[is_type, 0]
            z_control[is_type] = latents[is_type, 1]
    skins = _assign_choices(rendering.skin, skin_offset, impression_count)
    sensors = _assign_choices(rendering.sensor, sensor_offset, impression_count, default=-1)
    return z_app, capture_types, skins, z_control, sensors


def _sample_z_id(finger_space: str, seed: int, identity: int) -> np.ndarray:
    return sample_finger_latent_array(finger_space, seed, identity, 0)[0]


def _compute_flow_identity(rendering: RenderingConfig, identity: int) -> int:
    """Return the first of the lookalikes of `identity`, whose ridge flow they share."""
    return identity - identity % (rendering.lookalikes or 1)


def _sample_default_patterns(rendering: RenderingConfig, identities: Sequence[int], z_id: Tensor) -> list[int]:
    """Return the pattern that each finger has without the `pattern` control."""
    if not rendering.fingers_per_subject:
        return sample_pattern(z_id).tolist()
    positions = [hands.compute_subject_and_position(index, rendering.fingers_per_subject)[1] for index in identities]
    patterns_by_position = {
        position: sample_pattern(z_id, hands.compute_pattern_probabilities(position)).tolist()
        for position in set(positions)
    }
    return [patterns_by_position[position][row] for row, position in enumerate(positions)]


def _resolve_finger(
    rendering: RenderingConfig, finger_key: tuple[str, int, int], default_z_id: np.ndarray, default_pattern: int
) -> tuple[dict[str, str], np.ndarray, int, float]:
    """Apply the controls to one (finger space, seed, identity). Return its labels, z_id, pattern and scale."""
    finger_space, seed, identity = finger_key
    flow_identity = _compute_flow_identity(rendering, identity)
    finger_scale = 1.0
    labels = {}
    if rendering.fingers_per_subject:
        subject, position = hands.compute_subject_and_position(identity, rendering.fingers_per_subject)
        finger_scale = hands.sample_finger_scale(position, create_rng(finger_space, seed, "subject", subject))
        labels = {"subject": f"s{subject:08d}", "finger": str(position)}
    pattern = assign_quasirandom(rendering.pattern, flow_identity) if rendering.pattern else default_pattern

    # Another pattern or scale gives other ridges, so the finger belongs to another finger space.
    overrides = [rendering.fingers_per_subject, None if pattern == default_pattern else PATTERN_CLASSES[pattern]]
    derived_space = "/".join(map(str, [finger_space, *filter(None, overrides)]))
    z_id = default_z_id if derived_space == finger_space else _sample_z_id(derived_space, seed, flow_identity)
    if flow_identity != identity:
        derived_space = f"{derived_space}/like {flow_identity}"
        flow_end = latent_layout.RIDGE_FLOW_RANGE[1]
        z_id = np.concatenate([z_id[:flow_end], _sample_z_id(derived_space, seed, identity)[flow_end:]])
    labels |= {"finger_id": compute_finger_id(derived_space, seed, identity), "pattern": PATTERN_CLASSES[pattern]}
    return labels, z_id, pattern, finger_scale


def sample_finger_parameters(
    rendering: RenderingConfig, finger_space: str, seed: int, identities: Sequence[int], impression_count: int
) -> FingerParameters:
    """Sample the parameters of `identities` on the CPU. NumPy draws them for each finger, and torch runs only once."""
    finger_keys = [(finger_space, seed, identity) for identity in identities]
    default_z_id = np.array(
        [_sample_z_id(finger_space, seed, _compute_flow_identity(rendering, identity)) for identity in identities]
    )
    default_patterns = _sample_default_patterns(rendering, identities, torch.from_numpy(default_z_id))
    fingers = [
        _resolve_finger(rendering, *row) for row in zip(finger_keys, default_z_id, default_patterns, strict=True)
    ]
    labels, z_id, patterns, finger_scales = zip(*fingers, strict=True)
    traits = FingerTraits(torch.tensor(patterns), torch.tensor(finger_scales))
    impressions = [_sample_impressions(rendering, finger_key, impression_count) for finger_key in finger_keys]
    z_app, *fields = (torch.from_numpy(np.array(column)) for column in zip(*impressions, strict=True))
    return FingerParameters(list(labels), torch.from_numpy(np.array(z_id)), z_app, traits, CaptureConditions(*fields))
