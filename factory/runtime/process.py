"""Setup of a compute process, with or without Ray: the allocator, thread limits and CUDA."""

import contextlib
import ctypes
import functools
import os
import platform
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from threadpoolctl import ThreadpoolController

from fpfactory.core.errors import FactoryError

MAX_WORKER_CPUS = 8  # more threads no longer speed one worker up
# Parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_MAX = -4
_NVIDIA_DEVICE_FILES = [Path("/dev/nvidiactl"), Path("/dev/dxg")]  # the second is WSL's
_CUDA_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)(a?)")  # as in sm_86, sm_90a and compute_120


def configure_malloc() -> None:
    """Make glibc reuse freed memory. Otherwise large CPU tensors spend half their time in page faults."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 1 << 30), (_M_TOP_PAD, 64 << 20)):
            ctypes.CDLL(None).mallopt(parameter, value)


@contextlib.contextmanager
def use_single_torch_thread() -> Iterator[None]:
    """Limit torch to one thread, which gives the speed and the floating-point rounding of a Ray worker."""
    import torch

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


_get_threadpool_controller = functools.cache(ThreadpoolController)


def use_single_blas_thread() -> contextlib.AbstractContextManager[object]:
    """Limit BLAS to one thread. On a busy machine, thread synchronization slows small matrix products 40-fold."""
    return _get_threadpool_controller().limit(limits=1, user_api="blas")


def _create_cuda_error(cause: str) -> FactoryError:
    import torch

    cause = cause.removeprefix("CUDA initialization: ").split(". ")[0]
    requirement = "a torch built for CUDA"
    if torch.version.cuda:
        requirement = f"an NVIDIA driver for CUDA {torch.version.cuda}, or a torch built for this driver"
    return FactoryError(
        f"torch cannot use the GPU ({cause}): install {requirement}, "
        "or hide the GPU with --gpus 0 or CUDA_VISIBLE_DEVICES=''"
    )


def _is_cuda_available() -> bool:
    """Return False if there is no GPU. Raise `FactoryError` for an unusable GPU, about which torch only warns."""
    import torch

    with warnings.catch_warnings(record=True, action="always") as cuda_warnings:
        is_available = torch.cuda.is_available()
    if cuda_warnings and not is_available:
        raise _create_cuda_error(str(cuda_warnings[0].message))
    return is_available


def count_gpus() -> int:
    """Count this machine's GPUs. Without an NVIDIA driver, return 0 without importing torch."""
    if not any(path.exists() for path in _NVIDIA_DEVICE_FILES):
        return 0
    import torch

    return torch.cuda.device_count() if _is_cuda_available() else 0


def _is_compatible(architecture: re.Match[str], capability: tuple[int, int]) -> bool:
    """Return whether code that was compiled for `architecture` runs on a GPU of this compute `capability`."""
    code_type, major, minor, specific_suffix = architecture.groups()
    target = (int(major), int(minor))
    if specific_suffix:
        return capability == target
    is_ptx = code_type == "compute"  # the driver compiles PTX for any later GPU; a binary needs its major version
    return capability >= target and (is_ptx or capability[0] == target[0])


def check_gpu_support(device: str) -> None:
    """Check that the installed torch has kernels for a GPU. Otherwise its first operation raises a CUDA error.

    Args:
        device: A CUDA device, such as "cuda" or "cuda:1".

    Raises:
        FactoryError: The GPU does not exist, or torch was not compiled for its compute capability.
    """
    import torch

    gpu_count = torch.cuda.device_count()
    if (torch.device(device).index or 0) >= gpu_count:
        raise FactoryError(f"device {device} does not exist: choose an index below the GPU count, {gpu_count}")
    with warnings.catch_warnings(action="ignore"):  # torch warns of the same mismatch, in many lines
        capability = torch.cuda.get_device_capability(device)
    architectures = [match for match in map(_CUDA_ARCHITECTURE.match, torch.cuda.get_arch_list()) if match]
    if architectures and not any(_is_compatible(architecture, capability) for architecture in architectures):
        supported = ", ".join(dict.fromkeys(f"{match[2]}.{match[3]}" for match in architectures))
        raise FactoryError(
            f"torch {torch.__version__} does not support {device} ({torch.cuda.get_device_name(device)}), which has "
            f"compute capability {capability[0]}.{capability[1]}, since it was built for {supported}: install a torch "
            "built for this GPU, hide the GPU with CUDA_VISIBLE_DEVICES, or use the CPU with --gpus 0"
        )


def prepare_process(device: str) -> None:
    """Configure this process. Every job calls this first, so that a recipe gives the same bytes on CUDA too.

    Args:
        device: The torch device on which the process computes.

    Raises:
        FactoryError: `device` is a GPU that torch cannot use.
    """
    configure_malloc()
    if device.startswith("cuda"):
        prepare_cuda(device)


def prepare_cuda(device: str = "cuda") -> None:
    """Check the driver and `device`, and select deterministic CUDA kernels."""
    import torch

    if not _is_cuda_available():
        raise _create_cuda_error("it finds none")
    check_gpu_support(device)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic cuBLAS needs a fixed workspace
    torch.set_deterministic_debug_mode("warn")  # a few gradients have no deterministic kernel, and must still run
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = False  # TF32 would reduce the precision of float32 operations
    torch.backends.cuda.matmul.allow_tf32 = False


def get_codec_thread_count(device: str) -> int:
    """Return the number of background codec threads: 0 on a CPU worker, whose network saturates its one core."""
    return min(MAX_WORKER_CPUS, os.process_cpu_count() or 1) if device.startswith("cuda") else 0


def prepare_local_device() -> str:
    """Prepare this process for work outside `connect_cluster`, and return "cuda" if there is a GPU, or else "cpu"."""
    device = "cuda" if count_gpus() else "cpu"
    prepare_process(device)
    return device
