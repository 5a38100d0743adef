"""Time `generate` for 100,000 and 1,000,000 identities, with a very small generator."""

import tempfile
from pathlib import Path

from benchmarks.measure import time_command
from fpfactory.dataset.dataset import Dataset
from fpfactory.models.common.random_streams import sample_finger_latents
from tests.untrained_models import save_untrained_stylegan2


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        groups = [("id", 8), ("app", 8)]
        model = save_untrained_stylegan2(
            Path(directory, "tiny"), size=12, dpi=500, channels=[4] * 3, groups=groups, mapping_depth=1
        )
        for identity_count in (100_000, 1_000_000):
            output_directory = f"{directory}/{identity_count}"
            size_flags = ["--identities", identity_count, "--impressions", 1, "--shard-identities", 800]
            command = ["generate", "--generator", model, *size_flags, "--out", output_directory]
            measurement = time_command(*command)
            dataset = Dataset(output_directory)
            result = f"{measurement.seconds:.0f} s, driver {measurement.peak_driver_memory_gb:.2f} GB"
            print(f"{identity_count:,} in {len(dataset.manifest.shardlist):,} shards: {result}", flush=True)
        print(f"A rerun with nothing to do: {time_command(*command).seconds:.1f} s")
        finger_space, seed = dataset.manifest.fingers[0].split("/")
        latents = {
            sample_finger_latents(finger_space, int(seed), identity, 0)[0].numpy()[:8].tobytes()
            for identity in range(identity_count)
        }
        print(f"Distinct latents: {len(latents):,}; finger_ids: {len(dataset.table('finger_id')[0].unique()):,}")


if __name__ == "__main__":
    main()
