"""Grouping the rows of a batch by a discrete choice, so that each branch runs once for all of its rows."""

import torch
from torch import Tensor

Rows = Tensor | slice  # an index along a batch's first dimension


def group_rows(choices: Tensor, choice_count: int) -> dict[int, Rows]:
    """Return the rows of each value that occurs in `choices` [N]. It synchronizes with the device once.

    A value that all rows share gets a slice, so that indexing copies nothing.
    """
    counts = (choices[:, None] == torch.arange(choice_count, device=choices.device)).sum(0).tolist()
    if len(choices) in counts:
        return {counts.index(len(choices)): slice(None)}
    groups = choices.argsort(stable=True).split(counts)
    return {choice: rows for choice, rows in enumerate(groups) if len(rows)}


def find_rows(is_selected: Tensor) -> Rows | None:
    """Return the rows where `is_selected` [N] is true or 1, or None if there are none."""
    return group_rows(is_selected.long(), 2).get(1)
