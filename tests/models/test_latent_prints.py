"""The text, polarity, second print and usable cells of latent prints, and their independence of a sensor's platen."""

import itertools
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont

from fpfactory.models.capture import latent, text_atlas
from fpfactory.models.capture.capture_types import RenderedPrints
from fpfactory.models.capture.conditions import create_plain_conditions
from fpfactory.models.capture.second_print import _sample_ridges, render_second_print
from fpfactory.models.common.random_streams import LATENT_DIM, LatentSampler, create_rng, sample_standard_normal
from fpfactory.models.common.rendering_config import CAPTURE_TYPES, RenderingConfig
from fpfactory.models.rendering.canvas import Canvas
from fpfactory.registry.catalog import open_model

SIDE_PX = 256
CANVAS = Canvas(RenderingConfig(SIDE_PX, SIDE_PX), torch.device("cpu"))
CONTRAST = 0.8
STRIPES = torch.arange(SIDE_PX).div(5, rounding_mode="floor").remainder(2).expand(SIDE_PX, -1)  # 1 on a ridge


def sample_latents(*shape):
    return sample_standard_normal(create_rng("latent prints"), *shape, LATENT_DIM)


def create_striped_prints(count):
    cells = torch.zeros(count, *CANVAS.grid_shape)
    images = (1 - CONTRAST * STRIPES).expand(count, -1, -1)
    return RenderedPrints(images, cells + CONTRAST, cells, torch.zeros(count, 1, 1))


def compute_correlation(first, second):
    return np.corrcoef(np.ravel(first), np.ravel(second))[0, 1]


@pytest.mark.parametrize("font_name", text_atlas.FONT_NAMES)
def test_glyphs_equal_those_that_pillow_draws(font_name):
    path = str(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{font_name}.ttf"))
    font = FT2Font(path)
    font.set_size(2048, 72)
    scale = 8  # hinting is negligible at this size
    reference_font = ImageFont.truetype(path, text_atlas.EM_PX * scale)
    for character in "gQ8$":
        glyph, advance = text_atlas._rasterize_glyph(font, character)
        expected = Image.new("L", (glyph.shape[1] * scale, glyph.shape[0] * scale))
        origin = (text_atlas._GLYPH_MARGIN_PX * scale, text_atlas._BASELINE_PX * scale)
        ImageDraw.Draw(expected).text(origin, character, 255, reference_font, anchor="ls")
        assert compute_correlation(glyph, expected.reduce(scale)) > 0.98
        assert advance == pytest.approx(reference_font.getlength(character) / scale, abs=0.6)


def test_labels_state_the_polarity_and_the_second_print(monkeypatch):
    monkeypatch.setattr(latent, "render_surface", lambda _sampler, shape, _scale: torch.full((1, *shape), 0.8))
    z_control = sample_latents(30)
    images, _ = latent.CAPTURE_TYPE.postprocess_images(create_striped_prints(30), z_control, CANVAS)
    labels = latent.CAPTURE_TYPE.compute_labels(z_control, torch.zeros(30))
    has_light_ridges = images[:, STRIPES == 1].mean(1) > images[:, STRIPES == 0].mean(1)
    varies_along_stripes = images.std(1).amax(1) > 0.02
    assert torch.equal(labels["reversed"], has_light_ridges)
    assert torch.equal(labels["overlapped"], varies_along_stripes)
    assert 0 < has_light_ridges.sum() < 15
    assert 0 < varies_along_stripes.sum() < 15
    assert (images[has_light_ridges][:, STRIPES == 0].mean(1) < -0.5).all()


def test_second_prints_are_fainter_than_the_first():
    intensity = render_second_print(LatentSampler(sample_latents(6)), create_striped_prints(6), CANVAS).amax((1, 2))
    assert ((intensity > 0.3 * CONTRAST) & (intensity < 0.9 * CONTRAST)).all()


def test_second_prints_are_different_fingers():
    ridges = _sample_ridges(LatentSampler(sample_latents(12)))
    assert max(abs(compute_correlation(*pair)) for pair in itertools.combinations(ridges, 2)) < 0.3


def test_smear_and_clutter_make_cells_unusable(monkeypatch):
    surface = torch.full((1, SIDE_PX, SIDE_PX), 0.9)
    surface[:, : SIDE_PX // 2 : 2] = 0.1
    monkeypatch.setattr(latent, "render_surface", lambda *_: surface)
    monkeypatch.setattr(latent, "_OVERLAPPED_PROBABILITY", 0)
    prints = create_striped_prints(1)
    prints.smear[..., :32] = 0.7
    _, (is_usable,) = latent.CAPTURE_TYPE.postprocess_images(prints, sample_latents(1), CANVAS)
    assert not is_usable[:29].any()
    assert not is_usable[:, :32].any()
    assert is_usable[35:, 32:].all()


def test_a_second_print_hides_the_weaker_part_of_the_first(monkeypatch):
    monkeypatch.setattr(latent, "render_surface", lambda _sampler, shape, _scale: torch.ones(1, *shape))
    prints = create_striped_prints(3)
    prints.contrast[:, ::2] = CONTRAST / 4
    usable_fractions = []
    for probability in (0, 1):
        monkeypatch.setattr(latent, "_OVERLAPPED_PROBABILITY", probability)
        _, is_usable = latent.CAPTURE_TYPE.postprocess_images(prints, sample_latents(3), CANVAS)
        usable_fractions.append(is_usable.float().mean((1, 2)))
    assert (usable_fractions[0] == 1).all()
    assert (usable_fractions[1] < 0.95).all()


def render_plain_and_latent(has_marks):
    """Render on uniform platens, or on ones with a window of 60 px radius, two stains and a fine grid."""
    generator = open_model("ridge-w1", "generator").load_network()
    for sensor in generator.sensors:
        sensor.platen.fill_(0.3)
        sensor.window.fill_(60 if has_marks else 1000)
        if has_marks:
            sensor.platen[88:120, 152:192] -= 0.6
            sensor.platen[88:120, 192:232] += 0.6  # keeps the platen's mean, which is an input of the network
            sensor.platen[265:296:2] = -0.5
    z = sample_latents(1, 5)
    z_id = z[:, 0]
    z_app = z[:, 1:]
    capture_types = torch.tensor([[CAPTURE_TYPES.index(name) for name in ("plain", "latent")] * 2])
    conditions = create_plain_conditions(z_app)._replace(capture_type=capture_types)
    rendering = RenderingConfig(SIDE_PX, SIDE_PX, kind=(0.5, 0, 0.5))
    with torch.inference_mode():
        masters = generator.generate_identity_state(z_id)
        return generator.generate_impressions(masters, z_id, z_app, conditions, rendering).images


def test_a_window_and_platen_marks_show_in_plain_prints_only():
    differences = (render_plain_and_latent(has_marks=True) - render_plain_and_latent(has_marks=False)).abs()
    assert (differences[::2].mean((1, 2)) > 0.1).all()
    assert differences[1::2].max() < 1e-3
