"""A matcher's error rates on whole prints and small probes, its false match rate, and its speed on one core.

`python -m benchmarks.quality.matcher DATASET MODEL... [--probe SIDE]...`, where a MODEL has thresholds.
"""

import argparse
import time
from collections.abc import Sequence

import numpy as np
import torch

from fpfactory.dataset.dataset import Dataset
from fpfactory.evaluation.protocol import EvaluationProtocol, build_protocol
from fpfactory.evaluation.rates import RocCurve
from fpfactory.imaging.contrast import compute_contrast_centroid
from fpfactory.imaging.geometry import crop_image
from fpfactory.imaging.types import Uint8Image
from fpfactory.matching.backend import MatcherBackend, Template, open_matcher_backend
from fpfactory.matching.matcher import Matcher
from fpfactory.matching.preprocessing import prepare_for_matching
from fpfactory.models.common.rendering_config import REFERENCE_DPI
from fpfactory.runtime.process import prepare_process

_IMPOSTOR_PAIR_COUNT = 9000
_MAX_PROBE_SHIFT_PX = 30
_TIMED_SIDE_PX = 384
_TIMED_IMAGE_COUNT = 24


def _cut_squares(images: Sequence[Uint8Image], side: int, max_shift_px: float) -> list[Uint8Image]:
    """Return a square of each image, whose centre is within `max_shift_px` of the finger's along each axis."""
    shifts = np.random.default_rng(0).uniform(-max_shift_px, max_shift_px, (len(images), 2))
    return [
        crop_image(pixels, tuple(compute_contrast_centroid(pixels, REFERENCE_DPI) + shift), side, side)
        for pixels, shift in zip(images, shifts, strict=True)
    ]


def _score_pairs(
    backend: MatcherBackend, probes: Sequence[Template], references: Sequence[Template], pairs: np.ndarray
) -> np.ndarray:
    """Return the score of each of `pairs` [2, N]. A failure to acquire scores 0, as in `Matcher`."""
    scores = np.zeros(pairs.shape[1])
    is_usable = np.array([not template.failure_to_acquire for template in references])
    for probe_index, probe in enumerate(probes):
        columns = np.flatnonzero((pairs[0] == probe_index) & is_usable[pairs[1]])
        if not probe.failure_to_acquire:
            scores[columns] = backend.compare_templates(probe, [references[index] for index in pairs[1, columns]])
    return scores


def _format_rates(scores: np.ndarray, genuine_mask: np.ndarray, threshold: float | None = None) -> str:
    curve = RocCurve(scores, genuine_mask)
    text = f"EER {curve.compute_eer():.2%}, TAR {curve.compute_tar(0.001):.1%} at FAR 0.1%"
    if threshold is None:
        return text
    is_match = scores >= threshold
    false_matches = f"{is_match[~genuine_mask].sum()} of {(~genuine_mask).sum():,} impostors"
    return f"{text}; at --far 0.001, {is_match[genuine_mask].mean():.1%} of mates and {false_matches} match"


def _print_rates(name: str, scores: np.ndarray, protocol: EvaluationProtocol, threshold: float) -> None:
    print(f"  {name}: {_format_rates(scores, protocol.genuine_mask, threshold)}")
    sensors = protocol.labels["sensor"]
    for code, sensor in enumerate(sensors.names if len(sensors.names) > 1 else []):
        is_selected = (sensors.codes[protocol.pairs] == code).all(0)
        print(f"    {sensor}: {_format_rates(scores[is_selected], protocol.genuine_mask[is_selected], threshold)}")


def _print_speed(backend: MatcherBackend, images: Sequence[Uint8Image]) -> None:
    squares = _cut_squares(images[:: max(1, len(images) // _TIMED_IMAGE_COUNT)], _TIMED_SIDE_PX, 0)
    start_time = time.process_time()
    templates = list(backend.extract_templates(squares, REFERENCE_DPI))
    template_ms = (time.process_time() - start_time) * 1000 / len(templates)
    start_time = time.process_time()
    for template in templates:
        backend.compare_templates(template, templates)
    comparison_ms = (time.process_time() - start_time) * 1000 / len(templates) ** 2
    print(f"  at 384 px, a template takes {template_ms:.0f} ms, and a comparison {comparison_ms:.2f} ms")


def benchmark_matcher(model: str, dataset: Dataset, probe_sides: Sequence[int]) -> None:
    backend = open_matcher_backend(model)
    threshold = Matcher(model, "cpu").threshold(0.001)
    protocol = build_protocol(dataset, _IMPOSTOR_PAIR_COUNT)
    images = [
        prepare_for_matching(sample.image, dataset.manifest.dpi, backend.has_local_features) for sample in dataset
    ]
    print(model)
    templates = list(backend.acquire_templates(images))
    _print_rates("whole prints", _score_pairs(backend, templates, templates, protocol.pairs), protocol, threshold)
    embeddings = np.array([template.embedding for template in templates])
    print(f"  embeddings alone: {_format_rates(np.vecdot(*embeddings[protocol.pairs]), protocol.genuine_mask)}")
    for side in probe_sides:
        probes = list(backend.acquire_templates(_cut_squares(images, side, _MAX_PROBE_SHIFT_PX)))
        _print_rates(f"{side} px probes", _score_pairs(backend, probes, templates, protocol.pairs), protocol, threshold)
    _print_speed(backend, images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Dataset)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--probe", type=int, action="append", default=[], metavar="SIDE")
    arguments = parser.parse_args()
    prepare_process("cpu")
    torch.set_num_threads(1)
    for model in arguments.models:
        benchmark_matcher(model, arguments.dataset, arguments.probe)


if __name__ == "__main__":
    main()
