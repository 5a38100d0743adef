"""Comparison of the steady-state throughput of generation jobs, on a machine whose speed drifts.

The jobs alternate in short time slices, in which one has all cores, so the drift affects them equally.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence

import numpy as np
import psutil

from benchmarks.measure import FPFACTORY_EXECUTABLE
from fpfactory.storage import open_store

IMPRESSIONS_PER_FINGER = 11
_TIME_SLICE_SECONDS = 1.0
# The threshold keeps Ray from declaring a paused node dead.
_JOB_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "RAY_health_check_failure_threshold": "1000"}
_SHARD_COUNT = 500  # more than any measurement completes


class TimeSlicedJob:
    """A `generate` job that is paused outside its time slices.

    Args:
        core_count: The number of Ray workers, or of `--no-ray` processes.
        generators: The values of `--generator`.
        fingers_per_shard: The value of `--shard-identities`.
        output_uri: The parent directory of the datasets.
        use_ray: Whether to run on Ray.
        baseline_checkout: A checkout of release 0.3.0, to run instead of this one.
    """

    def __init__(
        self,
        core_count: int,
        generators: Sequence[str],
        fingers_per_shard: int,
        output_uri: str,
        use_ray: bool = True,
        baseline_checkout: str | None = None,
    ) -> None:
        program = [FPFACTORY_EXECUTABLE]
        self._environment = os.environ | _JOB_ENVIRONMENT
        if baseline_checkout:
            program = [sys.executable, "-P", "-c", "from fpfactory.cli import main; main()"]
            self._environment["PYTHONPATH"] = baseline_checkout
        flags = [
            *(flag for generator in generators for flag in ("--generator", generator)),
            f"--identities={fingers_per_shard * _SHARD_COUNT}",
            f"--shard-identities={fingers_per_shard}",
            f"--impressions={IMPRESSIONS_PER_FINGER}",
            f"--workers={core_count}" if use_ray else "--no-ray",
        ]
        dataset_uris = [f"{output_uri}/{uuid.uuid4().hex}" for _ in range(1 if use_ray else core_count)]
        self._commands = [[*program, "generate", *flags, "--out", uri] for uri in dataset_uris]
        self._stores = [open_store(uri) for uri in dataset_uris]
        self._images_per_shard = fingers_per_shard * IMPRESSIONS_PER_FINGER
        self._core_count = core_count
        self._working_directory = baseline_checkout  # Ray's workers import from there first
        self._drivers: list[psutil.Popen] = []
        self._timeline = [(0.0, 0.0)]  # the wall-clock time, and the job's total running time by then
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (`stop` closes it)
        self.peak_worker_memory_gb = 0.0

    def _start_driver(self, command: list[str]) -> psutil.Popen:
        return psutil.Popen(
            command, env=self._environment, cwd=self._working_directory, stdout=subprocess.DEVNULL, stderr=self._log
        )

    def _send_signal(self, signal_number: int) -> None:
        """Signal the drivers and their descendants, and record their peak memory."""
        for driver in self._drivers:
            for process in (driver, *driver.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal_number)
                    self.peak_worker_memory_gb = max(self.peak_worker_memory_gb, process.memory_info().rss / 1e9)

    def run_time_slice(self) -> None:
        """Start or resume the job for one time slice. Exit with its log if it has ended."""
        self._drivers = self._drivers or [self._start_driver(command) for command in self._commands]
        self._send_signal(signal.SIGCONT)
        start_time = time.time()
        time.sleep(_TIME_SLICE_SECONDS)
        self._send_signal(signal.SIGSTOP)
        end_time = time.time()
        running_seconds = self._timeline[-1][1]
        self._timeline += [(start_time, running_seconds), (end_time, running_seconds + end_time - start_time)]
        if any(driver.poll() is not None for driver in self._drivers):
            self._log.seek(0)
            sys.exit(f"{' '.join(self._commands[0])} ended early:\n{self._log.read()}")

    def _list_shard_completion_times(self) -> list[float]:
        return sorted(entry.modified_time for store in self._stores for entry in store.list_files("index").values())

    def is_warmed_up(self) -> bool:
        """Return whether two shards are complete for each worker, whose two threads each warm up on their first."""
        return len(self._list_shard_completion_times()) >= 2 * self._core_count

    def stop(self) -> None:
        """Interrupt the job and wait until it exits."""
        for driver in self._drivers:
            if driver.poll() is None:
                driver.send_signal(signal.SIGINT)
        self._drivers = [driver for driver in self._drivers if driver.poll() is None]
        self._send_signal(signal.SIGCONT)
        for driver in self._drivers:
            driver.wait()
        self._log.close()

    def compute_throughput(self, start_time: float) -> float:
        """Return the images per second of running time, over the shards completed since `start_time`."""
        wall_times, running_seconds = np.array(self._timeline).T
        completion_times = [timestamp for timestamp in self._list_shard_completion_times() if timestamp >= start_time]
        completion_seconds = np.interp(completion_times, wall_times, running_seconds)
        round_count = len(completion_seconds) // self._core_count  # a round is one shard from each worker
        round_seconds = completion_seconds[: round_count * self._core_count].reshape(-1, self._core_count).mean(1)
        image_count = self._images_per_shard * self._core_count * (round_count - 1)
        return float(image_count / (round_seconds[-1] - round_seconds[0]))


def measure_interleaved_throughput(jobs: Sequence[TimeSlicedJob], slice_count: int) -> list[float]:
    """Return each job's images per second, over `slice_count` time slices after all have warmed up."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # under a background shell, the jobs would ignore it
    with contextlib.ExitStack() as cleanup:
        for job in jobs:  # one at a time, because Ray's start-up times out if it is often paused
            cleanup.callback(job.stop)
            while not job.is_warmed_up():
                job.run_time_slice()
        for job in jobs:
            job.run_time_slice()
        start_time = time.time()
        for job in list(jobs) * slice_count:
            job.run_time_slice()
        return [job.compute_throughput(start_time) for job in jobs]
