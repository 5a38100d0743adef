import math

import pytest
import torch

from fpfactory.models.common.random_streams import create_rng, sample_standard_normal
from fpfactory.models.stylegan2.teacher import compute_wavelet_spacing, render_teacher_images, sample_teacher_layout

CELL_COUNT = 16


@pytest.mark.parametrize(("dpi", "degrees"), [(250, 0), (250, 35), (250, 90), (500, 120), (167, 60)])
def test_ridges_follow_the_flow_at_a_realistic_period(dpi, degrees):
    angle = math.radians(degrees)
    layout = torch.tensor([math.cos(2 * angle), math.sin(2 * angle), -1, 1, 0]).view(1, 5, 1, 1)
    noise = sample_standard_normal(create_rng(dpi, degrees), 2, 1, 1, CELL_COUNT, CELL_COUNT)
    (image,) = render_teacher_images(layout.expand(-1, -1, CELL_COUNT, CELL_COUNT), *noise, dpi)
    assert image.shape == (CELL_COUNT * compute_wavelet_spacing(dpi),) * 2
    power = torch.fft.fft2(image).abs().square()
    frequencies = torch.fft.fftfreq(len(image), 25.4 / dpi)  # in cycles per millimetre
    normal_frequency = (frequencies[:, None] * math.cos(angle) - frequencies * math.sin(angle)).abs()
    tangent_frequency = frequencies[:, None] * math.sin(angle) + frequencies * math.cos(angle)
    assert power[torch.hypot(normal_frequency - 1 / 0.49, tangent_frequency) < 0.5].sum() > 0.7 * power.sum()


def test_flow_depends_only_on_z_id_and_intensity_also_on_z_app():
    z_id, z_app = sample_standard_normal(create_rng("layouts"), 2, 2, 256)
    reference, same_finger, other_finger = sample_teacher_layout(z_id[[0, 0, 1]], z_app[[0, 1, 0]], 128, 250)
    torch.testing.assert_close(reference[:2], same_finger[:2])
    assert (reference[:2] - other_finger[:2]).abs().mean() > 0.1
    assert (reference[2:] - same_finger[2:]).abs().mean() > 0.05
