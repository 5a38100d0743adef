import numpy as np
import pytest
import safetensors.torch
import torch

from fpfactory.dataset.dataset import Dataset
from fpfactory.models.common.minutiae import Minutiae
from tests.device.simulated_gpu import SimulatedGPU, simulate_gpu
from tests.helpers import evaluate_matcher, run_cli, write_recipe

pytestmark = pytest.mark.filterwarnings("ignore:.*(pin_memory|worker processes)")

STYLEGAN2_SETTINGS = {"reduction": 2, "size": 24, "channels": [8] * 4, "patch_critic": True}
STYLEGAN2_RECIPE = {"arch": "stylegan2", "recognizer": "recognizer", "stylegan2": STYLEGAN2_SETTINGS}


def read_images(dataset_directory):
    return np.array([sample.image for sample in Dataset(dataset_directory)], dtype=float)


def train_model(job, data, output_directory, steps, **settings):
    recipe = write_recipe(output_directory.with_suffix(".yaml"), batch=4, **settings)
    run_cli(
        f"train-{job}", recipe, *["--data", data] * bool(data), "--no-ray", "--out", output_directory, "--steps", steps
    )
    weights = safetensors.torch.load_file(output_directory / "model.safetensors")
    return torch.cat([weight.flatten() for weight in weights.values()])


def assert_same_ground_truth(actual, expected):
    """The tolerances allow for the rounding of torch, which replaces OpenCV on a GPU."""
    actual_truth = actual["truth.json"]
    expected_truth = expected["truth.json"]
    actual_minutiae = Minutiae.from_records(actual_truth["minutiae"])
    expected_minutiae = Minutiae.from_records(expected_truth["minutiae"])
    np.testing.assert_array_equal(actual_minutiae.ids, expected_minutiae.ids)
    np.testing.assert_array_equal(actual_minutiae.is_ending, expected_minutiae.is_ending)
    np.testing.assert_allclose(actual_minutiae.positions, expected_minutiae.positions, atol=0.11)
    assert (np.abs((actual_minutiae.angles - expected_minutiae.angles + 180) % 360 - 180) <= 0.11).all()
    assert actual_truth["pose"] == pytest.approx(expected_truth["pose"], abs=0.11)
    for name in ("cores", "deltas"):
        assert actual_truth[name] == [pytest.approx(point, abs=0.11) for point in expected_truth[name]]
    np.testing.assert_allclose(actual["warp.npy"], expected["warp.npy"], atol=0.01)
    for name in ("mask.png", "orientation.png", "clean.png"):  # a pixel on the mask's edge may flip
        assert np.count_nonzero(np.abs(actual[name].astype(int) - expected[name]) > 1) <= 5, name


def test_the_simulation_enforces_cudas_device_rules():
    with SimulatedGPU():
        gpu_tensor = torch.ones(3, device="cuda")[1:] * torch.tensor(2)
        assert gpu_tensor.is_cuda
        assert gpu_tensor.cpu().numpy().tolist() == [2, 2]
        with pytest.raises(RuntimeError, match="two devices"):
            gpu_tensor + torch.ones(2)
        with pytest.raises(TypeError, match="NumPy"):
            gpu_tensor.numpy()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"precision": "bfloat16", "enhance": "finger-unet", "keep_raw": True},
        {
            "precision": "float16",
            "generators": ["procedural", "ridge-w1"],
            "truth": True,
            "kind": ["rolled", "latent"],
            "skin": "worn",
            "size": 128,
        },
    ],
)
def test_generation_agrees_with_the_cpu(tmp_path, settings):
    recipe = write_recipe(tmp_path / "r.yaml", identities=4, shard_identities=4, impressions=1, **settings)
    run_cli("generate", recipe, "--no-ray", "--out", tmp_path / "cpu")
    with simulate_gpu():
        run_cli("generate", recipe, "--no-ray", "--out", tmp_path / "gpu")
    assert np.abs(read_images(tmp_path / "cpu") - read_images(tmp_path / "gpu")).mean() < 0.5
    sample_pairs = list(zip(Dataset(tmp_path / "gpu"), Dataset(tmp_path / "cpu"), strict=True))
    for actual, expected in sample_pairs:
        assert actual.labels == expected.labels
        assert actual.members.keys() == expected.members.keys()
        if settings.get("truth"):
            assert_same_ground_truth(actual.members, expected.members)
    if settings.get("truth"):
        assert any(actual.members["truth.json"]["minutiae"] for actual, _ in sample_pairs)


def test_stylegan2_agrees_with_the_cpu_for_any_memory_size(tiny, tmp_path):
    train_model(
        "generator",
        tiny,
        tmp_path / "model",
        1,
        arch="stylegan2",
        stylegan2=STYLEGAN2_SETTINGS,
        recognizer="recognizer",
    )
    flags = ["--generator", tmp_path / "model", "--identities", 5, "--shard-identities", 5, "--no-ray"]
    run_cli("generate", *flags, "--out", tmp_path / "cpu")
    for memory_bytes in (1 << 20, 80 << 30):
        with simulate_gpu(memory_bytes):
            run_cli("generate", *flags, "--out", tmp_path / str(memory_bytes))
        assert np.abs(read_images(tmp_path / "cpu") - read_images(tmp_path / str(memory_bytes))).max() <= 1


@pytest.mark.parametrize(
    ("job", "settings"),
    [
        ("generator", {}),
        ("generator", STYLEGAN2_RECIPE),
        ("recognizer", {"sampled_classes": 2}),
        ("enhancer", {"crop": 32, "generators": ["procedural"]}),
    ],
)
def test_training_resumes_on_a_gpu_in_half_precision(tiny, tmp_path, job, settings):
    data = None if job == "enhancer" else tiny
    initial_weights = train_model(job, data, tmp_path / "run", 1, **settings)
    with simulate_gpu():
        final_weights = train_model(job, data, tmp_path / "run", 3, **settings)
    changes = (final_weights - initial_weights).abs()
    assert 0 < changes[changes > 0].median() < 0.05  # a fitted sensor's platen stays as it was measured
    assert (changes > 0).sum() > 1000


def test_enhancing_and_scoring_agree_with_the_cpu(tiny, tmp_path):
    run_cli("enhance", tiny, "--no-ray", "--out", tmp_path / "cpu")
    expected = evaluate_matcher("recognizer", tiny)
    with simulate_gpu(), pytest.MonkeyPatch.context() as patch:
        run_cli("enhance", tiny, "--no-ray", "--out", tmp_path / "gpu")
        patch.setattr(torch.cuda, "is_available", lambda: True)
        actual = evaluate_matcher("recognizer", tiny)
    assert np.abs(read_images(tmp_path / "cpu") - read_images(tmp_path / "gpu")).max() <= 1
    assert actual == expected
