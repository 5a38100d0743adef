"""Applying an enhancer network to images of any size and resolution."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from PIL import Image

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.sample import BLANK_LABEL, IMAGE_MEMBER, RAW_IMAGE_MEMBER, REVERSED_LABEL, Sample
from fpfactory.imaging.resampling import resample_image
from fpfactory.imaging.types import Uint8Image
from fpfactory.models.common.generator import from_uint8, to_uint8
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.models.enhancement.unet import FingerUNet
from fpfactory.runtime.process import get_codec_thread_count

_TILE_SIDE_PX = 1024  # larger images are enhanced in tiles
_TILE_MARGIN_PX = 224  # covers the network's receptive field
_GPU_BATCH_PIXELS = 64 * 384**2
_PREFETCH_IMAGE_COUNT = 128  # threads decode these while the GPU works
_RIDGE_THRESHOLD = 128  # darker pixels are ridge
# An image is blank if it is below both limits: a few dashes are no print, unless they fill a tiny image.
_MIN_RIDGE_PIXEL_COUNT = 256
_MIN_RIDGE_FRACTION = 0.05


def is_blank(enhanced: Uint8Image) -> bool:
    """Return whether the enhancer found no ridges."""
    min_pixel_count = min(_MIN_RIDGE_PIXEL_COUNT, _MIN_RIDGE_FRACTION * enhanced.size)
    return bool(np.count_nonzero(enhanced < _RIDGE_THRESHOLD) < min_pixel_count)


def normalize_polarity(sample: Sample) -> Uint8Image:
    """Return the image of a raw `sample` with dark ridges. An enhancer would draw a reversed image's valleys."""
    return 255 - sample.image if sample.labels.get(REVERSED_LABEL) else sample.image


class Enhancer:
    """Runs an enhancer network for inference, with resampling, tiling and batching.

    Every `enhance_*` method raises `FactoryError` if the network produces NaN.

    Args:
        network: the loaded network.
        device: where it runs.
    """

    def __init__(self, network: FingerUNet, device: torch.device | str) -> None:
        self._network = network.fuse_batch_norms().to(device)
        self._device = torch.device(device)
        self._map: Callable[..., Iterator[Any]] = map
        if thread_count := get_codec_thread_count(self._device.type):
            self._map = functools.partial(ThreadPoolExecutor(thread_count).map, buffersize=_PREFETCH_IMAGE_COUNT)

    def _compute_batch_size(self, pixels_per_image: float) -> int:
        """Return the number of images in a batch. It is 1 on a CPU, whose cache one image fills."""
        return max(1, int(_GPU_BATCH_PIXELS / pixels_per_image)) if self._device.type == "cuda" else 1

    @torch.inference_mode()
    def enhance_batch(self, pixels: torch.Tensor) -> torch.Tensor:
        """Enhance images without resampling or tiling.

        Args:
            pixels: uint8 [N, H, W] at 500 dpi, on the network's device.

        Returns:
            A tensor of the same shape, dtype and device.
        """
        batches = pixels.split(self._compute_batch_size(math.prod(pixels.shape[1:])))
        enhanced = torch.cat([self._network(from_uint8(batch[:, None]))[:, 0] for batch in batches])
        if enhanced.isnan().any():
            raise FactoryError("the enhancer produced NaN: the model is broken, so use another")
        return to_uint8(enhanced)

    def _enhance_tiles(self, pixels: torch.Tensor) -> torch.Tensor:
        """Apply `enhance_batch` to overlapping tiles of `pixels`, and join their centres."""
        enhanced = torch.empty_like(pixels)
        for top, left in itertools.product(*(range(0, side, _TILE_SIDE_PX) for side in pixels.shape[1:])):
            bottom = top + _TILE_SIDE_PX
            right = left + _TILE_SIDE_PX
            padded_top = max(0, top - _TILE_MARGIN_PX)
            padded_left = max(0, left - _TILE_MARGIN_PX)
            tiles = self.enhance_batch(
                pixels[:, padded_top : bottom + _TILE_MARGIN_PX, padded_left : right + _TILE_MARGIN_PX]
            )
            centres = tiles[:, top - padded_top : bottom - padded_top, left - padded_left : right - padded_left]
            enhanced[:, top:bottom, left:right] = centres
        return enhanced

    def _enhance_uniform_images(self, images: Sequence[Uint8Image], dpi: float) -> list[Uint8Image]:
        """Enhance `images` of one size and `dpi`, with one copy to the device and one back."""
        resampled = np.stack(list(self._map(lambda image: resample_image(image, REFERENCE_DPI / dpi), images)))
        enhanced = self._enhance_tiles(torch.from_numpy(resampled).to(self._device))
        height, width = images[0].shape

        def restore_size(pixels: Uint8Image) -> Uint8Image:
            return np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.LANCZOS))

        return list(self._map(restore_size, enhanced.cpu().numpy()))

    def enhance_image(self, pixels: Uint8Image, dpi: float) -> Uint8Image:
        """Enhance one image.

        Args:
            pixels: uint8 [H, W].
            dpi: its resolution.

        Returns:
            The enhanced image, with the same size.
        """
        return self._enhance_uniform_images([pixels], dpi)[0]

    def enhance_images[Tag](
        self, images: Iterable[tuple[Tag, Uint8Image, float]]
    ) -> Iterator[tuple[Tag, Uint8Image, float]]:
        """Enhance a stream of images. Consecutive images of one size and dpi share a batch.

        Args:
            images: tuples of a tag, an image and its dpi. The tag is passed through.

        Returns:
            An iterator over the same tuples, each with its enhanced image.
        """
        for (shape, dpi), group in itertools.groupby(images, lambda entry: (entry[1].shape, entry[2])):
            batch_size = self._compute_batch_size(math.prod(shape) * max(1, REFERENCE_DPI / dpi) ** 2)
            for batch in itertools.batched(group, batch_size, strict=False):
                tags, batch_images, _ = zip(*batch, strict=True)
                yield from zip(tags, self._enhance_uniform_images(batch_images, dpi), itertools.repeat(dpi))

    def compute_labels(self, enhanced: Uint8Image) -> dict[str, bool]:
        """Return the labels that a sample gains from its `enhanced` image.

        A version 1 network adds none, so that its stored datasets grow with unchanged labels.
        """
        return {BLANK_LABEL: is_blank(enhanced)} if self._network.version > 1 else {}

    def enhance_samples(self, samples: Iterable[Sample], dpi: float, keep_raw: bool = False) -> Iterator[Sample]:
        """Enhance a stream of samples. Their ground truth is left unchanged.

        Args:
            samples: raw samples.
            dpi: their resolution.
            keep_raw: whether to keep the raw image as a further member.

        Returns:
            An iterator over the samples, with their enhanced images and labels.
        """
        decoded_images = self._map(lambda sample: (sample, normalize_polarity(sample), dpi), samples)
        for sample, enhanced, _ in self.enhance_images(decoded_images):
            contents = {IMAGE_MEMBER: enhanced}
            if keep_raw:
                contents[RAW_IMAGE_MEMBER] = sample.contents[IMAGE_MEMBER]
            yield sample.with_contents(contents).with_labels(**self.compute_labels(enhanced))
