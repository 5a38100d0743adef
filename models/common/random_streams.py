"""Keyed random streams: every latent is a deterministic function of a few names and numbers."""

import contextlib
import copy
import functools
import hashlib
import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from numpy.random.bit_generator import ISeedSequence
from torch import Tensor
from torch.nn import functional as F

from fpfactory.models.common.row_groups import Rows

LATENT_DIM = 256  # the length of z_id and of z_app
_TAIL_WEIGHT = 0.12


def _derive_key(*key_parts: object) -> bytes:
    return hashlib.sha256("/".join(map(str, key_parts)).encode()).digest()[:16]


class _KeySeedSequence(ISeedSequence):
    """Seeds Philox with exactly `key`. `Philox(key=...)` does too, but first spends time on unused entropy."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.frombuffer(self._key, np.dtype(dtype).newbyteorder("<"), n_words).astype(dtype)


def create_rng(*key_parts: object) -> np.random.Generator:
    """Create a generator with a 128-bit key. Torch keeps 32 bits of a seed, too few for a million fingers."""
    return np.random.Generator(np.random.Philox(_KeySeedSequence(_derive_key(*key_parts))))  # type: ignore[arg-type]


def sample_standard_normal(rng: np.random.Generator, *shape: int) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))


def compute_finger_id(finger_space: str, seed: int, identity: int) -> str:
    return _derive_key(finger_space, seed, identity).hex()


def sample_finger_latent_array(finger_space: str, seed: int, identity: int, impression_count: int) -> np.ndarray:
    """Return [1 + impression_count, LATENT_DIM]: z_id and then each z_app. A larger count only appends rows."""
    rng = create_rng(finger_space, seed, identity)
    return rng.standard_normal((1 + impression_count, LATENT_DIM), dtype=np.float32)


def sample_finger_latents(finger_space: str, seed: int, identity: int, impression_count: int) -> tuple[Tensor, Tensor]:
    """Return z_id [LATENT_DIM] and z_app [impression_count, LATENT_DIM]. A larger count only appends rows."""
    latents = torch.from_numpy(sample_finger_latent_array(finger_space, seed, identity, impression_count))
    return latents[0], latents[1:]


@functools.lru_cache(64)
@torch.inference_mode(False)  # cached tensors are also used in training
def _get_bin_edges(probabilities: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(probabilities, dtype=torch.float32).cumsum(0)[:-1].to(device)


class LatentSampler:
    """Consumes the coordinates of normal latents in order, as independent random variables.

    A scalar variable has the shape [N, 1, 1], so it broadcasts over maps [N, rows, columns].

    Args:
        latents: Standard normal values [N, LATENT_DIM].
        start: The first coordinate to consume.
        stop: The end of the range. Sampling past it raises an error.
    """

    def __init__(self, latents: Tensor, start: int = 0, stop: int = LATENT_DIM) -> None:
        self._normal = latents[:, start:stop].float()
        self._uniform = torch.special.ndtr(self._normal)
        self._offset = 0
        self.is_cuda = latents.is_cuda

    def _read_next(self, values: Tensor, *shape: int) -> Tensor:
        start = self._offset
        self._offset += math.prod(shape)
        return values.narrow(1, start, self._offset - start).view(values.shape[0], *shape)

    @contextlib.contextmanager
    def select_rows(self, rows: Rows) -> Iterator[Self]:
        """Yield a sampler for a branch that only `rows` take. The other rows keep the coordinates that it consumes.

        A row that later passes the end of its range reads NaN.
        """
        if isinstance(rows, slice) and rows == slice(None):
            yield self
            return
        branch = copy.copy(self)
        branch._normal = self._normal[rows]
        branch._uniform = self._uniform[rows]
        yield branch
        consumed_count = branch._offset - self._offset

        def skip_consumed(values: Tensor, branch_values: Tensor) -> Tensor:
            values = values.clone()  # earlier samples are views of it
            values[rows] = F.pad(branch_values[:, consumed_count:], (0, consumed_count), value=math.nan)
            return values

        self._normal = skip_consumed(self._normal, branch._normal)
        self._uniform = skip_consumed(self._uniform, branch._uniform)

    def sample_normal_tensor(self, *shape: int) -> Tensor:
        return self._read_next(self._normal, *shape)

    def sample_uniform_tensor(self, *shape: int) -> Tensor:
        return self._read_next(self._uniform, *shape)

    def sample_normal(self, mean: float, std: float) -> Tensor:
        return mean + std * self.sample_normal_tensor(1, 1)

    def sample_heavy_tailed(self, std: float) -> Tensor:
        """Sample a zero-mean variable that is normal near 0 and has heavier tails."""
        value = self.sample_normal_tensor(1, 1).clamp(-3, 3)
        return std * value * (1 + _TAIL_WEIGHT * value.square())

    def sample_uniform(self, low: float = 0.0, high: float = 1.0) -> Tensor:
        return low + (high - low) * self.sample_uniform_tensor(1, 1)

    def sample_bernoulli(self, probability: float) -> Tensor:
        return (self.sample_uniform_tensor(1, 1) < probability).float()

    def sample_severity(self, probability: float, min_severity: float) -> Tensor:
        """Sample uniformly from `min_severity` to 1 with `probability`, and otherwise return 0."""
        return self.sample_bernoulli(probability) * self.sample_uniform(min_severity, 1)

    def sample_categorical(self, probabilities: tuple[float, ...]) -> Tensor:
        """Sample indices [N] into `probabilities`, which sum to 1."""
        bin_edges = _get_bin_edges(probabilities, self._uniform.device)
        return (self.sample_uniform_tensor(1) > bin_edges).sum(1)
