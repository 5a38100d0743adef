"""A GPU waits for Python unless a batch takes a constant number of operations and host synchronizations."""

import pytest
import torch

from fpfactory import Synthesizer
from tests.device.simulated_gpu import SimulatedGPU, simulate_gpu

ALL_CONTROLS = {
    "kind": {"plain": 1, "rolled": 1, "latent": 6},
    "skin": ["normal", "dry", "wet", "worn"],
    "hardship": 4,
    "pattern": "whorl",
}
MAX_SYNCHRONIZATION_COUNT = 100


def count_operations(device, synthesizer, finger_count):
    """Return the numbers of GPU operations, of tensors and of synchronizations for one batch."""
    device.gpu_operation_count = 0
    device.tensor_count = 0
    device.synchronization_count = 0
    synthesizer.render_batch(range(finger_count))
    return device.gpu_operation_count, device.tensor_count, device.synchronization_count


def test_the_simulation_counts_synchronizations():
    with SimulatedGPU() as device:
        values = torch.ones(3, device="cuda") * 2
        assert device.synchronization_count == 0
        assert values[values > 1].tolist() == [2, 2, 2]
        assert (torch.ones(3).to("cuda") + values.new_tensor([1, 2, 3])).any()
        assert device.synchronization_count == 5


@pytest.mark.parametrize(
    "settings",
    [
        {"generators": "procedural", "lookalikes": 2, "dpi": 250},
        {"generators": "ridge-w1", "fingers_per_subject": 2},
        {"generators": "cgan-w1", "dpi": 600},
    ],
)
def test_counts_do_not_grow_with_the_batch_size(settings):
    """The smaller batch is large enough to take every branch, such as each type of clutter."""
    with simulate_gpu() as device:
        synthesizer = Synthesizer(device="cuda", size=48, impressions=32, truth=True, **ALL_CONTROLS, **settings)
        synthesizer.render_batch(range(3))  # fills the caches
        counts = count_operations(device, synthesizer, 3)
        assert count_operations(device, synthesizer, 6) == counts
    assert counts[2] <= MAX_SYNCHRONIZATION_COUNT


def test_a_batch_of_latents_agrees_with_the_cpu():
    settings = {"generators": "cgan-w1", "kind": "latent", "impressions": 32, "size": "96x64"}
    expected = Synthesizer(**settings).render_batch([0, 1])
    with simulate_gpu():
        actual = Synthesizer(device="cuda", **settings).render_batch([0, 1])
    differences = (actual["image"].float() - expected["image"]).abs()
    assert differences.mean((1, 2, 3)).max() < 0.1
    assert torch.equal(actual["reversed"], expected["reversed"])
