"""Variable-length lists as padded tensors, so that one operation handles a whole batch."""

import torch
from torch import Tensor


def _gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Select `indices` [N, K] along the second dimension of `values` [N, S, C]."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))


def _sort_selected_first(is_selected: Tensor) -> Tensor:
    return (~is_selected).to(torch.uint8).argsort(dim=1, stable=True)


def pad_groups(values: Tensor, group_indices: Tensor, group_count: int) -> tuple[Tensor, Tensor]:
    """Split `values` [S, C] by their ascending `group_indices` [S]. It synchronizes with the device once.

    Returns:
        The values [group_count, K, C], where K is the size of the largest group, and the mask [group_count, K] that is
        false for padding. The padding repeats other rows of `values`.
    """
    boundaries = torch.searchsorted(group_indices.contiguous(), torch.arange(group_count + 1, device=values.device))
    indices = boundaries[:-1, None] + torch.arange(int(boundaries.diff().max()), device=values.device)
    return values[indices.clamp(max=len(values) - 1)], indices < boundaries[1:, None]


def compact_rows(values: Tensor, is_selected: Tensor) -> tuple[Tensor, Tensor]:
    """Keep the rows of `values` [N, S, C] where `is_selected` [N, S], in order. It synchronizes with the device once.

    Returns:
        The values [N, K, C], where K is the largest selected count, and the mask [N, K] that is false for padding.
    """
    indices = _sort_selected_first(is_selected)[:, : int(is_selected.sum(1).max())]
    return _gather_rows(values, indices), is_selected.gather(1, indices)


def pack_rows(values: Tensor, is_selected: Tensor, row_count: int, fill_value: float) -> Tensor:
    """Return the selected rows of `values` [N, S, C] as [N, row_count, C], truncated or padded with `fill_value`."""
    indices = _sort_selected_first(is_selected)[:, :row_count]
    packed = values.new_full((len(values), row_count, values.shape[2]), fill_value)
    packed[:, : indices.shape[1]] = _gather_rows(values.masked_fill(~is_selected[..., None], fill_value), indices)
    return packed
