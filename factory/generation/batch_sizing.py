"""How many fingers and impressions a generator renders in one batch."""

from typing import NamedTuple

import torch

from fpfactory.generation.plan import GenerationPlan
from fpfactory.models.common.generator import FingerprintGenerator

_CPU_MASTER_BATCH_PIXELS = 12 * 384**2
_CPU_DIRECT_BATCH_PIXELS = 128**2
_MAX_GPU_BATCH_BYTES = 16 << 30  # more would exceed the 2³¹ elements that some kernels can index
_BYTES_PER_FINGER = 24 << 20  # to generate a master print
_BYTES_PER_RASTER_PIXEL = 96  # to render an impression and its ground truth


class BatchSize(NamedTuple):
    finger_count: int
    impression_count: int  # of each finger, at most


def _compute_gpu_batch_size(plan: GenerationPlan, bytes_per_image: int, device: torch.device) -> BatchSize:
    """Fill a quarter of the GPU's memory, since small batches leave it waiting for Python."""
    memory_budget_bytes = min(torch.cuda.get_device_properties(device).total_memory // 4, _MAX_GPU_BATCH_BYTES)
    bytes_per_finger = plan.impressions * bytes_per_image + _BYTES_PER_FINGER
    return BatchSize(max(1, memory_budget_bytes // bytes_per_finger), max(1, memory_budget_bytes // bytes_per_image))


def compute_master_batch_size(plan: GenerationPlan, device: torch.device) -> BatchSize:
    """Return the batch size of a master-based generator on `device`."""
    pixel_count = round(plan.raster_pixel_count)
    if device.type == "cuda":
        return _compute_gpu_batch_size(plan, _BYTES_PER_RASTER_PIXEL * pixel_count, device)
    return BatchSize(1, max(1, _CPU_MASTER_BATCH_PIXELS // pixel_count))


def compute_direct_batch_size(plan: GenerationPlan, generator: FingerprintGenerator, device: torch.device) -> BatchSize:
    """Return the batch size on `device` of a `generator` that maps latents directly to images."""
    if device.type == "cuda":
        return _compute_gpu_batch_size(plan, generator.memory_bytes_per_image, device)
    finger_count = max(1, _CPU_DIRECT_BATCH_PIXELS // (plan.impressions * plan.frame.pixel_count))
    return BatchSize(finger_count, generator.cpu_batch_size)
