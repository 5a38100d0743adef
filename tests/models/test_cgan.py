"""The measurements and losses of `cgan`, against images whose properties are known."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from fpfactory.models.cgan import losses
from fpfactory.models.cgan.appearance_maps import AppearanceMaps, measure_appearance_maps
from fpfactory.models.cgan.magnification import estimate_log_scale, measure_log_periods
from fpfactory.models.cgan.texture_network import TextureNetwork
from fpfactory.models.common.image_ops import apply_separable_filter
from fpfactory.models.common.random_streams import create_rng, sample_standard_normal
from fpfactory.training.cgan.prints import measure_intensity_limits
from fpfactory.training.generator.recipe import GeneratorRecipe

Y, X = np.mgrid[:240, :240] - 120.0


def draw_rings(period_x, period_y):
    return torch.from_numpy(np.cos(2 * np.pi * np.hypot(X / period_x, Y / period_y))).float()


@pytest.mark.parametrize("periods", [(7, 7), (9.5, 9.5), (13, 13), (8, 11), (12, 9)])
def test_periods_are_measured_along_each_axis_despite_noise_and_thin_valleys(periods):
    image = (draw_rings(*periods) > 0.6).float() + 0.3 * sample_standard_normal(create_rng("noise"), *X.shape)
    assert measure_log_periods(image, torch.ones(30, 30)).exp().tolist() == pytest.approx(periods, rel=0.06)


def test_a_stretch_that_varies_between_impressions_is_told_from_differences_between_fingers():
    finger_effect, impression_effect = sample_standard_normal(create_rng("stretch"), 2, 100, 4, 2)
    log_ratios = torch.tensor([0, 0.2]) + 0.09 * finger_effect[:, :1] + torch.tensor([0.03, 0.12]) * impression_effect
    mean, std = estimate_log_scale(log_ratios.flatten(0, 1), [index // 4 for index in range(400)])
    assert mean.tolist() == pytest.approx([0, 0.2], abs=0.025)
    assert std.tolist() == pytest.approx([0, 0.11], abs=0.02)


def test_appearance_maps_describe_the_ridges_and_hold_none():
    rings = draw_rings(9, 9)
    images = torch.where(rings > 0.5, -0.6, 0.8)[None]  # a third of the pixels are dark
    maps = AppearanceMaps(*measure_appearance_maps(images, torch.ones(1, 30, 30))[0, :, 3:-3, 3:-3])
    assert [float(values.mean()) for values in maps[:4]] == pytest.approx([0.8, 1.4, 1 / 3, 1], abs=0.03)
    assert maps.coherence.mean() > 0.8
    assert maps.mean_intensity.std() < 0.03 * images.std()


def test_only_a_pile_of_pixels_is_a_saturation_limit():
    pixels = torch.from_numpy(create_rng("levels").normal(190, 35, (4, 200, 200)).clip(0, 240)).byte()
    assert measure_intensity_limits(pixels).tolist() == pytest.approx([-1, 240 / 127.5 - 1])


def test_the_texture_network_is_local_and_equivariant_to_its_stride():
    torch.manual_seed(0)
    network = TextureNetwork(2)
    inputs = sample_standard_normal(create_rng("inputs"), 1, 3, 64, 96).requires_grad_()
    condition = torch.ones(1, 16, 24, 2)
    output = network(inputs, condition).relief_offset
    shifted = network(inputs.roll((4, 8), (2, 3)), condition).relief_offset
    torch.testing.assert_close(shifted[0, 24:48, 28:80], output[0, 20:44, 20:72])
    (gradient,) = torch.autograd.grad(output[0, 32, 48], inputs)
    offsets = gradient[0].abs().sum(0).nonzero() - torch.tensor([32, 48])
    assert 4 < offsets.abs().max() <= 16


@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_separable_filter_equals_scipys(requires_grad):
    images = sample_standard_normal(create_rng("images"), 2, 20, 30)
    taps_x, taps_y = sample_standard_normal(create_rng("taps"), 2, 5)
    expected = ndimage.correlate1d(ndimage.correlate1d(images, taps_x, 2, mode="nearest"), taps_y, 1, mode="nearest")
    actual = apply_separable_filter(images, taps_x.requires_grad_(requires_grad), taps_y)
    np.testing.assert_allclose(actual.detach(), expected, atol=1e-4)


def test_the_spectrum_loss_sees_a_gain_and_not_the_randomness_of_noise():
    first, second = sample_standard_normal(create_rng("spectra"), 2, 16, 64, 64)

    def compute_loss(gain):
        differences = losses.compute_log_spectra(first * gain) - losses.compute_log_spectra(second)
        return losses.compute_spectrum_loss(differences, torch.zeros(16)).item()

    assert compute_loss(1) == pytest.approx(0, abs=0.01)
    assert compute_loss(2) == pytest.approx(np.log(4) ** 2, rel=0.03)


def test_the_ridge_loss_and_the_identity_distance_penalize_other_ridges():
    bands = losses.extract_ridge_band(torch.stack([draw_rings(9, 9), 0.3 * draw_rings(9, 9), draw_rings(11, 8)]))
    quality = torch.full_like(bands, 0.8)
    assert losses.compute_ridge_loss(bands[1:2], bands[:1], quality[:1], quality[:1]) == 0
    assert losses.compute_ridge_loss(bands[2:], bands[:1], quality[:1], quality[:1]) > 0.4
    distances = losses.compute_identity_distances(bands, quality, torch.zeros(3, 3, dtype=torch.bool))
    assert distances[0].tolist() == pytest.approx([0, 0, 1], abs=0.15)


@pytest.mark.parametrize(
    ("settings", "inherited_arch", "expected"),
    [
        ({}, None, ("cgan", 4000)),
        ({"steps": 7}, None, ("cgan", 7)),
        ({}, "ridge", ("ridge", 500)),
        ({"ridge": {"from_scratch": True}}, None, ("ridge", 500)),
        ({"arch": "cgan"}, "ridge", ("cgan", 4000)),
    ],
)
def test_the_default_architecture_is_cgan_unless_the_run_implies_another(settings, inherited_arch, expected):
    recipe = GeneratorRecipe(out="", data="", **settings).resolve_arch(inherited_arch)
    assert (recipe.arch, recipe.steps) == expected
