"""The Muon optimizer (Jordan et al., 2024) for convolution kernels and matrices.

The implementations of torch and timm iterate in bfloat16 on every device. On a CPU without bfloat16 instructions,
torch's took 1.6 s for a step of the narrow recognizer, and this one 0.11 s.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Bring every singular value of `matrix` near 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with orthogonalized updates.

    Args:
        weights: Parameters with at least two dimensions.
        lr: The learning rate. Updates have about the magnitude of AdamW's at the same rate.
        weight_decay: The decoupled weight decay.
        momentum: The decay of the gradients' moving average.
    """

    def __init__(
        self, weights: Iterable[nn.Parameter], lr: float, weight_decay: float, momentum: float = _MOMENTUM
    ) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})
        self._momentum = momentum

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 1 - self._momentum)
                nesterov_gradient = weight.grad.lerp(momentum, self._momentum).flatten(1)
                update = _orthogonalize_matrix(nesterov_gradient).reshape(weight.shape)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update, alpha=group["lr"] * 0.2 * math.sqrt(max(nesterov_gradient.shape)))
