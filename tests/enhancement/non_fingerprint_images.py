"""Images without a fingerprint, which an enhancer must leave blank."""

import itertools
from collections.abc import Iterator

import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage
from skimage import data

from fpfactory.imaging.types import Uint8Image

_SEED = 9002
_SIDE_PX = 384
# Arbitrary words. The figures in docs/enhancer.md were measured with these, so changing them changes the images.
_PAGE_TEXT = """
Enhancers side by side: `python -m benchmarks.enhancement [PART]... [--model MODEL]... [--real DATASET]`. The
parts are `pages`, `faint`, `latents`, `errors`, `speed` and `matching`. `faint` and `matching` need `--real`.
The model `pyfing` is that package's SNFEN chain, if it is installed.
"""


def generate_non_fingerprint_images() -> Iterator[tuple[str, Uint8Image]]:
    """Yield categories and images: photographs, and pages with other fonts and formulas than the training pages."""
    rng = np.random.default_rng(_SEED)
    y, x = np.mgrid[:_SIDE_PX, :_SIDE_PX]

    def add_noise(intensities: np.ndarray, noise_std: float = 4) -> Uint8Image:
        return (intensities + rng.normal(0, noise_std, intensities.shape)).clip(0, 255).astype(np.uint8)

    for family, font_size in itertools.product(("DejaVu Serif", "DejaVu Sans Mono"), (9, 12, 16, 24, 40)):
        page = Image.new("L", (_SIDE_PX, _SIDE_PX), 245)
        font = ImageFont.truetype(font_manager.findfont(family), font_size)
        text = "\n".join(" ".join(rng.permutation(_PAGE_TEXT.split())) for _ in range(_SIDE_PX // font_size))
        ImageDraw.Draw(page).text((2, 2), text, 20, font, spacing=font_size // 4)
        yield "text", np.asarray(page)
    for period, angle in itertools.product((6, 9, 12, 20, 40), (0, 0.5)):
        u = x * np.cos(angle) + y * np.sin(angle)
        v = y * np.cos(angle) - x * np.sin(angle)
        wave_u = np.sin(u * 2 * np.pi / period)
        wave_v = np.sin(v * 2 * np.pi / period)
        yield "lines", add_noise(np.where(v % period < 2, 40, 240), noise_std=8 * angle)
        yield "lines", add_noise(128 + 90 * wave_v)
        yield "cloth", add_noise(150 + 60 * wave_u * wave_v, noise_std=10)
        yield "cloth", add_noise(150 + 40 * np.where((u // period + v // period) % 2, wave_u, wave_v), noise_std=10)
    for sigma, amplitude in itertools.product((0, 1, 1.5, 2, 3, 5), (15, 60)):
        noise = ndimage.gaussian_filter(rng.normal(size=(_SIDE_PX, _SIDE_PX)), sigma)
        yield "noise", add_noise(140 + amplitude * noise / noise.std(), noise_std=0)
    for load_photograph in (data.page, data.text, data.brick, data.grass, data.gravel, data.camera):
        yield "photographs", load_photograph()
