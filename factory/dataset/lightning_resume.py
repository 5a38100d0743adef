"""The resume point of a Lightning run, from the call stack: Lightning calls `set_epoch` only on samplers."""

from typing import NamedTuple

from fpfactory.dataset.partition import find_callers


class ResumePoint(NamedTuple):
    """The training loader's position according to a Lightning checkpoint."""

    pass_index: int  # Lightning restores no loader state from a checkpoint that it saved at the end of an epoch
    skips_saved_pass: bool  # it saved an unexhausted iterator after an epoch's last batch, and begins the next epoch


def detect_resume_point() -> ResumePoint | None:
    """Return the resume point if Lightning is creating its training iterator from a checkpoint, otherwise None."""
    fit_loop = next((loop for loop, method_name in find_callers("_FitLoop") if method_name == "setup_data"), None)
    if fit_loop is None or not fit_loop.is_resuming:
        return None
    epochs = fit_loop.epoch_progress.total
    batches = fit_loop.epoch_loop.batch_progress
    is_saved_in_last_batch = batches.is_last_batch and batches.total.completed < batches.total.processed
    loader, _ = next(find_callers("StatefulDataLoader"), (None, None))
    is_exhausted = bool(loader is not None and loader.next_iter_state and loader.next_iter_state["_iterator_finished"])
    return ResumePoint(epochs.processed + is_saved_in_last_batch, is_saved_in_last_batch and not is_exhausted)
