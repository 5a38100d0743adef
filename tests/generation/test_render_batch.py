import pytest
import torch
from torch.utils.data import default_collate

from fpfactory import Synthesizer
from fpfactory.core.errors import FactoryError
from fpfactory.dataset.batching import to_tensor_dict
from tests.device.simulated_gpu import simulate_gpu

MIXED_SETTINGS = {
    "generators": ["procedural", "ridge-w1"],
    "kind": ["plain", "rolled", "latent"],
    "impressions": 3,
    "size": "200x168",
    "truth": True,
}


def collate_samples(synthesizer, numbers):
    truth = synthesizer.plan.rendering.truth
    rows = [to_tensor_dict(sample, sample.identity, truth, ["reversed"]) for sample in synthesizer.fingers(numbers)]
    return {name: values for name, values in default_collate(rows).items() if isinstance(values, torch.Tensor)}


@pytest.mark.parametrize(
    "settings",
    [
        MIXED_SETTINGS,
        {"generators": "procedural", "impressions": 2, "size": 32, "truth": True},
        {"generators": ["stylegan2-w20", "procedural"], "impressions": 1},
        {"generators": "procedural", "impressions": 1, "size": 96, "truth": True, "enhance": "finger-unet"},
    ],
)
def test_a_batch_equals_the_collated_samples(settings):
    synthesizer = Synthesizer(**settings)
    numbers = [5, 2, 7, 5]
    with torch.autocast("cpu"):
        batch = synthesizer.render_batch(numbers)
    torch.testing.assert_close(batch, collate_samples(synthesizer, numbers), rtol=0, atol=0)
    assert not any(values.is_inference() for values in batch.values())


def test_reversed_latents_are_marked():
    synthesizer = Synthesizer(generators="procedural", kind="latent", impressions=12, size=64)
    batch = synthesizer.render_batch([0, 1])
    assert batch["reversed"].any()
    torch.testing.assert_close(batch, collate_samples(synthesizer, [0, 1]), rtol=0, atol=0)


@pytest.mark.parametrize("memory_bytes", [30 << 20, 80 << 30])
def test_a_batch_stays_on_the_gpu_and_agrees_with_the_cpu(memory_bytes):
    numbers = [5, 2, 7, 4, 1]
    expected = Synthesizer(**MIXED_SETTINGS).render_batch(numbers)
    with simulate_gpu(memory_bytes):
        batch = Synthesizer(device="cuda", **MIXED_SETTINGS).render_batch(numbers)
        assert all(values.is_cuda for values in batch.values())
    for name in ("label", "reversed", "minutiae_count", "minutiae", "cores", "deltas", "pose", "warp"):
        torch.testing.assert_close(batch[name], expected[name], rtol=0, atol=0.11)
    for name in ("image", "mask", "orientation", "clean"):
        assert ((batch[name].int() - expected[name]).abs() > 1).float().mean() < 1e-4, name


@pytest.mark.parametrize(("numbers", "message"), [([], "`numbers` is empty"), ([1, -2], "no finger -2")])
def test_invalid_numbers_are_rejected(numbers, message):
    with pytest.raises(FactoryError, match=message):
        Synthesizer(generators="procedural").render_batch(numbers)
