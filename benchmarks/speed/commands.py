"""Time the other commands at a small size and at ten times that. Training excludes Ray's constant start-up time."""

import tempfile
from pathlib import Path

from benchmarks.measure import time_command
from fpfactory.dataset.dataset import Dataset

_BASE_FINGER_COUNT = 5
_BASE_STEP_COUNTS = {"generator": 3, "recognizer": 3, "enhancer": 4}


def prepare_commands(directory: Path, multiplier: int) -> dict[str, list]:
    """Write the inputs for `multiplier` times the base size into `directory`, and return each command's arguments."""
    generated = directory / "generated"
    scans = directory / "scans"
    ingested = directory / "ingested"
    finger_count = _BASE_FINGER_COUNT * multiplier
    time_command("generate", "--no-ray", "--identities", finger_count, "--impressions", 8, "--out", generated)
    scans.mkdir()
    for sample in Dataset(generated):
        (scans / f"{sample.identity}_{sample.labels['impression']}.png").write_bytes(sample.contents["png"])
    arguments: dict[str, list] = {
        "ingest": [scans, "--out", ingested],
        "evaluate": ["recognizer", ingested],
        "enhance": [scans, "--out", directory / "enhanced"],
    }
    for kind, step_count in _BASE_STEP_COUNTS.items():
        data_flags = [] if kind == "enhancer" else ["--data", ingested]
        flags = ["--no-ray", "--steps", step_count * multiplier, "--out", directory / kind]
        arguments[f"train-{kind}"] = [*data_flags, *flags]
    return arguments


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        small_arguments = prepare_commands(Path(directory, "small"), 1)
        large_arguments = prepare_commands(Path(directory, "large"), 10)
        for command in small_arguments:
            small = time_command(command, *small_arguments[command])
            large = time_command(command, *large_arguments[command])
            memory = f"{small.peak_driver_memory_gb:.2f} and {large.peak_driver_memory_gb:.2f} GB"
            print(f"{command}: {small.seconds:.1f} and {large.seconds:.1f} s, {memory}", flush=True)


if __name__ == "__main__":
    main()
