"""What depends on a GPU's compute capability. The queries of torch.cuda are mocked."""

from types import SimpleNamespace

import pytest
import torch

from fpfactory.core.errors import FactoryError
from fpfactory.runtime import process
from fpfactory.training.learner import Learner
from fpfactory.training.recipe import TrainRecipe
from tests.helpers import get_cli_error

ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture
def mock_gpus(monkeypatch, tmp_path):
    def install_mocks(capabilities, architectures=ARCHITECTURES):
        def get_properties(device):
            major, minor = capabilities[torch.device(device).index or 0]
            return SimpleNamespace(name="Test GPU", major=major, minor=minor)

        monkeypatch.setattr(process, "_NVIDIA_DEVICE_FILES", [tmp_path])
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_properties", get_properties)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)  # by default it counts emulation

    return install_mocks


@pytest.mark.parametrize(
    ("capability", "architectures"),
    [
        ((7, 5), ARCHITECTURES),
        ((8, 9), ARCHITECTURES),
        ((12, 1), ARCHITECTURES),
        ((13, 0), [*ARCHITECTURES, "compute_120"]),
        ((9, 0), ["sm_90a"]),
        ((9, 4), ["gfx942"]),
    ],
)
def test_a_supported_gpu_is_accepted(mock_gpus, capability, architectures):
    mock_gpus([(6, 1), capability], architectures)
    process.check_gpu_support("cuda:1")


@pytest.mark.parametrize(
    ("capability", "architectures"),
    [
        ((6, 1), ARCHITECTURES),
        ((7, 0), [*ARCHITECTURES, "compute_120"]),
        ((13, 0), ARCHITECTURES),
        ((10, 3), ["sm_100a"]),
    ],
)
def test_an_unsupported_gpu_is_rejected(mock_gpus, capability, architectures):
    mock_gpus([capability], architectures)
    with pytest.raises(FactoryError, match=f"compute capability {capability[0]}.{capability[1]}"):
        process.prepare_local_device()


def test_a_device_index_out_of_range_is_rejected(mock_gpus):
    mock_gpus([(9, 0)])
    with pytest.raises(FactoryError, match="cuda:1 does not exist"):
        process.prepare_process("cuda:1")


@pytest.mark.parametrize(("capabilities", "flags"), [([(7, 0)], ["--no-ray"]), ([(9, 0), (7, 0)], ["--gpus", 2])])
def test_a_job_names_an_unsupported_gpu_before_it_starts(mock_gpus, tmp_path, capabilities, flags):
    mock_gpus(capabilities)
    message = get_cli_error("generate", "--out", tmp_path / "out", *flags)
    assert "(Test GPU), which has compute capability 7.0" in message
    assert "built for 7.5, 8.0, 8.6, 9.0, 10.0, 12.0" in message
    assert not (tmp_path / "out").exists()


class EmptyLearner(Learner):
    step = None
    evaluate_snapshot = None


@pytest.mark.parametrize(
    ("device", "precision", "expected"),
    [
        ("cuda:0", "auto", True),
        ("cuda:1", "auto", False),
        ("cpu", "auto", False),
        ("cuda:0", "float32", False),
        ("cuda:1", "bfloat16", True),
    ],
)
def test_auto_precision_is_bfloat16_only_where_it_is_native(mock_gpus, device, precision, expected):
    mock_gpus([(8, 0), (7, 5)])
    learner = EmptyLearner(TrainRecipe(out="unused", steps=1, batch=2, precision=precision), device)
    with learner.autocast():
        assert torch.is_autocast_enabled(learner.device.type) == expected
