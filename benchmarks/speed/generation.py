"""Time `generate` at 384 px: its throughput, each stage's share, the CPU's peak GFLOP/s and the peers' throughput."""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.measure import measure_best_seconds, time_command
from benchmarks.speed.time_slicing import IMPRESSIONS_PER_FINGER, TimeSlicedJob, measure_interleaved_throughput
from fpfactory import Synthesizer
from fpfactory.dataset.shards import hash_file, write_shard_tar
from fpfactory.models.common.random_streams import sample_finger_latents
from fpfactory.models.stylegan2.generator import compute_channel_counts
from fpfactory.runtime.process import configure_malloc
from fpfactory.storage import open_store
from tests.untrained_models import save_untrained_stylegan2

_STYLEGAN2_GFLOP_PER_IMAGE = 67.6
_TIME_SLICE_COUNT = 30
_BASELINE_MIX = ["ridge-w1", "ridge-w20"]  # the default of release 0.3.0


def save_paper_size_stylegan2(output_directory: Path) -> Path:
    """Save an untrained `stylegan2` model with the size and channel counts of FPGAN-Control."""
    return save_untrained_stylegan2(output_directory, size=384, dpi=500, channels=compute_channel_counts(384))


def measure_peer_throughput(name: str, checkout: str, device: str = "cpu") -> float:
    """Return the images per second of the peer `name`, which is "authors" or "nvidia"."""
    command = [sys.executable, "-I", str(Path(__file__).with_name("peer.py")), name, checkout, device]
    return float(subprocess.check_output(command, text=True).split()[-1])


def measure_peak_gflops() -> float:
    """Return the GFLOP/s on all cores of the faster of matrix product and convolution, which use separate libraries."""
    matrix = torch.randn(2048, 2048)
    image = torch.randn(1, 256, 96, 96).to(memory_format=torch.channels_last)
    kernel = torch.randn(256, 256, 3, 3).to(memory_format=torch.channels_last)
    matmul_seconds = measure_best_seconds(lambda: matrix @ matrix)
    convolution_seconds = measure_best_seconds(lambda: torch.conv2d(image, kernel, padding=1))
    return max(2 * 2048**3 / matmul_seconds, 2 * 96**2 * kernel.numel() / convolution_seconds) / 1e9


def measure_stage_seconds(generators: list[str], directory: Path, impression_count: int) -> dict[str, float]:
    """Return each stage's seconds per image, on one core."""
    store = open_store(directory / "stages")
    synthesizer = Synthesizer(generators=generators, impressions=impression_count)
    samples = synthesizer.finger(0)
    encoded_samples = [sample.encode_members(500) for sample in samples] * 20
    z_id = sample_finger_latents("benchmark", 0, 0, 1)[0][None]
    generator = synthesizer.plan.generators[0].load_network()
    identity_seconds = measure_best_seconds(lambda: generator.generate_identity_state(z_id))
    finger_seconds = measure_best_seconds(lambda: synthesizer.finger(0), 2)
    encoding_seconds = measure_best_seconds(lambda: [sample.encode_members(500) for sample in samples])
    with tempfile.TemporaryFile() as tar:

        def pack_and_hash() -> None:
            tar.seek(0)
            write_shard_tar(encoded_samples, tar)
            hash_file(tar)

        packing_seconds = measure_best_seconds(pack_and_hash)
        upload_seconds = measure_best_seconds(lambda: store.write("shard", tar))
    return {
        "latents and finger": identity_seconds / IMPRESSIONS_PER_FINGER,
        "network": (finger_seconds - identity_seconds) / impression_count,
        "PNG": encoding_seconds / impression_count,
        "tar and hash": packing_seconds / len(encoded_samples),
        "upload": upload_seconds / len(encoded_samples),
    }


def compare_jobs(
    create_job: Callable[..., TimeSlicedJob], core_count: int, s3_uri: str | None, baseline_checkout: str | None
) -> tuple[float, float]:
    """Print the comparisons, and return the images per second on all cores and Ray's fraction of that time."""
    jobs = {
        "ray": create_job(core_count),
        "ray, one core": create_job(1),
        "no ray, one core": create_job(1, use_ray=False),
        "no ray": create_job(core_count, use_ray=False),
    }
    if s3_uri:
        jobs["s3"] = create_job(core_count, output_uri=s3_uri)
    if baseline_checkout:
        create_job = functools.partial(create_job, generators=_BASELINE_MIX, baseline_checkout=baseline_checkout)
        jobs["baseline"] = create_job(core_count)
        jobs["baseline, no ray"] = create_job(1, use_ray=False)
    rates = dict(zip(jobs, measure_interleaved_throughput(list(jobs.values()), _TIME_SLICE_COUNT), strict=True))
    ray_fraction = 1 - rates["ray"] / rates["no ray"]
    one_core_ray_fraction = 1 - rates["ray, one core"] / rates["no ray, one core"]
    print(f"  {rates['ray']:.1f} images/s, {jobs['ray'].peak_worker_memory_gb:.2f} GB a worker")
    print(f"  {core_count} workers give {rates['ray'] / rates['ray, one core']:.2f}× one", end="; ")
    print(f"{core_count} processes without Ray give {rates['no ray'] / rates['no ray, one core']:.2f}× one")
    print(f"  Ray costs {one_core_ray_fraction:.1%} on one worker, {ray_fraction:.1%} with every core busy")
    if s3_uri:
        print(f"  S3 gives {rates['s3'] / rates['ray']:.0%} of disk")
    if baseline_checkout:
        print(f"  {rates['ray'] / rates['baseline']:.2f}× release 0.3.0's {rates['baseline']:.1f} images/s", end="; ")
        print(f"{rates['no ray, one core'] / rates['baseline, no ray']:.2f}× in one process without Ray")
    return rates["ray"], ray_fraction


def benchmark_bundled_pair(
    architecture: str, directory: str, core_count: int, s3_uri: str | None, baseline_checkout: str | None
) -> tuple[float, dict[str, float]]:
    """Return the images per second of the bundled pair of `architecture`, and each stage's seconds per image."""
    generators = [f"{architecture}-w1", f"{architecture}-w20"]
    create_job = functools.partial(TimeSlicedJob, generators=generators, fingers_per_shard=20, output_uri=directory)
    rate, ray_fraction = compare_jobs(create_job, core_count, s3_uri, baseline_checkout)
    stage_seconds = measure_stage_seconds(generators, Path(directory), IMPRESSIONS_PER_FINGER)
    stage_seconds["Ray"] = sum(stage_seconds.values()) * ray_fraction / (1 - ray_fraction)
    return rate, stage_seconds


def benchmark_stylegan2(directory: str, core_count: int, peak_gflops: float) -> tuple[float, dict[str, float]]:
    """Return the images per second of `stylegan2` at the paper's size, and each stage's seconds per image."""
    generators = [str(save_paper_size_stylegan2(Path(directory, "stylegan2")))]
    job = TimeSlicedJob(core_count, generators, 1, directory)
    (rate,) = measure_interleaved_throughput([job], _TIME_SLICE_COUNT)
    print(f"  {rate:.2f} images/s, {job.peak_worker_memory_gb:.2f} GB a worker")
    print(f"  {rate * _STYLEGAN2_GFLOP_PER_IMAGE / peak_gflops:.0%} of the peak GFLOP/s")
    return rate, measure_stage_seconds(generators, Path(directory), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--authors", metavar="CHECKOUT", help="of amazon-science/fpgan-control")
    parser.add_argument("--nvidia", metavar="CHECKOUT", help="of NVlabs/stylegan2-ada-pytorch")
    parser.add_argument("--before", metavar="CHECKOUT", type=os.path.abspath, help="of release 0.3.0")
    parser.add_argument("--s3", metavar="URI", help="also write here; the datasets are not deleted")
    parser.add_argument("--only", choices=["cgan", "ridge", "stylegan2"])
    arguments = parser.parse_args()
    core_count = os.cpu_count() or 1
    checkouts = {"authors": arguments.authors, "nvidia": arguments.nvidia}
    peer_rates = {peer: measure_peer_throughput(peer, checkout) for peer, checkout in checkouts.items() if checkout}
    configure_malloc()
    peak_gflops = measure_peak_gflops()
    print(f"Peak: {peak_gflops:.0f} GFLOP/s on {core_count} cores")
    for peer, peer_rate in peer_rates.items():
        print(f"{peer}: {peer_rate:.2f} images/s")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory:
        for architecture in [arguments.only] if arguments.only else ["cgan", "ridge", "stylegan2"]:
            print(architecture)
            if architecture != "stylegan2":
                rate, stage_seconds = benchmark_bundled_pair(
                    architecture, directory, core_count, arguments.s3, arguments.before
                )
            else:
                rate, stage_seconds = benchmark_stylegan2(directory, core_count, peak_gflops)
            total_seconds = sum(stage_seconds.values())
            shares = [f"{stage} {seconds / total_seconds:.1%}" for stage, seconds in stage_seconds.items()]
            print("  " + ", ".join(shares))
            print("".join(f"  {rate / peer_rate:.1f}× {peer}" for peer, peer_rate in peer_rates.items()), flush=True)
        for name, flags in (("Ten fingers", []), ("Ten fingers on Ray", ["--workers", core_count])):
            measurement = time_command("generate", "--identities", 10, *flags, "--out", Path(directory, name))
            print(f"{name}: {measurement.seconds:.1f} s")
        print(f"--help: {time_command('--help').seconds:.2f} s")


if __name__ == "__main__":
    main()
