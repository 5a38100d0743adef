"""Progress reporting on standard error, as plain lines that suit both a job log and a terminal."""

import datetime
import logging
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

log = logging.getLogger("fpfactory")

# The interval between progress lines grows with the elapsed time.
_MIN_LOG_INTERVAL_SECONDS = 2
_MAX_LOG_INTERVAL_SECONDS = 30
_ELAPSED_TIME_DIVISOR = 20


def configure_stderr_logging() -> None:
    """Send the package's log to standard error only, from level INFO."""
    log.handlers = [logging.StreamHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`, as in "1,000 shards"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


class ProgressLogger:
    """Logs the completed count, the rate and the remaining time, at a limited frequency.

    Args:
        total_count: The number of items, including `initial_count`.
        unit: The plural noun for the items.
        initial_count: The number of items that an earlier run completed. They do not count towards the rate.
    """

    def __init__(self, total_count: int, unit: str, initial_count: int = 0) -> None:
        self._total_count = total_count
        self._unit = unit
        self._initial_count = initial_count
        self._completed_count = initial_count
        self._start_time = time.monotonic()
        self._last_log_time = self._start_time

    def advance(self, count: int, suffix: str = "") -> None:
        """Record completed items, and log a line if the interval has elapsed or all items are complete.

        Args:
            count: The number of newly completed items.
            suffix: Text to append to the line.
        """
        self._completed_count += count
        remaining_count = self._total_count - self._completed_count
        now = time.monotonic()
        elapsed_seconds = now - self._start_time
        interval = min(_MAX_LOG_INTERVAL_SECONDS, _MIN_LOG_INTERVAL_SECONDS + elapsed_seconds / _ELAPSED_TIME_DIVISOR)
        if now - self._last_log_time < interval and remaining_count > 0:
            return
        self._last_log_time = now
        rate = (self._completed_count - self._initial_count) / max(elapsed_seconds, 1e-6)
        remaining_time = datetime.timedelta(seconds=round(remaining_count / rate))
        counts = f"{self._completed_count:,}/{self._total_count:,} {self._unit}"
        log.info(f"{counts}, {rate:,.1f}/s, {remaining_time} left  {suffix}".rstrip())

    def track_items[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield `items`, and advance by one after the caller has processed an item."""
        for item in items:
            yield item
            self.advance(1)


class FileOutputResult(NamedTuple):
    """The result of a job that writes plain files."""

    location: str
    summary: str = ""

    def format_summary(self) -> str:
        """Return the line that the command prints."""
        return f"{self.location}: {self.summary}" if self.summary else self.location
