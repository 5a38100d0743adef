"""Stored models with random weights, for tests and benchmarks."""

import hashlib
from pathlib import Path
from typing import Any

from fpfactory.registry.catalog import ModelCard, save_model
from fpfactory.storage import open_store


def save_untrained_stylegan2(output_directory: Path, **settings: Any) -> Path:
    """Save a seeded, untrained `stylegan2` model, which costs as much to run as a trained one."""
    import safetensors.torch
    import torch

    from fpfactory.models.stylegan2.generator import StyleGAN2

    torch.manual_seed(0)
    weights = safetensors.torch.save(StyleGAN2(**settings).state_dict())
    sha256 = hashlib.sha256(weights).hexdigest()
    card = ModelCard(kind="generator", arch="stylegan2", settings=settings, weights_sha256=sha256)
    save_model(open_store(output_directory), card, weights)
    return output_directory
