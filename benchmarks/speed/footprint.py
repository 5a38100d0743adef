"""Measure the cold start time, and peak memory at two sizes.

Usage: `python -m benchmarks.speed.footprint [start] [memory]`.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

_START_REPEAT_COUNT = 5
_BASE_FINGER_COUNT = 60
_FINGERS_PER_SHARD = 20
_KIB_PER_MB = 1e6 / 1024


def _run_python(code: str, *arguments: object) -> tuple[float, float]:
    """Run `code` in a new interpreter, and return its duration in seconds and its peak memory in MB."""
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{code} failed")
    return time.perf_counter() - start_time, usage.ru_maxrss / _KIB_PER_MB


def measure_cold_start() -> None:
    """Print the time to the first finger, excluding the interpreter's shutdown."""
    cases = {"import torch": "import torch", "A first finger": "import fpfactory; fpfactory.Synthesizer().finger(0)"}
    for name, code in cases.items():
        seconds = [_run_python(f"{code}; import os; os._exit(0)")[0] for _ in range(_START_REPEAT_COUNT)]
        print(f"{name}: {statistics.median(seconds):.2f} s, from {min(seconds):.2f} to {max(seconds):.2f}")


def measure_peak_memory() -> None:
    for finger_count in (_BASE_FINGER_COUNT, 10 * _BASE_FINGER_COUNT):
        with tempfile.TemporaryDirectory() as output_directory:
            size_flags = ["--identities", finger_count, "--shard-identities", _FINGERS_PER_SHARD]
            arguments = ["generate", *size_flags, "--no-ray", "--out", output_directory]
            _, peak_memory_mb = _run_python("from fpfactory.cli import main; main()", *arguments)
        print(f"{finger_count} fingers: {peak_memory_mb:.0f} MB at the peak")


def main() -> None:
    for name, measure in {"start": measure_cold_start, "memory": measure_peak_memory}.items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            measure()


if __name__ == "__main__":
    main()
