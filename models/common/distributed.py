"""Collective operations of data-parallel training. Without a process group, they act as for one rank."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch import distributed as dist


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_rank_slice(row_count: int) -> slice:
    """Return this rank's contiguous partition of `row_count` rows."""
    return slice(get_rank() * row_count // get_world_size(), (get_rank() + 1) * row_count // get_world_size())


def reduce_across_ranks(values: Tensor, operation: str = "SUM") -> Tensor:
    """All-reduce `values` in place with the `ReduceOp` named `operation`, and return them."""
    if get_world_size() > 1:
        dist.all_reduce(values, getattr(dist.ReduceOp, operation))
    return values


def average_across_ranks(values: Tensor) -> Tensor:
    """Return the mean of `values` over the ranks, without a gradient."""
    return reduce_across_ranks(values.detach().clone()) / get_world_size()


def wait_for_all_ranks() -> None:
    if get_world_size() > 1:
        dist.barrier()


def gather_across_ranks(rows: Tensor) -> Tensor:
    """Concatenate every rank's `rows` in rank order. Only this rank's rows carry a gradient."""
    if get_world_size() == 1:
        return rows
    rows_by_rank = [torch.empty_like(rows, memory_format=torch.contiguous_format) for _ in range(get_world_size())]
    dist.all_gather(rows_by_rank, rows.detach().contiguous())
    rows_by_rank[get_rank()] = rows
    return torch.cat(rows_by_rank)


def _sum_coalesced(tensors: list[Tensor], scale: float) -> None:
    """Replace each of `tensors` with `scale` times its sum over the ranks, in a single all-reduce."""
    if get_world_size() > 1 and tensors:
        flat_sums = reduce_across_ranks(torch.cat([tensor.flatten() for tensor in tensors])) * scale
        for tensor, flat_sum in zip(tensors, flat_sums.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(flat_sum.view(tensor.shape))


def sum_gradients(parameters: Iterable[nn.Parameter]) -> None:
    """Sum the gradients over the ranks. DistributedDataParallel does not support the regularizers' `autograd.grad`."""
    _sum_coalesced([parameter.grad for parameter in parameters if parameter.grad is not None], 1)


def average_buffers(network: nn.Module) -> None:
    """Average the buffers of `network`, so that batch normalization's running statistics are equal on all ranks."""
    _sum_coalesced([buffer for buffer in network.buffers() if buffer.is_floating_point()], 1 / get_world_size())
