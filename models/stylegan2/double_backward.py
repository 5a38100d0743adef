"""Convolutions with a fast second derivative, which the R1 and path length regularizers require.

Torch computes a convolution's second derivative with a kernel as large as the image, which is very slow on a GPU.
Here the first derivative is an ordinary transposed convolution, so the second one is that convolution's first.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight
from torch.overrides import TorchFunctionMode


class _DoubleBackwardConvolution(torch.autograd.Function):
    """The kernel positions must cover all of `x`, so that the adjoint convolution restores its shape."""

    @staticmethod
    def forward(context: Any, x: Tensor, kernel: Tensor, stride: int, padding: int, is_transposed: bool) -> Tensor:
        context.save_for_backward(x, kernel)
        context.stride = stride
        context.padding = padding
        context.is_transposed = is_transposed
        convolve = F.conv_transpose2d if is_transposed else F.conv2d
        return convolve(x, kernel, None, stride, padding)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, kernel = context.saved_tensors
        convolve_adjoint = F.conv2d if context.is_transposed else F.conv_transpose2d
        input_gradient = convolve_adjoint(gradient, kernel, None, context.stride, context.padding)
        if torch.is_grad_enabled():  # the regularizer's inner gradient, which is never with respect to the weights
            return input_gradient, None, None, None, None
        if context.is_transposed:
            kernel_gradient = conv2d_weight(gradient, kernel.shape, x, context.stride, context.padding)
        else:
            kernel_gradient = conv2d_weight(x, kernel.shape, gradient, context.stride, context.padding)
        return input_gradient, kernel_gradient, None, None, None


def _apply_convolution(
    is_transposed: bool, x: Tensor, kernel: Tensor, bias: Tensor | None = None, stride: int = 1, padding: int = 0
) -> Tensor:
    device_type = x.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else x.dtype
    output = _DoubleBackwardConvolution.apply(x.to(dtype), kernel.to(dtype), stride, padding, is_transposed)
    return output if bias is None else output + bias.to(dtype)[:, None, None]


class DoubleBackwardMode(TorchFunctionMode):
    """A context for a forward pass whose gradient with respect to the inputs is then differentiated by the weights."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in (F.conv2d, F.conv_transpose2d) and args[1].requires_grad and torch.is_grad_enabled():
            return _apply_convolution(function is F.conv_transpose2d, *args, **kwargs or {})
        return function(*args, **kwargs or {})
