"""Normalizing the frame and resolution of prints, so that prints of different datasets can be compared."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fpfactory.core.errors import FactoryError
from fpfactory.core.frame import FrameSize
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.sample import Sample
from fpfactory.imaging.contrast import compute_contrast_centroid
from fpfactory.imaging.geometry import compute_crop_origin, crop_image
from fpfactory.imaging.resampling import resample_image
from fpfactory.imaging.types import Uint8Image
from fpfactory.matching.backend import MatcherBackend
from fpfactory.models.common.rendering_config import REFERENCE_DPI

# These sizes are at 500 dpi.
_EMBEDDING_FRAME = FrameSize(384, 384)  # the default frame of a recognizer's training data
_MAX_FINGER_SIDE_PX = 800  # a square of this side contains any rolled print
_MIN_INPUT_SIDE_PX = 32  # the smallest input of the networks


class PreparedImage(NamedTuple):
    """A cropped and resampled image. Its point (x, y) is at `origin + step * (x, y)` in the source image."""

    pixels: Uint8Image
    origin: np.ndarray = np.zeros(2)
    step: np.ndarray = np.ones(2)

    def to_source_points(self, positions: np.ndarray) -> np.ndarray:
        """Convert K complex `positions` in `pixels` to x and y [K, 2] in the source image."""
        return self.origin + self.step * np.stack([positions.real, positions.imag], axis=1)


def _fit_image(image: PreparedImage, dpi: float, frame: FrameSize) -> PreparedImage:
    if image.pixels.shape == (frame.height, frame.width):
        return image
    centre = compute_contrast_centroid(image.pixels, dpi)
    origin = image.origin + image.step * compute_crop_origin(centre, *frame)
    return PreparedImage(crop_image(image.pixels, centre, *frame), origin, image.step)


def _extract_region(pixels: Uint8Image, dpi: float) -> PreparedImage:
    max_side = round(_MAX_FINGER_SIDE_PX * dpi / REFERENCE_DPI)
    height, width = pixels.shape
    frame = FrameSize(min(width, max_side), min(height, max_side))
    region = _fit_image(PreparedImage(pixels), dpi, frame)
    resampled_pixels = resample_image(region.pixels, REFERENCE_DPI / dpi)
    step = np.divide(region.pixels.shape, resampled_pixels.shape)[::-1]
    return PreparedImage(resampled_pixels, region.origin + (step - 1) / 2, step)  # resampling aligns the pixels' edges


def _get_padded_frame(pixels: Uint8Image) -> FrameSize:
    height, width = pixels.shape
    return FrameSize(max(width, _MIN_INPUT_SIDE_PX), max(height, _MIN_INPUT_SIDE_PX))


def fit_to_frame(pixels: Uint8Image, dpi: float, frame: FrameSize) -> Uint8Image:
    """Crop or pad `pixels` to `frame`, centred on the finger. An image that has that size is returned as it is."""
    return _fit_image(PreparedImage(pixels), dpi, frame).pixels


def extract_finger_region(pixels: Uint8Image, dpi: float) -> Uint8Image:
    """Crop `pixels` to at most the size of a finger, and resample it to 500 dpi."""
    return _extract_region(pixels, dpi).pixels


def pad_to_network_input(pixels: Uint8Image) -> Uint8Image:
    """Pad `pixels`, at 500 dpi, if a side is shorter than the networks accept."""
    return fit_to_frame(pixels, REFERENCE_DPI, _get_padded_frame(pixels))


def prepare_image(pixels: Uint8Image, dpi: float, keep_full_region: bool) -> PreparedImage:
    """Convert a print to a matcher's input.

    Args:
        pixels: a grey print.
        dpi: its resolution.
        keep_full_region: whether to keep the entire finger region instead of a fixed frame. An embedding that is
            computed without a mask varies with the margin, so it needs the fixed frame.

    Returns:
        The print at 500 dpi, and its position in `pixels`.
    """
    region = _extract_region(pixels, dpi)
    return _fit_image(region, REFERENCE_DPI, _get_padded_frame(region.pixels) if keep_full_region else _EMBEDDING_FRAME)


def prepare_for_matching(pixels: Uint8Image, dpi: float, keep_full_region: bool) -> Uint8Image:
    """Return only the pixels of `prepare_image`."""
    return prepare_image(pixels, dpi, keep_full_region).pixels


def check_backend_compatibility(backend: MatcherBackend, dataset: Dataset) -> None:
    """Raise `FactoryError` if `dataset` is enhanced and `backend` requires raw prints."""
    if backend.requires_raw_prints and dataset.manifest.enhancer:
        raise FactoryError(
            f"{dataset.store} is enhanced, but an exported recognizer takes raw prints: give a raw dataset"
        )


def check_enhancer_compatibility(enhancer_hash: str | None, dataset: Dataset) -> None:
    """Raise `FactoryError` unless `dataset` is raw or was enhanced by the recognizer's enhancer, `enhancer_hash`.

    A recognizer that has an enhancer applies it to raw prints itself.
    """
    if dataset.manifest.enhancer_hash not in (None, enhancer_hash):
        training_input = "another enhancer's" if enhancer_hash else "raw"
        raise FactoryError(
            f"{dataset.store} is enhanced, but the recognizer learnt from {training_input} prints: give a raw dataset"
        )


def select_representative_impressions(samples: Sequence[Sample]) -> list[int]:
    """Return the indices of one finger's `samples` that are not latent prints, or all indices if all are latent."""
    indices = [index for index, sample in enumerate(samples) if str(sample.labels.get("kind")).casefold() != "latent"]
    return indices or list(range(len(samples)))
