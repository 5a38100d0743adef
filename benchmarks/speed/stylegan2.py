"""Time `stylegan2` at the paper's size, on all cores, through the command line and through Python.

Usage: `python -m benchmarks.speed.stylegan2 [--before CHECKOUT] [--nvidia CHECKOUT]`. Rates exclude the start-up.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import FPFACTORY_EXECUTABLE
from benchmarks.speed.generation import measure_peer_throughput, save_paper_size_stylegan2
from benchmarks.speed.time_slicing import IMPRESSIONS_PER_FINGER
from fpfactory import Synthesizer

_FINGERS_PER_SHARD = 2
_SHARD_COUNT = 3


def measure_cli_throughput(program: list[str], model: Path, precision: str, checkout: str | None = None) -> float:
    """Return the images per second of `generate --no-ray`, between its first and its last shard index file."""
    with tempfile.TemporaryDirectory() as output_directory:
        flags = {
            "generator": model,
            "identities": _SHARD_COUNT * _FINGERS_PER_SHARD,
            "shard-identities": _FINGERS_PER_SHARD,
            "impressions": IMPRESSIONS_PER_FINGER,
            "precision": precision,
            "out": output_directory,
        }
        command = [*program, "generate", "--no-ray", *(f"--{name}={value}" for name, value in flags.items())]
        subprocess.run(command, check=True, capture_output=True, cwd=checkout)
        completion_times = [path.stat().st_mtime for path in Path(output_directory, "index").iterdir()]
    image_count = (_SHARD_COUNT - 1) * _FINGERS_PER_SHARD * IMPRESSIONS_PER_FINGER
    return image_count / (max(completion_times) - min(completion_times))


def measure_synthesizer_throughput(model: Path) -> float:
    synthesizer = Synthesizer(generators=[str(model)], impressions=IMPRESSIONS_PER_FINGER)
    synthesizer.finger(0)
    start_time = time.perf_counter()
    return len(list(synthesizer.fingers(range(4)))) / (time.perf_counter() - start_time)


def print_throughput(name: str, images_per_second: float) -> None:
    print(f"{name}: {images_per_second:.2f} images/s on {os.process_cpu_count()} cores", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--before", metavar="CHECKOUT", help="of release 0.2.1")
    parser.add_argument("--nvidia", metavar="CHECKOUT", help="of NVlabs/stylegan2-ada-pytorch")
    parser.add_argument("--bfloat16", action="store_true", help="takes half an hour on a CPU that lacks it")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        model = save_paper_size_stylegan2(Path(directory, "model"))
        if arguments.before:
            card_path = model / "model.json"
            card_path.write_text(card_path.read_text().replace('"format_version": 2', '"format_version": 1'))
            baseline_program = [sys.executable, "-c", "from factory.cli import main; main()"]
            baseline_rate = measure_cli_throughput(baseline_program, model, "float32", arguments.before)
            print_throughput("Release 0.2.1, --no-ray", baseline_rate)
        print_throughput("--no-ray", measure_cli_throughput([FPFACTORY_EXECUTABLE], model, "float32"))
        print_throughput("Synthesizer", measure_synthesizer_throughput(model))
        if arguments.bfloat16:
            print_throughput("--no-ray in bfloat16", measure_cli_throughput([FPFACTORY_EXECUTABLE], model, "bfloat16"))
    if arguments.nvidia:
        print_throughput("NVIDIA's network alone", measure_peer_throughput("nvidia", arguments.nvidia))


if __name__ == "__main__":
    main()
