"""How a process is prepared for CUDA. Torch's driver queries are mocked, since there may be no GPU."""

import warnings

import pytest
import torch

from fpfactory.runtime import process
from tests.helpers import get_cli_error, run_subprocess

OLD_DRIVER_WARNING = (
    "CUDA initialization: The NVIDIA driver on your system is too old (found version 12020). Please update your GPU "
    "driver by downloading and installing a new version."
)


def test_cuda_is_made_deterministic_and_float32_exact():
    program = """
import torch
from fpfactory.runtime.process import prepare_process
torch.cuda.is_available = lambda: True
torch.cuda.device_count = lambda: 2
torch.cuda.get_device_capability = lambda device: (9, 0)
torch.cuda.get_arch_list = lambda: ["sm_90"]
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
prepare_process("cuda:1")
cudnn = torch.backends.cudnn
print(torch.are_deterministic_algorithms_enabled(), cudnn.deterministic)
print(cudnn.benchmark, cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32)
"""
    assert run_subprocess("-c", program, program="python").stdout == "True True\nFalse False False\n"


def test_a_driver_that_is_too_old_is_an_error_and_no_cpu_fallback(monkeypatch, tmp_path):
    (tmp_path / "nvidiactl").touch()
    monkeypatch.setattr(process, "_NVIDIA_DEVICE_FILES", [tmp_path / "nvidiactl"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn(OLD_DRIVER_WARNING, stacklevel=1))
    message = get_cli_error("generate", "--out", tmp_path / "out")
    assert "driver on your system is too old (found version 12020)" in message
    assert "--gpus 0" in message
    assert not (tmp_path / "out").exists()
    with pytest.raises(process.FactoryError, match="too old"):
        process.prepare_local_device()
