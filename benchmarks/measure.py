"""Measuring the time and memory of commands and functions."""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

FPFACTORY_EXECUTABLE = str(Path(sys.executable).with_name("fpfactory"))


class CommandMeasurement(NamedTuple):
    seconds: float
    peak_driver_memory_gb: float  # resident memory
    peak_worker_memory_gb: float  # of the largest child process


def time_command(*arguments: object) -> CommandMeasurement:
    """Run `fpfactory` with `arguments`, and sample its memory each second. If it fails, exit with its output."""
    command = [FPFACTORY_EXECUTABLE, *map(str, arguments)]
    driver_bytes = 0
    worker_bytes = 0
    with tempfile.TemporaryFile() as log:
        start_time = time.perf_counter()
        process = psutil.Popen(command, stdout=log, stderr=log)
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired, subprocess.TimeoutExpired):
                driver_bytes = max(driver_bytes, process.memory_info().rss)
                children = process.children(recursive=True)
                worker_bytes = max([worker_bytes, *(child.memory_info().rss for child in children)])
                process.wait(1)
        seconds = time.perf_counter() - start_time
        if process.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{log.read().decode()}")
    return CommandMeasurement(seconds, driver_bytes / 1e9, worker_bytes / 1e9)


def measure_best_seconds(function: Callable[[], object], repeats: int = 3) -> float:
    """Return the shortest duration of `repeats` calls of `function`, after one warm-up call."""
    durations = []
    for _ in range(repeats + 1):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations[1:])
