import numpy as np
import pytest
import torch
from PIL import Image

from fpfactory import Synthesizer
from fpfactory.models.common import image_ops
from fpfactory.models.common.fields import CELL_SIZE_PX, upsample_cells
from fpfactory.models.common.image_ops import apply_binomial_blur
from fpfactory.models.common.random_streams import (
    compute_finger_id,
    create_rng,
    sample_finger_latents,
    sample_standard_normal,
)
from fpfactory.models.common.rendering_config import PATTERN_CLASSES
from fpfactory.models.finger.landmarks import find_phase_spirals
from fpfactory.models.finger.master import generate_master_prints
from fpfactory.models.finger.ridge_flow import sample_ridge_flow
from fpfactory.models.finger.traits import sample_default_traits

Z_ID = sample_standard_normal(create_rng("test"), 4000, 256)


def test_latents_depend_on_finger_space_seed_and_identity():
    keys = [("a", 0, 0), ("b", 0, 0), ("a", 1, 0), ("a", 0, 1), ("a", 2**32, 0), ("a", 0, 2**32)]
    assert len({compute_finger_id(*key) for key in keys}) == len(keys)
    assert len({sample_finger_latents(*key, 1)[0].numpy().tobytes() for key in keys}) == len(keys)
    assert torch.equal(sample_finger_latents("a", 0, 0, 2)[1], sample_finger_latents("a", 0, 0, 11)[1][:2])


def test_pattern_classes_have_natural_frequencies():
    frequencies = sample_default_traits(Z_ID).pattern.bincount() / len(Z_ID)
    assert frequencies.tolist() == pytest.approx([0.037, 0.029, 0.338, 0.317, 0.279], abs=0.02)


def test_pattern_classes_have_the_expected_cores_and_deltas():
    """The singular points are detected independently, by the Poincaré index."""
    traits = sample_default_traits(Z_ID[:150])
    flow = sample_ridge_flow(Z_ID[:150], traits, (512, 640), CELL_SIZE_PX)
    expected_core_counts = {"arch": 0, "tented-arch": 1, "left-loop": 1, "right-loop": 1, "whorl": 2}
    assert len(traits.pattern.unique()) == 5
    matches = []
    for pattern, angle in zip(traits.pattern, flow.orientation.numpy(), strict=True):
        corners = np.exp(2j * np.stack([angle[:-1, :-1], angle[:-1, 1:], angle[1:, 1:], angle[1:, :-1]]))
        poincare_index = np.rint(np.angle(np.roll(corners, -1, 0) / corners).sum(0) / (2 * np.pi))[:105]
        pattern_name = PATTERN_CLASSES[pattern]
        cores = np.argwhere(poincare_index == 1)
        deltas = np.argwhere(poincare_index == -1)
        matches.append(len(cores) == expected_core_counts[pattern_name] >= len(deltas))
        if "loop" in pattern_name and len(cores) == len(deltas) == 1:  # a left loop's delta lies to its right
            assert (deltas[0, 1] > cores[0, 1]) == (pattern_name == "left-loop")
    assert np.mean(matches) > 0.95


def test_ridges_follow_the_orientation_and_period_fields():
    """Each patch's dominant frequency is measured by FFT."""
    masters = generate_master_prints(Z_ID[:5])
    window = np.outer(np.hanning(64), np.hanning(64))
    orientation_errors = []
    period_ratios = []
    for relief, angle, period in zip(masters.relief.numpy(), masters.orientation, masters.period, strict=True):
        for y, x in [(120, 256), (180, 120), (180, 390), (380, 256)]:
            patch = relief[y - 32 : y + 32, x - 32 : x + 32]
            spectrum = np.abs(np.fft.fft2((patch - patch.mean()) * window, (512, 512)))
            frequency_y, frequency_x = np.fft.fftfreq(512)[list(np.unravel_index(spectrum.argmax(), spectrum.shape))]
            orientation_errors.append(abs(np.cos(np.arctan2(frequency_y, frequency_x) - angle[y // 4, x // 4].item())))
            period_ratios.append(np.hypot(frequency_y, frequency_x) * period[y // 4, x // 4].item())
    assert np.median(orientation_errors) < 0.12
    assert np.median(np.abs(np.log(period_ratios))) < 0.08


def test_master_print_does_not_depend_on_its_batch():
    single = generate_master_prints(Z_ID[:1]).relief
    batched = generate_master_prints(Z_ID[:2]).relief
    assert torch.equal(batched[:1], single)
    assert (batched[1:] - single).abs().mean() > 0.3


def test_binomial_blur_matches_a_convolution_and_passes_gradcheck():
    image = torch.randn(2, 5, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    taps = torch.tensor([1, 2, 1], dtype=torch.float64) / 4
    padded = torch.nn.functional.pad(image[:, None], [1] * 4, mode="replicate")
    assert torch.allclose(apply_binomial_blur(image), torch.conv2d(padded, torch.outer(taps, taps)[None, None])[:, 0])
    assert torch.autograd.gradcheck(apply_binomial_blur, image)


@pytest.mark.parametrize("cell_count", [1, 8, 25])
def test_cell_upsampling_is_bilinear(cell_count):
    fields = sample_standard_normal(create_rng("field"), 3, cell_count, cell_count)
    size = (4 * cell_count, 4 * cell_count)
    expected = [Image.fromarray(field).resize(size, Image.Resampling.BILINEAR) for field in fields.numpy()]
    np.testing.assert_allclose(upsample_cells(fields), np.array(expected), atol=1e-5)


@pytest.mark.parametrize("angle", [0.0, 0.7, np.pi / 2])
def test_minutiae_are_detected_at_phase_spirals_and_point_to_the_extra_ridge(angle):
    y, x = np.mgrid[:80, :80]
    phase = (y * np.cos(angle) - x * np.sin(angle)) * 2 * np.pi / 9
    phase += np.arctan2(y - 20.5, x - 30.5) - np.arctan2(y - 55.5, x - 50.5)
    ridges = torch.from_numpy(np.cos(phase))
    orientation = torch.from_numpy(angle + np.pi * (x > 40))  # two representations of the same orientation
    (positions,), (directions,), _ = find_phase_spirals(ridges[None], orientation[None])
    distances = np.linalg.norm(positions.numpy()[:, None] - [[31, 21], [51, 56]], axis=2)
    assert distances.min(0).max() < 4
    assert distances.min(1).max() < 5
    # The first spiral's phase increases across the ridges on the side that `angle` points to, which adds a ridge there.
    projections = directions.numpy()[distances.argmin(0)] @ [np.cos(angle), np.sin(angle)]
    assert projections == pytest.approx([1, -1])


@pytest.mark.parametrize("generator", ["procedural", "ridge-w1"])
def test_opencv_and_torch_render_the_same_pixels(generator, monkeypatch):
    def render_pixels():
        samples = Synthesizer(generators=generator, impressions=4, size="301x250", rotation=180).finger(0)
        return np.array([sample.image for sample in samples], int)

    opencv_pixels = render_pixels()
    monkeypatch.setattr(image_ops, "_can_use_opencv", lambda *_: False)
    assert np.abs(opencv_pixels - render_pixels()).max() <= 1
