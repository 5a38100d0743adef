"""How webdataset's pipeline stages change the number and the order of a stream's items."""

import inspect
from typing import Any

from webdataset import filters

_COUNT_PRESERVING_STAGES = {"_map", "_map_dict", "_map_tuple", "_to_tuple", "_rename", "_decode", "_shuffle"}


def _get_stage_name(stage: Any) -> str:
    return stage.f.__name__ if isinstance(stage, filters.FilterFunction) else type(stage).__name__


def count_batches(item_count: int, batch_size: int, drop_last: bool) -> int:
    """Return the number of batches in `item_count` items. A partial batch counts unless `drop_last` is set."""
    return item_count // batch_size if drop_last else -(-item_count // batch_size)


def count_stage_outputs(stage: Any, input_count: int) -> int:
    """Return the number of items that `stage` yields for `input_count` items.

    Raises:
        TypeError: if it is unknown. `len` raises this type for an object without a length.
    """
    name = _get_stage_name(stage)
    if name in _COUNT_PRESERVING_STAGES:
        return input_count
    if name != "_batched":
        raise TypeError(f"a ShardStream with the stage {name} has no len(): set one with .with_length()")
    call = inspect.signature(stage.f).bind(None, *stage.args, **stage.kw)
    call.apply_defaults()
    return count_batches(input_count, call.arguments["batchsize"], not call.arguments["partial"])


def is_buffering_stage(stage: Any) -> bool:
    """Return whether `stage` retains samples between two of its outputs."""
    return _get_stage_name(stage) in {"_shuffle", "detshuffle", "_unbatched", "_unlisted"}
