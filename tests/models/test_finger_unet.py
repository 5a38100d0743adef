import numpy as np
import pytest
import pywt
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from fpfactory.models.augmentation.crops import NearestMinutiae, TrainingCrops
from fpfactory.models.augmentation.degrade import DegradedCrops
from fpfactory.models.common.random_streams import create_rng, sample_standard_normal
from fpfactory.models.enhancement.losses import compute_enhancement_losses
from fpfactory.models.enhancement.similarity import compute_psnr, compute_ssim
from fpfactory.models.enhancement.unet import EnhancerOutput, FingerUNet
from fpfactory.models.enhancement.wavelets import apply_wavelet_attention, compute_dwt, compute_inverse_dwt

FEATURE_MAPS = sample_standard_normal(create_rng("wavelets"), 2, 3, 6, 8).double()


def test_wavelet_transform_matches_pywavelets_and_inverts_exactly():
    low, details = pywt.dwt2(FEATURE_MAPS.numpy(), "haar")
    for actual, expected in zip(compute_dwt(FEATURE_MAPS), (low, *details), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)
    expected_inverse = pywt.idwt2((details[2], (details[1], details[0], low)), "haar")
    np.testing.assert_allclose(compute_inverse_dwt(compute_dwt(FEATURE_MAPS)[::-1]), expected_inverse, atol=1e-12)
    integer_maps = (FEATURE_MAPS * 100).round()
    assert torch.equal(compute_inverse_dwt(compute_dwt(integer_maps)), integer_maps)
    assert torch.autograd.gradcheck(compute_dwt, FEATURE_MAPS.clone().requires_grad_())


def test_wavelet_attention_follows_equations_2_to_4():
    low, (horizontal, vertical, _) = pywt.dwt2(FEATURE_MAPS.numpy(), "haar")
    weights = np.exp(horizontal + vertical)
    expected = low + low * weights / weights.sum(1, keepdims=True)
    np.testing.assert_allclose(apply_wavelet_attention(compute_dwt(FEATURE_MAPS)), expected)


@pytest.mark.parametrize("shape", [(1, 1), (17, 40), (96, 33)])
@pytest.mark.parametrize("widths", [[4, 8, 8], [4] * 5])
def test_unet_accepts_any_image_size(shape, widths):
    assert FingerUNet(widths, True, True, True, 2).eval()(torch.zeros(2, 1, *shape)).shape == (2, 1, *shape)


def test_fusing_batch_norms_changes_only_rounding():
    network = FingerUNet([4, 8, 8], True, True, True, 2)
    images = sample_standard_normal(create_rng("fusing"), 2, 1, 32, 32)
    network.predict_maps(images)  # updates the batch norms' running statistics
    fused_output = network.fuse_batch_norms().predict_maps(images)
    for actual, expected in zip(fused_output, network.eval().predict_maps(images), strict=True):
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def create_uniform_crops(side, clean):
    """Return a visible crop with one clean intensity, a minutia in every cell, and orientation vectors of (2, 2)."""
    pixels = torch.ones(1, side, side)
    cells = torch.ones(1, 2, side // 4, side // 4)
    minutiae = NearestMinutiae(cells * 0, cells, cells[:, :1])
    truth = TrainingCrops(pixels, pixels * clean, pixels, pixels, cells * 2, cells, minutiae, torch.zeros(1))
    return DegradedCrops(pixels[None], pixels[None], pixels[None], truth)


def test_loss_follows_equation_5():
    ones = torch.ones(1, 1, 4, 4)
    targets = create_uniform_crops(4, clean=0)
    output = EnhancerOutput(ones * 0.5, None, ones * 0, torch.zeros(1, 2, 4, 4))
    losses = compute_enhancement_losses(output, targets, squared=False)
    assert sum(losses.values()).item() == pytest.approx(0.8 * 0.5 + 0.1 * np.log(2) + 0.1 * 4)
    squared_losses = compute_enhancement_losses(EnhancerOutput(ones * 0.5, None), targets, squared=True)
    assert sum(squared_losses.values()).item() == pytest.approx(0.8 * 0.25)


@pytest.mark.parametrize(("predicted_intensity", "confidence_rises"), [(1, True), (-1, False)])
def test_confidence_gradient_depends_on_the_ridge_error(predicted_intensity, confidence_rises):
    ones = torch.ones(1, 1, 16, 16)
    logits = torch.zeros(1, 2, 2, 2, requires_grad=True)
    output = EnhancerOutput(ones * predicted_intensity, logits)
    losses = compute_enhancement_losses(output, create_uniform_crops(16, clean=1), squared=False)
    sum(losses.values()).backward()
    assert (logits.grad[:, 0] < 0).all()
    assert ((logits.grad[:, 1] < 0) == confidence_rises).all()


def test_ssim_and_psnr_match_scikit_image(prints):
    first = prints[0, 0] / 127.5 - 1
    second = (first + (prints[0, 1] / 127.5 - 1)) / 2
    tensors = [torch.from_numpy(image).float()[None, None] for image in (first, second)]
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1}
    expected_ssim = structural_similarity((first + 1) / 2, (second + 1) / 2, **options)
    assert compute_ssim(*tensors) == pytest.approx(expected_ssim, abs=1e-3)
    assert compute_psnr(*tensors) == pytest.approx(peak_signal_noise_ratio(first, second, data_range=2), abs=1e-3)
