"""Rank 1 of generated latent prints against rolled prints, and the false match rate of each capture type.

`python -m benchmarks.quality.latent_search LATENTS ROLLED MODEL...`. The datasets share a seed, so that the first
fingers of ROLLED are the mates of LATENTS:

    fpfactory generate --seed 2901 --impressions 1 --kind latent --identities 100 --out LATENTS
    fpfactory generate --seed 2901 --impressions 1 --kind rolled --identities 1000 --generator ridge-w20 --out ROLLED
"""

import sys

import numpy as np
import torch

from fpfactory.dataset.dataset import Dataset
from fpfactory.matching.backend import open_matcher_backend
from fpfactory.matching.matcher import Matcher
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.runtime.process import prepare_process

_ROLLED_PROBE_COUNT = 4


def benchmark_latent_search(model: str, latents: Dataset, rolled: Dataset) -> None:
    backend = open_matcher_backend(model)
    threshold = Matcher(model, "cpu").threshold(0.001)
    probes, gallery = (
        list(backend.extract_templates((sample.image for sample in dataset), REFERENCE_DPI))
        for dataset in (latents, rolled)
    )
    for name, templates in (("latent", probes), ("rolled", gallery[:_ROLLED_PROBE_COUNT])):
        scores = np.array([backend.compare_templates(template, gallery) for template in templates])
        mate_scores = scores.diagonal().copy()
        np.fill_diagonal(scores, -np.inf)
        rank_one = f"rank 1 {(mate_scores > scores.max(1)).mean():.1%}; " if name == "latent" else ""
        false_match_rate = (scores >= threshold).sum() / np.isfinite(scores).sum()
        print(f"{model}, {name} against rolled: {rank_one}FAR {false_match_rate:.3%} at --far 0.001", flush=True)


if __name__ == "__main__":
    prepare_process("cpu")
    torch.set_num_threads(1)
    for model_name in sys.argv[3:]:
        benchmark_latent_search(model_name, Dataset(sys.argv[1]), Dataset(sys.argv[2]))
