"""Retries with exponential backoff, for failures that are transient."""

import math
import time
from collections.abc import Callable
from typing import cast

import tenacity

from fpfactory.core.errors import FactoryError

_FIRST_DELAY_SECONDS = 0.05
_MAX_DELAY_SECONDS = 5.0
_HALF_DELAY = {"multiplier": _FIRST_DELAY_SECONDS / 2, "max": _MAX_DELAY_SECONDS / 2}
_EQUAL_JITTER = tenacity.wait_exponential(**_HALF_DELAY) + tenacity.wait_random_exponential(**_HALF_DELAY)


class TransientError(FactoryError):
    """A failure after which another attempt may succeed."""

    max_timeout_seconds = math.inf  # caps the retry timeout for this type of failure


def retry_with_backoff[T](attempt: Callable[[], T], error_type: type[TransientError], timeout_seconds: float) -> T:
    """Call `attempt` until it no longer raises `error_type`.

    Args:
        attempt: The operation, which must be safe to repeat.
        error_type: The failure to retry. Any other exception propagates at once.
        timeout_seconds: Counted from the first failure, so that a transfer that runs for longer is still retried.

    Returns:
        The result of `attempt`.

    Raises:
        TransientError: The last failure, once the timeout has expired.
    """
    first_failure_time = math.inf

    def has_timed_out(state: tenacity.RetryCallState) -> bool:
        nonlocal first_failure_time
        assert state.outcome is not None
        error = cast(TransientError, state.outcome.exception())
        now = time.monotonic()
        first_failure_time = min(first_failure_time, now)
        return now - first_failure_time >= min(timeout_seconds, error.max_timeout_seconds)

    retry_condition = tenacity.retry_if_exception_type(error_type)
    return tenacity.Retrying(retry=retry_condition, wait=_EQUAL_JITTER, stop=has_timed_out, reraise=True)(attempt)
