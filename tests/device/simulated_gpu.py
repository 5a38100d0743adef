"""A simulated GPU, which computes on the CPU but enforces CUDA's rules on tensors' devices.

It runs the product's CUDA branches, and raises if an operation mixes devices or NumPy reads a GPU tensor.
It does not test CUDA's kernels, rounding or speed.
"""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fpfactory.cluster import session
from fpfactory.generation import synthesizer
from fpfactory.runtime import process

_CROSS_DEVICE_OPERATIONS = {"copy_", "expand_as", "view_as", "_has_compatible_shallow_copy_type", "__set__"}
_OPERATIONS_REJECTING_HOST_SCALARS = {"stack", "cat"}
_INDEXING_OPERATIONS = {"__getitem__", "__setitem__"}
_HOST_READS = {"tolist", "item", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__", "__contains__"}


def _list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def _mark_device(result, is_gpu):
    for tensor in _list_tensors(result):
        tensor.untyped_storage().on_gpu = is_gpu
    return result


def _move_tensor(tensor, device, dtype=None):
    is_gpu = _is_on_gpu(tensor) if device is None else device.type == "cuda"
    return _mark_device(tensor.to(dtype or tensor.dtype, copy=is_gpu != _is_on_gpu(tensor)), is_gpu)


def _check_same_device(name, tensors):
    if name in _INDEXING_OPERATIONS and _is_on_gpu(tensors[0]):
        return
    if any(
        not _is_on_gpu(tensor) and (tensor.ndim or name in _OPERATIONS_REJECTING_HOST_SCALARS) for tensor in tensors
    ):
        raise RuntimeError(f"{name} got tensors on two devices")
    if name in ("numpy", "__array__"):
        raise TypeError("NumPy cannot read a tensor on the GPU")


def _is_synchronizing(name, args, inputs, outputs):
    """Return whether CUDA would block the host: to read a value or a size, or to copy from pageable memory."""
    if name in _HOST_READS:
        return _is_on_gpu(args[0])
    if name in _INDEXING_OPERATIONS:
        indices = _list_tensors(args[1])
        has_host_index = isinstance(args[1], list) or not all(map(_is_on_gpu, indices))
        return _is_on_gpu(args[0]) and (has_host_index or any(index.dtype == torch.bool for index in indices))
    if name in ("tensor", "new_tensor", "as_tensor"):
        return _is_on_gpu(outputs[0])
    return name in ("to", "copy_") and len(set(map(_is_on_gpu, inputs + outputs))) > 1


class SimulatedGPU(TorchFunctionMode):
    gpu_operation_count = 0
    tensor_count = 0  # returned by all operations, on the host too
    synchronization_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = self._run_operation(function, args, kwargs)
        outputs = _list_tensors(result if function.__name__ != "tolist" else ())
        self.tensor_count += len(outputs)
        self.synchronization_count += _is_synchronizing(function.__name__, args, _list_tensors(args), outputs)
        return result

    def _run_operation(self, function, args, kwargs):
        name = function.__name__
        kwargs = dict(kwargs or {})
        field = function.__self__.__name__ if name == "__get__" else None
        if field in ("device", "is_cuda", "is_cpu"):
            is_gpu = _is_on_gpu(args[0])
            return {"device": torch.device("cuda" if is_gpu else "cpu"), "is_cuda": is_gpu, "is_cpu": not is_gpu}[field]
        if name == "cpu":
            return _move_tensor(args[0], torch.device("cpu"))
        if name == "to":
            device, dtype, _, layout = torch._C._nn._parse_to(*args[1:], **kwargs)
            return _move_tensor(args[0].to(memory_format=layout) if layout else args[0], device, dtype)
        if name in _CROSS_DEVICE_OPERATIONS:
            return function(*args, **kwargs)
        kwargs.pop("pin_memory", None)
        tensors = _list_tensors((args, kwargs))
        if is_gpu := any(map(_is_on_gpu, tensors)):
            _check_same_device(name, tensors)
        if kwargs.get("device") is not None:
            is_gpu = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = "cpu"
        self.gpu_operation_count += is_gpu
        result = function(*args, **kwargs)
        return _mark_device(result, True) if is_gpu else result


class CpuAutocast(torch.autocast):
    def __init__(self, _, *args, **kwargs):
        super().__init__("cpu", *args, **kwargs)


class CpuGenerator(torch.Generator):
    def __new__(cls, _device="cpu"):
        return super().__new__(cls)


@contextlib.contextmanager
def simulate_gpu(memory_bytes=80 << 30):
    with pytest.MonkeyPatch.context() as patch, SimulatedGPU() as device:
        patch.setattr(session, "count_gpus", lambda: 1)
        patch.setattr(process, "count_gpus", lambda: 1)
        for module in (process, synthesizer):  # test_process.py covers prepare_cuda
            patch.setattr(module, "prepare_cuda", lambda *_: None)
        patch.setattr(torch, "Generator", CpuGenerator)
        patch.setattr(torch, "autocast", CpuAutocast)
        patch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=memory_bytes))
        patch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
        yield device
    assert device.gpu_operation_count > 100
