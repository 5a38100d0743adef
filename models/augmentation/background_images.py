"""Background images without a finger: negative examples of text, lines, circles, noise and cloth."""

import functools
import math
import string
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from fpfactory.models.capture.surfaces import render_surface
from fpfactory.models.common.random_streams import LATENT_DIM, LatentSampler, create_rng, sample_standard_normal

BACKGROUND_PAGE_COUNT = 1500
_SIDE_PX = 256

# A pair of numbers is a sampling range.
_FONT_SIZE_PX = (7, 64)
_LINE_SPACING = (0.9, 1.8)
_WORD_LENGTH = (1, 10)
_BOLD_PROBABILITY = 0.3
_ALPHABETS = (string.ascii_lowercase, string.ascii_uppercase, string.ascii_letters + string.digits + ".,-()/")

_STROKE_COUNT = (2, 90)
_STROKE_WIDTH_PX = (1, 6)
_CURVE_PROBABILITY = 0.4
_HOLE_PROBABILITY = 0.5
_HOLE_RADIUS_PX = (10, 70)

_STRIPE_PERIOD_PX = (3.5, 32)
_RIDGE_PERIOD_PX = (6, 14)
_CIRCLE_OFFSET_STD_PX = (15, 150)
_STRIPE_SHARPNESS = (0.5, 8)
_PHASE_NOISE_AMPLITUDE = 0.5
_PHASE_NOISE_SIGMA_PX = (4, 16)

_NOISE_SIGMA_PX = (0.6, 7)
_STREAK_PROBABILITY = 0.3
_STREAK_STRETCH = (1, 12)
_BAND_PASS_PROBABILITY = 0.3
_NOISE_GAIN = (0.25, 2)


def _sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _render_text(rng: np.random.Generator) -> np.ndarray:
    page = Image.new("L", (_SIDE_PX, _SIDE_PX))
    font_size = _sample_log_uniform(rng, *_FONT_SIZE_PX)
    letters = list(_ALPHABETS[rng.integers(len(_ALPHABETS))])
    font = ImageFont.load_default(font_size)
    stroke_width = font_size / 30 * (rng.random() < _BOLD_PROBABILITY)
    for top in np.arange(-font_size * rng.random(), _SIDE_PX, font_size * rng.uniform(*_LINE_SPACING)):
        word_lengths = rng.integers(*_WORD_LENGTH, size=math.ceil(_SIDE_PX / font_size / 2))
        line = " ".join("".join(rng.choice(letters, length)) for length in word_lengths)
        ImageDraw.Draw(page).text((-font_size, top), line, 255, font, stroke_width=stroke_width)
    return np.asarray(page) / 255


def _render_strokes(rng: np.random.Generator) -> np.ndarray:
    """Render straight lines or arcs, and sometimes a punched hole."""
    page = Image.new("L", (_SIDE_PX, _SIDE_PX))
    draw = ImageDraw.Draw(page)
    is_curved = rng.random() < _CURVE_PROBABILITY
    for _ in range(round(_sample_log_uniform(rng, *_STROKE_COUNT))):
        x, y = np.sort(rng.uniform(-_SIDE_PX / 2, 1.5 * _SIDE_PX, (2, 2)))
        width = round(_sample_log_uniform(rng, *_STROKE_WIDTH_PX))
        if is_curved:
            draw.arc((x[0], y[0], x[1], y[1]), rng.uniform(0, 360), rng.uniform(0, 360), 255, width)
        else:
            draw.line(list(zip(x, rng.permutation(y), strict=True)), 255, width)
    if rng.random() < _HOLE_PROBABILITY:
        draw.circle(tuple(rng.uniform(0, _SIDE_PX, 2)), rng.uniform(*_HOLE_RADIUS_PX), 255)
    return np.asarray(page) / 255


def _sample_filtered_noise(
    rng: np.random.Generator, sigma_px: float, stretch: float = 1, is_band_pass: bool = False
) -> np.ndarray:
    """Sample Gaussian-filtered noise with zero mean and unit variance, elongated along x by `stretch`."""
    squared_frequency = np.fft.fftfreq(_SIDE_PX)[:, None] ** 2 + (np.fft.rfftfreq(_SIDE_PX) * stretch) ** 2
    low_pass_gain = np.exp(-2 * (math.pi * sigma_px) ** 2 * squared_frequency)
    gain = low_pass_gain * (squared_frequency if is_band_pass else squared_frequency > 0)
    noise = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((_SIDE_PX, _SIDE_PX))) * gain)
    return noise / noise.std()


def _render_noise(rng: np.random.Generator) -> np.ndarray:
    stretch = _sample_log_uniform(rng, *_STREAK_STRETCH) if rng.random() < _STREAK_PROBABILITY else 1
    sigma_px = _sample_log_uniform(rng, *_NOISE_SIGMA_PX)
    is_band_pass = rng.random() < _BAND_PASS_PROBABILITY
    noise = _sample_filtered_noise(rng, sigma_px, stretch, is_band_pass)
    return (1 + np.tanh(noise * _sample_log_uniform(rng, *_NOISE_GAIN))) / 2


def _shape_wave(rng: np.random.Generator, wave: np.ndarray) -> np.ndarray:
    """Convert `wave`, from -1 to 1, to lines of a random thickness and sharpness."""
    return (1 + np.tanh((wave - rng.uniform(-0.3, 0.85)) * _sample_log_uniform(rng, *_STRIPE_SHARPNESS))) / 2


def _render_stripes(rng: np.random.Generator, period_px: float, angle: float = 0) -> np.ndarray:
    y, x = np.ogrid[:_SIDE_PX, :_SIDE_PX]
    phase_noise = _sample_filtered_noise(rng, rng.uniform(*_PHASE_NOISE_SIGMA_PX))
    phase_noise = phase_noise * max(0, rng.uniform(-1, 1)) * _PHASE_NOISE_AMPLITUDE
    wave = np.sin((y * math.cos(angle) + x * math.sin(angle)) * (2 * math.pi / period_px) + phase_noise)
    return _shape_wave(rng, wave)


def _render_ruled_lines(rng: np.random.Generator) -> np.ndarray:
    return _render_stripes(rng, _sample_log_uniform(rng, *_STRIPE_PERIOD_PX))


def _render_concentric_circles(rng: np.random.Generator) -> np.ndarray:
    y, x = np.ogrid[:_SIDE_PX, :_SIDE_PX]
    centre_x, centre_y = rng.normal(_SIDE_PX / 2, _sample_log_uniform(rng, *_CIRCLE_OFFSET_STD_PX), 2)
    radius = np.hypot(x - centre_x, y - centre_y)
    return _shape_wave(rng, np.sin(radius * (2 * math.pi / _sample_log_uniform(rng, *_RIDGE_PERIOD_PX))))


def _render_ridge_like_lines(rng: np.random.Generator) -> np.ndarray:
    """Render exactly straight lines with the period of ridges."""
    y = np.arange(_SIDE_PX)[:, None].repeat(_SIDE_PX, 1)
    return _shape_wave(rng, np.sin(y * (2 * math.pi / _sample_log_uniform(rng, *_RIDGE_PERIOD_PX))))


def _render_cloth(rng: np.random.Generator) -> np.ndarray:
    """Render a plain weave, a check or a twill."""
    weft_period_px = _sample_log_uniform(rng, *_STRIPE_PERIOD_PX)
    weft = _render_stripes(rng, weft_period_px)
    warp_period_px = weft_period_px * rng.choice([1, rng.uniform(0.6, 1.6)])
    warp = _render_stripes(rng, warp_period_px, math.pi / rng.choice([2, 2, 4]))
    warp = warp * rng.choice([1, rng.uniform(0.3, 1)])
    blends = [(weft + warp) / 2, weft * warp, np.maximum(weft, warp), weft + warp - 2 * weft * warp]
    return blends[rng.integers(len(blends))]


def _render_latent_surface(rng: np.random.Generator) -> np.ndarray:
    """Render a background of the kind that `generate` gives latent prints."""
    sampler = LatentSampler(sample_standard_normal(rng, 1, LATENT_DIM))
    return 1 - render_surface(sampler, (_SIDE_PX, _SIDE_PX))[0].numpy()


_PAGE_RENDERERS: tuple[Callable[[np.random.Generator], np.ndarray], ...] = (
    _render_text,
    _render_text,
    _render_strokes,
    _render_noise,
    _render_noise,
    _render_ruled_lines,
    _render_ridge_like_lines,
    _render_concentric_circles,
    _render_cloth,
    _render_latent_surface,
)


@functools.cache
def render_background_page(index: int, device: torch.device) -> Tensor:
    """Render the page with this `index` as uint8 [side, side] on `device`, where 255 is full ink."""
    ink = _PAGE_RENDERERS[index % len(_PAGE_RENDERERS)](create_rng("page", index))
    return torch.from_numpy((ink * 255).round().astype(np.uint8)).to(device, non_blocking=True)
