"""Compare the generators and the enhancer on a GPU with the CPU, and time them. It does not start Ray."""

import argparse
import functools
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import measure_best_seconds
from benchmarks.speed.generation import measure_peer_throughput, save_paper_size_stylegan2
from fpfactory.dataset.sample import Sample
from fpfactory.dataset.shards import write_shard_tar
from fpfactory.generation.job import create_sample_source, prepare_generation
from fpfactory.generation.recipe import GenerateRecipe

_MAX_MEAN_DIFFERENCE = {"float32": 0.5, "float16": 2.0, "bfloat16": 4.0}  # in grey levels

type _RenderFunction = Callable[[range], Iterator[Sample]]


def _create_source(settings: dict[str, Any], device: str, precision: str) -> _RenderFunction:
    plan, _ = prepare_generation(GenerateRecipe.from_file_and_flags(None, settings | {"precision": precision}))
    return create_sample_source(plan, device)


def _render_pixels(source: _RenderFunction) -> np.ndarray:
    return np.array([sample.image for sample in source(range(2))], dtype=np.float32)


def _write_temporary_shard(source: _RenderFunction, finger_count: int) -> None:
    with tempfile.TemporaryFile() as tar:
        write_shard_tar((sample.encode_members(500) for sample in source(range(finger_count))), tar)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--half", default="float16", choices=["float16", "bfloat16"])
    parser.add_argument("--fingers", type=int, default=200, help="the number of fingers to time")
    parser.add_argument("--impressions", type=int, default=11)
    parser.add_argument("--authors", metavar="CHECKOUT", help="of amazon-science/fpgan-control")
    arguments = parser.parse_args()
    if arguments.authors:
        print(f"authors: {measure_peer_throughput('authors', arguments.authors, arguments.device):.1f} images/s")
    matches_cpu = True
    with tempfile.TemporaryDirectory() as directory:
        model = save_paper_size_stylegan2(Path(directory, "model"))
        ridge: dict[str, Any] = {"generators": ["ridge-w1", "ridge-w20"]}
        cases: dict[str, dict[str, Any]] = {
            "cgan": {},
            "ridge": ridge,
            "ridge, enhanced": ridge | {"enhance": "finger-unet"},
            "stylegan2": {"generators": str(model)},
        }
        for name, case_settings in cases.items():
            settings = case_settings | {"out": f"{directory}/unused", "impressions": arguments.impressions}
            expected = _render_pixels(_create_source(settings, "cpu", "float32"))
            for precision in ("float32", arguments.half):
                source = _create_source(settings, arguments.device, precision)
                difference = np.abs(_render_pixels(source) - expected).mean()
                seconds = measure_best_seconds(functools.partial(_write_temporary_shard, source, arguments.fingers), 2)
                rate = arguments.fingers * arguments.impressions / seconds
                matches_cpu &= bool(difference <= _MAX_MEAN_DIFFERENCE[precision])
                result = f"{rate:,.1f} images/s, {difference:.2f} grey levels from the CPU"
                print(f"{name}, {precision}: {result}", flush=True)
    if not matches_cpu:
        sys.exit(f"the output of {arguments.device} differs from the CPU's by more than the tolerance")


if __name__ == "__main__":
    main()
